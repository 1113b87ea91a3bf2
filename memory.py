"""The visual-spatial memory: what earlier decisions of this episode saw, and how the present reads it.

A decision's tokens are X = [visual; spatial]. The bank keeps the X of the last few decisions. To read it:

    1. score each entry, without parameters: is it relevant to the present, and does it add anything new?
    2. let X attend to every token of every entry, with the score as a bias on the attention logits;
    3. blend what was retrieved into X, through a learned gate.

Nothing marks an entry's age, so the bank is a set: the policy knows what it has seen, but not in which order.

Axes: B batch, M entries of a bank, E entries in all, N tokens of a decision, D width.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.layers import attention, split_heads

EPS = 1e-6
EMPTY = -1  # a slot that holds no entry


@dataclass(frozen=True)
class MemoryConfig:
    capacity: int = 16  # Paper
    depth: int = 2  # Paper
    beta: float = 0.5  # Paper: the strength of the bias. At 0, retrieval is plain attention.
    tau: float = 1.0  # Paper: the temperature of the standardised score
    heads: int = 8  # Ours
    extended: bool = False  # Ours: use extended_memory.py, which goes beyond the paper


class Entries(NamedTuple):
    """All that retrieval needs of earlier decisions' X. None of it depends on the present, so it is computed once."""

    means: Tensor  # (E, D), over each entry's tokens
    keys: Tensor  # (E, layers, N, D)
    values: Tensor  # (E, layers, N, D)
    decisions: Tensor  # (E,), which of its episode's decisions each is. The paper's memory never looks at this.


class Bank(NamedTuple):
    """One bank per episode. It is a value of fixed shape that the caller keeps; the model holds no state."""

    entries: Entries  # with the axes (B, M) in place of E, oldest first
    valid: Tensor  # (B, M), False for unused slots

    def append(self, new: Entries) -> "Bank":  # one new entry per bank
        # Paper: append after retrieval, and drop the oldest entry when full.
        parts = (torch.cat([old[:, 1:], part[:, None]], dim=1) for old, part in zip(self.entries, new, strict=True))
        return Bank(Entries(*parts), F.pad(self.valid[:, 1:], (0, 1), value=True))

    def table(self) -> tuple[Entries, Tensor]:
        """The form that `Memory` reads: the entries of all banks in one table, and each bank as row numbers (B, M)."""
        rows = torch.arange(self.valid.numel(), device=self.valid.device).view_as(self.valid)
        return Entries(*(part.flatten(0, 1) for part in self.entries)), rows.where(self.valid, EMPTY)


def novelty(a: Tensor, b: Tensor) -> Tensor:  # (..., D), (..., D) -> (...)
    """Paper: u = |a - b| / (|a| + |b|), from 0 for equal vectors to 1 for opposite ones."""
    return (a - b).norm(dim=-1) / (a.norm(dim=-1) + b.norm(dim=-1)).clamp_min(EPS)


def relevant_and_new(now: Tensor, past: Tensor) -> Tensor:  # token means: (B, D), (B, M, D) -> (B, M)
    """Paper: s = r * u in [0, 1], high for entries that resemble the present without repeating it."""
    relevance = (1 + F.cosine_similarity(past, now[:, None], dim=-1)) / 2
    return relevance * novelty(past, now[:, None])


def standardise(score: Tensor, valid: Tensor) -> Tensor:  # (B, M), (B, M) -> (B, M)
    """Paper: (s - mean s) / max(std s, eps). Scores lie close together; this frees the bias from their spread.

    Ours: the mean and the population std are over valid entries only. Unused slots get 0, and so does a lone entry.
    """
    count = valid.sum(dim=1, keepdim=True).clamp_min(1)
    centred = (score - (score * valid).sum(dim=1, keepdim=True) / count) * valid
    variance = centred.square().sum(dim=1, keepdim=True) / count
    return centred / variance.sqrt().clamp_min(EPS)


class RetrievalLayer(nn.Module):
    """Cross-attention from the present to the bank. Ours: pre-norm and residual."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_norm, self.entry_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(4))
        nn.init.zeros_(self.o_proj.weight)  # Ours: start as the identity, which leaves a pretrained pi0.5 undisturbed

    def write(self, x: Tensor) -> tuple[Tensor, Tensor]:  # (E, N, D) -> this layer's keys and values for it
        x = self.entry_norm(x)
        return self.k_proj(x), self.v_proj(x)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:  # keys: (B, M * N, D)
        q, k, v = (split_heads(part, self.heads) for part in (self.q_proj(self.query_norm(x)), keys, values))
        # Paper: one softmax over all tokens n of all entries j, of q . k_jn / sqrt(d) + beta * s_j.
        return x + self.o_proj(attention(q, k, v, bias.to(q.dtype)))


class Memory(nn.Module):
    def __init__(self, config: MemoryConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(RetrievalLayer(width, config.heads) for _ in range(config.depth))
        self.gate = nn.Linear(2 * width, width)
        self.score = relevant_and_new  # any function of the same shapes will do

    def write(self, x: Tensor, decisions: Tensor) -> Entries:  # (E, N, D), (E,)
        keys, values = zip(*(cast(RetrievalLayer, layer).write(x) for layer in self.layers), strict=True)
        return Entries(x.float().mean(dim=1), torch.stack(keys, dim=1), torch.stack(values, dim=1), decisions)

    def make_room(self, bank: Bank) -> Bank:
        """Put first the entry that `append` is to drop. Paper: the oldest, which is there already."""
        return bank

    @torch.no_grad()
    def bias(self, now: Tensor, entries: Entries, slots: Tensor) -> Tensor:  # -> (B, M)
        """What each entry adds to the attention logits of its tokens.

        Ours: in float32, and with no gradient. It is a fixed rule, and dividing by a small std would magnify one.
        """
        valid = slots != EMPTY
        score = self.score(now.float().mean(dim=1), entries.means[slots])
        bias = self.config.beta * standardise(score, valid) / self.config.tau
        # Unused slots get no attention. In a wholly empty bank that would make the softmax 0/0, so there we leave
        # them open, and `forward` throws the result away.
        return bias.masked_fill(~valid & valid.any(dim=1, keepdim=True), -torch.inf)

    def forward(self, now: Tensor, entries: Entries, slots: Tensor) -> Tensor:
        """Fuse the tokens `now` (B, N, D) with their banks. Bank b holds the rows slots[b] (M,) of `entries`.

        Why row numbers, and not one (M, N, D) tensor per bank? In training, neighbouring decisions of a clip have
        all but one entry in common.
        """
        # Paper: the layers share one bias, and an entry's tokens share its value. (B, M) -> (B, 1, 1, M * N)
        bias = self.bias(now, entries, slots).repeat_interleave(now.shape[1], dim=1)[:, None, None]
        retrieved, rows = now, slots.flatten().clamp_min(0)  # the bias hides what EMPTY slots get
        for layer, *parts in zip(self.layers, entries.keys.unbind(1), entries.values.unbind(1), strict=True):
            # Deal the entries out to the banks that hold them: (E, N, D) -> (B, M * N, D).
            keys, values = (part.index_select(0, rows).view(len(now), -1, now.shape[2]) for part in parts)
            retrieved = layer(retrieved, keys, values, bias)

        # Paper: a learned element-wise gate. Ours: g = sigmoid(W [X; M] + b), and the output is g M + (1 - g) X.
        gate = self.gate(torch.cat([now, retrieved], dim=-1)).sigmoid()
        fused = now + gate * (retrieved - now)
        # Paper: with an empty bank, X passes through unchanged.
        return fused.where((slots != EMPTY).any(dim=1)[:, None, None], now)
