"""pi0.5's action expert: a second, narrower transformer that turns noise into a chunk of actions by flow matching.

Draw a straight line from a true chunk a, at time t = 0, to Gaussian noise e, at t = 1:

    x_t = t e + (1 - t) a,    which moves at the constant velocity    e - a.

The expert learns to tell that velocity from x_t, t and the observation. To act, start at noise and walk backwards.
It sees the observation only through the `Prefix`: its layer i attends to the keys and values of Gemma's layer i.
Gemma never looks at actions, so it runs once per decision, however many steps the walk takes.

Axes: B batch, H horizon, A action width, N prefix tokens, D the expert's width.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.layers import rms
from backbones.paligemma import GemmaConfig, GemmaLayer, KeysValues, rotation_at


@dataclass(frozen=True)
class ExpertConfig(GemmaConfig):  # the depth and the head size must be Gemma's, as the two share keys and values
    width: int = 1024
    mlp_dim: int = 4096
    action_dim: int = 32  # pi0.5 pads every robot's actions with zeros to this width
    horizon: int = 10  # actions per chunk. No weight depends on it.
    steps: int = 10  # Euler steps from noise to actions
    time_skew: float = 1.5  # pi0.5: training draws t from Beta(1.5, 1)


class Prefix(NamedTuple):
    """The observation, as the expert sees it."""

    cache: list[KeysValues]  # one pair per layer
    valid: Tensor  # (B, N), False for text padding
    length: Tensor  # (B,), the RoPE position of the first action

    def repeat(self, times: int) -> "Prefix":
        """Each row `times` times in a row, so that several noise samples can share one pass through Gemma."""
        cache = [(k.repeat_interleave(times, 0), v.repeat_interleave(times, 0)) for k, v in self.cache]
        return Prefix(cache, self.valid.repeat_interleave(times, 0), self.length.repeat_interleave(times, 0))


def time_embedding(time: Tensor, width: int) -> Tensor:  # (B,) -> (B, D)
    """pi0.5: sines, then cosines, with periods from 0.004 to 4, evenly spaced on a log scale."""
    # In float64, since the shortest period magnifies a rounding error 1,570 times.
    periods = 0.004 * 1000 ** torch.linspace(0, 1, width // 2, dtype=torch.float64, device=time.device)
    angles = 2 * math.pi * time.double()[:, None] / periods
    return torch.cat([angles.sin(), angles.cos()], dim=-1).float()


def draw_time(shape: tuple[int, ...], skew: float, generator: torch.Generator | None) -> Tensor:
    """t ~ Beta(skew, 1), which is U^(1/skew). It favours the noisy end, where only the observation tells the chunk."""
    return 0.001 + 0.999 * torch.rand(shape, generator=generator) ** (1 / skew)


class AdaRMSNorm(nn.Module):
    """How time enters the expert: it sets each norm's scale and shift, and a gate on the branch that follows."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:  # (B, H, D), (B, D)
        scale, shift, gate = self.dense(condition)[:, None].chunk(3, dim=-1)
        return (rms(x) * (1 + scale) + shift).to(x.dtype), gate


class ActionExpert(nn.Module):
    def __init__(self, config: ExpertConfig) -> None:
        super().__init__()
        self.config = config
        self.action_in_proj = nn.Linear(config.action_dim, config.width)
        self.time_mlp_in = nn.Linear(config.width, config.width)
        self.time_mlp_out = nn.Linear(config.width, config.width)
        self.layers = nn.ModuleList(GemmaLayer(config, AdaRMSNorm) for _ in range(config.depth))
        self.norm = AdaRMSNorm(config.width)
        self.action_out_proj = nn.Linear(config.width, config.action_dim)

    def condition(self, time: Tensor) -> Tensor:  # (B,) -> (B, D), what every norm gets
        return F.silu(self.time_mlp_out(F.silu(self.time_mlp_in(time_embedding(time, self.config.width)))))

    def forward(self, prefix: Prefix, noisy: Tensor, time: Tensor) -> Tensor:  # (B, H, A), (B,) -> (B, H, A)
        """The velocity at the point `noisy` and the given time."""
        horizon, condition = noisy.shape[1], self.condition(time)
        positions = prefix.length[:, None] + torch.arange(horizon, device=noisy.device)
        rotation = rotation_at(positions, self.config.head_dim)
        # Paper: action tokens see everything, which is the whole prefix and each other.
        mask = F.pad(prefix.valid, (0, horizon), value=True)[:, None, None]  # (B, 1, 1, N + H)

        x = self.action_in_proj(noisy)  # one token per action
        for layer, keys_values in zip(self.layers, prefix.cache, strict=True):
            x, _ = layer(x, rotation, mask, condition, keys_values)
        return self.action_out_proj(self.norm(x, condition)[0]).float()

    def loss(self, prefix: Prefix, actions: Tensor, noise: Tensor, time: Tensor) -> Tensor:  # -> (B, H, A)
        """The squared error of the predicted velocity, at one point on the line from `actions` to `noise`."""
        t = time[:, None, None]
        velocity = self(prefix, t * noise + (1 - t) * actions, time)
        return (velocity - (noise - actions)) ** 2

    def sample(self, prefix: Prefix, noise: Tensor) -> Tensor:  # (B, H, A) -> (B, H, A)
        # pi0.5: t = 1 is noise and t = 0 is the action, so time runs backwards.
        x, steps = noise, self.config.steps
        for i in range(steps):
            x = x - self(prefix, x, x.new_full((len(x),), 1 - i / steps)) / steps
        return x
