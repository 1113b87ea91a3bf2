"""Scripted demonstrations, so that the `tiny` model can be trained without downloading a data set.

    python collect.py --bench libero

The expert reads object poses straight from the simulator. The files hold none of that: only what the robot senses,
what the expert did, and the depth that the geometry stand-in learns from. `train.py` calls `collect` by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import tyro
from tqdm import tqdm

from envs import Libero, benchmark
from pipeline.demos import write_episode
from pipeline.errors import UserError, at_least, short_errors
from pipeline.workers import Job, Workers

OPEN, CLOSED = -1.0, 1.0
PATIENCE = 160  # steps. The expert needs about 120; beyond this it is stuck, which is nothing to imitate
ATTEMPTS = 10  # fresh resets that one demonstration may take before we give up


@dataclass(frozen=True)
class Options:
    """Write scripted demonstrations. Those already in the folder are kept, so a stopped run continues."""

    bench: str
    """The benchmark: libero."""
    tasks: tuple[str, ...] = ()
    """Task or suite names. Default: all that have a scripted expert."""
    episodes: int = 12
    """Demonstrations per task."""
    workers: int | None = None
    """Simulator processes. Default: one per core, at most 16."""
    out: Path = Path("demos")
    """The files go to OUT/BENCH/TASK/NUMBER.npz."""


def bounding_box(env: Libero, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest corner of an object. LIBERO builds every collision shape out of boxes."""
    sim = env.world.sim
    boxes = [sim.model.geom_name2id(geom) for geom in env.world.objects_dict[name].contact_geoms]
    # A box with half-sizes s and rotation R reaches |R| s from its centre, along each axis of the world.
    reach = np.einsum("nij,nj->ni", np.abs(sim.data.geom_xmat[boxes].reshape(-1, 3, 3)), sim.model.geom_size[boxes])
    centres = sim.data.geom_xpos[boxes]
    return (centres - reach).min(axis=0), (centres + reach).max(axis=0)


def pick_and_place(env: Libero) -> Iterator[np.ndarray]:
    """The libero_object expert: yields one action at a time, and expects it to be executed before the next."""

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


def demonstrate(env: Libero, job: Job, bench: str, path: Path) -> None:
    """Run the expert from fresh random resets until it succeeds, and write that episode to `path`."""
    stride = benchmark(bench).stride
    for attempt in range(ATTEMPTS):
        observation, _ = env.reset(seed=job.seed("demonstration", attempt))
        observations, depths, actions, success = [], [], [], False
        for step, action in enumerate(islice(pick_and_place(env), PATIENCE)):
            if step % stride == 0:
                observations.append(env.observe() if step else observation)
                depths.append(env.depth)
                # Push the hand off course, but record what the expert meant. The data then show how to recover
                # from the small errors that a learner makes (DART, Laskey et al. 2017).
                push = np.pad(env.np_random.normal(0, 0.1, 3), (0, 4))
            actions.append(action)
            success = env.move(action + push)
        if success and len(actions) < PATIENCE:
            arrays = {
                "actions": np.array(actions, np.float32),
                "states": np.stack([seen["state"] for seen in observations]),
                "depth": np.array(depths, np.float16),
            }
            for camera in observation["images"]:
                arrays[f"images/{camera}"] = np.stack([seen["images"][camera] for seen in observations])
            write_episode(
                path, arrays, bench=bench, task=env.task.name, instruction=env.task.instruction, stride=stride
            )
            return
    raise UserError(f"the expert failed {env.task.name} {ATTEMPTS} times in a row. Leave it out with --tasks.")


def collect(options: Options) -> list[Path]:
    """Make whichever of the demonstrations are missing. Return the paths of them all."""
    at_least(1, episodes=options.episodes, workers=options.workers)
    bench = benchmark(options.bench)
    tasks, scripted = bench.select(options.tasks or bench.scripted), bench.select(bench.scripted)
    for task in tasks:
        if task not in scripted:
            raise UserError(f"{task.name} has no scripted expert. Pass --tasks from {', '.join(bench.scripted)}.")
    jobs = [Job(task, episode) for task in tasks for episode in range(options.episodes)]
    paths = {job: options.out / options.bench / job.task.name / f"{job.episode:04d}.npz" for job in jobs}
    missing = [job for job in jobs if not paths[job].exists()]
    print(f"Scripted demonstrations in {options.out / options.bench}: {len(jobs) - len(missing)} of {len(jobs)} exist")
    progress = tqdm(total=len(missing), desc="demonstrations", disable=not missing)
    with progress, Workers(bench.env, missing, options.workers) as workers:
        while workers.busy:
            for worker, job in workers.assign():
                workers.call(worker, demonstrate, job, options.bench, paths[job])
            progress.update(len(list(workers.ready())))
    return list(paths.values())


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    collect(tyro.cli(Options, args=argv))


if __name__ == "__main__":
    main()
