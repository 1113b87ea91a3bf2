"""From recordings to trials: train.py, serve.py and robot_g2.py, against the strict stand-in for the SDK."""

import ast
import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import agibot_gdk
import av
import numpy as np
import pytest
from helpers import BUNDLED, ROOT, serving
from websockets import ConnectionClosed
from websockets.sync.server import serve as listen

import robot_g2
import serve
import train
from pipeline import wire
from pipeline.checkpoint import Checkpoint
from pipeline.robot import gdk
from pipeline.robot.motion import BLEND, Plan
from pipeline.training import scratch

START = np.array(agibot_gdk.START, float)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("g2") / "run", BUNDLED.parent / "datasets/written_by_lerobot/g2_v21_video"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch, "SCENES", 1)
        train.main(["--bench", "g2", "--preset", "tiny", "--data", str(data), "--steps", "10", "--out", str(folder)])
    return folder


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STVLA_API_KEY", raising=False)
    monkeypatch.setattr(gdk, "WAKING", 0)
    monkeypatch.setattr(agibot_gdk, "world", agibot_gdk.World())
    yield agibot_gdk.world
    assert not agibot_gdk.world.violations and not agibot_gdk.world.running


@pytest.fixture
def operator(monkeypatch, capsys):
    """Presses Enter when asked to, and gives each trial its outcome once its time is up."""

    def readline():
        typist.lines += 1
        if typist.lines % 3:
            return "\n"
        while "Time is up" not in typist.shown and not gone.wait(0.01):
            typist.shown += capsys.readouterr().out
        typist.shown = ""
        return typist.outcomes.pop(0) + "\n"

    typist, gone = (
        SimpleNamespace(readline=readline, isatty=bool, lines=0, shown="", outcomes=["s"] * 9),
        threading.Event(),
    )
    monkeypatch.setattr(sys, "stdin", typist)
    yield typist
    gone.set()


def drive(address, *arguments):
    robot_g2.main(["--server", address, "--instruction", "go", *map(str, arguments)])


def sent(world):
    return np.array([positions for _, positions in world.commands])


def test_a_dry_run_sends_nothing_and_trials_go_on_after_an_interruption(run, world, operator, capsys, tmp_path):
    with serving(run) as address:
        with pytest.raises(SystemExit, match="Pass --instruction, with one of"):
            robot_g2.main(["--server", address])
        drive(address, "--seconds", 0.7)
        assert capsys.readouterr().out.count("would be sending") == 2
        assert not world.commands and not list(tmp_path.iterdir())

        trials = "--move", "--trials", 1, "--seconds", 0.7
        operator.outcomes = ["s", "f", "s"]

        def interrupt_the_third_trial():
            if operator.lines >= 7:
                world.on_command = lambda: None
                signal.raise_signal(signal.SIGINT)

        world.on_command = interrupt_the_third_trial
        with pytest.raises(SystemExit, match="stopped, because it was interrupted"):
            drive(address, *trials)
        operator.lines = 0
        drive(address, *trials)
    folder = tmp_path / "runs/g2-trials"
    results = json.loads((folder / "results.json").read_text())
    assert [task["successes"] for task in results["tasks"].values()] == [1, 0, 1] and "2/3" in capsys.readouterr().out
    with av.open(str(folder / "stacking-high-0.mp4")) as video:
        np.testing.assert_allclose(next(video.decode()).to_ndarray(format="rgb24").mean((0, 1)), (200, 40, 40), atol=6)
    commands = sent(world)
    assert np.ptp(commands[:, 7:14], axis=0).max() > 0.02 and np.ptp(commands[:, :7], axis=0).max() < 1e-6
    assert np.abs(np.diff(commands[:, :14], axis=0)).max() <= 0.01 + 1e-9


@contextmanager
def scripted(run, answer, **about):
    """A server whose chunk for each request is `answer(request, number, connection)`."""
    hello = serve.greeting(Checkpoint.load(run), "scripted") | {"start_state": START} | about

    def talk(connection):
        connection.send(wire.pack(hello))
        with suppress(ConnectionClosed):
            for number, message in enumerate(connection):
                connection.send(wire.pack({"actions": answer(wire.unpack(message), number, connection)}))

    with listen(talk, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def ramp(request, number, connection):
    """The right arm's first joint turns at 0.3 rad/s."""
    return START + np.outer(15 * number + 1 + np.arange(30), np.eye(16)[7]) / 100


def hang_up(request, number, connection):
    connection.close_socket() if number == 1 else None
    return ramp(request, number, connection)


ROBOT_FAULTS = {
    "emergency stop of the left arm": lambda world: world.body.update(left_arm_estop=True),
    "waist_error 3": lambda world: world.body.update(waist_error=3),
    "error 5 in idx": lambda world: setattr(world, "joint_error", 5),
    "error 2 in the left gripper": lambda world: setattr(world, "gripper_error", 2),
    "motion error 9": lambda world: world.motion.update(error_code=9),
    "collision of": lambda world: world.motion.update(collision_pairs_1=["arm"], collision_pairs_2=["body"]),
    "change of control mode": lambda world: world.motion.update(control_mode=3),
    "rad from its target": lambda world: world.pose.update(idx23_arm_l_joint3=0.0),
    "interrupted": lambda world: signal.raise_signal(signal.SIGINT),
    "it was interrupted": lambda world: signal.raise_signal(signal.SIGTERM),
}


@pytest.mark.parametrize("reason", ROBOT_FAULTS)
def test_no_motion_follows_a_fault(reason, run, world, operator, tmp_path):
    injected = []

    def inject_once_it_moves():
        if not injected and world.commands[-1][1][7] > START[7] + 0.03:
            injected.append(len(world.commands))
            ROBOT_FAULTS[reason](world)

    world.on_command = inject_once_it_moves
    with scripted(run, ramp) as address, pytest.raises(SystemExit, match=f"stopped, because .*{reason}"):
        drive(address, "--move")
    after = sent(world)[injected[0] - 1 :]
    assert not np.ptp(after, axis=0).any() and len(after) == (21 if "interrupted" in reason else 1)
    assert list(tmp_path.glob("runs/g2-trials/*-stopped-*.mp4")) and not list(tmp_path.glob("runs/*/results.json"))


@pytest.mark.parametrize(
    "reason, answer, farthest",
    [
        ("the server was lost", hang_up, 0.3),
        ("not finite", lambda request, n, _: ramp(request, n, _) * (np.nan if n == 1 else 1), 0.3),
        ("no action to follow for 2 s", lambda request, n, _: time.sleep(3 * n) or ramp(request, n, _), 0.3),
        ("camera hand_left has given no new frame", ramp, 0.2),
        ("no new joint state", ramp, 0.2),
    ],
)
def test_it_stops_without_a_server_or_fresh_senses(reason, answer, farthest, run, world, operator):
    if answer is ramp:
        world.frozen[agibot_gdk.CameraType.kHandLeftColor if "camera" in reason else "joints"] = 1
    with scripted(run, answer) as address, pytest.raises(SystemExit, match=f"stopped, because .*{reason}"):
        drive(address, "--move")
    commands = sent(world)
    assert 0 < commands[-1, 7] - START[7] <= farthest + 1e-9
    assert "joint" in reason or not np.ptp(commands[-21:], axis=0).any()


def test_decisions_keep_their_stride_with_a_slow_server_and_wild_actions_are_tamed(run, world, operator):
    requests = []

    def answer(request, number, connection):
        requests.append(request)
        time.sleep(0.7)
        chunk = ramp(request, number, connection)
        chunk[:, 12], chunk[:, 15] = 50, 5  # far beyond a joint's limit, and the gripper's
        return chunk

    with scripted(run, answer) as address:
        drive(address, "--move", "--task", "packaging", "--trials", 1, "--seconds", 1.4)
    assert [request["reset"] for request in requests[:3]] == [True, False, False]
    np.testing.assert_allclose([request["state"][7] - START[7] for request in requests[:3]], [0, 0.15, 0.3], atol=0.012)
    np.testing.assert_allclose(requests[0]["images"]["hand_right"].mean((0, 1)), (40, 40, 200), atol=3)
    assert sent(world)[-1, [12, 15]].tolist() == [1.012308, 0]
    assert np.abs(np.diff(sent(world)[:, :14], axis=0)).max() <= 0.01 + 1e-9


def test_gripper_units_are_converted_or_refused(run, world, operator):
    def scale(top):
        return [[0] * 16, [1] * 14 + [top] * 2]

    states = []

    def answer(request, *_):
        states.append(request["state"][14:].tolist())
        return np.tile([*START[:14], 0.25, 1], (30, 1))

    about = {"state_range": scale(120), "action_range": scale(1), "start_state": [*START[:14], 120, 120]}
    with scripted(run, answer, **about) as address:
        with pytest.raises(SystemExit, match="state runs from 0 to 120.*--gripper-state OPEN CLOSED"):
            drive(address, "--move")
        units = "--gripper-state", 120, 0, "--gripper-action", 0, 1
        world.body["right_end_model"] = "o10_t2"
        with pytest.raises(SystemExit, match="the right tool is 'o10_t2'"):
            drive(address, "--move", *units)
        assert not world.commands
        world.body["right_end_model"] = "omnipicker"
        drive(address, "--move", "--task", "packaging", "--trials", 1, "--seconds", 0.7, *units)
    assert states[0] == [120, 120] and sent(world)[-1, 14:] == pytest.approx([-0.785 * 0.75, 0])


@pytest.mark.parametrize("seed", range(5))
def test_a_late_chunk_joins_without_a_jump_and_its_past_is_dropped(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(size=(2, 30, 16))
    plan, late = Plan(np.zeros(16)), int(rng.integers(15))
    plan.follow(0, first, np.zeros(16))
    target = plan.advance(15 + late)
    np.testing.assert_allclose(target, first[14 + late])
    plan.follow(15, second, target)
    np.testing.assert_allclose(plan.advance(0), target)
    np.testing.assert_allclose(plan.advance(BLEND + 0.5), second[late + BLEND - 1 : late + BLEND + 1].mean(axis=0))
    np.testing.assert_allclose(plan.advance(99), second[-1])
    assert plan.exhausted and plan.now == 45


def test_the_robots_side_needs_neither_torch_nor_python_3_11():
    code = (
        "import robot_g2, sys; print(*(getattr(module, '__file__', '') for module in sys.modules.values()), sep='\\n')"
    )
    files = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not any(f"/{heavy}/" in files for heavy in ("torch", "gymnasium", "matplotlib", "pyarrow"))
    ours = [file for file in files.splitlines() if file.startswith(str(ROOT)) and "site-packages" not in file]
    assert len(ours) > 5 and all(ast.parse((ROOT / file).read_bytes(), feature_version=(3, 10)) for file in ours)
