"""The real LIBERO simulator: our adapter against the stock loop, and the two commands from end to end."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import observations
from writers import write_hdf5, write_lerobot

import envs
from pipeline.data import sources
from pipeline.data.demos import read_episode
from pipeline.data.keys import Keys
from pipeline.errors import UserError
from pipeline.jobs import Job
from simulators import libero

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("libero"), reason='pip install -e ".[libero]" to run these'
)

LIBERO = envs.BENCHMARKS["libero"]
SUITE_SIZES = {"libero_spatial": 10, "libero_object": 10, "libero_goal": 10, "libero_10": 10, "libero_90": 90}
IDLE = [0, 0, 0, 0, 0, 0, -1]
WIGGLE = np.random.default_rng(0).uniform(-0.5, 0.5, (15, 7)) + [0, 0, -0.3, 0, 0, 0, 0.5]


def test_all_tasks_are_listed_under_unique_names():
    tasks = LIBERO.select(list(SUITE_SIZES))
    assert Counter(task.suite for task in tasks) == SUITE_SIZES and len({task.name for task in tasks}) == 130
    assert LIBERO.select([tasks[12].name, "libero_object"]) == tasks[10:20]
    assert tasks[10].instruction == "pick up the alphabet soup and place it in the basket"


@pytest.mark.parametrize(
    "suite, index",
    [pytest.param(s, i, marks=[pytest.mark.slow] if i else []) for s, size in SUITE_SIZES.items() for i in range(size)],
)
def test_task_resets_and_steps(suite, index):
    with closing(LIBERO.env(LIBERO.select([suite])[index])) as env:
        assert len(env.start_states) >= LIBERO.trials
        first, _ = env.reset(seed=0, options={"episode": LIBERO.trials - 1})
        second, _, success, out_of_time, info = env.step(np.array([[0, 0, 1, 0, 0, 0, -1.0]] * 5))
        assert first in env.observation_space and second in env.observation_space
        assert (success, out_of_time, info["steps"]) == (False, False, 5)
        assert second["state"][2] > first["state"][2] + 0.02  # the hand went up
        for camera, image in first["images"].items():
            assert image.std() > 10 and (image != second["images"][camera]).any()
        assert env.depth.min() > 0.1 and 0.5 < np.median(env.depth) < 3


def test_leaving_out_what_a_camera_cannot_see_changes_no_pixel(monkeypatch):
    with closing(LIBERO.env(LIBERO.select(["libero_object"])[0])) as env:
        env.reset(seed=0)
        for actions in WIGGLE.reshape(3, 5, 7):
            quick, depth = env.step(2 * actions)[0], env.depth
            assert libero.out_of_sight(env.world.sim, libero.CAMERAS["wrist"]).sum() > 20
            with monkeypatch.context() as patch:
                patch.setattr(libero, "out_of_sight", lambda *_: [])
                np.testing.assert_equal((quick, depth), (env.observe(), env.depth))


def test_a_used_adapter_matches_a_fresh_stock_environment():
    """openpi's loop, with hard resets and a rendering at every step, gives the same episode as ours."""
    (task,) = LIBERO.select(["put_the_bowl_on_the_stove"])  # has furniture, which start states do not hold
    with closing(LIBERO.env(task)) as env:
        env.reset(seed=1, options={"episode": 0})
        env.step(WIGGLE)  # leave the gripper closed, and the arm elsewhere
        env.reset(seed=2, options={"episode": 3})
        ours, *_ = env.step(WIGGLE)
        physics, start, scene = env.world.sim.get_state().flatten(), env.start_states[3], env.world.bddl_file_name

    from libero.libero.envs import OffScreenRenderEnv
    from scipy.spatial.transform import Rotation

    with closing(OffScreenRenderEnv(bddl_file_name=scene, camera_heights=256, camera_widths=256)) as stock:
        stock.seed(np.random.default_rng(2).integers(2**32))
        stock.reset()
        stock.set_init_state(start)
        for action in [IDLE] * 10 + WIGGLE.tolist():
            theirs, *_ = stock.step(action)
        np.testing.assert_array_equal(physics, stock.get_sim_state())

    np.testing.assert_allclose(
        ours["state"][[0, 1, 2, 6, 7]], [*theirs["robot0_eef_pos"], *theirs["robot0_gripper_qpos"]], 1e-6
    )
    assert (
        Rotation.from_rotvec(ours["state"][3:6]) * Rotation.from_quat(theirs["robot0_eef_quat"]).inv()
    ).magnitude() < 1e-5
    for name, key in {"head": "agentview_image", "wrist": "robot0_eye_in_hand_image"}.items():
        assert np.abs(ours["images"][name] - theirs[key][::-1, ::-1].astype(int)).mean() < 2


def test_an_episode_saved_in_each_known_convention_reads_back_as_the_simulator_gave_it(tmp_path):
    (task,) = LIBERO.select(["pick_up_the_milk_and_place_it_in_the_basket"])
    actions, raw = np.column_stack([WIGGLE[:6, :6], [-1, -1, 1, 1, -1, 1]]).astype(np.float32), []
    with closing(LIBERO.env(task)) as env:
        env.reset(seed=0)
        for action in actions:  # OpenGL's own frames, from which all the copies were made
            raw.append([env.world.sim.render(256, 256, camera_name=c).copy() for c in libero.CAMERAS.values()])
            env.step(action)
        live = env.seen[:-1]
    (head, wrist), states = np.swapaxes(raw, 0, 1), np.stack([seen["state"] for seen in live])
    turned, name = np.flip([head, wrist], (2, 3)), f"{task.name}_demo.hdf5"
    rlds_actions = np.column_stack([actions[:, :6], actions[:, 6] < 0])

    def lerobot(folder, keys, actions, **options):
        columns = dict(zip(keys.split(), [*turned, states, actions], strict=True))
        return write_lerobot(tmp_path / folder, [columns], task.instruction, **options)

    def late(values):  # the official files end with one more observation, and begin with one more action
        return np.concatenate([values, values[:1]])

    long = "observation.images.image observation.images.{} observation.state action"
    copies = [
        lerobot("openpi", "image wrist_image state actions", actions, embedded=True),
        lerobot("lerobot", long.format("image2"), actions),
        lerobot("ipec", long.format("wrist_image"), rlds_actions, fps=20),
        write_hdf5(
            tmp_path / "official" / name, *map(late, [head, wrist, states]), np.vstack([IDLE, actions]), {"a": 1}
        ),
        write_hdf5(tmp_path / "openvla" / name, head, wrist, states, actions),
        write_hdf5(tmp_path / f"KITCHEN_SCENE1_3_{name}", head[:, ::-1], wrist[:, ::-1], states, actions, None, False),
    ]
    episodes = sources.read(list(map(str, copies)), LIBERO, Keys())
    assert len(episodes) == len(copies)
    for episode in episodes:
        np.testing.assert_equal(observations(episode), live, err_msg=episode.name)
        np.testing.assert_array_equal(episode.actions, actions)


def test_data_cover_the_suites_whose_instructions_they_have():
    four = LIBERO.select(list(SUITE_SIZES)[:4])
    assert LIBERO.covered({task.instruction for task in four}) == four  # though libero_90 shares some of them
    assert len(LIBERO.covered({task.instruction for task in LIBERO.env.tasks()})) == 130


def test_demonstrations_start_elsewhere_and_diverging_physics_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log of its warnings
    task = LIBERO.select(["libero_object"])[0]
    with closing(LIBERO.env(task)) as env:
        monkeypatch.setattr(env, "start_states", None)  # a fresh reset must not even look at them
        first, second = (env.reset(seed=Job(task, i).seed("demonstration", 0))[0]["state"] for i in range(2))
        assert np.abs(first - second).max() > 1e-3
        env.world.sim.data.qvel[-1] = 1e30
        with pytest.raises(RuntimeError, match="diverged"):
            env.step(np.array(IDLE))


def test_another_mujoco_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "3.4.0")
    with pytest.raises(UserError, match="pip install mujoco==3.3.2"):
        libero.Libero.prepare.__wrapped__()


def test_without_a_renderer_the_system_package_is_named(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.setenv("PYOPENGL_PLATFORM", "egl")  # a pair that cannot work
    with pytest.raises(UserError, match="MUJOCO_GL=osmesa: .* apt-get install libosmesa6"):
        libero.choose_renderer()


def test_the_two_commands(tmp_path):
    def command(script, *arguments):
        environment = {key: value for key, value in os.environ.items() if key not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
        line = [sys.executable, Path(__file__).parents[1] / script, *arguments]
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout

    task = "pick_up_the_bbq_sauce_and_place_it_in_the_basket"
    command("collect.py", "--bench", "libero", "--tasks", task, "--episodes", "2")
    made = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.npz")}
    output = command("train.py", "--bench", "libero", "--preset", "tiny", "--tasks", task, "--steps", "300")
    assert output.startswith("Preset tiny") and "2 of 12 exist" in output
    assert len(made) == 2 and all(path.stat().st_mtime_ns == time for path, time in made.items())
    episode = read_episode(min(made))
    last = -(-len(episode.actions) // 5) - 1
    assert len(episode.states) == last + 1 and episode.cameras["wrist"]([last]).any() and episode.depth([last]).any()

    folder = output.split()[-1]
    command("eval.py", "--ckpt", folder, "--episodes", "4")
    out = tmp_path / folder / "eval-libero-seed7"
    results = json.loads((out / "results.json").read_text())
    assert list(results["tasks"]) == [task] and results["versions"]["mujoco"] == "3.3.2"
    assert results["tasks"][task]["episodes"] == 4 and results["tasks"][task]["successes"] >= 1
    assert list(out.glob("success-*.mp4"))
