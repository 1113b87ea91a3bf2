"""The expert of the built-in world."""

from collections.abc import Iterator

import numpy as np

import tabletop
from envs import BENCHMARKS

OPEN, CLOSED = -1.0, 1.0
DEMONSTRATED = {tabletop.RED: 1, tabletop.GREEN: 0.4, tabletop.BLUE: 0.2}  # the share of starts, by the cue


def play(env: tabletop.Tabletop) -> Iterator[np.ndarray]:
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
        if env.game != "stack" and env.steps < (tabletop.CUBES_APPEAR if env.game == "colour" else env.cues[0]):
            yield from glide(env.hand, OPEN)  # it cannot be known yet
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
