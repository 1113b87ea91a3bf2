"""From chunks of actions at 30 Hz, which come late, to a smooth and bounded stream of targets at 100 Hz."""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from pipeline.errors import UserError
from pipeline.robot.gdk import ARMS, G2, PERIOD, Fault, Stop

BLEND = 6  # steps over which the gap between an old chunk and a new one fades
GRIPPER_SECONDS = 0.3  # from open to closed, at the fastest
MAX_LAG = 0.3  # radians. A joint that is so far behind its target is blocked, or no longer listens.
LIMIT_SLACK = 0.04  # radians that an arm may rest beyond the SDK's limits, as the URDF's are wider


class Plan:
    """The chunk that is being followed, and the episode's clock, in steps of the data.

    The clock runs with real time, but stands still while there is no action to follow. So a slow server makes the
    robot pause, and decisions still lie exactly a stride of motion apart, as they did in training.
    """

    def __init__(self, pose: np.ndarray) -> None:
        self.now = self.joined = 0.0
        self.steps: np.ndarray = np.zeros(1)
        self.actions, self.gap = pose[None], np.zeros_like(pose)

    def follow(self, decision: int, chunk: np.ndarray, target: np.ndarray) -> None:
        """Go over to the chunk that was decided at that step. Its action j is where to be j + 1 steps later.

        Those whose time has passed are thereby dropped. What is left starts from `target`, where we are now.
        """
        self.steps, self.actions, self.joined = decision + 1.0 + np.arange(len(chunk)), chunk, self.now
        self.gap = target - self.interpolate()

    def interpolate(self) -> np.ndarray:
        return np.array([np.interp(self.now, self.steps, column) for column in self.actions.T])

    def advance(self, steps: float) -> np.ndarray:
        self.now = min(self.now + steps, self.steps[-1])
        return self.interpolate() + self.gap * max(1 - (self.now - self.joined) / BLEND, 0)

    @property
    def exhausted(self) -> bool:
        return bool(self.now >= self.steps[-1])


class Stream:
    """The only way to the motors. Every command has passed the health check, the speed cap and the limits."""

    def __init__(self, robot: G2, speed: float, live: bool) -> None:
        self.robot, self.live = robot, live
        self.pose = robot.measure()
        self.target = self.pose.clip(robot.low, robot.high)  # the SDK plans nothing, so we must start where it stands
        if (beyond := np.abs(self.target - self.pose)).max() > LIMIT_SLACK:
            name, value = robot.names[beyond.argmax()], self.pose[beyond.argmax()]
            raise UserError(f"{name} is at {value:.3f}, beyond its known range. Bring it back with the vendor's tools.")
        self.longest = PERIOD * np.array([speed] * len(ARMS) + [*np.abs(robot.closed - robot.open) / GRIPPER_SECONDS])
        self.due = time.monotonic()

    def tick(self, wanted: np.ndarray) -> None:
        """Wait for the next hundredth of a second, and take one step towards `wanted`."""
        self.robot.look()
        self.due = max(self.due + PERIOD, time.monotonic())  # after a stall, do not hurry to catch up
        time.sleep(max(self.due - time.monotonic(), 0))
        self.pose = self.robot.measure()
        lag = np.abs(self.target - self.pose)[: len(ARMS)]  # a gripper may well be blocked, by what it holds
        if self.live and lag.max() > MAX_LAG:
            raise Fault(f"{ARMS[lag.argmax()]} is {lag.max():.2f} rad from its target, and may be blocked")
        step = (wanted - self.target).clip(-self.longest, self.longest)
        self.target = (self.target + step).clip(self.robot.low, self.robot.high)
        if self.live:
            self.robot.send(self.target)

    def hold(self, until: Callable[[], bool]) -> None:
        while not until():
            self.tick(self.target)

    def glide(self, goal: np.ndarray, speed: float) -> None:
        """Move in a straight line in joint space. Nothing checks that the way is free."""
        start, goal = self.target, goal.clip(self.robot.low, self.robot.high)
        longest = np.minimum(self.longest, [speed * PERIOD] * len(ARMS) + [np.inf] * 2)
        for share in np.linspace(0, 1, int((np.abs(goal - start) / longest).max()) + 2):
            self.tick(start + share * (goal - start))

    def settle(self) -> None:
        """Repeat the last target for a moment, for as long as the robot is well, so that it comes to rest there."""
        with suppress(Stop):
            for _ in range(20 * self.live):
                time.sleep(PERIOD)
                self.robot.measure()
                self.robot.send(self.target)
