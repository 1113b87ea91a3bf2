"""How each preset is trained, and which preset suits this machine."""

import os
from dataclasses import dataclass, replace

import torch

from pipeline.prompt import PromptFormat

# An estimate: 3.4 billion float32 weights with gradients and AdamW's two moments take 51 GiB. VGGT, the bfloat16
# copies and the activations of one clip take about 45 more.
PAPER_GIB = 100


@dataclass(frozen=True)
class Recipe:
    pretrained: bool  # start from pi0.5 and VGGT-Omega, with AdamW; or from scratch, with Muon
    prompt: PromptFormat
    steps: int
    clips: int  # per pass through the model
    passes: int  # per step; their gradients are averaged
    draws: int  # noise samples per decision
    peak_rate: float
    warmup: float  # the share of the steps over which the rate climbs from 0
    cooldown: float  # the share over which it falls back to 0, at the end
    weight_decay: float

    def rate(self, step: int) -> float:  # steps count from 1
        climbing = step / max(self.warmup * self.steps, 1)
        falling = (self.steps + 1 - step) / max(self.cooldown * self.steps, 1)
        return self.peak_rate * min(climbing, 1, falling)


RECIPES = {
    # Paper: 128 decisions per step. The rest is openpi's pi05_libero recipe, with the state in the prompt.
    "paper": Recipe(
        pretrained=True,
        prompt="state",
        steps=30_000,
        clips=1,
        passes=16,
        draws=1,
        peak_rate=5e-5,
        warmup=1 / 3,
        cooldown=0,
        weight_decay=1e-10,
    ),
    "tiny": Recipe(
        pretrained=False,
        prompt="token",
        steps=2400,
        clips=6,
        passes=1,
        draws=4,
        peak_rate=3e-3,
        warmup=0.03,
        cooldown=0.6,
        weight_decay=0.05,
    ),
}
# Episodes of the built-in world are short, and each holds only one choice, so a batch needs many more of them.
RECIPES["tiny/tabletop"] = replace(RECIPES["tiny"], steps=1300, clips=16, draws=2, peak_rate=2e-3, cooldown=0.5)


def choose_preset(asked: str | None, bench: str) -> tuple[str, str]:
    """The preset to train, and the reason."""
    if asked:
        return asked, "you asked for it"
    if bench == "tabletop":
        return "tiny", "the built-in world needs no more"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "paper", "this was started by torchrun"
    if not torch.cuda.is_available():
        return "tiny", "there is no CUDA GPU here"
    gib = torch.cuda.get_device_properties(0).total_memory / 2**30
    return "paper" if gib >= PAPER_GIB else "tiny", f"the GPU has {gib:.0f} GiB, and paper needs about {PAPER_GIB}"
