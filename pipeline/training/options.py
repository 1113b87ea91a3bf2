"""train.py's options, and the mistakes in them that can be refused at once."""

import dataclasses
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pipeline.errors import UserError, at_least
from pipeline.prompt import PromptFormat


@dataclass(frozen=True)
class Options:
    """Train STVLA, and write a checkpoint that eval.py and serve.py take."""

    bench: str | None = None
    """tabletop, libero, libero-mem, mikasa, simpler, g2 or custom. Default: tabletop, or custom with --data."""
    preset: Literal["tiny", "paper"] | None = None
    """Default: paper under torchrun, with --lora, or where the GPU can hold it; tiny elsewhere."""
    tasks: tuple[str, ...] = ()
    """Task or suite names or, for a real robot, instructions. Default: all that the data have."""
    steps: int | None = None
    """Default: the preset's."""
    seed: int = 0
    """Sets the initial weights, the batches and the noise."""
    out: Path | None = None
    """A new or empty folder. Default: runs/BENCH-PRESET-NUMBER."""
    resume: bool = False
    """Go on with the run in --out, from its last save. The other options may be left out."""
    save_every: int = 1000
    """Steps. Ctrl-C and SIGTERM save too."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""

    data: tuple[str, ...] = ()
    """Folders or hub ids: LeRobot, LIBERO HDF5, or collect.py's. Default: the benchmark's official or scripted data."""
    cameras: tuple[str, ...] = ()
    """The data's cameras to use, head camera first. Default: found from the data."""
    state: tuple[str, ...] = ()
    """The columns that make up the state. NAME[0:7] takes a part of one. Default: found from the data."""
    action: tuple[str, ...] = ()
    """Likewise, for the action."""
    delta: tuple[str, ...] | None = None
    """Action values to learn as offsets from the state, as ranges such as 0:7 8:15. Default: 0:14 on g2, else none."""
    stride: int | None = None
    """Steps from one decision to the next. Default: the benchmark's, and a quarter of a second for custom."""

    memory: Literal["paper", "extended"] | None = None
    """extended is ours: it knows order, and outlasts its 16 decisions. Default: paper, or that of --init."""
    no_memory: bool = False
    """Ablation: no bank."""
    no_spatial: bool = False
    """Ablation: no VGGT and no spatial tokens."""
    beta: float | None = None
    """Ablation: the strength of the retrieval bias. Default: 0.5."""
    frames: int | None = None
    """Ablation: the frames in the geometry window. Default: 4."""
    capacity: int | None = None
    """Ablation: the entries in the bank. Default: 16."""

    lora: bool = False
    """Train low-rank adapters and STVLA's own parts only, which is meant to fit a GPU of 24 GB."""
    compile: bool = False
    """For paper, on GPUs: wait for torch.compile, which fuses each layer's small operations."""
    batch: int | None = None
    """Decisions per step, over all GPUs. Default: the preset's."""
    clip: int = 8
    """Decisions per clip. Long clips cost less per decision, and short ones vary more."""
    lr: float | None = None
    """The peak learning rate. Default: the preset's."""
    prompt: PromptFormat | None = None
    """How the robot's state reaches the model. Default: token for tiny, state for paper."""
    init: str | None = None
    """Start from this checkpoint of ours, or released pi0.5 fine-tune, and keep its prompt format."""
    pi05: str | None = None
    """For paper: pi0.5's weights, as a path or hub id. Default: lerobot/pi05_base."""
    vggt: str | None = None
    """For paper: VGGT-Omega's weights. Default: facebook/VGGT-Omega."""
    tokenizer: str | None = None
    """For paper: PaliGemma's tokenizer. Default: google/paligemma-3b-pt-224."""

    def check(self, pretrained: bool) -> None:
        at_least(0, seed=self.seed, beta=self.beta, lr=self.lr)
        at_least(1, steps=self.steps, frames=self.frames, capacity=self.capacity, stride=self.stride)
        at_least(1, clip=self.clip, batch=self.batch, save_every=self.save_every)
        for names, switched_off, reason in [
            (["memory", "beta", "capacity"], self.no_memory, "--no-memory"),
            (["frames", "vggt"], self.no_spatial, "--no-spatial"),
            (["pi05", "vggt", "tokenizer", "lora", "compile"], not pretrained, "the tiny preset"),
            (["pi05"], self.init, "--init"),
        ]:
            for name in names:
                if switched_off and getattr(self, name) is not getattr(Options, name):
                    raise UserError(f"--{name} has no effect with {reason}. Leave it out.")

    def record(self) -> dict[str, Any]:
        """Those that are not at their defaults, as JSON."""
        values = dataclasses.asdict(replace(self, out=None, resume=False))
        return json.loads(
            json.dumps({name: value for name, value in values.items() if value != getattr(Options, name)})
        )

    def continuing(self, recorded: dict[str, Any]) -> "Options":
        """The options of the run that is resumed. Only its length, speed and reporting may change."""
        given = self.record()
        for name in given.keys() - {"steps", "save_every", "wandb", "compile"}:
            if given[name] != recorded.get(name):
                was = recorded.get(name, "its default")
                raise UserError(f"this run has {was} for --{name.replace('_', '-')}. Leave it out, or start a new run.")
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in (recorded | given).items()
        }
        return replace(self, **values)
