"""MIKASA-Robo in the real simulator, with a stand-in for the mug."""

import importlib.util
import itertools
import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from helpers import ROOT
from stand_ins import write_mug

import collect
import envs
from experts.mikasa import OPEN, play, toward
from pipeline.data.demos import read_episode
from pipeline.errors import UserError
from pipeline.jobs import Job
from simulators import mikasa

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("mikasa_robo_suite"), reason="see docs/benchmarks.md")
BENCH = envs.BENCHMARKS["mikasa"]
STILL = np.array([0, 0, 0, 0, 0, 0, OPEN])


@pytest.fixture(scope="module", autouse=True)
def mug(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MS_ASSET_DIR", str(tmp_path_factory.mktemp("assets")))
        write_mug(os.environ["MS_ASSET_DIR"])
        yield


def make(name):
    return closing(BENCH.env(*BENCH.select([name])))


@pytest.mark.parametrize("task", mikasa.TASKS, ids=lambda task: task.name)
@pytest.mark.parametrize("episodes", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_the_expert_wins_and_doing_nothing_does_not(task, episodes):
    with make(task.name) as env:
        assert env.reset(options={"episode": 0})[0] in env.observation_space
        assert not any(env.step(np.tile(STILL, (99, 1)))[-1][key] for key in ["success", *env.measures()])
        env.observe, wins = lambda: None, 0
        for episode in range(episodes):
            env.reset(options={"episode": episode})
            for action in itertools.islice(play(env), task.max_steps):
                env.execute(action)
            wins += env.won and all(env.measures().values())
    print(task.name, wins, "of", episodes)
    assert wins >= 0.95 * episodes


@pytest.mark.parametrize("name", ["RememberColor3", "ShellGameTouch"])
def test_trying_each_in_turn_wins_the_usual_metric_but_not_first_choice(name):
    with make(name) as env:
        env.observe, outcomes = lambda: None, []
        for episode in range(6):
            env.reset(options={"episode": episode})
            env.step(np.tile(STILL, (env.choice_opens, 1)))
            order = np.argsort(env.places[:, 1])
            for place in env.places[order] + (0, 0, 0.06 if name == "ShellGameTouch" else 0.035):
                for _ in range(16):
                    env.execute(toward(env, place, OPEN, gain=14))
            outcomes.append((env.won, env.measures()["first_choice"], order[0] == int(env.world.oracle_info)))
    won, first_choice, lucky = zip(*outcomes, strict=True)
    assert all(won) and first_choice == lucky and 0 < sum(lucky) < 6


def test_a_blunder_moves_the_hand_and_the_data_hold_the_right_action(tmp_path, monkeypatch):
    def demonstration(chance):
        monkeypatch.setattr("experts.mikasa.BLUNDERS", (chance,))
        collect.demonstrate(env, Job(env.task, 0), "mikasa", tmp_path / "a.npz")
        return read_episode(tmp_path / "a.npz")

    with make("RememberColor5") as env:
        right, wrong = demonstration(0), demonstration(1)
    np.testing.assert_allclose(wrong.actions[:13], right.actions[:13], atol=1e-3)  # the cubes show at step 12
    assert np.linalg.norm(wrong.states[4] - right.states[4]) > 0.03


def green(observation):
    red, green, _ = observation["images"]["wrist"].reshape(-1, 3).T.astype(int)
    return (green > red + 50).sum()


def test_the_cue_is_in_the_reset_frame_and_the_housing_changes_next_to_nothing(monkeypatch):
    def episode():
        with make("RememberColor3") as env:
            env.reset(options={"episode": 0})  # its cue is green
            for _ in range(5):
                env.step(np.tile([0.1, 0.1, -0.1, 0.3, 0, 0, 1], (4, 1)))
            return env.seen

    ours = episode()
    assert [green(seen) > 20 for seen in ours[:4]] == [True, True, False, True]
    monkeypatch.setattr(mikasa, "simplify_housing", lambda _: None)
    for simple, detailed in zip(ours, episode(), strict=True):
        np.testing.assert_array_equal(simple["images"]["wrist"], detailed["images"]["wrist"])
        assert (simple["images"]["head"] != detailed["images"]["head"]).any(axis=2).sum() < 16


def test_what_is_missing_gets_its_command(tmp_path, monkeypatch):
    monkeypatch.setenv("MS_ASSET_DIR", str(tmp_path))
    with pytest.raises(UserError, match="download_asset ycb"):
        BENCH.env(mikasa.TASKS[0])
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    with pytest.raises(UserError, match="micromamba create .* mesa-lavapipe"):
        mikasa.Mikasa.prepare.__wrapped__()


def test_the_three_commands(tmp_path):
    def command(script, *arguments):
        done = subprocess.run([sys.executable, ROOT / script, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout

    command("collect.py", "--bench", "mikasa", "--tasks", "ShellGameTouch", "--episodes", "2", "--workers", "1")
    command("train.py", "--data", "demos", "--preset", "tiny", "--steps", "2", "--out", "run")
    assert "(first_choice " in command("eval.py", "--ckpt", "run", "--episodes", "1")
    results = json.loads((tmp_path / "run/eval-mikasa-seed7/results.json").read_text())
    assert results["versions"]["mug"] == "stand-in" and results["tasks"]["ShellGameTouch"]["first_choice"] in (0, 1)
