"""Small models, episodes and a toy simulator that several test files share."""

import importlib.util
import io
import json
import os
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch

import serve
from envs import Benchmark, Env, Task
from pipeline.checkpoint import Checkpoint
from pipeline.data.demos import read_episode, write_episode
from pipeline.preprocess import Normaliser, Preprocessor
from pipeline.prompt import Words
from stvla import PRESETS, STVLA

ROOT = Path(__file__).parents[1]
BUNDLED = ROOT / "tests/data/parity"
DATA = Path(os.environ.get("STVLA_TEST_DATA", BUNDLED.parent)).resolve()
PARITY = DATA / "parity"
INSTRUCTIONS = ["lift the cup", "put the red block on the blue block", "stop"]
CAMERAS = ("head", "wrist")


def parity_files(pattern):
    """Test parameters: every file that matches or, if none does, one that skips."""
    skip = pytest.mark.skip(reason=f"no {pattern} in {PARITY}; set STVLA_TEST_DATA to a folder that has it")
    return [pytest.param(path, id=path.name) for path in sorted(PARITY.glob(pattern))] or [
        pytest.param(None, marks=skip)
    ]


def shared(name):
    if not (DATA / name).exists():
        pytest.skip(f"no {name} in {DATA}; set STVLA_TEST_DATA to a folder that has it")
    return DATA / name


def losses(folder):
    return [
        (line["step"], line["loss"]) for line in map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    ]


def tool(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "tools" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def serving(checkpoint):
    """serve.py's server in a thread. Yields its address."""
    with serve.start(serve.Options(str(checkpoint), port=0)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def shake(module):
    """Move every weight off its initial value. The memory starts as the identity, which would hide its mistakes."""
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return module


def random_checkpoint(prompt_format="token", **changes):
    """The tiny preset with random weights, for a robot with 8 state and 7 action values."""
    words = Words.fit(prompt_format, INSTRUCTIONS)
    state_dim = 8 if prompt_format == "token" else 0
    config = replace(PRESETS["tiny"], vocab_size=words.vocab_size(), state_dim=state_dim, **changes)
    state, action = Normaliser([-2.0] * 8, [3.0] * 8), Normaliser([-1.0] * 7, [0.5] * 7)
    preprocessor = Preprocessor(config, CAMERAS, 5, state, action, prompt_format, words)
    training = {"bench": "toy", "tasks": ["near", "far"], "preset": "tiny"}
    return Checkpoint(shake(STVLA(config)).eval(), preprocessor, training)


def random_episode(path, decisions, seed=0, task="near", steady=False, depth=True):
    rng = np.random.default_rng(seed)
    arrays = {
        "actions": rng.uniform(-1, 1, (5 * decisions - 2, 7)).astype(np.float32),
        "states": rng.normal(size=(decisions, 8)).astype(np.float32),
        "depth": rng.uniform(0.5, 2, (decisions, 12, 16)).astype(np.float16),
    }
    if not depth:
        del arrays["depth"]
    if steady:  # one action for all of a decision's steps, which is quicker to learn
        arrays["actions"] = arrays["actions"][np.arange(5 * decisions - 2) // 5]
    for camera in CAMERAS:
        arrays[f"images/{camera}"] = rng.integers(256, size=(decisions, 12, 16, 3), dtype=np.uint8)
    write_episode(path, arrays, bench="toy", task=task, instruction=INSTRUCTIONS[seed % 3], stride=5)
    return read_episode(path)


def observations(episode):
    """The episode as a simulator would have shown it."""
    images = {camera: read(range(len(episode.states))) for camera, read in episode.cameras.items()}
    return [
        {
            "images": {camera: images[camera][d] for camera in images},
            "state": state,
            "instruction": episode.instruction(d),
        }
        for d, state in enumerate(episode.states)
    ]


def write_tokenizer(path):
    """A real SentencePiece model, with PaliGemma's special ids."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*INSTRUCTIONS, "Task: , State: -0123456789; Action:"]),
        model_writer=model,
        model_type="char",
        hard_vocab_limit=False,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
    )
    path.write_bytes(model.getvalue())
    return path


class Toy(Env):
    """A point that the actions push about. It succeeds once it is far enough from where it began.

    How long that takes depends on the start, the noise and the memory, so step counts show any mix-up of those.
    With TOY_FAULT set to "raise" or "die", episode 2 of the task "far" breaks.
    """

    pixels, state_dim, action_dim = 16, 8, 7

    @staticmethod
    def prepare():
        return {"toy": "1"}

    @staticmethod
    def tasks():
        return [Task("near", "easy", INSTRUCTIONS[0], 60), Task("far", "hard", INSTRUCTIONS[1], 23)]

    def start(self, episode):
        self.fault = os.environ.get("TOY_FAULT") if (self.task.name, episode) == ("far", 2) else None
        self.travelled = np.zeros(7)
        self.goal = self.np_random.uniform(4, 10) if self.task.name == "near" else np.inf
        self.picture = self.np_random.integers(256, size=(16, 16, 3), dtype=np.uint8)

    def move(self, action):
        if self.fault == "raise":
            raise RuntimeError("the physics diverged")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        self.travelled += action
        return bool(np.linalg.norm(self.travelled) > self.goal)

    def observe(self):
        images = {camera: np.roll(self.picture, self.steps, axis=0) for camera in CAMERAS}
        state = np.append(self.travelled / 10, 0).astype(np.float32)
        return {"images": images, "state": state, "instruction": self.task.instruction}


TOY = Benchmark("helpers:Toy", stride=5, horizon=10, fps=20, trials=6, quick_trials=6, protocol="toy", start_states=6)
