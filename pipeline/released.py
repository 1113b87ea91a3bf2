"""pi0.5 fine-tunes that others have released, as checkpoints of ours with memory and spatial tokens off.

LeRobot   model.safetensors, config.json, and policy_preprocessor.json, which names a file of statistics
openpi    model.safetensors, and assets/<data set>/norm_stats.json (its PyTorch folders, not its JAX ones)

The weights alone are not enough. With another prompt format, other statistics or another horizon than they were
trained with, they raise no error and simply fail. So we print what we assume, and refuse a folder without statistics.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from envs import benchmark
from pipeline.errors import UserError
from pipeline.hub import DEFAULTS, locate
from pipeline.preprocess import Normaliser, Preprocessor
from pipeline.pretrained import load_pi05, read_tensors, read_tokenizer
from pipeline.prompt import PromptFormat
from stvla import PRESETS, STVLA

LIBERO_SUITES = ["libero_spatial", "libero_object", "libero_goal", "libero_10"]  # the released ones know no libero_90


class Conventions(NamedTuple):
    state: Normaliser
    action: Normaliser
    prompt: PromptFormat
    horizon: int
    stride: int | None  # if the folder says how many of a chunk's actions to execute


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    return config if isinstance(config, dict) else {}


def is_released(folder: Path) -> bool:
    config = read_config(folder)
    return "type" in config or "paligemma_variant" in config or (not config and (folder / "assets").is_dir())


def from_openpi(
    statistics: Path, config: dict[str, Any], is_libero: bool, widths: tuple[int, int] | None
) -> Conventions:
    found = json.loads(statistics.read_bytes())["norm_stats"]
    state, action = (  # the lists may be padded beyond the robot's widths
        Normaliser(found[name]["q01"][:width], found[name]["q99"][:width])
        for name, width in zip(["state", "actions"], widths or [None, None], strict=True)
    )
    # openpi's pi05_libero is its one pi0.5 recipe without the state in the prompt.
    horizon = 10 if is_libero else config.get("action_horizon", 50)
    return Conventions(state, action, "plain" if is_libero else "state", horizon, None)


def from_lerobot(folder: Path, config: dict[str, Any], name: str) -> Conventions:
    steps = json.loads(locate(folder, "policy_preprocessor.json").read_bytes())["steps"]
    (step,) = (step for step in steps if step.get("registry_name") == "normalizer_processor")
    found = read_tensors(locate(folder, step["state_file"]))

    def normaliser(key: str, kind: str) -> Normaliser:
        mode = config["normalization_mapping"][kind]
        names = {"QUANTILES": "q01 q99", "QUANTILE10": "q10 q90", "MIN_MAX": "min max", "MEAN_STD": "mean std"}[mode]
        a, b = (found[f"{key}.{name}"].flatten().double() for name in names.split())
        low, high = (a - b, a + b) if mode == "MEAN_STD" else (a, b)  # (x - mean) / std maps mean +- std to +-1
        return Normaliser(low.tolist(), high.tolist())

    # Before version 0.5, LeRobot padded the state. A folder does not say which version wrote it; these are that old.
    prompt: PromptFormat = "state32" if "pi05_libero_finetuned" in name else "state"
    state, action = normaliser("observation.state", "STATE"), normaliser("action", "ACTION")
    stride = min(config["n_action_steps"], 10) if "libero" in name else config["n_action_steps"]  # as LeRobot scores it
    return Conventions(state, action, prompt, config["chunk_size"], stride)


def read_released(
    folder: Path, name: str, bench_name: str | None, prompt: PromptFormat | None, tokenizer: str | None
) -> tuple[STVLA, Preprocessor, dict[str, Any]]:
    config, statistics = read_config(folder), sorted(folder.glob("assets/**/norm_stats.json"))
    if config.get("type", "pi05") != "pi05" or config.get("use_relative_actions"):
        raise UserError(f"{name} is a {config['type']} policy that we cannot run. We take pi05, with absolute actions.")
    if len(statistics) > 1:
        raise UserError(f"{folder / 'assets'} has the statistics of several robots. Keep only those of this one.")
    is_libero = any("libero" in text for text in [Path(name).name, *(path.parent.name for path in statistics)])
    bench_name = bench_name or ("libero" if is_libero else "custom")
    bench = benchmark(bench_name)
    try:
        if statistics:
            conventions = from_openpi(statistics[0], config, is_libero, bench.widths)
        else:
            conventions = from_lerobot(folder, config, Path(name).name)
    except (KeyError, ValueError, UserError) as error:
        raise UserError(
            f"{name} has no usable statistics ({error}), and cannot act without them. If openpi trained it, copy its "
            "assets folder beside model.safetensors. To fine-tune these weights, pass them to train.py as --pi05."
        ) from None

    seen = [key for key, feature in config.get("input_features", {}).items() if feature["type"] == "VISUAL"]
    seen = [key.removeprefix("observation.images.") for key in seen if "empty_camera" not in key]
    cameras = tuple(bench.cameras or seen or ["head", "wrist"])  # openpi's folders name none
    widths = len(conventions.state.low), len(conventions.action.low)
    if widths != (bench.widths or widths):
        raise UserError(f"{name} has {widths} state and action values. Name the robot that has those, with --bench.")

    paper = PRESETS["paper"]
    expert = replace(paper.expert, horizon=conventions.horizon, steps=config.get("num_inference_steps", 10))
    sizes = replace(paper, expert=expert, spatial=None, memory=None, cameras=len(cameras))
    source, filename = DEFAULTS["tokenizer"]
    words = read_tokenizer(locate(tokenizer or (folder if (folder / filename).exists() else source), filename))
    stride, prompt = conventions.stride or bench.stride, prompt or conventions.prompt
    print(f"{name}: a released pi0.5, run with prompt format {prompt}, executing {stride} of {expert.horizon} actions")
    with torch.device("meta"):
        model = STVLA(sizes)
    load_pi05(model, read_tensors(locate(name, "model.safetensors")))
    training = {"bench": bench_name, "tasks": LIBERO_SUITES if bench_name == "libero" else [], "preset": "paper"}
    return (
        model.eval(),
        Preprocessor(sizes, cameras, stride, conventions.state, conventions.action, prompt, words),
        training,
    )
