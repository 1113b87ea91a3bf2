"""How each preset is trained, and which preset suits this machine."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from envs import BENCHMARKS
from pipeline.prompt import PromptFormat

PAPER_GIB = 76  # a card of this size holds a full fine-tune on its own; `footprint.py` has the sum


@dataclass(frozen=True)
class Recipe:
    pretrained: bool  # start from pi0.5 and VGGT-Omega, with AdamW; or from scratch, with Muon
    prompt: PromptFormat
    steps: int
    batch: int  # supervised decisions per step, over all processes; fewer where episodes are shorter than a clip
    per_pass: int | None  # how many of them go through the model at once. The gradients of the passes add up.
    draws: int  # noise samples per decision
    peak_rate: float
    warmup: float  # the share of the steps over which the rate climbs from 0
    cooldown: float  # the share over which it falls back to 0, at the end
    weight_decay: float
    ema: float = 0  # if not 0, the checkpoint holds a moving average of the weights, with this decay
    augment: bool = False
    colour_cues: bool = False  # from scratch: frozen filters that see blobs of colour, and retrieval by likeness

    def rate(self, step: int) -> float:  # steps count from 1
        climbing = step / max(self.warmup * self.steps, 1)
        falling = (self.steps + 1 - step) / max(self.cooldown * self.steps, 1)
        return self.peak_rate * min(climbing, 1, falling)

    def clips(self, length: int, processes: int) -> int:
        """Per step. It is rounded up, so that all processes get as many."""
        return math.ceil(self.batch / (length * processes)) * processes


RECIPES = {
    # Paper: 128 decisions per step. The rest is openpi's pi05_libero recipe, with the state in the prompt.
    "paper": Recipe(
        pretrained=True,
        prompt="state",
        steps=30_000,
        batch=128,
        per_pass=8,
        draws=1,
        peak_rate=5e-5,
        warmup=1 / 3,
        cooldown=0,
        weight_decay=1e-10,
        ema=0.999,
        augment=True,
    ),
    "tiny": Recipe(
        pretrained=False,
        prompt="token",
        steps=2400,
        batch=48,
        per_pass=None,
        draws=4,
        peak_rate=3e-3,
        warmup=0.03,
        cooldown=0.6,
        weight_decay=0.05,
    ),
}
RECIPES["paper/g2"] = replace(RECIPES["paper"], steps=20_000)  # Paper
# These episodes are short, and each holds only one choice, so a batch needs many more of them.
RECIPES["tiny/tabletop"] = replace(RECIPES["tiny"], steps=1300, batch=128, draws=2, peak_rate=2e-3, cooldown=0.5)
RECIPES["tiny/mikasa"] = replace(RECIPES["tiny/tabletop"], steps=4000, colour_cues=True)
RECIPES["tiny/beyond"] = replace(RECIPES["tiny/tabletop"], steps=800, batch=96, colour_cues=True)


def choose_recipe(preset: str, bench: str, tasks: Sequence[str]) -> Recipe:
    beyond = bench == "tabletop" and {task.suite for task in BENCHMARKS[bench].select(tasks)} == {"beyond"}
    return RECIPES.get(f"{preset}/{'beyond' if beyond else bench}", RECIPES[preset])


def choose_preset(asked: str | None, bench: str, lora: bool = False) -> tuple[str, str]:
    """The preset to train, and the reason."""
    if asked:
        return asked, "you asked for it"
    if lora:
        return "paper", "--lora adapts pretrained weights"
    if bench == "tabletop":
        return "tiny", "the built-in world needs no more"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "paper", "this was started by torchrun"
    if not torch.cuda.is_available():
        return "tiny", "there is no CUDA GPU here"
    gib = torch.cuda.get_device_properties(0).total_memory / 2**30
    if gib >= PAPER_GIB:
        return "paper", f"the GPU has {gib:.0f} GiB"
    return "tiny", f"the GPU has {gib:.0f} GiB, and paper needs about {PAPER_GIB} unless you pass --lora"
