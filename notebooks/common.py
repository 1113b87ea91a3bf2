"""What the notebooks share: the shipped checkpoint, an episode of the built-in world, and a row of pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch

from envs import BENCHMARKS, Env, Observation
from pipeline.policy import Policy
from pipeline.preprocess import Preprocessor
from stvla import Inputs

CHECKPOINT = Path(__file__).with_name("checkpoint")  # config.json and model.safetensors, from `python train.py`
BENCH = BENCHMARKS["tabletop"]


def world(task: str) -> Env:
    return BENCH.env(*BENCH.select([task]))


def play(policy: Policy, env: Env, seed: int) -> bool:
    """Run one episode. Afterwards, `env.seen` has the observation of each decision, and the last one."""
    policy.reset(seed=seed)
    observation, over = env.reset(seed=seed)[0], False
    while not over:
        observation, _, terminated, truncated, _ = env.step(policy.act(observation)[: policy.stride])
        over = terminated or truncated
    return env.won


def tensors(pre: Preprocessor, observation: Observation) -> Inputs:
    """One observation as the model takes it: a batch of one."""
    pictures = pre.pictures([[observation["images"][camera] for camera in pre.cameras]])
    return Inputs(*pictures, pre.prompt([observation["instruction"]], observation["state"][None]))


def show(pictures: Sequence[Any], titles: Sequence[object], size: float = 1.5, **style: Any) -> None:
    _, row = plt.subplots(1, len(pictures), figsize=(size * len(pictures), size + 0.3), layout="constrained")
    for axes, picture, title in zip(row, pictures, titles, strict=True):
        axes.imshow(torch.as_tensor(picture).detach(), **style)
        axes.set_title(str(title), fontsize=9)
        axes.axis("off")
    plt.show()
