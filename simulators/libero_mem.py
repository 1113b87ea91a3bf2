"""LIBERO-Mem: ten tasks whose goals are sequences, such as putting a bowl down exactly three times.

The authors ship a whole fork of LIBERO. We run their task files on stock LIBERO, and follow the subgoals ourselves.
Two environment variables say where their files are:

    LIBERO_MEM       a clone of github.com/libero-mem/libero-mem, or any folder with its ten .bddl files
    LIBERO_MEM_RAW   optional: the hub data set libero-mem/LIBERO-Mem-Raw, which holds the official start states
"""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from envs import Task
from pipeline.errors import UserError
from simulators.libero import Libero

TASKS = [  # named after the paper's columns, in the order of the authors' files, with their step budgets
    Task(name, "libero_mem", instruction, budget)
    for name, budget, instruction in [
        ("B-P", 200, "pick up the bowl and place it back on the plate"),
        ("Bt-P", 290, "lift the bottle and put it down on the plate"),
        ("Bx3", 320, "lift the bowl and place it back on the plate 3 times"),
        ("Btx3", 370, "pick up the bottle and put it down the plate 3 times"),
        ("Bx5", 450, "lift the bowl and place it back on the plate 5 times"),
        ("Bx7", 655, "pick up the bowl and place it on the plate 7 times"),
        ("Swap2", 480, "swap the 2 bowls on their plates using the empty plate"),
        ("Rot3", 675, "rotate the 3 bowls on their plates from left to right using the empty plate"),
        ("Cs-Bskt", 390, "put the cream cheese in the nearest basket and place that basket in the center"),
        ("Cs+E", 390, "put the cream cheese in the nearest basket and place the empty basket in the center"),
    ]
]
UNSEEN = 20  # of a task's 120 raw demonstrations, the last 20 are not in the training data, and give the start states
MAX_TILT = np.radians(5)

Subgoal = Sequence[str]  # a predicate, such as ["on", "akita_black_bowl_1", "plate_1"]


class Subgoals:
    """The authors' rules. A subgoal counts when it holds, after more than 15 steps on which it did not and more than
    5 on which it did. Once the last has counted, undoing it for 7 steps in a row is an overshoot, and fails for good.

    Each episode gets a new one of these, so an overshoot cannot leak into the next.
    """

    def __init__(self, orders: Sequence[list[Subgoal]]) -> None:  # any one of the orders will do
        self.orders = orders
        self.done: list[Subgoal] = []
        self.true_steps = self.false_steps = 0
        self.overshot = False

    def next(self) -> list[Subgoal]:
        """What could count next: one subgoal for each order that is still possible, and none at the end."""
        count = len(self.done)
        return [order[count] for order in self.orders if order[:count] == self.done and len(order) > count]

    def update(self, holds: Callable[[Subgoal], bool]) -> bool:
        """Call this after every step. Returns whether the episode would be a success if it ended now."""
        if self.true_steps > 5 and self.false_steps > 15 and (reached := list(filter(holds, self.next()))):
            self.done.append(reached[0])
            self.true_steps = self.false_steps = 0
        for subgoal in self.next():
            self.true_steps += holds(subgoal)
            self.false_steps += not holds(subgoal)
        if self.next():
            return False
        self.false_steps = 0 if holds(self.done[-1]) else self.false_steps + 1
        self.overshot |= self.false_steps > 6
        return self.false_steps == 0 and not self.overshot


def find(variable: str, task: Task, ending: str) -> Path:
    """The authors' file for a task, anywhere under the folder that an environment variable names."""
    name = f"KITCHEN_SCENE1_{TASKS.index(task) + 1}_{task.instruction.replace(' ', '_')}{ending}"
    folder = Path(os.environ[variable]).expanduser()
    if not (paths := sorted(folder.rglob(name))):
        raise UserError(f"{variable} is {folder}, which has no {name}. Point it at a whole copy.")
    return paths[0]


class LiberoMem(Libero):
    ends_at_success = False  # or an overshoot would never be seen
    wait = 20

    @staticmethod
    @functools.cache
    def prepare() -> dict[str, str]:
        if not os.environ.get("LIBERO_MEM"):
            raise UserError(
                "LIBERO-Mem needs its authors' task files. Run git clone https://github.com/libero-mem/libero-mem "
                "and export LIBERO_MEM=$PWD/libero-mem, but do not install it."
            )
        official = bool(os.environ.get("LIBERO_MEM_RAW"))
        starts = f"official: the last {UNSEEN} raw demonstrations" if official else "unofficial: drawn until level"
        return Libero.prepare() | {"start_states": starts}

    @staticmethod
    def tasks() -> list[Task]:
        return TASKS

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.world._check_success = lambda: False  # stock LIBERO does not know sequences
        (goal,) = self.world.parsed_problem["goal_state"]  # (sequence (and SUBGOAL) ...), or (or SEQUENCE ...)
        sequences = goal[1:] if goal[0] == "or" else [goal]
        self.orders = [[subgoal for _, subgoal in sequence[1:]] for sequence in sequences]

    def files(self) -> tuple[str, Any]:
        scene = str(find("LIBERO_MEM", self.task, ".bddl"))
        if not os.environ.get("LIBERO_MEM_RAW"):
            return scene, []
        states, self.lengths = [], []
        with h5py.File(find("LIBERO_MEM_RAW", self.task, "_demo.hdf5")) as file:
            for name in sorted(file["data"], key=lambda name: int(name.rpartition("_")[2]))[-UNSEEN:]:
                demo = file["data"][name]
                states.append(demo["init_state"][()] if "init_state" in demo else demo["states"][0])
                moving = np.linalg.norm(demo["actions"][:, :-1], axis=1) >= 1e-4
                self.lengths.append(len(moving) - int(moving.argmax()))  # from its first motion on
        return scene, states

    def start(self, episode: int | None) -> None:
        self.max_steps = self.task.max_steps
        if episode is None or not self.start_states:
            # A reset drops things where they may overlap or fall. Draw until each stands on its own plate.
            facts = [fact for fact in self.world.parsed_problem["initial_state"] if fact[2] in self.world.objects_dict]
            super().start(None)
            while not all(map(self.holds, facts)) or self.askew():
                super().start(None)
        elif episode >= len(self.start_states):
            raise UserError(f"there are {len(self.start_states)} official start states. Pass --episodes with that.")
        else:
            super().start(episode)
            self.max_steps = max(self.max_steps, self.lengths[episode] + 20)  # never less than a person needed
        self.subgoals = Subgoals(self.orders)

    def askew(self) -> bool:
        """Whether a plate, a bowl or the bottle is tilted, if the goal names it. The others are only scenery."""
        named = {name for order in self.orders for subgoal in order for name in subgoal[1:]}
        bodies = [self.world.obj_body_id[name] for name in named if re.search("plate|bowl|bottle", name)]
        return bool((self.world.sim.data.body_xmat[bodies, 8] < np.cos(MAX_TILT)).any())  # the height of its own z axis

    def holds(self, subgoal: Subgoal) -> bool:
        return bool(self.world._eval_predicate(subgoal))

    def move(self, action: np.ndarray) -> bool:
        super().move(action)
        success = self.subgoals.update(self.holds)
        self.lost = self.subgoals.overshot
        return success

    def measures(self) -> dict[str, bool | float]:
        """The authors' second score: the share of the subgoals that were reached. It forgives an overshoot."""
        return {"subgoals": len(self.subgoals.done) / len(self.orders[0])}
