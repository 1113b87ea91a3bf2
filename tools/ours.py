"""Our side of `speed.py`: each function builds a model with random weights, and times it through the users' path."""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from peers import BATCH, SHARE, TEXT, clock, fill_randomly, peak_gib, typical_seconds
from torch.utils.flop_counter import FlopCounterMode

from envs import BENCHMARKS
from pipeline.checkpoint import Checkpoint
from pipeline.data.episode import Episode
from pipeline.device import best_device, compute_dtype, to_device
from pipeline.policy import Policy
from pipeline.preprocess import Normaliser, Preprocessor
from pipeline.prompt import Words
from pipeline.training import footprint, parallel
from pipeline.training.clips import Clip, Clips
from pipeline.training.loader import Pass
from pipeline.training.loop import Trainer
from pipeline.training.recipes import RECIPES
from stvla import PRESETS, STVLA, Config, Inputs

PAPER = PRESETS["paper"]
PI05 = replace(PAPER, spatial=None, memory=None)
INSTRUCTION = "word " * (TEXT - 1)  # and the token that begins every prompt
STAGES = """siglip.forward vggt.encoder.forward vggt.forward spatial.forward
memory.forward memory.write memory.make_room gemma.forward expert.sample"""


def checkpoint(config: Config, dtype: torch.dtype = torch.float32) -> Checkpoint:
    """Random weights, for LIBERO's robot."""
    with torch.device("meta"):
        model = STVLA(config)
    state, action = Normaliser([-1] * 8, [1] * 8), Normaliser([-1] * 7, [1] * 7)
    cameras = ("head", "wrist", "other wrist")[: config.cameras]
    pre = Preprocessor(config, cameras, 5, state, action, "plain", Words(["word"]))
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
        for name, _, method in (stage.rpartition(".") for stage in STAGES.split()):
            if hasattr(model, name.partition(".")[0]):
                part = model.get_submodule(name)
                stack.enter_context(mock.patch.object(part, method, meter(name, getattr(part, method))))
        yield totals


def matmul_rate() -> float:
    """FLOP/s in a large product: the most that any stage can hope for."""
    device = best_device()
    a = torch.randn(8192 if device.type == "cuda" else 2048, 2048).to(device, compute_dtype(device, PAPER))
    return 2 * a.numel() * len(a) / min(typical_seconds(lambda: a @ a.T, 1) for _ in range(10))


def decision(config: Config, repeats: int, compile: bool) -> dict[str, Any]:
    made = checkpoint(config, compute_dtype(best_device(), config))
    policy, pre, views = Policy(made, compile=compile), made.preprocessor, list(pictures(range(config.cameras)))
    seen = {"images": dict(zip(pre.cameras, views, strict=True)), "state": np.zeros(8), "instruction": INSTRUCTION}
    started = clock()
    policy.act(seen)
    first = clock() - started
    policy.rows[0][0].bank.valid.fill_(True)  # a full bank
    seconds = typical_seconds(lambda: policy.act(seen), repeats)
    if compile and policy.device.type == "cuda":  # a CUDA graph has no stages
        return {"seconds": seconds, "peak_gib": peak_gib(), "details": {"the first, which compiles": first}}

    with metered(policy.model, clock) as times:
        policy.act(seen)
    with torch.device("meta"):  # the operations are counted from shapes alone
        shapes = STVLA(config)
    inputs = Inputs(*pre.pictures([views]), pre.prompt([INSTRUCTION], np.zeros((1, 8))))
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


def train_step(cameras: int, repeats: int, compile: bool) -> dict[str, Any]:
    """The `paper` recipe as `train.py` runs it. On a CPU, both sides have a sixth of the layers and the vocabulary."""
    world = parallel.World(best_device())
    share = SHARE[world.device.type]
    parts = {name: getattr(PI05, name) for name in ("siglip", "gemma", "expert")}
    parts = {name: replace(part, depth=part.depth // share) for name, part in parts.items()}
    made = checkpoint(replace(PI05, **parts, cameras=cameras, vocab_size=PI05.vocab_size // share))
    plan = footprint.estimate(made.model.config, RECIPES["paper"], BATCH, False, world)
    recompute = footprint.check_room(plan, False, world)
    parallel.tune(made.model, world.device, recompute, compile)
    parallel.distribute(made.model, world, shard=False)
    trainer = Trainer(made, RECIPES["paper"], world, Path(), "speed")
    passes = [Pass(clip_of(made.preprocessor, BATCH), [0], 1.0)]
    seconds = typical_seconds(lambda: trainer.learn(passes), repeats) / BATCH
    return {"seconds": seconds, "peak_gib": peak_gib(), "planned_gib": plan.least if recompute else plan.fastest}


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
