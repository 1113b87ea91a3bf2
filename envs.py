"""The benchmark table, and the one gymnasium interface that all simulators share. Nothing here knows of the model.

One gymnasium step is one *decision*: it takes the few actions that the policy commits to, and only then renders.
Rendering costs far more than physics, so pictures that no policy would look at are never made.

An observation is {"images": {camera: (height, width, 3) uint8 RGB}, "state": (P,) float32, "instruction": str}.
It holds only what a real robot could sense. To add a benchmark, subclass `Env` and add a row to `BENCHMARKS`.
"""

import difflib
import pkgutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.errors import UserError
from pipeline.jobs import Task

Observation = dict[str, Any]


class Env(gym.Env):
    """One task of one simulator. A subclass gives these sizes, and the methods that raise NotImplementedError."""

    cameras: tuple[str, ...] = ("head", "wrist")  # the first is the one that the geometry network sees
    pixels: int | tuple[int, int]  # the side of a square picture, or its height and width
    state_dim: int
    action_dim: int
    ends_at_success = True  # if not, an episode runs to its step limit, and only the last step is scored

    # Metres from the head camera, at the last `observe`. A training target, and never a policy's input.
    depth: np.ndarray | None = None

    def __init__(self, task: Task) -> None:
        self.task, self.max_steps = task, task.max_steps
        self.steps = 0
        self.won = False  # whether the goal held after the last action
        self.lost = False  # `move` sets this when the episode can no longer be won
        self.seen: list[Observation] = []  # this episode's decisions, for its video
        self.action_space = gym.spaces.Box(-1, 1, (self.action_dim,), np.float32)
        picture = gym.spaces.Box(0, 255, (*np.broadcast_to(self.pixels, 2), 3), np.uint8)
        self.observation_space = gym.spaces.Dict(
            images=gym.spaces.Dict(dict.fromkeys(self.cameras, picture)),
            state=gym.spaces.Box(-np.inf, np.inf, (self.state_dim,), np.float32),
            instruction=gym.spaces.Text(len(task.instruction), charset=task.instruction),
        )

    @staticmethod
    def prepare() -> dict[str, str]:
        """Check that the simulator can run here, and return the versions and files that a score depends on."""
        raise NotImplementedError

    @staticmethod
    def tasks() -> list[Task]:
        raise NotImplementedError

    def start(self, episode: int | None) -> None:
        """Go to the benchmark's start state number `episode` or, given None, to a fresh one from `self.np_random`."""
        raise NotImplementedError

    def move(self, action: np.ndarray) -> bool:
        """Execute one action, without rendering. Return whether the goal holds."""
        raise NotImplementedError

    def observe(self) -> Observation:
        raise NotImplementedError

    def measures(self) -> dict[str, bool | float]:
        """What the benchmark reports beside success. Over a task's episodes, we count a bool and average a float."""
        return {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        """Evaluation passes options={"episode": i}. Demonstrations do not, so they never see its start states."""
        super().reset(seed=seed)
        self.steps, self.won, self.lost = 0, False, False
        self.start((options or {}).get("episode"))
        self.seen = [self.observe()]
        return self.seen[-1], {}

    def execute(self, action: np.ndarray) -> None:
        """One action, counted but not rendered."""
        self.steps += 1
        self.won = self.move(action)

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Execute one action (A,) or several (n, A), but stop when the outcome is settled or time is up."""
        settled = False
        for single in np.atleast_2d(action)[: self.max_steps - self.steps]:
            self.execute(single)
            if settled := self.lost or (self.won and self.ends_at_success):
                break
        self.seen.append(self.observe())
        out_of_time = not settled and self.steps >= self.max_steps
        info = {"success": self.won, "steps": self.steps, **self.measures()}
        return self.seen[-1], float(self.won and (settled or out_of_time)), settled, out_of_time, info

    def video(self) -> Sequence[np.ndarray]:
        """The episode so far, in frames evenly spaced in time. By default: each decision's cameras, side by side."""
        return [np.hstack(list(observation["images"].values())) for observation in self.seen]


@dataclass(frozen=True)
class Benchmark:
    simulator: str | None  # its `Env`, as "module:Class", which is imported only when it is asked for
    stride: int  # environment steps from one decision to the next
    horizon: int  # actions that a decision predicts; the first `stride` of them are executed
    fps: float  # environment steps per second
    trials: int = 0  # episodes per task in the benchmark's protocol
    quick_trials: int = 0  # the default for `tiny`, whose users are mostly on a laptop
    protocol: str = ""  # recorded with every result
    start_states: int | None = None  # per task, if the benchmark has a fixed list of them
    envs_per_worker: int = 1  # many, if an environment is so cheap that the policy would be the slow part
    data: tuple[str, ...] = ()  # the hub ids of its official demonstrations, which `paper` trains on
    # What recorded data must look like. The robot's cameras, each with the names that data sets give it:
    cameras: dict[str, str] = field(default_factory=dict)
    widths: tuple[int, int] | None = None  # of the state and of the action
    libero_gripper: bool = False  # the last action value opens at -1 and closes at +1, unlike in some copies
    delta: tuple[str, ...] = ()  # the action values that are joint targets, and are learned relative to the state

    @property
    def env(self) -> type[Env]:
        if self.simulator is None:
            raise UserError("this robot has no simulator, and so no list of tasks. Pass its recordings with --data.")
        return pkgutil.resolve_name(self.simulator)

    def select(self, names: Sequence[str]) -> list[Task]:
        """The tasks that these task or suite names stand for, in the benchmark's order."""
        self.env.prepare()
        tasks = self.env.tasks()
        suites = list(dict.fromkeys(task.suite for task in tasks))
        known = suites + [task.name for task in tasks]
        for name in names:
            if name not in known:
                closest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
                raise UserError(
                    f"no task or suite is called {name!r}. Did you mean {closest}? Suites: {', '.join(suites)}."
                )
        return [task for task in tasks if task.name in names or task.suite in names]

    def covered(self, labels: Collection[str]) -> list[Task]:
        """The tasks that recorded data show, given all their task or suite names and instructions."""
        self.env.prepare()
        named = [task for task in self.env.tasks() if task.name in labels or task.suite in labels]
        rest = set(labels) - {task.instruction for task in named}
        matches = [task for task in self.env.tasks() if task.instruction in rest]
        # A few of libero_90's instructions are in other suites too. They alone do not show that a suite is there.
        suites = {text: {task.suite for task in matches if task.instruction == text} for text in rest}
        certain = {suite for found in suites.values() if len(found) == 1 for suite in found}
        matches = [task for task in matches if task.suite in certain or not suites[task.instruction] & certain]
        return [task for task in self.env.tasks() if task in named or task in matches]

    def same_robot(self, other: "Benchmark") -> bool:
        """Whether a policy for one can act in the other, as in LIBERO and LIBERO-Mem."""
        return bool(self.cameras) and (self.cameras, self.widths, self.fps) == (other.cameras, other.widths, other.fps)

    def at(self, fps: float | None, stride: int | None) -> "Benchmark":
        """This row with another stride or, for a real robot, at the rate of its data: times stay as many seconds."""
        fps = fps if fps and not self.simulator else self.fps
        stride = stride or max(round(self.stride * fps / self.fps), 1)
        return replace(self, stride=stride, horizon=stride * self.horizon // self.stride, fps=fps)


LIBERO_ROBOT: dict[str, Any] = {
    "stride": 5,
    "horizon": 10,
    "fps": 20,
    "cameras": {"head": "head,image,agentview_rgb", "wrist": "wrist,image2,wrist_image,eye_in_hand_rgb"},
    "widths": (8, 7),
    "libero_gripper": True,
}

BENCHMARKS = {
    "tabletop": Benchmark(
        "tabletop:Tabletop",
        stride=4,
        horizon=4,
        fps=8,
        trials=200,
        quick_trials=200,
        protocol="starts drawn from the seed; the first thing touched, or the first release over the red block, counts",
        envs_per_worker=32,
        cameras={"head": "head", "wrist": "wrist"},
        widths=(4, 4),
    ),
    "libero": Benchmark(
        "simulators.libero:Libero",
        **LIBERO_ROBOT,
        trials=50,
        quick_trials=10,
        protocol="openpi: official start state i for episode i, 10 idle steps, "
        "256 px frames turned by 180 degrees, success at any step",
        start_states=50,
        data=("lerobot/libero", "IPEC-COMMUNITY/libero_90_no_noops_lerobot"),  # the first lacks libero_90
    ),
    "libero-mem": Benchmark(
        "simulators.libero_mem:LiberoMem",
        **LIBERO_ROBOT,
        trials=20,
        quick_trials=20,
        protocol="the authors': 20 idle steps, their step budgets, success at the last step and without overshoot",
        data=("libero-mem/LIBERO-Mem",),
    ),
    "mikasa": Benchmark(
        "simulators.mikasa:Mikasa",
        stride=4,
        horizon=4,
        fps=20,
        trials=100,
        quick_trials=100,
        protocol="the -v0 tasks, seed i + 1 for episode i, pd_ee_delta_pose, CPU physics, success at any step",
        cameras={"head": "head,image", "wrist": "wrist,wrist_image"},
        widths=(3, 7),
    ),
    "simpler": Benchmark(
        "simulators.simpler:Simpler",
        stride=4,
        horizon=4,
        fps=5,
        trials=24,
        quick_trials=24,
        protocol="the original simulator, layout i for episode i, 120 steps, success at the last step",
        start_states=24,
        data=("IPEC-COMMUNITY/bridge_orig_lerobot",),
        cameras={"head": "image_0"},
        widths=(8, 7),
    ),
    # Real robots. They train on --data, and act through serve.py.
    "g2": Benchmark(
        None,
        stride=15,
        horizon=30,
        fps=30,
        cameras={name: name for name in ("top_head", "hand_left", "hand_right")},
        widths=(16, 16),  # the left arm's 7 joints, the right arm's, the left gripper, the right gripper
        delta=("0:14",),
    ),
    "custom": Benchmark(None, stride=5, horizon=10, fps=20),  # scaled to the data's rate
}


def benchmark(name: str) -> Benchmark:
    if name not in BENCHMARKS:
        raise UserError(f"no benchmark is called {name!r}. Pass --bench with one of: {', '.join(BENCHMARKS)}.")
    return BENCHMARKS[name]
