"""Training and rollouts must build the same history, and no history may reach a decision that it is not for."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import observations, random_checkpoint, random_episode
from torch.testing import assert_close

from pipeline.policy import Policy
from pipeline.training.clips import Clip, Clips
from stvla import PRESETS

TINY = PRESETS["tiny"]
VARIANTS = {
    "full": {},
    "no memory": {"memory": None},
    "no spatial": {"spatial": None},
    "neither": {"memory": None, "spatial": None},
    "one frame": {"spatial": replace(TINY.spatial, frames=1)},
    "long window, short bank": {"spatial": replace(TINY.spatial, frames=5), "memory": replace(TINY.memory, capacity=2)},
    "extended": {"memory": replace(TINY.memory, extended=True)},
    "extended, short bank": {"memory": replace(TINY.memory, extended=True, capacity=3)},
    "extended, one entry": {"memory": replace(TINY.memory, extended=True, capacity=1)},
    "state as text": {"prompt_format": "state"},
}


def rollout(checkpoint, seen):
    """Act through `Policy`, and return the fused tokens and the prompt that each decision gave to Gemma."""
    model, calls = checkpoint.model, []
    model.prefix = lambda *arguments: calls.append(arguments) or type(model).prefix(model, *arguments)
    policy = Policy(checkpoint, "cpu")
    for observation in seen:
        policy.act(observation)
    del model.prefix
    return torch.cat([fused for fused, _ in calls]), [prompt for _, prompt in calls]


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
@torch.no_grad()
def test_a_clip_gives_the_tokens_of_a_rollout(changes, tmp_path):
    checkpoint = random_checkpoint(**changes)
    long, short = random_episode(tmp_path / "long.npz", 30), random_episode(tmp_path / "short.npz", 3, seed=1)
    lived = {episode: rollout(checkpoint, observations(episode)) for episode in (long, short)}
    # From the start; while the bank fills and first evicts; far beyond 16 decisions; and wrapping round the end.
    clips = [Clip(long, range(4)), Clip(short, [2, 0, 1]), Clip(long, range(13, 21)), Clip(long, [27, 28, 29, 0, 1])]
    for chosen in [clips, *([clip] for clip in clips)]:
        batch = Clips([long, short], checkpoint.preprocessor, 8).batch(chosen)
        fused, _ = checkpoint.model.perceive_clips(batch)
        for row, (episode, d) in enumerate((clip.episode, d) for clip in chosen for d in clip.decisions):
            tokens, prompts = lived[episode]
            assert_close(fused[row], tokens[d], atol=1e-4, rtol=0)
            assert torch.equal(batch.prompt.tokens[row][batch.prompt.valid[row]], prompts[d].tokens[0])
            assert torch.equal(batch.prompt.state[row], prompts[d].state[0])


@pytest.mark.parametrize("variant, reach", [("full", 16 + 3), ("no memory", 3), ("no spatial", 16), ("neither", 0)])
@torch.no_grad()
def test_a_frame_reaches_later_decisions_for_a_while_and_never_earlier_ones(variant, reach, tmp_path):
    checkpoint, episode = random_checkpoint(**VARIANTS[variant]), random_episode(tmp_path / "a.npz", 30)
    batch = Clips([episode], checkpoint.preprocessor, 30).batch([Clip(episode, range(30))])
    before, _ = checkpoint.model.perceive_clips(batch)
    batch.images[5], batch.head[5] = 255, 255
    after, _ = checkpoint.model.perceive_clips(batch)
    assert np.flatnonzero((before != after).flatten(1).any(dim=1)).tolist() == list(range(5, 5 + reach + 1))


def test_each_frame_is_encoded_once_per_clip(tmp_path):
    episode = random_episode(tmp_path / "a.npz", 40)
    batch = Clips([episode], random_checkpoint().preprocessor, 8).batch([Clip(episode, range(25, 33))])
    assert (len(batch.slots), len(batch.images), len(batch.head)) == (8, 8 + 16, 8 + 16 + 3)


def test_chunks_start_at_the_decision_and_repeat_the_last_action(tmp_path):
    episode, preprocessor = random_episode(tmp_path / "a.npz", 4), random_checkpoint().preprocessor  # 18 actions
    batch = Clips([episode], preprocessor, 8).batch([Clip(episode, [1, 3])])
    want = episode.actions[[list(range(5, 15)), [15, 16] + [17] * 8]]
    np.testing.assert_allclose(preprocessor.decode_actions(batch.actions, episode.states[[1, 3]]), want, atol=1e-6)
    assert not batch.actions[..., 7:].any()


def test_every_decision_is_equally_likely(tmp_path):
    episodes = [random_episode(tmp_path / f"{length}.npz", length) for length in (1, 3, 8, 9, 25)]
    clips = Clips(episodes, random_checkpoint().preprocessor, 8).draw(np.random.default_rng(0), 30_000)
    counts = np.array(list(Counter((clip.episode, d) for clip in clips for d in clip.decisions).values()))
    assert len(counts) == 46
    assert np.abs(counts / counts.mean() - 1).max() < 0.06


def test_batched_and_single_rollouts_agree_when_episodes_end_at_different_times(tmp_path):
    checkpoint = random_checkpoint()
    episodes = [observations(random_episode(tmp_path / f"{i}.npz", n, i)) for i, n in enumerate([19, 3, 7, 2, 9])]
    single, alone = Policy(checkpoint, "cpu"), []
    for seed, seen in enumerate(episodes):
        single.reset(seed=seed)
        alone.append([single.act(observation) for observation in seen])

    batched, together = Policy(checkpoint, "cpu"), [[] for _ in episodes]
    queue, running, rng = list(range(len(episodes))), {}, np.random.default_rng(0)
    while queue or running:
        for row in range(3):
            if row not in running and queue:
                running[row] = queue.pop(0)
                batched.reset(row, seed=running[row])
        ready = rng.permutation(list(running))[:2].tolist()  # in any order, and not all of them at once
        for row, actions in batched.act_batch(
            {r: episodes[running[r]][len(together[running[r]])] for r in ready}
        ).items():
            together[running[row]].append(actions)
            if len(together[running[row]]) == len(episodes[running[row]]):
                del running[row]
    np.testing.assert_allclose(np.concatenate(together), np.concatenate(alone), atol=1e-4)


def test_forgetting_empties_the_bank_and_nothing_else(tmp_path):
    checkpoint, seen = random_checkpoint(), observations(random_episode(tmp_path / "a.npz", 5))
    forgetful, without = Policy(checkpoint, "cpu"), Policy(random_checkpoint(memory=None), "cpu")
    without.model.load_state_dict(checkpoint.model.state_dict(), strict=False)
    forgetful.reset()
    for observation in seen:
        forgetful.forget()
        np.testing.assert_array_equal(forgetful.act(observation), without.act(observation))


@pytest.mark.parametrize("row", [0, "other"])
def test_a_reset_leaves_nothing_behind(row, tmp_path):
    checkpoint = random_checkpoint()
    first, second = (observations(random_episode(tmp_path / f"{seed}.npz", 5, seed)) for seed in range(2))

    def run(policy, seen):
        return np.stack([policy.act_batch({row: observation})[row] for observation in seen])

    fresh, used = run(Policy(checkpoint, "cpu"), second), Policy(checkpoint, "cpu")
    run(used, first)
    assert np.abs(run(used, second) - fresh).max() > 0.01
    used.reset()
    np.testing.assert_array_equal(run(used, second), fresh)
