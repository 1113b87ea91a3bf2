"""The experts of MIKASA-Robo."""

from collections.abc import Iterator

import numpy as np

from envs import BENCHMARKS
from simulators.mikasa import Mikasa

OPEN, CLOSED = 1.0, -1.0
STRIDE, FPS = BENCHMARKS["mikasa"].stride, BENCHMARKS["mikasa"].fps
BLUNDERS = (0.8, 0.4)  # the chance of one, at the first and the second decision that shows the cubes


def toward(env: Mikasa, goal: np.ndarray, gripper: float, gain: float = 10) -> np.ndarray:
    """A proportional controller, slowed as a whole so that it keeps to a straight line. The hand never turns."""
    velocity = gain * (goal - env.hand)
    return np.array([*velocity / max(1, np.abs(velocity).max()), 0, 0, 0, gripper])


def approach(env: Mikasa, choice: int, height: float) -> np.ndarray:
    """Come down inside a funnel, which keeps the hand clear of the neighbours."""
    goal = env.places[choice] + (0, 0, height)
    goal[2] += min(np.linalg.norm(goal[:2] - env.hand[:2]), 0.1)
    return toward(env, goal, OPEN, gain=14)


def touch(env: Mikasa) -> Iterator[np.ndarray]:
    """Waits for the first decision that shows the choices, so that the arm's pose cannot carry the cue."""
    while env.steps < env.choice_opens or env.steps % STRIDE:
        yield toward(env, env.hand, OPEN)
    height = 0.058 if env.task.name == "ShellGameTouch" else 0.028  # above its centre, and within touching distance
    while not env.won or env.steps % STRIDE:
        yield approach(env, int(env.world.oracle_info), height)


def blunder(env: Mikasa) -> Iterator[np.ndarray]:
    """What the hand does in place of the expert's next decision, if anything: it makes for a wrong cube.

    Among many cubes, a learner's first guess from afar is often wrong. If the expert's never is, the data say that
    the nearest cube is the right one. With blunders they say: look again, now that the cubes are large.
    """
    since = (env.steps - env.choice_opens) // STRIDE  # decisions, since the cubes came
    if len(env.choices) > 3 and 0 <= since < len(BLUNDERS) and env.np_random.random() < BLUNDERS[since]:
        odds = np.exp(-np.linalg.norm(env.places - env.places[int(env.world.oracle_info)], axis=1) / 0.12)
        odds[int(env.world.oracle_info)] = 0  # mostly a neighbour
        wrong = env.np_random.choice(len(odds), p=odds / odds.sum())
        yield from (approach(env, wrong, env.np_random.uniform(0.05, 0.08)) for _ in range(STRIDE))


def intercept(env: Mikasa) -> Iterator[np.ndarray]:
    """Waits beside the ball's path with the fingers closed, and sweeps across it as the ball comes by."""
    ball, target = env.world.ball, env.world.goal_region.pose.sp.p
    meeting = target[1] - 0.1  # the ball keeps some of its speed along y, and so has to be hit early
    while True:
        position, velocity = ball.pose.sp.p, ball.linear_velocity[0].numpy()
        seconds = (meeting - position[1]) / max(velocity[1], 0.05)
        if seconds < 0.08:
            break
        yield toward(env, np.array([position[0] + velocity[0] * seconds - 0.06, meeting, 0.02]), CLOSED, gain=14)
    for _ in range(4 * STRIDE):  # if the ball is not in by then, it has missed
        yield toward(env, np.array([target[0] - 0.05, meeting, 0.02]), CLOSED, gain=30)
        if env.won:
            return


def play(env: Mikasa) -> Iterator[np.ndarray]:
    return touch(env) if env.choices else intercept(env)
