"""Training batches for a policy with history.

One decision needs the 16 before it for its bank, and each of those needs 3 more frames for its geometry window.
Neighbouring decisions share nearly all of that, so we train on clips of T decisions and encode each frame once:

    episode      0 1 2 3 4 5 6 7 8 9 ...             (drawn with a bank of 3, a window of 2 and T = 4)
    supervised               x x x x
    entries            x x x x x x                   no gradient
    head frames      x x x x x x x x                 frozen anyway

The history of each decision is exactly what `STVLA.act` would have built up in a rollout of the same episode.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from memory import EMPTY
from pipeline.demos import Episode
from pipeline.preprocess import Preprocessor
from stvla import Batch

CACHE_BYTES = 2**30  # for resized pictures. All of `tiny`'s fit, so they are decoded only once.


class Clip(NamedTuple):
    episode: Episode
    decisions: Sequence[int]  # those to supervise


class Clips:
    def __init__(self, episodes: Sequence[Episode], preprocessor: Preprocessor, length: int) -> None:
        self.episodes, self.preprocessor, self.length = episodes, preprocessor, length
        # A clip covers min(T, n) of an episode's n decisions, so these odds give every decision the same chance.
        odds = np.array([max(len(episode), length) for episode in episodes])
        self.odds = odds / odds.sum()
        config = preprocessor.config
        pixels = config.cameras * config.siglip.image_size**2 + np.prod(config.vggt.image_size)
        self.pictures = functools.lru_cache(int(CACHE_BYTES / (3 * pixels * odds.mean())) + 1)(self._read_pictures)

    def _read_pictures(self, episode: Episode) -> tuple[Tensor, Tensor]:
        cameras = [episode.images(camera) for camera in self.preprocessor.cameras]
        return self.preprocessor.pictures(list(zip(*cameras, strict=True)))

    def draw(self, rng: np.random.Generator, count: int) -> list[Clip]:
        clips = []
        for index in rng.choice(len(self.episodes), count, p=self.odds):
            episode = self.episodes[index]
            # A clip that runs off the episode's end goes on at its start, where the history is empty again.
            # Otherwise the first and last decisions would fall into T times fewer clips than the middle ones.
            decisions = (rng.integers(len(episode)) + np.arange(min(self.length, len(episode)))) % len(episode)
            clips.append(Clip(episode, decisions.tolist()))
        return clips

    def batch(self, clips: Sequence[Clip]) -> Batch:
        config, stride = self.preprocessor.config, self.preprocessor.stride
        # Slots that are empty for every decision of the batch are left out, as short episodes never fill the bank.
        latest = max(max(clip.decisions) for clip in clips)
        capacity = min(config.memory.capacity, max(latest, 1)) if config.memory else 0
        frames = config.spatial.frames if config.spatial else 0

        # Number each (clip, decision) when it is first needed. That puts the rows in the order that `Batch` asks for.
        supervised = [(c, d) for c, clip in enumerate(clips) for d in clip.decisions]
        rows = {key: index for index, key in enumerate(supervised)}

        def row(c: int, d: int) -> int:
            return rows.setdefault((c, d), len(rows))

        slots = [[row(c, j) if j >= 0 else EMPTY for j in range(d - capacity, d)] for c, d in supervised]
        entries = list(rows)
        windows = [[row(c, max(d - k, 0)) for k in range(frames)] for c, d in entries]  # frame 0 fills an early window

        episodes = [clip.episode for clip in clips]
        images, heads = zip(*map(self.pictures, episodes), strict=True)
        # A chunk is the H actions from the decision on. Past the episode's end, its last action repeats.
        steps = np.arange(config.expert.horizon)
        chunks = [episodes[c].actions.take(d * stride + steps, axis=0, mode="clip") for c, d in supervised]
        states = [episodes[c].states[d] for c, d in supervised]
        return Batch(
            images=torch.stack([images[c][d] for c, d in entries]),
            head=torch.stack([heads[c][d] for c, d in rows]),
            windows=torch.tensor(windows, dtype=torch.long),
            slots=torch.tensor(slots, dtype=torch.long),
            prompt=self.preprocessor.prompt([episodes[c].instruction for c, _ in supervised], np.stack(states)),
            actions=self.preprocessor.encode_actions(np.stack(chunks)),
        )
