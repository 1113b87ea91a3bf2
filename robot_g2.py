"""Run a served checkpoint on the AGIBOT G2, and score it by the paper's protocol. Read docs/robot.md first.

    python robot_g2.py --task stacking              # a dry run: shows what it would send
    python robot_g2.py --task stacking --move

THIS HAS NEVER RUN ON A REAL ROBOT. Ceasing to send commands is no emergency stop: keep a hand on the real one.
It needs Python 3.10 or later and the robot's SDK, but no torch.
"""

import gc
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from pipeline.data.video import write_video
from pipeline.errors import UserError, at_least, short_errors
from pipeline.jobs import Job, Task
from pipeline.results import Results
from pipeline.robot.gdk import G2, PERIOD, Fault, Frame, Stop
from pipeline.robot.motion import Plan, Stream
from pipeline.robot.remote import Remote, in_background

# Paper: three tasks, with 20 trials of each set-up. Ours: the wording, and the time limits, in steps at 30 Hz.
STACK = "put the blue block on the red block"
ORGANISE = "press the button, store the block, put the box in the drawer, and press the button again"
TASKS = [
    *(Task(f"stacking-{height}", "stacking", STACK, 1800) for height in ("low", "middle", "high")),
    Task("organization", "organization", ORGANISE, 5400),
    Task("packaging", "packaging", "pack the case, the manual, the cable and the charger", 5400),
]
PATIENCE = 2  # seconds without an action to follow, after which we stop
RETURN_SPEED = 0.3  # rad/s, to the start pose
MAX_SPEED = 3.1  # rad/s, the arms' own
DRY_SECONDS = 3
VIDEO_FPS = 10


@dataclass(frozen=True)
class Options:
    """Run a served checkpoint on the AGIBOT G2. The same command again continues the trials."""

    task: Literal["stacking", "organization", "packaging"] = "stacking"
    """One of the paper's. The table covers all that --out has trials of."""
    move: bool = False
    """Really move the robot. Without this, it only shows what it would send."""
    server: str = "ws://127.0.0.1:8000"
    """Where serve.py listens. Set STVLA_API_KEY if it has a key."""
    instruction: str | None = None
    """Default: the only one in the training data, or else the task's."""
    trials: int = 20
    """Per set-up. Stacking has three."""
    seconds: float | None = None
    """Of motion in each trial, at most. Default: 60 for stacking, 180 for the others, and 3 in a dry run."""
    speed: float = 1.0
    """The cap on each joint's speed, in rad/s."""
    gripper_state: tuple[float, float] | None = None
    """A gripper's state in the training data, when open and when closed. Default: the SDK's own units."""
    gripper_action: tuple[float, float] | None = None
    """Likewise, for its action."""
    out: Path = Path("runs/g2-trials")
    """For the results and the videos."""


def act(
    stream: Stream, policy: Remote, instruction: str, seconds: float, over: Callable[[], bool], film: list[Frame]
) -> int:
    """One episode, which is the paper's loop. The robot follows one chunk while the next is being worked out.

    Returns the number of steps.
    """
    stride, fps, robot = policy.about["stride"], policy.about["fps"], stream.robot
    plan, decision, waited, started = Plan(stream.target), 0, time.monotonic(), time.monotonic()
    asked: deque[tuple[int, Future]] = deque()
    while plan.now < seconds * fps and not over():
        if plan.now >= decision:  # three cameras and 16 values in...
            asked.append((decision, policy.ask(robot.frames, stream.pose, instruction, reset=decision == 0)))
            decision += stride
        if asked and asked[0][1].done():  # ...and a chunk out
            step, answer = asked.popleft()
            plan.follow(step, answer.result(), stream.target)
            if not stream.live:
                print(f"step {step:4}: would be sending {np.array2string(stream.target, 200, 2, True, sign=' ')}")
        if not plan.exhausted:
            waited = time.monotonic()
        elif time.monotonic() - waited > PATIENCE:
            raise Stop(f"the server has given no action to follow for {PATIENCE} s")
        stream.tick(plan.advance(PERIOD * fps))
        if len(film) <= (time.monotonic() - started) * VIDEO_FPS:
            film.append(robot.frames[robot.cameras[0]])
    return round(plan.now)


def question(text: str) -> Future:
    """The operator's answer, when it comes. Meanwhile the stream goes on, and so do its checks."""

    def read() -> str:
        if sys.stdin.isatty():  # a key that was pressed earlier must not start the robot
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        print(text, end=" ", flush=True)
        if not (line := sys.stdin.readline()):
            raise Stop("the input has ended, so there is no operator")
        return line.strip().lower()

    return in_background(read)


def wait_for(stream: Stream, future: Future) -> Any:
    stream.hold(until=future.done)
    return future.result()


def save_film(film: list[Frame], path: Path) -> None:
    if film:
        write_video((frame.decode() for frame in film), Fraction(VIDEO_FPS), path)


def trial(stream: Stream, policy: Remote, job: Job, instruction: str, seconds: float, results: Results) -> None:
    name = f"{job.task.name}-{job.episode}"
    wait_for(stream, question(f"\n{name}. Clear the arms' way, and press Enter to move to the start pose:"))
    stream.glide(policy.start_pose, RETURN_SPEED)
    wait_for(stream, question(f"Set the scene for {job.task.name}, stand back, and press Enter to run:"))
    outcome = question("Running. Enter ends it; type s for a success or f for a failure first:")
    film: list[Frame] = []
    try:
        steps = act(stream, policy, instruction, seconds, outcome.done, film)
        if not outcome.done():
            print("\nTime is up. s or f:", end=" ", flush=True)
        saving = in_background(save_film, film, results.folder / f"{name}.mp4")
        answer = wait_for(stream, outcome)
        while answer not in ("s", "f"):
            answer = wait_for(stream, question("Type s for a success, or f for a failure:"))
    except (Stop, KeyboardInterrupt) as error:  # it will be run again, but the video of what went wrong is kept
        if not isinstance(error, Fault):
            stream.settle()
        stream.live = False
        save_film(film, results.folder / f"{name}-stopped-{time.strftime('%Y%m%d-%H%M%S')}.mp4")
        raise
    results.add(job, {"success": answer == "s", "steps": steps, "instruction": instruction})
    wait_for(stream, saving)


@contextmanager
def connected(cameras: list[str]) -> Iterator[G2]:
    try:
        import agibot_gdk as gdk
    except ImportError as error:
        raise UserError(f"the robot's SDK does not load ({error}). Install it, and source its env.sh first.") from None
    if gdk.gdk_init() != gdk.GDKRes.kSuccess:
        raise UserError("the SDK did not start. Check the cable, and that no other program is using the robot.")
    with ExitStack() as stack:
        stack.callback(gdk.gdk_release)
        try:
            robot = G2(gdk, cameras)
        except RuntimeError as error:
            raise UserError(f"the robot does not answer ({error}). Check the cable and the firewall.") from None
        stack.callback(robot.camera.close_camera)
        for stop in (signal.SIGTERM, signal.SIGHUP):  # these end the run as Ctrl-C does
            stack.callback(signal.signal, stop, signal.signal(stop, signal.default_int_handler))
        gc.freeze()  # a full garbage collection can take longer than ten commands. This leaves it little to look at.
        stack.callback(gc.unfreeze)
        yield robot


def choose_instruction(options: Options, known: list[str]) -> str:
    usual = next(task.instruction for task in TASKS if task.suite == options.task)
    if not options.instruction and len(known) > 1 and usual not in known:
        raise UserError(f"the policy was not trained on {usual!r}. Pass --instruction, with one of: {known[:10]}")
    return options.instruction or (known[0] if len(known) == 1 else usual)


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv, config=(tyro.conf.FlagCreatePairsOff,))
    at_least(0.01, trials=options.trials, seconds=options.seconds, speed=options.speed)
    if options.speed > MAX_SPEED:
        raise UserError(f"the arms can do {MAX_SPEED} rad/s. Pass a lower --speed.")
    with closing(Remote(options.server)) as policy, connected(policy.about["cameras"]) as robot:
        instruction = choose_instruction(options, policy.about["instructions"])
        policy.use_units(robot, options.gripper_state, options.gripper_action)
        stream = Stream(robot, options.speed, live=options.move)
        if not options.move:
            print(f"A dry run of {instruction!r}. Nothing is sent to the robot; --move would.")
            print(
                f"Measured pose: {stream.pose.round(2).tolist()}\nStart pose:    {policy.start_pose.round(2).tolist()}"
            )
            act(stream, policy, instruction, options.seconds or DRY_SECONDS, lambda: False, [])
            return

        results = Results(options.out, {"bench": "g2", "checkpoint_sha256": policy.about["checkpoint_sha256"]})
        jobs = [Job(task, number) for task in TASKS if task.suite == options.task for number in range(options.trials)]
        try:
            for job in jobs:
                if not results.has(job):
                    trial(stream, policy, job, instruction, options.seconds or job.task.max_steps / 30, results)
        except (Stop, KeyboardInterrupt) as error:
            if not isinstance(error, Fault):
                stream.settle()
            raise UserError(
                f"stopped, because {str(error) or 'it was interrupted'}. Nothing more is sent, and no fault was "
                "cleared. Make the robot safe, and run the same command to go on with this trial."
            ) from None
        finally:
            done = [Job(task, number) for task in TASKS for name, number in results.records if name == task.name]
            if done:
                print(f"\n{results.finish(done, options.server)}\nresults.json and the videos are in {options.out}")


if __name__ == "__main__":
    main()
