"""What is done for speed must leave the actions as they are."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import INSTRUCTIONS, observations, random_checkpoint, random_episode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from backbones.layers import attention
from pipeline import device, fast, policy
from pipeline.policy import Policy
from stvla import PRESETS, Inputs


@pytest.fixture
def episodes(tmp_path):
    """One that fills the bank and goes on, and one more. The prompt's length changes all the time."""
    random_checkpoint("state").save(tmp_path / "run")
    first, second = (observations(random_episode(tmp_path / f"{n}.npz", n, n)) for n in (20, 4))
    return [first, [seen | {"instruction": " ".join(INSTRUCTIONS * (1 + i))} for i, seen in enumerate(second)]]


def actions(policy, episodes):
    chunks = []
    for episode in episodes:
        policy.reset()
        chunks += map(policy.act, episode)
    return np.array(chunks)


def test_time_tables_give_the_plain_actions(episodes, tmp_path, monkeypatch):
    plain = actions(Policy.load(tmp_path / "run", "cpu"), episodes)
    monkeypatch.setattr(device, "LARGE_WIDTH", 0)
    monkeypatch.setattr(policy, "compute_dtype", lambda *_: torch.float32)
    tabulated = Policy.load(tmp_path / "run", "cpu")
    assert tabulated.model.expert.norm.dense.num_embeddings == 10
    np.testing.assert_allclose(actions(tabulated, episodes), plain, atol=1e-4, rtol=0)


def test_a_large_model_in_the_cpus_best_precision_stays_close(episodes, tmp_path, monkeypatch):
    plain = actions(Policy.load(tmp_path / "run", "cpu"), episodes)
    monkeypatch.setattr(device, "LARGE_WIDTH", 0)
    monkeypatch.setattr(fast, "keep_freed_memory", lambda: None)  # it would outlast this test
    error = np.abs(actions(Policy.load(tmp_path / "run", "cpu"), episodes) - plain)
    assert error.mean() < 0.02 and error.max() < 0.15


def test_compiling_happens_once_and_gives_the_plain_actions(episodes, tmp_path, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, *_, **__: graphs.append(1) or graph)
    )
    torch.compiler.reset()
    fused = Policy.load(tmp_path / "run", "cpu", compile=True)
    fused.act(episodes[0][0])
    at_first, compiled = len(graphs), actions(fused, episodes)
    assert 0 < at_first == len(graphs) <= 8
    np.testing.assert_allclose(compiled, actions(Policy.load(tmp_path / "run", "cpu"), episodes), atol=1e-4, rtol=0)


@pytest.mark.parametrize("extended", [False, True])
def test_no_number_passes_between_python_and_a_decision_so_a_cuda_graph_can_record_it(extended, episodes):
    crossings = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            crossings.extend(re.findall("lift_fresh|local_scalar|nonzero", str(operation)))
            return operation(*arguments, **(options or {}))

    model, pre, _ = random_checkpoint("state", memory=replace(PRESETS["tiny"].memory, extended=extended))
    fast.tabulate_time(model.expert, torch.float32)
    seen, noise = episodes[0][0], torch.randn(1, pre.config.expert.horizon, pre.config.expert.action_dim)
    inputs = Inputs(*pre.pictures([list(seen["images"].values())]), pre.prompt(["lift"], seen["state"][None]))
    with Watch():
        model.act(inputs, model.initial_state(), noise)
        assert not crossings
        noise[:, [0, 1]].sum().item()  # one in each direction
        assert crossings == ["lift_fresh", "local_scalar"]


@pytest.mark.parametrize("key_heads", [1, 3])
@pytest.mark.parametrize("kind", ["none", "boolean", "bias"])
def test_attention_written_out_equals_the_fused_kernel(key_heads, kind):
    q, k, v = torch.randn(2, 3, 5, 8), *torch.randn(2, 2, key_heads, 7, 8)
    allowed = (torch.rand(2, 1, 5, 7) < 0.5).index_fill(3, torch.tensor(0), True)
    mask = {"none": None, "boolean": allowed, "bias": torch.randn(2, 1, 1, 7)}[kind]
    low = attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask.bfloat16() if kind == "bias" else mask)
    assert_close(low.float(), attention(q, k, v, mask), atol=0.04, rtol=0)
    assert attention(q[:0].bfloat16(), k[:0].bfloat16(), v[:0].bfloat16()).shape == (0, 5, 24)
