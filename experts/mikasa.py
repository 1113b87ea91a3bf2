"""The experts of MIKASA-Robo."""

from collections.abc import Iterator

import numpy as np

from envs import BENCHMARKS
from simulators.mikasa import Mikasa

OPEN, CLOSED = 1.0, -1.0
STRIDE, FPS = BENCHMARKS["mikasa"].stride, BENCHMARKS["mikasa"].fps


def toward(env: Mikasa, goal: np.ndarray, gripper: float, gain: float = 10) -> np.ndarray:
    """A proportional controller, slowed as a whole so that it keeps to a straight line. The hand never turns."""
    velocity = gain * (goal - env.hand)
    return np.array([*velocity / max(1, np.abs(velocity).max()), 0, 0, 0, gripper])


def touch(env: Mikasa) -> Iterator[np.ndarray]:
    """Waits for the first decision that shows the choices, so that the arm's pose cannot carry the cue."""
    while env.steps < env.choice_opens or env.steps % STRIDE:
        yield toward(env, env.hand, OPEN)
    height = 0.058 if env.task.name == "ShellGameTouch" else 0.028  # above its centre, and within touching distance
    while not env.won or env.steps % STRIDE:
        goal = env.places[int(env.world.oracle_info)] + (0, 0, height)
        # Come down inside a funnel, which keeps the hand clear of the neighbours.
        goal[2] += min(np.linalg.norm(goal[:2] - env.hand[:2]), 0.1)
        yield toward(env, goal, OPEN, gain=14)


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
