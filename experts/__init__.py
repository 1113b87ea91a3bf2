"""Scripted experts. Each yields one action at a time, and expects it to be executed before it yields the next.

They read object poses straight from the simulator, which no policy may do.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from experts import libero, mikasa, tabletop


@dataclass(frozen=True)
class Expert:
    script: Callable[[Any], Iterator[np.ndarray]]
    episodes: dict[str, int]  # the suites or tasks that it can do, and the default number of demonstrations per task
    patience: int  # steps after which it counts as stuck, which is nothing to imitate
    push: float  # the std of the disturbance that is added to the hand's motion...
    push_steps: int  # ...in this many steps at the end of each decision
    dawdle: float = 0  # the share of decisions in which the hand moves too little and the gripper does not switch
    # What the hand does in this decision, if not what the expert means. The data hold only the latter.
    blunder: Callable[[Any], Iterator[np.ndarray]] = lambda env: iter(())
    usual: tuple[str, ...] = ()  # the suites to demonstrate if no tasks are named. Default: all that it can do.


EXPERTS = {
    "tabletop": Expert(
        tabletop.play,
        {"stack": 1000, "shell": 350, "colour": 850, "order": 1200, "delay": 250},
        patience=460,
        push=0.3,
        push_steps=1,
        dawdle=0.2,
        usual=("tabletop",),
    ),
    "libero": Expert(libero.pick_and_place, {"libero_object": 12}, patience=160, push=0.1, push_steps=5),
    "libero-mem": Expert(
        libero.move_bowls,
        {"B-P": 60} | dict.fromkeys(["Bx3", "Bx5", "Bx7", "Swap2", "Rot3"], 10),  # the short one shows the most layouts
        patience=675,
        push=0.05,
        push_steps=5,
    ),
    "mikasa": Expert(
        mikasa.play,
        {
            "ShellGameTouch": 300,
            "InterceptMedium": 600,
            "RememberColor3": 800,
            "RememberColor5": 700,
            "RememberColor9": 1000,
        },
        patience=60,
        push=0.3,
        push_steps=1,
        dawdle=0.1,
        blunder=mikasa.blunder,
    ),
}
