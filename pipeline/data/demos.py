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
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.episode import Episode
from pipeline.errors import UserError
from pipeline.files import atomic, parse_record

STAMP = {"format": "stvla-demonstration", "version": 1}


def write_episode(path: Path, arrays: dict[str, np.ndarray], **meta: Any) -> None:
    contents: dict[str, Any] = {"meta": json.dumps(STAMP | meta), **arrays}
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, **contents)


def read_episode(path: Path) -> Episode:
    with _opened(path) as file:
        meta = parse_record(str(file["meta"]), path, STAMP)
        readers = {name: partial(_read_frames, path, name) for name in file.files}
        return Episode(
            str(path),
            file["actions"],
            file["states"],
            cameras={name.removeprefix("images/"): readers[name] for name in readers if name.startswith("images/")},
            instructions={0: meta["instruction"]},
            spacing=meta["stride"],
            bench=meta["bench"],
            task=meta["task"],
            depth=readers.get("depth"),
        )


def _read_frames(path: Path, name: str, frames: Sequence[int]) -> np.ndarray:
    with _opened(path) as file:
        return file[name][list(frames)]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with np.load(path) as file:  # numpy refuses pickles by default
            yield file
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise UserError(f"{path} is not a whole demonstration ({error}). Delete it, and collect it again.") from None
