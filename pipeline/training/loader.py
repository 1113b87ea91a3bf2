"""Which clips a step trains on, and worker processes that decode them ahead of time.

A step's clips depend on the seed and the step's number, and on nothing else. So a resumed run sees the same data
with no state to restore, and several processes can each take their share without a word to each other.
"""

import os
import signal
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset

from pipeline.errors import UserError
from pipeline.training.clips import Clip, Clips
from pipeline.training.parallel import World
from pipeline.training.recipes import Recipe
from stvla import Batch

MAX_WORKERS = 8  # per training process


class Pass(NamedTuple):
    """As many of a step's clips as go through the model at once."""

    batch: Batch
    seeds: list[int]  # one per clip
    share: float  # of all the step's supervised decisions, in all processes


class Steps(Dataset):
    def __init__(self, clips: Clips, recipe: Recipe, seed: int, world: World) -> None:
        self.clips, self.seed, self.world = clips, seed, world
        self.count = recipe.clips(clips.length, world.size)
        self.per_pass = max((recipe.per_pass or recipe.batch) // clips.length, 1)

    def __getitem__(self, step: int) -> list[Pass] | UserError:
        drawn = self.clips.draw(np.random.default_rng([self.seed, step]), self.count)
        mine, total = drawn[self.world.rank :: self.world.size], sum(len(clip.decisions) for clip in drawn)

        def load(group: Sequence[Clip]) -> Pass:
            batch = self.clips.batch(group)
            return Pass(batch, [clip.seed for clip in group], len(batch.actions) / total)

        try:
            return [load(mine[first : first + self.per_pass]) for first in range(0, len(mine), self.per_pass)]
        except UserError as error:  # raised in a worker, it would reach the user wrapped in a traceback
            return error

    def load(self, steps: Sequence[int], workers: int = 0) -> Generator[list[Pass], None, None]:
        for passes in DataLoader(
            self, None, sampler=steps, num_workers=workers, collate_fn=_unchanged, worker_init_fn=_start_worker
        ):
            if isinstance(passes, UserError):
                raise passes
            yield passes

    def workers(self) -> int:
        """None, if the pictures are all held in memory. Otherwise this process's share of the cores, less its own."""
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return 0 if self.clips.fits else min(max(cores - 1, 1), MAX_WORKERS)


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(_: int) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # the training process finishes its step and saves, and then ends us
        signal.signal(stop, signal.SIG_IGN)
