"""What a policy does with its memory, as a video: the cameras, the bank, and how much attention each entry got.

Attention shows where the policy looked, and not whether that mattered. notebooks/3_memory.ipynb tests the latter.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from backbones.layers import attention, split_heads
from memory import RetrievalLayer
from pipeline.checkpoint import Checkpoint
from pipeline.data.video import write_video
from pipeline.errors import UserError
from pipeline.policy import Observation, Policy

CAMERA, THUMBNAIL, BAR, LINE = 256, 64, 34, 26  # pixels
INK, FAINT, ACCENT = "#24292f", "#eaeef2", "#e8710a"
OUTCOMES = {"success": "#1a7f37", "failure": "#cf222e"}
DECISIONS_PER_SECOND = 2


class Decision(NamedTuple):
    instruction: str
    cameras: list[Image.Image]
    attention: dict[int, float]  # for each earlier decision that was in the bank, its share


def attention_by_entry(layer: RetrievalLayer, x: Tensor, keys: Tensor, bias: Tensor) -> Tensor:  # -> (B, N, heads, M)
    """Attention averages values. If each key's value is a one-hot vector of its entry, the average is the shares."""
    q, k = split_heads(layer.q_proj(layer.query_norm(x)), layer.heads), split_heads(keys, layer.heads)
    entry = torch.eye(keys.shape[1] // x.shape[1]).repeat_interleave(x.shape[1], dim=0).to(q)  # (M * N, M)
    return attention(q, k, entry.expand(*k.shape[:2], -1, -1), bias.to(q.dtype)).unflatten(2, (layer.heads, -1))


class Explaining(Policy):
    """A policy that keeps a record of each row's episode. It acts just as `Policy` does."""

    def __init__(self, checkpoint: Checkpoint, device: str | None = None, compile: bool = False) -> None:
        if compile:
            raise UserError("--explain looks inside the model, which --compile hides. Leave one out.")
        super().__init__(checkpoint, device)
        self.records: dict[Hashable, list[Decision]] = {}
        self.shares: list[Tensor] = []  # of the latest call: (B, N, heads, M) for each retrieval layer

    def reset(self, row: Hashable | None = None, seed: int = 0) -> None:
        super().reset(row, seed)
        self.records |= {key: [] for key in (self.rows if row is None else [row])}

    def note(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        x, keys, _, bias = inputs
        self.shares.append(attention_by_entry(layer, x, keys, bias).float())

    def act_batch(self, observations: Mapping[Any, Observation]) -> dict[Any, np.ndarray]:
        banks = {row: state.bank for row, (state, _) in self.rows.items() if row in observations}
        layers = [layer for layer in self.model.modules() if isinstance(layer, RetrievalLayer)]
        self.shares, hooks = [], [layer.register_forward_pre_hook(self.note) for layer in layers]
        try:
            chunks = super().act_batch(observations)
        finally:
            for hook in hooks:
                hook.remove()

        for index, (row, seen) in enumerate(observations.items()):
            shares: dict[int, float] = {}
            if layers and row in banks:
                mean, (entries, valid) = torch.stack(self.shares)[:, index].mean(dim=(0, 1, 2)), banks[row]
                shares = dict(zip(entries.decisions[valid].tolist(), mean[valid[0]].tolist(), strict=True))
            self.records[row].append(Decision(seen["instruction"], self.cameras(seen), shares))
        return chunks

    def cameras(self, observation: Observation) -> list[Image.Image]:
        pictures = (Image.fromarray(np.asarray(observation["images"][name])) for name in self.preprocessor.cameras)
        return [ImageOps.pad(picture, (CAMERA, CAMERA)) for picture in pictures]

    def film(self, row: Hashable, path: Path, ending: tuple[Observation, str] | None = None) -> None:
        """A frame per decision so far. The `ending` is the last observation, and "success" or "failure"."""
        record, memory = self.records[row], self.model.config.memory
        slots = min(memory.capacity, max(len(record) - 1, 1)) if memory else 0
        frames = [draw(record, now, slots) for now in range(len(record))]
        if ending:
            last = draw([*record[:-1], record[-1]._replace(cameras=self.cameras(ending[0]))], len(record) - 1, slots)
            pen = ImageDraw.Draw(last)
            pen.rectangle((0, 0, last.width, LINE), OUTCOMES[ending[1]])
            pen.text((last.width / 2, LINE / 2), ending[1], "white", ImageFont.load_default(17), anchor="mm")
            frames += [last] * DECISIONS_PER_SECOND
        write_video(map(np.asarray, frames), Fraction(DECISIONS_PER_SECOND), path)


def draw(record: Sequence[Decision], now: int, slots: int) -> Image.Image:
    instruction, cameras, shares = record[now]
    width = CAMERA * max(len(cameras), 2)
    columns, top, cell = width // THUMBNAIL, CAMERA + 2 * LINE, THUMBNAIL + BAR + 4
    board = Image.new("RGB", (width, top + math.ceil(slots / columns) * cell), "white")
    pen, large, small = ImageDraw.Draw(board), ImageFont.load_default(16), ImageFont.load_default(12)
    pen.text((4, LINE / 2), f"decision {now}: {instruction}", INK, large, anchor="lm")
    for index, picture in enumerate(cameras):
        board.paste(picture, (CAMERA * index, LINE))
    title = "the bank, by decision, and each entry's share of the attention" if slots else "this policy has no bank"
    pen.text((4, top - LINE / 2), title, INK, large, anchor="lm")

    held = list(shares.items())
    for slot in range(slots):
        x, y = THUMBNAIL * (slot % columns) + 1, top + cell * (slot // columns)
        right, bottom = x + THUMBNAIL - 3, y + THUMBNAIL + BAR
        pen.rectangle((x, y, right, bottom), FAINT)
        if slot < len(held):
            decision, share = held[slot]
            board.paste(record[decision].cameras[0].resize((THUMBNAIL - 2, THUMBNAIL - 2)), (x, y))
            pen.text((x + 3, y + 1), str(decision), "white", small, stroke_width=2, stroke_fill=INK)
            pen.rectangle((x, bottom - BAR * share / max(shares.values()), right, bottom), ACCENT)
            pen.text(((x + right) / 2, bottom - BAR / 2), f"{share:.0%}", INK, large, anchor="mm")
    return board
