"""The extended memory, and the two tasks that only it should be able to do."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import observations, random_checkpoint, random_episode
from test_history import TINY, rollout
from test_tabletop import BENCH, started
from torch.testing import assert_close

from extended_memory import most_redundant_first
from pipeline.explain import Explaining

EXTENDED = replace(TINY.memory, extended=True)


@pytest.mark.parametrize("seed", range(10))
def test_the_slot_to_give_up_is_an_unused_one_or_the_closest_to_its_predecessor(seed):
    rng = np.random.default_rng(seed)
    means, unused = rng.normal(size=(6, 3)), seed % 3
    norm = np.linalg.norm
    added = {j: norm(means[j] - means[j - 1]) / (norm(means[j]) + norm(means[j - 1])) for j in range(1, 6)}
    dropped = 0 if unused else min(added, key=added.get)
    order = most_redundant_first(torch.tensor(means[None]), torch.arange(6)[None] >= unused)
    assert order[0].tolist() == [dropped, *(j for j in range(6) if j != dropped)]


def test_one_odd_decision_outlasts_a_hundred_plain_ones_in_a_bank_of_fixed_size(tmp_path):
    plain, odd = observations(random_episode(tmp_path / "a.npz", 2))
    policy = Explaining(random_checkpoint(memory=EXTENDED))
    for decision in range(100):
        policy.act(odd if decision == 7 else plain)
    held = list(policy.records[0][-1].attention)
    assert len(held) == 16 and held == sorted(held) and {0, 7, 98} <= set(held)


@pytest.mark.parametrize("memory", [TINY.memory, EXTENDED], ids=["paper", "extended"])
def test_only_the_extended_memory_can_tell_the_order(memory):
    """Two episodes of `order`, with the two cues exchanged."""
    a, b, checkpoint = started("order"), started("order"), random_checkpoint(memory=memory)
    b.answer, b.second = a.second, a.answer
    while a.steps < a.max_steps - BENCH.stride:
        a.step(np.zeros((BENCH.stride, 4))), b.step(np.zeros((BENCH.stride, 4)))
    first, second = (rollout(checkpoint, [seen | {"state": np.zeros(8)} for seen in env.seen])[0] for env in (a, b))
    choice = a.free // BENCH.stride
    if memory.extended:
        assert (first[choice] - second[choice]).abs().max() > 1e-3
    else:
        assert_close(first[choice:], second[choice:], atol=2e-4, rtol=0)


def test_in_delay_one_early_frame_shows_the_answer_and_the_scene_never_rests():
    a, b = started("delay"), started("delay")
    b.answer = (a.answer + 1) % 3
    while a.steps < a.free:
        a.step(np.ones((BENCH.stride, 4))), b.step(-np.ones((BENCH.stride, 4)))
    heads = [np.array([seen["images"]["head"] for seen in env.seen]) for env in (a, b)]
    (cue,) = np.flatnonzero((heads[0] != heads[1]).any(axis=(1, 2, 3)))
    assert cue > 0 and 40 < len(a.seen) - 1 - cue <= 101
    np.testing.assert_equal(a.seen[cue + 1 :], b.seen[cue + 1 :])
    assert np.diff(heads[0], axis=0).any(axis=(1, 2, 3)).all()
