"""Training batches for a policy with history.

One decision needs the 16 before it for its bank, and each of those needs 3 more frames for its geometry window.
Neighbouring decisions share nearly all of that, so we train on clips of T decisions and encode each frame once:

    episode      0 1 2 3 4 5 6 7 8 9 ...             (drawn with a bank of 3, a window of 2 and T = 4)
    supervised               x x x x
    entries            x x x x x x                   no gradient
    head frames      x x x x x x x x                 frozen anyway

The history of each decision is exactly what `STVLA.act` would have built up in a rollout of the same episode.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from memory import EMPTY
from pipeline.data.episode import Episode
from pipeline.preprocess import Preprocessor
from stvla import Batch

HELD_BYTES = 2**30  # if all the resized pictures fit in this, as `tiny`'s often do, each is decoded only once


class Clip(NamedTuple):
    episode: Episode
    decisions: Sequence[int]  # those to supervise
    phase: int = 0  # see `Episode.decisions`
    seed: int = 0  # for its noise and its augmentation, which thus do not depend on what else is in the batch


def window(decision: int, frames: int) -> list[int]:
    """The decisions whose head frames VGGT sees, newest first. An episode's first frame fills an early window."""
    return [max(decision - age, 0) for age in range(frames)]


class Clips:
    def __init__(self, episodes: Sequence[Episode], preprocessor: Preprocessor, length: int) -> None:
        self.episodes, self.preprocessor, self.length = episodes, preprocessor, length
        # A clip covers min(T, n) of an episode's n decisions, so these odds give every decision the same chance.
        odds = np.array([max(len(episode.decisions(preprocessor.stride)), length) for episode in episodes])
        self.odds = odds / odds.sum()
        config = preprocessor.config
        pixels = config.cameras * config.siglip.image_size**2 + math.prod(config.vggt.image_size)
        self.fits = 3 * pixels * sum(len(episode.states) for episode in episodes) <= HELD_BYTES
        self.held: dict[Episode, tuple[Tensor, Tensor]] = {}

    def pictures(self, episode: Episode, frames: Sequence[int]) -> tuple[Tensor, Tensor]:
        """These frames, in ascending order, at SigLIP's size (frames, V, 3, S, S) and at VGGT's."""

        def decode(frames: Sequence[int]) -> tuple[Tensor, Tensor]:
            cameras = [episode.cameras[name](frames) for name in self.preprocessor.cameras]
            return self.preprocessor.pictures(list(zip(*cameras, strict=True)))

        if not self.fits:
            return decode(frames)
        if episode not in self.held:
            self.held[episode] = decode(range(len(episode.states)))
        images, head = self.held[episode]
        return images[list(frames)], head[list(frames)]

    def draw(self, rng: np.random.Generator, count: int) -> list[Clip]:
        clips, stride = [], self.preprocessor.stride
        for index in rng.choice(len(self.episodes), count, p=self.odds):
            episode, phase = self.episodes[index], int(rng.integers(stride))
            total = len(episode.decisions(stride, phase))
            # A clip that runs off the episode's end goes on at its start, where the history is empty again.
            # Otherwise the first and last decisions would fall into T times fewer clips than the middle ones.
            decisions = (rng.integers(total) + np.arange(min(self.length, total))) % total
            clips.append(Clip(episode, decisions.tolist(), phase, seed=int(rng.integers(2**63))))
        return clips

    def batch(self, clips: Sequence[Clip]) -> Batch:
        pre, config = self.preprocessor, self.preprocessor.config
        # Slots that are empty for every decision of the batch are left out, as short episodes never fill the bank.
        latest = max(max(clip.decisions) for clip in clips)
        capacity = min(config.memory.capacity, max(latest, 1)) if config.memory else 0
        if config.memory and config.memory.extended:  # any earlier decision may still be in that bank
            capacity = max(latest, 1)
        frames = config.spatial.frames if config.spatial else 0

        # Number each (clip, decision) when it is first needed. That puts the rows in the order that `Batch` asks for.
        supervised = [(c, d) for c, clip in enumerate(clips) for d in clip.decisions]
        rows = {key: index for index, key in enumerate(supervised)}

        def row(c: int, d: int) -> int:
            return rows.setdefault((c, d), len(rows))

        slots = [[row(c, j) if j >= 0 else EMPTY for j in range(d - capacity, d)] for c, d in supervised]
        entries = list(rows)
        windows = [[row(c, j) for j in window(d, frames)] for c, d in entries]

        images, head, instructions, states, chunks = {}, {}, [], [], []
        for c, (episode, decisions, phase, _) in enumerate(clips):
            frame_of = episode.decisions(pre.stride, phase)
            needed = sorted(d for clip, d in rows if clip == c)
            for d, *pictures in zip(needed, *self.pictures(episode, frame_of[needed].tolist()), strict=True):
                images[c, d], head[c, d] = pictures
            now = frame_of[list(decisions)]
            instructions += [episode.instruction(frame) for frame in now]
            states.append(episode.states[now])
            chunks.append(episode.chunks(now, config.expert.horizon))
        return Batch(
            images=torch.stack([images[key] for key in entries]),
            head=torch.stack([head[key] for key in rows]),
            windows=torch.tensor(windows, dtype=torch.long),
            slots=torch.tensor(slots, dtype=torch.long),
            prompt=pre.prompt(instructions, np.concatenate(states)),
            actions=pre.encode_actions(np.concatenate(chunks), np.concatenate(states)),
            clips=torch.tensor([c for c, _ in rows]),
            decisions=torch.tensor([d for _, d in entries]),
        )
