"""PaliGemma, the vision-language half of pi0.5: SigLIP turns images into tokens, and Gemma reads all the tokens.

Parameters keep the last parts of their released names, so loading only has to rename prefixes.
Axes: B batch, S image side, N tokens, L keys, D width, h heads, d head size.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.layers import MLP, Attention, Rotation, attention, rms, rope, split_heads

# ------------------------------------------------------------------------------------------------------------ SigLIP


@dataclass(frozen=True)
class SigLIPConfig:  # the defaults are So400m/14
    image_size: int = 224
    patch_size: int = 14
    width: int = 1152
    depth: int = 27
    heads: int = 16
    mlp_dim: int = 4304

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2


class SigLIPLayer(nn.Module):
    def __init__(self, config: SigLIPConfig) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(config.width, eps=1e-6)
        self.self_attn = Attention(config.width, config.heads)
        self.layer_norm2 = nn.LayerNorm(config.width, eps=1e-6)
        self.mlp = MLP(config.width, config.mlp_dim, gelu="tanh")

    def forward(self, x: Tensor) -> Tensor:
        y = self.layer_norm1(x)
        x = x + self.self_attn(y, y)
        return x + self.mlp(self.layer_norm2(x))


class SigLIP(nn.Module):
    """A plain vision transformer: one token per patch, with no class token and no pooling."""

    def __init__(self, config: SigLIPConfig) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, config.width, config.patch_size, stride=config.patch_size)
        self.position_embedding = nn.Embedding(config.patches, config.width)
        self.layers = nn.Sequential(*(SigLIPLayer(config) for _ in range(config.depth)))
        self.post_layernorm = nn.LayerNorm(config.width, eps=1e-6)

    def forward(self, images: Tensor) -> Tensor:  # (B, 3, S, S) in [-1, 1] -> (B, N, D), row by row
        x = self.patch_embedding(images).flatten(2).transpose(1, 2)
        return self.post_layernorm(self.layers(x + self.position_embedding.weight))


# ------------------------------------------------------------------------------------------------------------- Gemma

KeysValues = tuple[Tensor, Tensor]  # (B, 1, N, d) each: all query heads share one key head and one value head


@dataclass(frozen=True)
class GemmaConfig:  # the defaults are Gemma 2B
    width: int = 2048
    depth: int = 18
    heads: int = 8
    head_dim: int = 256
    mlp_dim: int = 16384


def rotation_at(positions: Tensor, head_dim: int) -> Rotation:  # (B, N) -> 2 x (B, 1, N, d/2)
    """Gemma's RoPE angles: position * 10000^(-2i/d). Never a stored buffer, which a cast to bfloat16 would round."""
    frequencies = 10000 ** (-torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, None, :, None] * frequencies
    return angles.cos(), angles.sin()


class RMSNorm(nn.Module):
    """Returns the normalised tokens and a gate for the branch that follows. Only the action expert's gate is not 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, condition: Tensor | None = None) -> tuple[Tensor, float]:
        return (rms(x) * (1 + self.weight)).to(x.dtype), 1.0  # Gemma stores the scale as an offset from 1


class GemmaLayer(nn.Module):
    """One layer of either stream of pi0.5. The action expert is this layer too, narrower and with another norm."""

    def __init__(self, config: GemmaConfig, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.heads = config.heads
        self.input_layernorm = norm(config.width)
        self.q_proj = nn.Linear(config.width, config.heads * config.head_dim, bias=False)
        self.k_proj = nn.Linear(config.width, config.head_dim, bias=False)
        self.v_proj = nn.Linear(config.width, config.head_dim, bias=False)
        self.o_proj = nn.Linear(config.heads * config.head_dim, config.width, bias=False)
        self.post_attention_layernorm = norm(config.width)
        self.gate_proj = nn.Linear(config.width, config.mlp_dim, bias=False)
        self.up_proj = nn.Linear(config.width, config.mlp_dim, bias=False)
        self.down_proj = nn.Linear(config.mlp_dim, config.width, bias=False)

    def keys_values(self, y: Tensor, rotation: Rotation) -> KeysValues:  # y: (B, N, D), already normalised
        return rope(self.k_proj(y)[:, None], rotation), self.v_proj(y)[:, None]

    def forward(
        self,
        x: Tensor,  # (B, N, D)
        rotation: Rotation,
        mask: Tensor,  # broadcasts to (B, 1, N, L)
        condition: Tensor | None = None,  # the expert's flow time, for its norms
        prefix: KeysValues | None = None,  # what the expert reads besides itself: Gemma's keys and values at this depth
    ) -> tuple[Tensor, KeysValues]:
        y, gate = self.input_layernorm(x, condition)
        q = rope(split_heads(self.q_proj(y), self.heads), rotation)
        k, v = self.keys_values(y, rotation)
        if prefix is not None:
            k, v = torch.cat([prefix[0], k], dim=2), torch.cat([prefix[1], v], dim=2)
        x = x + gate * self.o_proj(attention(q, k, v, mask))

        y, gate = self.post_attention_layernorm(x, condition)
        x = x + gate * self.down_proj(F.gelu(self.gate_proj(y), approximate="tanh") * self.up_proj(y))
        return x, (k, v)


class Gemma(nn.Module):
    """The language model, used as an encoder. pi0.5 never reads its output, only each layer's keys and values."""

    def __init__(self, config: GemmaConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(vocab_size, config.width)
        nn.init.normal_(self.embed_tokens.weight, std=config.width**-0.5)
        self.layers = nn.ModuleList(GemmaLayer(config, RMSNorm) for _ in range(config.depth))
        self.norm = RMSNorm(config.width)

    def embed(self, tokens: Tensor) -> Tensor:  # (B, N) -> (B, N, D)
        return self.embed_tokens(tokens) * self.config.width**0.5  # pi0.5: text is scaled; image tokens are not

    def forward(
        self, x: Tensor, positions: Tensor, mask: Tensor, with_output: bool = False
    ) -> tuple[list[KeysValues], Tensor | None]:
        """x (B, N, D), positions (B, N), mask (B, 1, N, N) -> each layer's keys and values, and the output if asked."""
        rotation = rotation_at(positions, self.config.head_dim)
        cache = []
        for layer in self.layers if with_output else self.layers[:-1]:
            x, keys_values = layer(x, rotation, mask)
            cache.append(keys_values)
        if with_output:
            return cache, self.norm(x)[0]
        # Without a reader for the output, the last layer's attention and MLP would be wasted.
        last = self.layers[-1]
        assert isinstance(last, GemmaLayer)
        return [*cache, last.keys_values(last.input_layernorm(x)[0], rotation)], None
