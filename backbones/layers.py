"""The pieces that every network here shares: attention, rotary positions and RMS normalisation.

Axes: B batch, N query tokens, L key tokens, D width, h heads, d head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def split_heads(x: Tensor, heads: int) -> Tensor:  # (B, N, h * d) -> (B, h, N, d)
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """softmax(q k^T / sqrt(d) + mask) v, with the heads joined again. The project's only attention function.

    q is (B, h, N, d). k and v are (B, h, L, d), or (B, 1, L, d) when all heads share them. Returns (B, N, h * d).
    The mask broadcasts to (B, 1, N, L). It is either boolean (True: may look) or a float that is added to the logits.
    """
    # On a GPU, torch's fused kernel fails for an empty batch, such as the history of clips that need none.
    if len(q) and (q.is_cuda or q.dtype != torch.bfloat16):
        k, v = (x.expand(-1, q.shape[1], -1, -1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)

    # That kernel also leaves a CPU's bfloat16 units idle, so there the equation itself is over twice as fast.
    # One key head at a time, which keeps the (N, L) weights in the cache.
    bias = torch.where(mask, 0, -torch.inf).to(q.dtype) if mask is not None and mask.dtype == torch.bool else mask
    heads = []
    for queries, keys, values in zip(q.chunk(k.shape[1], dim=1), k.unbind(1), v.unbind(1), strict=True):
        logits = (queries * q.shape[3] ** -0.5).flatten(1, 2) @ keys.contiguous().mT  # (B, sharing heads * N, L)
        if bias is not None:
            logits = (logits.unflatten(1, queries.shape[1:3]) + bias).flatten(1, 2)
        heads.append((logits.softmax(dim=-1) @ values.contiguous()).unflatten(1, queries.shape[1:3]).transpose(1, 2))
    return torch.cat(heads, dim=2).flatten(2)


class Attention(nn.Module):
    """Plain multi-head attention: the tokens of `x` ask, and those of `context` answer."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:  # (B, N, D), (B, L, D) -> (B, N, D)
        q = split_heads(self.q_proj(x), self.heads)
        k = split_heads(self.k_proj(context), self.heads)
        v = split_heads(self.v_proj(context), self.heads)
        return self.out_proj(attention(q, k, v))


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int, gelu: str) -> None:
        super().__init__()
        self.gelu = gelu  # "tanh" for the approximation, "none" for the exact form. Weights are tied to theirs.
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x), approximate=self.gelu))


# The cosines and sines of RoPE's angles, in float32. Each broadcasts to (B, h, N, d/2).
Rotation = tuple[Tensor, Tensor]


def rope(x: Tensor, rotation: Rotation) -> Tensor:  # (B, h, N, d) -> (B, h, N, d)
    """Rotary positions: treat channels i and i + d/2 as a point in the plane, and turn it by the token's i-th angle.

    The dot product of a turned query and a turned key then depends only on the difference of their positions.
    """
    cos, sin = rotation
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def rms(x: Tensor) -> Tensor:
    """x / sqrt(mean(x^2) + 1e-6) over the last axis. In float32, since a sum of squares is too coarse in bfloat16."""
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6)
