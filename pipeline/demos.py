"""Scripted demonstrations on disk: one compressed .npz file per episode, in any tree of folders.

A file holds every action, but pictures and state only at decisions, since rendering is what collecting costs.
Pictures are kept losslessly at the simulator's size, so training sees exactly what a rollout would.

    meta             JSON: format, version, bench, task, instruction, stride
    actions          (steps, A) float32
    states           (decisions, P) float32; decision d is observed just before action d * stride
    images/<camera>  (decisions, height, width, 3) uint8; the first camera is the head camera
    depth            (decisions, height, width) float16, metres from the head camera; optional
"""

import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.files import atomic, parse_record

STAMP = {"format": "stvla-demonstration", "version": 1}


@dataclass(frozen=True, eq=False)
class Episode:
    """The small arrays are in memory. Pictures stay on disk until they are asked for."""

    path: Path
    bench: str
    task: str
    instruction: str
    stride: int
    cameras: tuple[str, ...]
    actions: np.ndarray
    states: np.ndarray
    has_depth: bool

    def __len__(self) -> int:
        return len(self.states)  # in decisions

    def images(self, camera: str) -> np.ndarray:
        with _opened(self.path) as file:
            return file[f"images/{camera}"]

    def depth(self) -> np.ndarray:
        with _opened(self.path) as file:
            return file["depth"]


def write_episode(path: Path, arrays: dict[str, np.ndarray], **meta: Any) -> None:
    contents: dict[str, Any] = {"meta": json.dumps(STAMP | meta), **arrays}
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, **contents)


def read_episode(path: Path) -> Episode:
    with _opened(path) as file:
        meta = parse_record(str(file["meta"]), path, STAMP)
        cameras = tuple(name.removeprefix("images/") for name in file.files if name.startswith("images/"))
        labels = {key: meta[key] for key in ("bench", "task", "instruction", "stride")}
        arrays = {key: file[key] for key in ("actions", "states")}
        episode = Episode(path, cameras=cameras, has_depth="depth" in file.files, **labels, **arrays)
    if not (np.isfinite(episode.actions).all() and np.isfinite(episode.states).all()):
        raise UserError(f"{path} has NaN or infinite actions or states. Delete it, and collect it again.")
    return episode


def read_folders(folders: Sequence[Path]) -> list[Episode]:
    episodes = []
    for folder in folders:
        paths = sorted(folder.rglob("[!.]*.npz"))  # not the hidden "._name" twins that macOS leaves when it copies
        if not paths:
            raise UserError(f"{folder} holds no demonstrations. --data takes folders that collect.py wrote.")
        episodes += [read_episode(path) for path in paths]
    return episodes


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with np.load(path) as file:  # numpy refuses pickles by default
            yield file
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise UserError(f"{path} is not a whole demonstration ({error}). Delete it, and collect it again.") from None
