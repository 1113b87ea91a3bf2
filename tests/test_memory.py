"""The memory's maths, against values worked out by hand and against a slow version written with loops."""

import math

import numpy as np
import pytest
import torch
from helpers import shake
from torch.testing import assert_close

from memory import EMPTY, Bank, Entries, Memory, MemoryConfig, relevant_and_new, standardise

NOW = torch.tensor([[3.0, 4.0]])
PAST = torch.tensor([[[3.0, 4.0], [-3.0, -4.0], [6.0, 8.0], [4.0, -3.0]]])
# The same: r = 1, u = 0. Opposite: r = 0, u = 1. Twice as long: r = 1, u = 5/15.
# At right angles: r = 1/2, u = sqrt(50)/10.
SCORES = [0, 0, 1 / 3, math.sqrt(2) / 4]


def test_score():
    assert_close(relevant_and_new(NOW, PAST), torch.tensor([SCORES]))


@pytest.mark.parametrize("scale", [0, 1e-8, 1, 1e8])
def test_score_lies_between_0_and_1(scale):
    score = relevant_and_new(scale * torch.randn(200, 3), scale * torch.randn(200, 16, 3))
    assert ((score >= -1e-6) & (score <= 1 + 1e-6)).all()


def test_standardise_counts_valid_entries_only():
    score = torch.tensor([[9.0, 0.1, 0.2, 0.6], [9.0, 9.0, 9.0, 0.3], [0.5, 0.5, 0.5, 0.5], [1.0, 2.0, 3.0, 4.0]])
    valid = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]]).bool()
    want = torch.zeros(4, 4)
    want[0, 1:] = torch.tensor([-0.2, -0.1, 0.3]) / math.sqrt(0.14 / 3)  # the mean is 0.3
    assert_close(standardise(score, valid), want)


@pytest.mark.parametrize("beta, tau", [(0.5, 1), (0, 1), (0.8, 2)])
def test_bias(beta, tau):
    spread = torch.tensor([[1.0, -2.0], [-1.0, 2.0]])  # two tokens, whose mean is the vector that is scored
    slots = torch.tensor([[EMPTY, 0, 1, 2, 3]])
    memory = Memory(MemoryConfig(beta=beta, tau=tau), 2)
    bias = memory.bias(NOW[:, None] + spread, memory.write(PAST[0, :, None] - spread, None), slots)
    want = beta * (np.array(SCORES) - np.mean(SCORES)) / (tau * np.std(SCORES))
    assert_close(bias, torch.tensor([[-math.inf, *want]], dtype=torch.float32))


def slow_memory(memory, x, entries):
    """The equations for one decision, an entry and a head at a time. x: (N, D), entries: a list of (N, D)."""
    scores = []
    for entry in entries:
        h, mean = entry.mean(0), x.mean(0)
        scores.append((1 + h @ mean / (h.norm() * mean.norm())) / 2 * (h - mean).norm() / (h.norm() + mean.norm()))
    biases = memory.config.beta * (np.array(scores) - np.mean(scores)) / max(np.std(scores), 1e-6)
    m = x
    for layer in memory.layers:
        q, heads = layer.q_proj(layer.query_norm(m)), []
        for channels in torch.arange(x.shape[1]).chunk(memory.config.heads):
            weighted, total = 0, 0
            for entry, bias in zip(map(layer.entry_norm, entries), biases, strict=True):
                weight = torch.exp(q[:, channels] @ layer.k_proj(entry)[:, channels].T / len(channels) ** 0.5 + bias)
                weighted, total = weighted + weight @ layer.v_proj(entry)[:, channels], total + weight.sum(1, True)
            heads.append(weighted / total)
        m = m + layer.o_proj(torch.cat(heads, dim=1))
    g = torch.sigmoid(memory.gate(torch.cat([x, m], dim=1)))
    return g * m + (1 - g) * x


@pytest.mark.parametrize("beta", [0, 0.5, 3])
@torch.no_grad()
def test_retrieval_and_gate_follow_the_equations(beta):
    memory = shake(Memory(MemoryConfig(beta=beta, heads=2), 8))
    now, entries = torch.randn(3, 5, 8), torch.randn(6, 5, 8)
    slots = torch.tensor([[0, 1, 2, 3], [EMPTY, 4, 1, 2], [EMPTY, EMPTY, EMPTY, 3]])
    fused = memory(now, memory.write(entries, None), slots)
    for x, rows, ours in zip(now, slots, fused, strict=True):
        assert_close(ours, slow_memory(memory, x, [entries[row] for row in rows if row != EMPTY]))
    assert (fused - now).abs().max() > 0.01


@pytest.mark.parametrize("entries", [torch.zeros(3, 5, 8), torch.ones(3, 5, 8)])
def test_empty_bank_passes_tokens_through_exactly_with_finite_gradients(entries):
    memory = shake(Memory(MemoryConfig(heads=2), 8))
    now = torch.randn(3, 5, 8, requires_grad=True)
    # Beside the empty bank, the two others whose std is 0: a lone entry, and equal entries.
    fused = memory(now, memory.write(entries, None), torch.tensor([[EMPTY] * 3, [EMPTY, EMPTY, 0], [0, 1, 2]]))
    assert torch.equal(fused[0], now[0])
    fused.sum().backward()
    assert torch.equal(now.grad[0], torch.ones(5, 8))
    assert all(tensor.grad.isfinite().all() for tensor in [now, *memory.parameters()])


def test_a_new_memory_is_the_identity():
    memory, now = Memory(MemoryConfig(), 8), torch.randn(1, 5, 8)
    assert torch.equal(memory(now, memory.write(torch.randn(2, 5, 8), None), torch.tensor([[0, 1]])), now)


def test_the_bank_is_a_set():
    memory, now = shake(Memory(MemoryConfig(), 8)), torch.randn(1, 5, 8)
    entries = memory.write(torch.randn(3, 5, 8), None)
    in_order, shuffled = torch.tensor([[EMPTY, 0, 1, 2]]), torch.tensor([[2, 0, EMPTY, 1]])
    assert_close(memory(now, entries, in_order), memory(now, entries, shuffled))


def test_the_oldest_entry_is_evicted_at_16():
    capacity = MemoryConfig().capacity
    bank = Bank(Entries(*torch.zeros(4, 1, capacity, 1)), torch.zeros(1, capacity, dtype=torch.bool))
    for decision in range(1, 21):
        bank = bank.append(Entries(*torch.full((4, 1, 1), float(decision))))
        entries, slots = bank.table()
        for part in entries:
            assert part[slots[slots != EMPTY]].flatten().tolist() == list(range(1, decision + 1))[-16:]
