"""LIBERO-Mem: the subgoal rules on their own, and then in the real simulator with the authors' task files."""

import importlib.util
import itertools
import json
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import random_checkpoint, shared

import envs
import eval as evaluation
from experts.libero import move_bowl, move_bowls
from pipeline.errors import UserError
from simulators.libero_mem import TASKS, LiberoMem, Subgoals

BENCH = envs.BENCHMARKS["libero-mem"]
A, B, C = ["a"], ["b"], ["c"]
IDLE = np.array([0, 0, 0, 0, 0, 0, -1.0])


def follow(orders, *stretches):
    """Each stretch is what holds, and for how many steps."""
    tracker = Subgoals(orders)
    flags = [tracker.update(lambda goal, true=true: goal in true) for true, steps in stretches for _ in range(steps)]
    return flags[-1], len(tracker.done), tracker.overshot


@pytest.mark.parametrize(
    "orders, stretches, want",
    [
        ([[A]], [([A], 300)], (False, 0, False)),  # it was there from the start
        ([[A]], [([], 16), ([A], 7)], (True, 1, False)),
        ([[A]], [([], 15), ([A], 99)], (False, 0, False)),  # not lifted for long enough
        ([[A]], [([], 16), ([A], 6)], (False, 0, False)),
        ([[A]], [([], 16), ([A], 7), ([], 6), ([A], 1)], (True, 1, False)),  # a wobble
        ([[A]], [([], 16), ([A], 7), ([], 7), ([A], 99)], (False, 1, True)),
        ([[A, A]], [([], 16), ([A], 99)], (False, 1, False)),
        ([[A, B], [B, C]], [([], 16), ([B], 7), ([], 16), ([C], 7)], (True, 2, False)),
        ([[A, B], [B, C]], [([], 16), ([A], 7), ([], 16), ([C], 7)], (False, 1, False)),  # the orders do not mix
    ],
)
def test_the_rules(orders, stretches, want):
    assert follow(orders, *stretches) == want


def test_without_the_task_files_the_clone_is_named(monkeypatch):
    monkeypatch.delenv("LIBERO_MEM", raising=False)
    with pytest.raises(UserError, match="git clone .* export LIBERO_MEM"):
        LiberoMem.prepare.__wrapped__()


@pytest.fixture
def make(monkeypatch):
    if not importlib.util.find_spec("libero"):
        pytest.skip('pip install -e ".[libero]" to run this')
    monkeypatch.setenv("LIBERO_MEM", str(shared("libero_mem")))
    monkeypatch.delenv("LIBERO_MEM_RAW", raising=False)
    return lambda name: closing(BENCH.env(*BENCH.select([name])))


def play(env, script):
    for action in itertools.islice(script, env.max_steps - env.steps):
        env.execute(action)
    return env.won, env.measures()["subgoals"]


def test_three_lifts_succeed_and_four_fail_and_the_failure_does_not_leak(make):
    with make("Bx3") as env:
        env.reset(seed=0, options={"episode": 0})
        assert play(env, move_bowls(env)) == (True, 1)
        assert play(env, move_bowl(env, *env.orders[0][0][1:])) == (False, 1) and env.lost
        env.reset(seed=0, options={"episode": 0})
        assert play(env, move_bowls(env)) == (True, 1)
        *_, settled, out_of_time, info = env.step(np.tile(IDLE, (999, 1)))  # success does not end the episode
        assert (settled, out_of_time, info) == (False, True, {"success": True, "steps": 320, "subgoals": 1})


@pytest.mark.parametrize("name", ["Swap2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("Bx5", "Bx7"))])
def test_the_expert_gets_full_marks(make, name):
    with make(name) as env:
        env.reset(seed=0, options={"episode": 0})
        assert play(env, move_bowls(env)) == (True, 1)


def test_a_start_with_a_tilted_bowl_is_drawn_again(make):
    with make("Swap2") as env:
        draws, askew = [], env.askew
        env.askew = lambda: draws.append(askew()) or draws[-1]
        for seed in range(4):
            env.reset(seed=seed)
            assert not draws[-1]
        assert any(draws)


@pytest.mark.parametrize(
    "name", [pytest.param(t.name, marks=[pytest.mark.slow] * (t.name not in ("Bt-P", "Cs+E"))) for t in TASKS]
)
def test_doing_nothing_scores_nothing(make, name):
    with make(name) as env:
        assert env.reset(seed=0, options={"episode": 0})[0] in env.observation_space
        assert play(env, [IDLE] * 60) == (False, 0)


def test_official_start_states_and_the_results(make, tmp_path, monkeypatch, capsys):
    with make("B-P") as env:
        state = env.reset(seed=5) and env.wrapper.get_sim_state()
        name = Path(env.world.bddl_file_name).stem
    with h5py.File(tmp_path / f"{name}_demo.hdf5", "w") as file:
        for number in range(1, 121):  # only the last 20 are sound, and a person needed 185 steps after 9 idle ones
            file[f"data/demo_{number}/states"] = [state if number > 100 else state * np.nan]
            file[f"data/demo_{number}/actions"] = np.repeat([IDLE, np.ones(7)], [9, 185], axis=0)
    monkeypatch.setenv("LIBERO_MEM_RAW", str(tmp_path))
    LiberoMem.prepare.cache_clear()
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    random_checkpoint()._replace(training={"bench": "libero", "tasks": [], "preset": "tiny"}).save(tmp_path / "run")
    evaluation.main(["--ckpt", str(tmp_path / "run"), "--bench", "libero-mem", "--tasks", "B-P", "--episodes", "1"])
    LiberoMem.prepare.cache_clear()
    assert "The bank spans 80 of the 200 steps of B-P" in capsys.readouterr().out
    folder = tmp_path / "run/eval-libero-mem-seed7"
    results = json.loads((folder / "results.json").read_text())
    assert results["versions"]["start_states"].startswith("official") and results["tasks"]["B-P"]["subgoals"] == 0
    assert json.loads((folder / "episodes.jsonl").read_text().splitlines()[1])["steps"] == 205
