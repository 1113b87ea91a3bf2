"""The VGGT-Omega aggregator: a few frames in, and features that know the scene's 3D shape out. STVLA keeps it frozen.

It has two stages. A DINOv3 encoder reads each frame alone, so a frame is encoded once and reused as the window
slides. Then layers alternate between attention within a frame and attention across all frames, which is where depth
is worked out from parallax. The camera and depth heads are not needed, and so are not here.

Axes: B batch, K frames, R x C the grid of patches, P = R * C, N tokens of a frame, D width, d head size.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.layers import MLP, Rotation, attention, rope, split_heads

IMAGENET = [(0.485, 0.229), (0.456, 0.224), (0.406, 0.225)]  # the mean and std of red, green and blue


@dataclass(frozen=True)
class VGGTConfig:  # the defaults are VGGT-Omega 1B
    image_size: tuple[int, int] = (512, 512)  # height, width. The network takes any size; the policy keeps to one.
    patch_size: int = 16
    width: int = 1024
    heads: int = 16
    mlp_dim: int = 4096
    encoder_depth: int = 24
    encoder_storage_tokens: int = 4
    depth: int = 24
    num_register_tokens: int = 16
    register_attention_layers: tuple[int, ...] = (2, 6, 9, 14, 20)  # in these, frames talk through special tokens only

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.patch_size, self.image_size[1] // self.patch_size


class GridRope(nn.Module):
    """RoPE in two dimensions: half of the angles follow a patch's row, and half its column."""

    periods: Tensor

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        # A buffer, as the released periods may be rounded, and the weights were trained with those.
        self.register_buffer("periods", 100 ** (torch.arange(head_dim // 4) / (head_dim // 4)))

    def forward(self, rows: int, columns: int, special: int) -> Rotation:  # 2 x (special + P, d/2)
        # Patch centres, scaled so that the longer side runs from -1 to 1.
        y, x = (
            2 * (torch.arange(n, device=self.periods.device) + 0.5) / max(rows, columns) - 1 for n in (rows, columns)
        )
        angles = (2 * math.pi * torch.cartesian_prod(y, x)[:, :, None] / self.periods).flatten(1)
        angles = F.pad(angles, (0, 0, special, 0))  # the special tokens come first, and are nowhere: angle 0
        return angles.cos(), angles.sin()


class Block(nn.Module):
    """All 72 blocks have this form: a pre-norm transformer layer with a learned scale on each branch."""

    def __init__(self, config: VGGTConfig, qk_norm: bool) -> None:
        super().__init__()
        width, head_dim = config.width, config.width // config.heads
        self.heads = config.heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = (nn.LayerNorm(head_dim) if qk_norm else nn.Identity() for _ in range(2))
        self.mlp = MLP(width, config.mlp_dim, gelu="none")
        self.ls1, self.ls2 = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, rotation: Rotation | None = None, keep: int | None = None) -> Tensor:
        """(B, N, D) -> (B, N, D), or only the first `keep` tokens of that. The others are then just keys and values."""
        q, k, v = (split_heads(part, self.heads) for part in self.qkv(self.norm1(x)).chunk(3, dim=-1))
        q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rope(q, rotation), rope(k, rotation)
        x = x[:, :keep] + self.ls1 * self.proj(attention(q[:, :, :keep], k, v))
        return x + self.ls2 * self.mlp(self.norm2(x))


def special_tokens(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


class FrameEncoder(nn.Module):
    """DINOv3: a vision transformer with RoPE, and a few extra tokens that serve as scratch space."""

    def __init__(self, config: VGGTConfig) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, config.width, config.patch_size, stride=config.patch_size)
        self.cls_token = special_tokens(1, 1, config.width)
        self.storage_tokens = special_tokens(1, config.encoder_storage_tokens, config.width)
        self.rope_embed = GridRope(config.width // config.heads)
        self.blocks = nn.ModuleList(Block(config, qk_norm=False) for _ in range(config.encoder_depth))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, images: Tensor) -> Tensor:  # (B, 3, height, width) in [0, 1] -> (B, R, C, D)
        channels = [(images[:, i] - mean) / std for i, (mean, std) in enumerate(IMAGENET)]
        patches = self.proj(torch.stack(channels, dim=1))
        batch, _, rows, columns = patches.shape
        special = torch.cat([self.cls_token, self.storage_tokens], dim=1).expand(batch, -1, -1)
        x = torch.cat([special, patches.flatten(2).transpose(1, 2)], dim=1)
        rotation = self.rope_embed(rows, columns, special.shape[1])
        for block in self.blocks:
            x = block(x, rotation)
        return self.norm(x[:, special.shape[1] :]).unflatten(1, (rows, columns))


class VGGT(nn.Module):
    def __init__(self, config: VGGTConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = FrameEncoder(config)
        # Each frame gets a camera token and some registers. There are two sets: one for the first frame, and one
        # for all others. Nothing else tells frames apart, so the network cannot know the order of the others.
        self.camera_token = special_tokens(1, 2, 1, config.width)
        self.register_token = special_tokens(1, 2, config.num_register_tokens, config.width)
        self.rope_embed = GridRope(config.width // config.heads)
        self.frame_blocks = nn.ModuleList(Block(config, qk_norm=True) for _ in range(config.depth))
        self.inter_frame_blocks = nn.ModuleList(Block(config, qk_norm=True) for _ in range(config.depth))

    def aggregate(self, window: Tensor, first_only: bool = False) -> Tensor:
        """Frames from `self.encoder`, (B, K, R, C, D) -> all their tokens, (B, K or 1, N, 2D), the special first."""
        batch, frames, rows, columns, _ = window.shape
        which_set = torch.arange(frames, device=window.device).clamp_max(1)  # 0, 1, 1, ...
        tokens = torch.cat([self.camera_token, self.register_token], dim=2)[:, which_set]
        special = tokens.shape[2]
        x = torch.cat([tokens.expand(batch, -1, -1, -1), window.flatten(2, 3)], dim=2)  # (B, K, N, D)
        rotation = self.rope_embed(rows, columns, special)
        for layer, (within, across) in enumerate(zip(self.frame_blocks, self.inter_frame_blocks, strict=True)):
            alone = within(x.flatten(0, 1), rotation).unflatten(0, (batch, frames))
            # The first n tokens of every frame form one sequence. No RoPE: a pixel means another place in each view.
            n = special if layer in self.config.register_attention_layers else x.shape[2]
            kept = 1 if first_only and across is self.inter_frame_blocks[-1] else frames  # nothing reads the others
            together = across(alone[:, :, :n].flatten(1, 2), keep=kept * n).unflatten(1, (kept, n))
            x = torch.cat([together, alone[:, :kept, n:]], dim=2)
        return torch.cat([alone[:, :kept], x], dim=-1)  # both halves of the last layer, with no final norm

    def forward(self, window: Tensor) -> Tensor:  # (B, K, R, C, D) -> (B, R, C, 2D)
        """The patch features of the window's first frame, which is the reference view."""
        rows, columns = window.shape[2:4]
        return self.aggregate(window, first_only=True)[:, 0, -rows * columns :].unflatten(1, (rows, columns))
