"""What every reader returns. An episode's numbers are in memory, and its pictures stay on disk until asked for."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.errors import UserError

Frames = Callable[[Sequence[int]], np.ndarray]  # frame numbers, ascending -> (frames, height, width, 3) uint8 RGB


@dataclass(frozen=True, eq=False)
class Episode:
    """Frame f was observed just before action f * spacing."""

    name: str  # where it is, for messages
    actions: np.ndarray  # (steps, A) float32
    states: np.ndarray  # (frames, P) float32
    cameras: Mapping[str, Frames]  # the first is the head camera
    instructions: Mapping[int, str]  # each holds from its frame on. Most episodes have just one, at frame 0.
    spacing: int = 1  # more than 1 in scripted demonstrations, which have a frame only at each decision
    fps: float | None = None  # steps per second, where the data say so
    bench: str | None = None  # likewise
    task: str | None = None  # likewise
    depth: Frames | None = None  # metres from the head camera, (frames, height, width)

    def instruction(self, frame: int) -> str:
        return self.instructions[max(start for start in self.instructions if start <= frame)]

    def decisions(self, stride: int, phase: int = 0) -> np.ndarray:
        """The frames at which a policy decides. A `phase` below the stride brings them forward by so many steps.

        Ours: frame 0 is always the first, as it may hold the only view of a cue.
        """
        return np.arange(-(phase // self.spacing), len(self.states), stride // self.spacing).clip(0)

    def chunks(self, frames: np.ndarray, horizon: int) -> np.ndarray:  # -> (frames, H, A)
        """The H actions from each of these frames on. Past the episode's end, its last action repeats."""
        return self.actions.take(frames[:, None] * self.spacing + np.arange(horizon), axis=0, mode="clip")

    def fingerprint(self) -> str:
        """Names the episode by its contents, so that it is known again after its files have moved."""
        return hashlib.sha256(self.actions.tobytes() + self.states.tobytes()).hexdigest()[:16]


def unreadable(path: Path, error: object) -> UserError:
    """The message for a data file that did not open."""
    if not path.exists():
        return UserError(f"{path} is missing. Download or copy the data set again.")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return UserError(f"{path} is a Git LFS pointer, and not the data. Run git lfs pull in its repository.")
    return UserError(f"{path} is damaged or cut off ({error}). Download or copy it again.")


def visible(folder: Path, pattern: str) -> list[Path]:
    """The files that match, at any depth, without hidden ones such as the "._name" twins that macOS leaves."""
    paths = (path for path in folder.rglob(pattern) if not any(p[0] == "." for p in path.parts[len(folder.parts) :]))
    return sorted(paths, key=str)
