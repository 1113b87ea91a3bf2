"""From a robot's pictures and numbers to the model's tensors, and back. Training and rollouts share every line."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipeline.prompt import PAD, PromptFormat, Tokenizer, encode_prompt
from stvla import Config, Prompt


def resize_with_pad(image: np.ndarray, size: int) -> np.ndarray:  # (height, width, 3) uint8 -> (size, size, 3)
    """pi0.5: shrink the picture to fit, with Pillow's bilinear filter, and centre it on black."""
    height, width, _ = image.shape
    ratio = max(height / size, width / size)
    height, width = max(int(height / ratio), 1), max(int(width / ratio), 1)
    canvas = Image.new("RGB", (size, size))
    resized = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
    canvas.paste(resized, ((size - width) // 2, (size - height) // 2))
    return np.asarray(canvas)


def centre_crop(pictures: np.ndarray, shape: tuple[int, int]) -> np.ndarray:  # (B, height, width, ...)
    """The largest part that has these proportions. Ours: VGGT would read black bars as part of the scene."""
    height, width = pictures.shape[1:3]
    scale = min(height / shape[0], width / shape[1])
    top, left = (height - max(round(scale * shape[0]), 1)) // 2, (width - max(round(scale * shape[1]), 1)) // 2
    return pictures[:, top : height - top, left : width - left]


def resize_with_crop(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:  # -> (*size, 3)
    """VGGT: Pillow's bicubic filter. This is torch's copy of it, which is three times as fast."""
    picture = torch.from_numpy(centre_crop(image[None], size).copy()).movedim(-1, 1)
    return F.interpolate(picture, size, mode="bicubic", antialias=True)[0].movedim(0, -1).numpy()


@dataclass(frozen=True)
class Normaliser:
    """pi0.5: each dimension's 1st percentile maps to -1 and its 99th to +1, with no clipping."""

    low: Sequence[float]
    high: Sequence[float]

    @classmethod
    def fit(cls, values: np.ndarray) -> "Normaliser":  # (frames, dimensions)
        quantiles = np.array([np.quantile(column.astype(np.float64), [0, 0.01, 0.99, 1]) for column in values.T])
        least, low, high, most = (quantiles[:, index] for index in range(4))
        # Ours: a dimension that moves only rarely has almost equal percentiles, and would map to the thousands.
        rare = high - low < (most - least) / 20
        low, high = np.where(rare, least, low), np.where(rare, most, high)
        # Ours: a dimension that never moves gets low == high. It then maps to 0, and back to exactly its constant.
        return cls(low.tolist(), np.where(most - least < 1e-5, low, high).tolist())

    def normalise(self, values: np.ndarray) -> np.ndarray:
        span = np.subtract(self.high, self.low)
        return np.where(span > 0, 2 * (values - self.low) / (span + 1e-6) - 1, 0)

    def restore(self, values: np.ndarray) -> np.ndarray:
        span = np.subtract(self.high, self.low)
        return np.where(span > 0, (values + 1) * (span + 1e-6) / 2, 0) + self.low


@dataclass(frozen=True)
class Preprocessor:
    """All the conventions that a set of weights was trained with. A checkpoint stores them."""

    config: Config
    cameras: tuple[str, ...]  # the first is the head camera
    stride: int  # environment steps from one decision to the next
    state: Normaliser
    action: Normaliser
    prompt_format: PromptFormat
    tokenizer: Tokenizer
    delta: tuple[int, ...] = ()  # pi0.5: these action values are learned as offsets from the same values of the state

    def pictures(self, views: Sequence[Sequence[np.ndarray]]) -> tuple[Tensor, Tensor]:
        """B decisions of V pictures each -> SigLIP's (B, V, 3, S, S) and VGGT's (B, 3, height, width), both uint8."""
        images = np.array([[resize_with_pad(view, self.config.siglip.image_size) for view in row] for row in views])
        size = self.config.vggt.image_size if self.config.spatial else (1, 1)  # without VGGT, nothing reads it
        head = np.array([resize_with_crop(row[0], size) for row in views])
        return torch.from_numpy(images).movedim(-1, -3), torch.from_numpy(head).movedim(-1, -3)

    def prompt(self, instructions: Sequence[str], states: np.ndarray) -> Prompt:  # states: (B, P), raw
        states = self.state.normalise(states)
        rows = [
            torch.tensor(encode_prompt(self.tokenizer, self.prompt_format, instruction, state))
            for instruction, state in zip(instructions, states, strict=True)
        ]
        # pi0.5 pads to 200 tokens. Padding is masked and takes no position, so less of it changes only the cost.
        tokens = pad_sequence(rows, batch_first=True, padding_value=PAD)
        valid = torch.arange(tokens.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        # Ours: a joint that only trembled in the data would be in the hundreds, once it is moved by a degree.
        return Prompt(tokens, valid, torch.from_numpy(states).float().clamp(-10, 10))

    def origin(self, states: np.ndarray) -> np.ndarray:  # (B, P) -> (B, 1, the robot's action width)
        """What a chunk's actions count from: the state at its decision in the `delta` dimensions, and else zero."""
        origin = np.zeros((len(states), 1, len(self.action.low)))
        origin[:, 0, list(self.delta)] = states[:, list(self.delta)]
        return origin

    def encode_actions(self, actions: np.ndarray, states: np.ndarray) -> Tensor:  # (B, H, the robot's width), (B, P)
        actions = self.action.normalise(actions - self.origin(states))
        padding = self.config.expert.action_dim - actions.shape[-1]
        return torch.from_numpy(np.pad(actions, ((0, 0), (0, 0), (0, padding)))).float()  # (B, H, A)

    def decode_actions(self, actions: Tensor, states: np.ndarray) -> np.ndarray:  # the inverse
        offsets = self.action.restore(actions[..., : len(self.action.low)].cpu().numpy())
        return (offsets + self.origin(states)).astype(np.float32)
