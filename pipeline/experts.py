"""Scripted experts. Each yields one action at a time, and expects it to be executed before it yields the next.

They read object poses straight from the simulator, which no policy may do.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import tabletop
from envs import BENCHMARKS, Libero

OPEN, CLOSED = -1.0, 1.0
DEMONSTRATED = {tabletop.RED: 1, tabletop.GREEN: 0.4, tabletop.BLUE: 0.2}  # the share of starts, by the cue


def play_tabletop(env: tabletop.Tabletop) -> Iterator[np.ndarray]:
    """Looks once per decision, as the policy does, and then moves in a straight line. It never relies on a plan, so
    from wherever it finds itself, it shows the way on."""
    stride = BENCHMARKS["tabletop"].stride

    def glide(goal: np.ndarray, gripper: float, steps: int = stride) -> list[np.ndarray]:
        velocity = (goal - env.hand) / (steps * tabletop.SPEED)
        return [np.array([*velocity / max(1, np.abs(velocity).max()), gripper])] * steps

    def above(goal: np.ndarray, height: float) -> np.ndarray:
        return np.array([*goal[:2], height])

    def near(goal: np.ndarray, within: float, axes: int = 2) -> bool:
        return bool(np.abs(goal - env.hand)[:axes].max() < within)

    def plan() -> Iterator[np.ndarray]:  # one decision
        if env.game == "colour" and env.steps < tabletop.CUBES_APPEAR:
            yield from glide(env.hand, OPEN)
        elif env.game != "stack":
            # While the hand is held this moves nothing, but it gives the learner one more example of the choice.
            goal = np.array([*env.places[env.answer], tabletop.TOP - 0.01])
            yield from glide(goal if near(goal, 0.04) else above(goal, 0.16), OPEN)
        elif not env.held:
            if near(env.blue, 0.04, axes=3) and not env.closed:  # a last correction, then grasp and lift
                yield from glide(env.blue, OPEN, steps=1)
                yield from glide(above(env.hand, 0.2), CLOSED, steps=stride - 1)
            else:
                yield from glide(env.blue if near(env.blue, 0.05) else above(env.blue, 0.12), OPEN)
        else:
            goal = env.red + (0, 0, 2 * tabletop.HALF) + env.hand - env.blue  # puts the block, not the hand, on top
            press = goal - (0, 0, 0.02)  # aim too low: the tower stops the block, whatever its exact height
            if near(goal, 0.045, axes=3):  # a last correction, then let go
                yield from glide(press, CLOSED, steps=2)
                yield from glide(env.hand, OPEN, steps=stride - 2)
            elif near(goal, 0.05):
                yield from glide(press, CLOSED)
            else:  # carry it well clear of the tower, and rise first if it is too low for that
                clear = env.hand[2] > goal[2] - 0.02 or not near(goal, 0.2)
                yield from glide(above(goal if clear else env.hand, goal[2] + 0.08), CLOSED)

    # If all cues were equally common, then neither the cue alone nor the layout alone would say anything about the
    # answer, and learning would rest on a plateau. With red the most common, "go to the red cube" is a first step,
    # and the cue then corrects it. So the expert declines some starts. In evaluation the colours are even.
    if env.game == "colour" and env.np_random.random() > DEMONSTRATED[tuple(env.colours[env.answer])]:
        return
    while True:
        for action in plan():
            yield action
            if env.won:
                return


def bounding_box(env: Libero, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest corner of an object. LIBERO builds every collision shape out of boxes."""
    sim = env.world.sim
    boxes = [sim.model.geom_name2id(geom) for geom in env.world.objects_dict[name].contact_geoms]
    # A box with half-sizes s and rotation R reaches |R| s from its centre, along each axis of the world.
    reach = np.einsum("nij,nj->ni", np.abs(sim.data.geom_xmat[boxes].reshape(-1, 3, 3)), sim.model.geom_size[boxes])
    centres = sim.data.geom_xpos[boxes]
    return (centres - reach).min(axis=0), (centres + reach).max(axis=0)


def pick_and_place(env: Libero) -> Iterator[np.ndarray]:
    """Puts one item of libero_object into the basket."""

    def toward(goal: np.ndarray, gripper: float) -> np.ndarray:
        # A proportional controller, slowed as a whole so that it keeps to a straight line. The hand never turns.
        velocity = 16 * (goal - env.sensors["robot0_eef_pos"])
        return np.array([*velocity / max(1, np.abs(velocity).max() / 0.9), 0, 0, 0, gripper])

    def go(goal: np.ndarray, gripper: float, within: float) -> Iterator[np.ndarray]:
        while np.linalg.norm(goal - env.sensors["robot0_eef_pos"]) > within:
            yield toward(goal, gripper)

    item, basket = env.world.obj_of_interest
    low, high = bounding_box(env, item)
    grasp = (low + high) / 2
    grasp[2] = max(high[2] - 0.025, low[2] + 0.012)  # near its top, or as low as the fingers go if it is flat
    if high[0] - low[0] > 0.07:  # a long item is held near the robot's end, or the hand would land on its neighbour
        grasp[0] -= 0.02
    low, high = bounding_box(env, basket)
    drop = np.array([*(low + high)[:2] / 2, max(grasp[2] + 0.05, high[2] - 0.02)])  # the palm stays above the rim
    carry_height = grasp[2] + high[2] + 0.05  # the item's underside clears the basket's rim
    hover = np.array([grasp[0] - 0.02, grasp[1], max(grasp[2] + 0.08, 0.16)])  # short, as the arm swings on a little

    yield from go(hover, OPEN, within=0.02)
    yield from go(grasp, OPEN, within=0.01)
    yield from (toward(grasp, CLOSED) for _ in range(10))  # the fingers take half a second to close
    yield from go(np.array([*grasp[:2], carry_height]), CLOSED, within=0.04)
    yield from go(np.array([*drop[:2], carry_height]), CLOSED, within=0.025)
    yield from go(drop, CLOSED, within=0.02)
    yield from (toward(drop, OPEN) for _ in range(12))


@dataclass(frozen=True)
class Expert:
    script: Callable[[Any], Iterator[np.ndarray]]
    episodes: dict[str, int]  # the suites or tasks that it can do, and the default number of demonstrations per task
    patience: int  # steps after which it counts as stuck, which is nothing to imitate
    push: float  # the std of the disturbance that is added to the hand's motion...
    push_steps: int  # ...in this many steps at the end of each decision
    dawdle: float = 0  # the share of decisions in which the hand moves too little and the gripper does not switch


EXPERTS = {
    "tabletop": Expert(
        play_tabletop, {"stack": 1000, "shell": 350, "colour": 850}, patience=60, push=0.3, push_steps=1, dawdle=0.2
    ),
    "libero": Expert(pick_and_place, {"libero_object": 12}, patience=160, push=0.1, push_steps=5),
}
