"""Spatial tokens: squeeze the frozen geometry features of the current frame into a few tokens that Gemma can read.

    features ── learned queries pool them ── Gaussian q_i ── z_i ─┬─ project ── spatial tokens S
                                                                  └─ decode ─── should match the features

This is a variational bottleneck. The KL loss charges for every bit that z carries, the reconstruction loss pays for
bits about geometry, and the action loss, which also reaches these weights, pays for bits that help to act.

Axes: B batch, R x C the grid of patches, F feature width, N spatial tokens, Z latent width, D Gemma's width.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from backbones.layers import Attention


@dataclass(frozen=True)
class SpatialConfig:
    frames: int = 4  # Paper: K, the head-camera frames that VGGT sees. Ours: those of the last K decisions.
    tokens: int = 256  # Paper: N_s. A square number, since the reconstruction target is a square grid.
    latent: int = 256  # Ours: d_z
    heads: int = 16  # Ours
    recon_weight: float = 0.1  # Ours
    kl_weight: float = 0.001  # Ours


class Posterior(NamedTuple):
    """Paper: a diagonal Gaussian per token, q_i = N(mean_i, diag(exp(log_variance_i)))."""

    mean: Tensor  # (B, N, Z)
    log_variance: Tensor  # (B, N, Z)

    def sample(self, noise: Tensor) -> Tensor:  # noise: (B, N, Z), from N(0, I)
        # Written as mean + std * noise, so that gradients reach the mean and the variance.
        return self.mean + (self.log_variance / 2).exp() * noise

    def kl(self) -> Tensor:
        """Paper: L_KL = 1/(N Z) * sum_i KL(q_i || N(0, I)). For a diagonal Gaussian, that is a sum over channels."""
        return (self.mean**2 + self.log_variance.exp() - 1 - self.log_variance).mean() / 2


def normalise(features: Tensor) -> Tensor:
    # Ours: VGGT's output has no final norm, and its own heads each begin with one. Ours has no learned scale,
    # which the reconstruction loss could otherwise shrink to make its own target easy.
    return F.layer_norm(features, features.shape[-1:])


class SpatialCompressor(nn.Module):
    def __init__(self, config: SpatialConfig, grid: tuple[int, int], feature_width: int, width: int) -> None:
        super().__init__()
        self.config = config
        # Ours: VGGT's positions are relative (RoPE), and pooling ignores order. This table lets a query ask for a
        # place in the picture, and tells it where what it found lies.
        self.position_embedding = nn.Embedding(grid[0] * grid[1], feature_width)
        self.query_embedding = nn.Embedding(config.tokens, feature_width)
        self.pool = Attention(feature_width, config.heads)
        self.norm = nn.LayerNorm(feature_width)
        self.to_posterior = nn.Linear(feature_width, 2 * config.latent)
        self.project = nn.Linear(config.latent, width)  # z -> S
        self.decode = nn.Linear(config.latent, feature_width)  # z -> features, in training only
        # Ours: begin with little noise (std 0.14). At std 1 it would drown the mean before anything is learned.
        nn.init.constant_(self.to_posterior.bias[config.latent :], -4.0)

    def forward(self, features: Tensor) -> Posterior:  # (B, R, C, F)
        """Paper: N learned queries pool the patch features by cross-attention, and each gives one Gaussian."""
        patches = normalise(features).flatten(1, 2) + self.position_embedding.weight  # (B, R * C, F)
        queries = self.query_embedding.weight.repeat(len(features), 1, 1)  # (B, N, F)
        pooled = self.norm(self.pool(queries, patches))
        return Posterior(*self.to_posterior(pooled).float().chunk(2, dim=-1))

    def reconstruction_loss(self, z: Tensor, features: Tensor) -> Tensor:  # (B, N, Z), (B, R, C, F)
        """Paper: L_recon = 1/(N F) * sum_i |decode(z_i) - target_i|^2, with the features averaged down to N targets."""
        side = math.isqrt(self.config.tokens)  # Ours: token i answers for cell i of a side x side grid, row by row
        target = F.adaptive_avg_pool2d(normalise(features).permute(0, 3, 1, 2), side).flatten(2).transpose(1, 2)
        return F.mse_loss(self.decode(z).float(), target.float())
