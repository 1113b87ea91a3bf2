"""Time us and the peers in one run, at the paper's size, with random weights and the same precision and threads.

    python tools/speed.py --peer-python ../lerobot-venv/bin/python --out speed.json

Each measurement has a process of its own, so that it has the machine's memory to itself and we can read its peak.
`tools/peers.py` is the other side. docs/speed.md says what is compared with what.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch
import tyro
from peers import BATCH, SHARE, TEXT, clock, fill_randomly, peak_gib, typical_seconds
from torch.utils.flop_counter import FlopCounterMode

from envs import BENCHMARKS
from pipeline.checkpoint import Checkpoint
from pipeline.data.episode import Episode
from pipeline.device import best_device, compute_dtype, to_device
from pipeline.errors import UserError, at_least, short_errors
from pipeline.files import write_json
from pipeline.policy import Policy
from pipeline.preprocess import Normaliser, Preprocessor
from pipeline.prompt import Words
from pipeline.training import parallel
from pipeline.training.clips import Clip, Clips
from pipeline.training.loader import Pass
from pipeline.training.loop import Trainer
from pipeline.training.recipes import RECIPES
from stvla import PRESETS, STVLA, Config, Inputs

Name = Literal["pi05_decision", "decision", "train_step", "libero_eval"]
PAPER = PRESETS["paper"]
PI05 = replace(PAPER, spatial=None, memory=None)
INSTRUCTION = "word " * (TEXT - 1)  # and the token that begins every prompt
STAGES = "siglip.forward vggt.encoder.forward vggt.forward spatial.forward memory.forward memory.write gemma.forward"


@dataclass(frozen=True)
class Options:
    """Time us and the peers in one run, at the paper's size."""

    peer_python: Path | None = None
    """The Python of an environment that has lerobot[pi]. Without it, only libero_eval has a peer."""
    only: tuple[Name, ...] = ("pi05_decision", "decision", "train_step", "libero_eval")
    """Which to measure."""
    repeats: int = 3
    """Timed calls, after one that warms up. The median counts."""
    compile: bool = torch.cuda.is_available()
    """Let both sides try torch.compile for their decisions. On a CPU it takes very long."""
    out: Path | None = None
    """A JSON file for the ratios and all that they come from."""


def checkpoint(config: Config, dtype: torch.dtype = torch.float32) -> Checkpoint:
    """Random weights, for LIBERO's robot."""
    with torch.device("meta"):
        model = STVLA(config)
    state, action = Normaliser([-1] * 8, [1] * 8), Normaliser([-1] * 7, [1] * 7)
    pre = Preprocessor(config, ("head", "wrist"), 5, state, action, "plain", Words(["word"]))
    training = {"bench": "libero", "tasks": ["libero_object"], "preset": "tiny"}
    return Checkpoint(fill_randomly(model, dtype), pre, training)


def pictures(frames: Sequence[int]) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(len(frames), 256, 256, 3), dtype=np.uint8)


@contextmanager
def metered(model: STVLA, read: Callable[[], float]) -> Iterator[dict[str, float]]:
    """How far `read()` advances in each stage. It is a clock, or a count of operations."""
    totals: Any = Counter()

    def meter(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            before, result = read(), method(*arguments)
            totals[name] += read() - before
            return result

        return call

    with ExitStack() as stack:
        for name, _, method in (stage.rpartition(".") for stage in [*STAGES.split(), "expert.sample"]):
            if hasattr(model, name.partition(".")[0]):
                part = model.get_submodule(name)
                stack.enter_context(mock.patch.object(part, method, meter(name, getattr(part, method))))
        yield totals


def matmul_rate() -> float:
    """FLOP/s in a large product: the most that any stage can hope for."""
    device = best_device()
    a = torch.randn(8192 if device.type == "cuda" else 2048, 2048).to(device, compute_dtype(device, PAPER))
    return 2 * a.numel() * len(a) / min(typical_seconds(lambda: a @ a.T, 1) for _ in range(10))


def decision(config: Config, options: Options) -> dict[str, Any]:
    made = checkpoint(config, compute_dtype(best_device(), config))
    policy, pre = Policy(made, compile=options.compile), made.preprocessor
    seen = {"images": dict(zip(pre.cameras, pictures([0, 1]), strict=True)), "state": np.zeros(8)}
    seen["instruction"] = INSTRUCTION
    policy.act(seen)
    policy.rows[0][0].bank.valid.fill_(True)  # a full bank
    seconds = typical_seconds(lambda: policy.act(seen), options.repeats)

    vars(policy.model).pop("act", None)  # a compiled decision has no stages, so those are timed without
    with metered(policy.model, clock) as times:
        policy.act(seen)
    with torch.device("meta"):  # the operations are counted from shapes alone
        shapes = STVLA(config)
    inputs = Inputs(*pre.pictures([list(pictures([0, 1]))]), pre.prompt([INSTRUCTION], np.zeros((1, 8))))
    noise = torch.empty(1, config.expert.horizon, config.expert.action_dim, device="meta")
    with FlopCounterMode(display=False) as counter, metered(shapes, counter.get_total_flops) as flops:
        shapes.requires_grad_(False).act(to_device(inputs, noise.device), shapes.initial_state(), noise)
    stages = {name: {"seconds": times[name], "flops": flops[name]} for name in times}
    return {"seconds": seconds, "peak_gib": peak_gib(), "stages": stages}


def clip_of(pre: Preprocessor, decisions: int) -> Any:
    """A batch of one clip, from late in an episode."""
    steps, cameras = 5 * (32 + decisions), dict.fromkeys(pre.cameras, pictures)
    episode = Episode("random", np.zeros((steps, 7)), np.zeros((steps, 8)), cameras, {0: INSTRUCTION})
    clips = Clips([episode], pre, decisions)
    clips.fits = False  # so that only the frames of the clip are made
    return clips.batch([Clip(episode, range(32, 32 + decisions))])


def train_step(options: Options) -> dict[str, Any]:
    """The `paper` recipe as `train.py` runs it. On a CPU, both sides have a sixth of the layers and the vocabulary."""
    world = parallel.World(best_device())
    share = SHARE[world.device.type]
    parts = {name: getattr(PI05, name) for name in ("siglip", "gemma", "expert")}
    parts = {name: replace(part, depth=part.depth // share) for name, part in parts.items()}
    made = checkpoint(replace(PI05, **parts, vocab_size=PI05.vocab_size // share))
    parallel.recompute_activations(made.model.to(world.device))
    trainer = Trainer(made, RECIPES["paper"], world, Path(), "speed")
    passes = [Pass(clip_of(made.preprocessor, BATCH), [0], 1.0)]
    return {"seconds": typical_seconds(lambda: trainer.learn(passes), options.repeats) / BATCH, "peak_gib": peak_gib()}


def clip_costs() -> dict[int, float]:
    """STVLA's operations per supervised decision, forward and backward, over pi0.5's. By the length of the clip."""

    def flops(config: Config, decisions: int) -> float:
        with torch.device("meta"):
            model = STVLA(config)
        batch = clip_of(replace(checkpoint(PRESETS["tiny"]).preprocessor, config=config), decisions)
        batch, noise = (to_device(each, torch.device("meta")) for each in (batch, model.draw_noise(decisions)))
        with FlopCounterMode(display=False) as counter:
            model(batch, noise)["loss"].backward()
        return counter.get_total_flops() / decisions

    baseline = flops(PI05, 1)
    return {length: flops(PAPER, length) / baseline for length in (1, 4, 8, 16, 32)}


def libero_eval(folder: Path) -> dict[str, Any]:
    """Seconds per episode through eval.py, start-up and videos included. A random policy never ends one early."""
    task, episodes = BENCHMARKS["libero"].select(["libero_object"])[0], 10 * min(os.cpu_count() or 1, 4)
    command = [sys.executable, "-m", "eval", "--ckpt", str(folder), "--tasks", task.name, "--episodes", str(episodes)]
    started = clock()
    subprocess.run(command, check=True, capture_output=True)
    return {"seconds": (clock() - started) / episodes}


def libero_eval_in_sequence(folder: Path) -> dict[str, Any]:
    """openpi's way: one stock environment, which renders both cameras at every step. Start-up is not counted."""
    bench, policy = BENCHMARKS["libero"], Policy.load(folder)
    ours = bench.env(bench.select(["libero_object"])[0])
    from libero.libero.envs import OffScreenRenderEnv

    scene, starts = ours.files()  # type: ignore[attr-defined]
    env = OffScreenRenderEnv(bddl_file_name=scene, camera_heights=256, camera_widths=256)
    torch.set_num_threads(1)  # as in eval.py. The renderer has all the cores.
    started = clock()
    env.reset()
    env.set_init_state(starts[0])
    for _ in range(10):
        seen, *_ = env.step([0] * 6 + [-1])
    for _ in range(ours.max_steps // policy.stride):
        images = {"head": seen["agentview_image"][::-1, ::-1], "wrist": seen["robot0_eye_in_hand_image"][::-1, ::-1]}
        for action in policy.act({"images": images, "state": np.zeros(8), "instruction": "word"})[: policy.stride]:
            seen, *_ = env.step(action)
    return {"seconds": clock() - started}


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peer(name: str, options: Options) -> dict[str, Any]:
    """It gets our device, precision and threads, and this checkout on its path for VGGT and the retrieval."""
    device, here = best_device(), Path(__file__).resolve()
    dtype = str(compute_dtype(device, PAPER)).removeprefix("torch.")
    settings = [name, device.type, dtype, torch.get_num_threads(), options.repeats, options.compile]
    command = [str(options.peer_python), str(here.with_name("peers.py")), json.dumps(settings)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(here.parents[1])}, capture_output=True, text=True
    )
    if done.returncode:
        complaint = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise UserError(f'the peer failed ({complaint}). In its environment, run pip install "lerobot[pi]==0.7.1"')
    return json.loads(done.stdout.splitlines()[-1])


def measure(name: Name, options: Options, theirs: dict[str, Any]) -> dict[str, Any]:
    """Returns ours, and adds the peer's to `theirs`."""
    if name == "libero_eval":
        with tempfile.TemporaryDirectory() as folder:
            checkpoint(replace(PRESETS["tiny"], vocab_size=4)).save(Path(folder))
            theirs[name] = alone(libero_eval_in_sequence, Path(folder))
            return libero_eval(Path(folder))
    if options.peer_python and name == "decision":
        base, added = theirs.get("pi05_decision") or peer("pi05_decision", options), peer("additions", options)
        theirs[name] = {key: base[key] + added[key] for key in ("seconds", "peak_gib")}
        theirs[name]["details"] = {"pi0.5": base["seconds"], **added["details"]}
    elif options.peer_python:
        theirs[name] = peer(name, options)
    if name == "train_step":
        return alone(train_step, options)
    return alone(decision, PAPER if name == "decision" else PI05, options)


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv)
    at_least(1, repeats=options.repeats)
    if "libero_eval" in options.only:
        BENCHMARKS["libero"].env.prepare()  # if it is missing, say so now
    device, rate = best_device(), matmul_rate()
    machine = f"{torch.cuda.get_device_name() if device.type == 'cuda' else f'{torch.get_num_threads()} CPU threads'}"
    machine += f", torch {torch.__version__}, {compute_dtype(device, PAPER)}"
    print(f"{machine}: large matrix products run at {rate / 1e9:,.0f} GFLOP/s", flush=True)

    record: dict[str, Any] = {"ratios": {}, "machine": machine, "matmul_flops": rate, "ours": {}, "peers": {}}
    for name in options.only:
        started = time.monotonic()
        record["ours"][name] = ours = measure(name, options, record["peers"])
        print(f"\n{name} (measured in {time.monotonic() - started:.0f} s)")
        for side, figures in {"ours": ours, "peer": record["peers"].get(name)}.items():
            if figures:
                memory = f", peak {figures['peak_gib']:.1f} GiB" if "peak_gib" in figures else ""
                print(f"  {side}: {figures['seconds']:.3f} s{memory}")
                for label, seconds in figures.get("details", {}).items():
                    print(f"    {label:30}{seconds:8.3f} s")
                for stage, each in figures.get("stages", {}).items():
                    share = f"{each['flops'] / each['seconds'] / rate:5.0%} of the matrix rate"
                    print(f"    {stage:30}{each['seconds']:8.3f} s {each['flops'] / 1e9:6.0f} GFLOP {share}")
        if name in record["peers"]:
            record["ratios"][name] = record["peers"][name]["seconds"] / ours["seconds"]
            print(f"  ratio: {record['ratios'][name]:.2f}", flush=True)
    if "train_step" in options.only:
        record["clip_costs"] = clip_costs()
        costs = ", ".join(f"{cost:.1f}x at --clip {length}" for length, cost in record["clip_costs"].items())
        print(f"\nSTVLA's training operations per decision, against pi0.5's: {costs}")
    if options.out:
        write_json(options.out, record)


if __name__ == "__main__":
    main()
