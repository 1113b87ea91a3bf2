"""A run's folder, kept so that no work is lost and none is overwritten.

run.json             the options that it was started with, and a hash of its data
metrics.jsonl        one line per step
resume.safetensors   the trained weights, their moving average and the optimiser's state, at the last save
...and the checkpoint (see pipeline/checkpoint.py), which is what acting needs.

Each file is replaced whole or not at all, and resume.safetensors depends on no other. So a kill at any moment, or a
full disk, costs only the steps since the last save.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import safe_open
from torch import Tensor

from pipeline.errors import UserError
from pipeline.files import atomic, parse_record, write_json
from pipeline.pretrained import read_tensors, write_tensors
from pipeline.training.parallel import World

STAMP = {"format": "stvla-run", "version": 1}
STATE_STAMP = {"format": "stvla-resume", "version": 1}


def new_folder(name: str) -> Path:
    """The first free runs/NAME-NUMBER. Creating it is what claims it, so two runs never get the same one."""
    for number in itertools.count(1):
        folder = Path("runs") / f"{name}-{number}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def check_free(folder: Path) -> None:
    if folder.exists() and any(path.name[0] != "." for path in folder.iterdir()):
        raise UserError(f"{folder} is not empty, and a run is never overwritten. Pass --resume, or another --out.")


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    if not path.exists():
        raise UserError(f"{folder} has no run.json, so there is nothing to resume. Check --out, or leave out --resume.")
    return parse_record(path.read_bytes(), path, STAMP)


def write_record(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / "run.json", record | STAMP)


@contextlib.contextmanager
def claimed(folder: Path, resume: bool, world: World) -> Iterator[None]:
    """Be the only one who writes to the folder. The system releases the lock, however this process ends."""
    if world.rank > 0:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another process is training in {folder}. Stop it, or pass another --out.") from None
    with lock:
        if not resume:
            check_free(folder)
        for leftover in folder.glob(".*.partial"):  # of a save that was killed
            leftover.unlink()
        yield


def save_state(folder: Path, tensors: dict[str, Tensor], **record: Any) -> None:
    write_tensors(folder / "resume.safetensors", tensors, {"record": json.dumps(STATE_STAMP | record)})


def load_state(folder: Path, run_id: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What `save_state` was given, or nothing if the run was stopped before its first save."""
    path = folder / "resume.safetensors"
    if not path.exists():
        if (folder / "model.safetensors").exists():
            raise UserError(f"{path} is gone. To train on from the checkpoint, start a new run with --init {folder}.")
        return {}, {"step": 0}
    tensors = dict(read_tensors(path))
    with safe_open(path, "pt") as file:
        record = parse_record((file.metadata() or {}).get("record", "{}"), path, STATE_STAMP)
    if record["id"] != run_id:
        raise UserError(f"{path} belongs to another run than the run.json beside it. Put the right file back.")
    return tensors, record


def metrics_until(folder: Path, step: int) -> list[dict[str, float]]:
    """Cut metrics.jsonl back to the last save, since the steps after it will be run again."""
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)[:step] if path.exists() else []
    try:
        metrics = [json.loads(line) for line in lines]
    except ValueError as error:
        raise UserError(f"{path} has a damaged line ({error}). Remove that line.") from None
    with atomic(path) as temporary:
        temporary.write_bytes(b"".join(lines))
    return metrics


@contextlib.contextmanager
def reporting(project: str | None, folder: Path, record: dict[str, Any]) -> Iterator[Callable[[dict], object]]:
    """Yields what to call with each line of metrics."""
    if project is None:
        yield lambda line: None
        return
    import wandb

    try:
        session = wandb.init(project=project, id=record["id"], resume="allow", dir=folder, config=record["options"])
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases: {error}. Run wandb login or set WANDB_MODE=offline, then --resume."
        ) from None
    with session:
        yield lambda line: session.log(line, step=line["step"])
