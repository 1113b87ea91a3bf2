"""A small 3D world that needs no simulator: a table, a gripper, two cameras and five tasks.

    stack    The paper's robot task. Put the blue block on the red one, which stands at one of three heights.
    shell    A ball is shown, then three cups come down. Touch the one that hides it.
    colour   A cube is shown and vanishes, then three appear. Touch the one of its colour.
    order    The ball is shown under one cup, and later under another. Touch the one that had it first.
    delay    The ball is shown once, and then other things roll about for 40 to 100 decisions. Touch its cup.

The first three are the quickstart's. The last two lie beyond the paper's memory, and are for extended_memory.py.
All but `stack` need a memory. The first thing touched is the answer, so trying all three does not
work. The instruction never changes. And the hand is held still until the cue has left the geometry window, so a
policy cannot note the answer down in its own pose.

state (4): the position between the fingertips, in metres, and whether they are closed.
action (4): the hand's motion (1 = 5 cm), then the gripper (below 0 opens, above 0 closes).
x runs to the right of the head camera's picture, y away from it and z up from the table.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from envs import Env, Observation, Task
from pipeline.raycast import BALL, CYLINDER, Camera, Solid, render

PIXELS = 48
SPEED = 0.05  # metres per step, at an action of 1
HALF = 0.03  # half of a block's side
REACH = np.array([[-0.25, -0.15, HALF], [0.25, 0.17, 0.28]])  # the lowest and highest corner of where the hand can go
GRIP = 0.025  # how far from a block's centre the fingers may close and still hold it
TOP = 0.08  # the height of the cups and cubes to choose from

# The memory tasks' timetable, in steps. A decision comes every 4, so only decision 0 sees the cue, and the hand is
# free from decision 5 on. Even the paper's longest geometry window, of 5 frames, has lost the cue by then.
CUE_ENDS, CUBES_APPEAR, HAND_IS_FREE = 4, 8, 20
# An entry's spatial tokens see the frames before it, which could give an order away. So the cues of `order` never
# share a window, and neither is in the first frame, which fills an early one.
ORDER_CUES = [4, 24]

RED, GREEN, BLUE, YELLOW = (0.93, 0.22, 0.2), (0.2, 0.75, 0.33), (0.18, 0.42, 0.95), (1.0, 0.82, 0.1)
WOOD, STONE, CUP, SHELL, STEEL = (0.93, 0.83, 0.68), (0.6, 0.62, 0.66), (0.5, 0.35, 0.7), (1, 1, 1), (0.25, 0.27, 0.32)

INSTRUCTIONS = {
    "stack": "stack blue on red",
    "shell": "find the hidden ball",
    "colour": "touch the same colour",
}
BEYOND = [
    Task("order", "beyond", "find the first ball", max_steps=64),  # so short that no entry leaves a bank of 16
    Task("delay", "beyond", "wait and find the ball", max_steps=460),
]
DISTURBANCES = ("moved_camera", "recoloured", "occluder")  # suites for evaluation only, with tasks like stack.occluder


class Tabletop(Env):
    pixels, state_dim, action_dim = PIXELS, 4, 4

    @staticmethod
    def prepare() -> dict[str, str]:
        return {"tabletop": "1"}  # raise this when the rules or the pictures change

    @staticmethod
    def tasks() -> list[Task]:
        return [
            Task(game if suite == "tabletop" else f"{game}.{suite}", suite, instruction, max_steps=60)
            for suite in ("tabletop", *DISTURBANCES)
            for game, instruction in INSTRUCTIONS.items()
        ] + BEYOND

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.game = task.name.partition(".")[0]

    def start(self, episode: int | None) -> None:
        """Every start is drawn from the seed, and evaluation's seeds are not those of the demonstrations."""
        rng = self.np_random
        self.hand, self.closed = rng.uniform([-0.05, 0.1, 0.2], [0.05, 0.14, 0.22]), False
        if self.game == "stack":
            side = rng.choice([-1, 1])  # the blue block is on one side of the table, and the red on the other
            self.blue = np.array([side * rng.uniform(0.06, 0.18), rng.uniform(-0.1, 0.06), HALF])
            self.red = np.array(
                [-side * rng.uniform(0.06, 0.18), rng.uniform(-0.1, 0.06), HALF + 0.04 * rng.integers(3)]
            )
            self.held = False
        else:
            self.places = np.array([[-0.15, -0.04], [0, -0.04], [0.15, -0.04]]) + rng.uniform(-0.015, 0.015, (3, 2))
            self.colours = rng.permutation([RED, GREEN, BLUE])
            self.answer = int(rng.integers(3))  # independent of all that stays visible
            self.touched: int | None = None
            self.cues, self.free = [0], HAND_IS_FREE  # the steps at which the cups are up, and the hand is let go
        if self.game == "order":
            self.cues, self.free = ORDER_CUES, ORDER_CUES[1] + HAND_IS_FREE
            self.second = (self.answer + int(rng.integers(1, 3))) % 3
        if self.game == "delay":  # its cue is not in the first frame either, or keeping that one would be enough
            shown = CUE_ENDS * int(rng.integers(1, 5))
            self.cues, self.free = [shown], shown + CUE_ENDS * int(rng.integers(41, 102))
            self.swings = rng.uniform([0.03, 0], [0.12, 2 * np.pi], (2, 2))  # each distractor's rate and phase

        turn, height, self.table, self.light = 0.0, 0.42, np.array(WOOD), np.ones(3)
        if self.task.suite == "moved_camera":  # 5 to 15 degrees round the table, and up to 5 cm up or down
            turn, height = rng.choice([-1, 1]) * np.radians(rng.uniform(5, 15)), height + rng.uniform(-0.05, 0.05)
        if self.task.suite == "recoloured":
            self.table, self.light = rng.uniform(0.6, 1, 3), rng.uniform(0.8, 1.1, 3)
        self.head = Camera((0.55 * np.sin(turn), -0.55 * np.cos(turn), height), (0, 0, 0.08), degrees=42)
        self.scenes = [self.scene()]  # one per step, from which `video` is drawn

    # ---------------------------------------------------------------------------------------------------------- rules

    def move(self, action: np.ndarray) -> bool:
        motion, close = SPEED * action[:3].clip(-1, 1), bool(action[3] > 0)
        success = self.move_blocks(motion, close) if self.game == "stack" else self.move_to_choose(motion, close)
        self.scenes.append(self.scene())
        return success

    def move_blocks(self, motion: np.ndarray, close: bool) -> bool:
        """Physics by rules: a held block follows the hand, a tower stops what comes from above, and things fall."""
        top = self.red[2] + HALF
        if close and not self.closed:
            self.held = bool(np.abs(self.hand - self.blue).max() < GRIP)
        self.closed = close
        if self.held and not close:
            self.held = False
            off_centre, fall = np.abs(self.blue - self.red)[:2].max(), self.blue[2] - HALF - top
            if off_centre < 0.8 * HALF and fall < HALF:  # it stays if it is well supported and is set down gently
                self.blue[2] = top + HALF
                return True
            if off_centre < 2 * HALF:  # otherwise it tumbles off, and the trial is over
                self.blue[1], self.lost = self.red[1] - 2.5 * HALF, True
            self.blue[2] = HALF

        motion = (self.hand + motion).clip(*REACH) - self.hand
        underside = self.blue - [0, 0, HALF] if self.held else self.hand - [0, 0, 0.01]
        over_tower = np.abs(underside + motion - self.red)[:2].max() < (2 * HALF if self.held else 1.5 * HALF)
        if over_tower and underside[2] < top - 0.005:  # it comes from the side, and knocks the red block down
            self.red, self.lost = np.array([self.red[0], self.red[1] - 2.5 * HALF, HALF]), True
        motion[2] = max(motion[2], (top if over_tower else 0) - underside[2])
        self.hand = self.hand + motion
        self.blue = self.blue + motion * self.held
        return False

    def move_to_choose(self, motion: np.ndarray, close: bool) -> bool:
        if self.steps <= self.free:
            return False
        self.hand, self.closed = (self.hand + motion).clip(*REACH), close
        distances = np.linalg.norm(self.places - self.hand[:2], axis=1)
        if self.hand[2] < TOP + 0.02 and distances.min() < 0.05:
            self.touched = int(distances.argmin())
            self.lost = self.touched != self.answer
        return self.touched == self.answer

    # ------------------------------------------------------------------------------------------------------- pictures

    def scene(self) -> list[Solid]:
        solids = [Solid((0, 0.05, -0.02), (0.6, 0.4, 0.02), self.table)]
        hand = self.hand
        if self.game == "stack":
            solids += [Solid(self.blue.copy(), [HALF] * 3, BLUE), Solid(self.red, [HALF] * 3, RED)]
            if (pedestal := (self.red[2] - HALF) / 2) > 0:
                solids.append(Solid((*self.red[:2], pedestal), (HALF, HALF, pedestal), STONE))
        elif self.game != "colour":
            latest = max((step for step in self.cues if step <= self.steps), default=-CUE_ENDS)
            ball = self.second if latest in self.cues[1:] and self.steps < latest + CUE_ENDS else self.answer
            solids.append(Solid((*self.places[ball], HALF), [HALF] * 3, YELLOW, BALL))
            for cup, place in enumerate(self.places):
                # The cups come down. When all is over the hand lifts the chosen one, for whoever watches the video.
                lift = 0.09 * (1 if cup == self.touched else max(1 - (self.steps - latest) / CUE_ENDS, 0))
                solids.append(Solid((*place, lift + TOP / 2), (0.042, 0.042, TOP / 2), CUP, CYLINDER))
            if self.touched is not None:
                hand = np.array([*self.places[self.touched], 0.08 + TOP])
        elif self.steps < CUE_ENDS:
            solids.append(Solid((0, -0.04, TOP / 2), [TOP / 2] * 3, self.colours[self.answer]))
        elif self.steps >= CUBES_APPEAR:
            solids += [Solid((*self.places[i], TOP / 2), [TOP / 2] * 3, self.colours[i]) for i in range(3)]

        gap = 0.05 if not self.closed else 0.036 if self.game == "stack" and self.held else 0.008
        solids += [Solid(hand + (side * gap, 0, 0.02), (0.006, 0.012, 0.03), STEEL) for side in (-1, 1)]  # fingers
        solids.append(Solid(hand + (0, 0, 0.062), (0.058, 0.018, 0.012), SHELL))  # palm
        solids.append(Solid(hand + (0, 0, 0.324), (0.016, 0.016, 0.25), SHELL, CYLINDER))  # arm
        if self.game == "delay":  # one ball rolls to and fro before the cups, and one behind them
            for (rate, phase), y, colour in zip(self.swings, (-0.13, 0.1), (RED, BLUE), strict=True):
                solids.append(Solid((0.22 * np.sin(rate * self.steps + phase), y, HALF), [HALF] * 3, colour, BALL))
        if self.task.suite == "occluder":  # a post that crosses in front of the head camera, after the cue has gone
            solids.append(Solid((0.015 * (self.steps - 20), -0.25, 0.2), (0.03, 0.03, 0.2), STONE, CYLINDER))
        return solids

    def observe(self) -> Observation:
        head, self.depth = render(self.scenes[-1], self.head, PIXELS, self.light)
        at_wrist = Camera(self.hand + (0, -0.08, 0.05), self.hand + (0, -0.02, -0.1), degrees=100)
        wrist, _ = render(self.scenes[-1], at_wrist, PIXELS, self.light)
        state = np.array([*self.hand, self.closed], np.float32)
        return {"images": {"head": head, "wrist": wrist}, "state": state, "instruction": self.task.instruction}

    def video(self) -> Sequence[np.ndarray]:
        """The head camera's view at every step, far sharper than the policy sees it. Shrinking smooths the edges."""
        pictures = (render(scene, self.head, 360, self.light)[0] for scene in self.scenes)
        return [np.asarray(Image.fromarray(each).resize((240, 240), Image.Resampling.LANCZOS)) for each in pictures]
