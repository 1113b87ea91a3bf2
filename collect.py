"""Scripted demonstrations, so that the `tiny` model can be trained without downloading a data set.

    python collect.py --bench libero

The experts read object poses straight from the simulator. The files hold none of that: only what the robot senses,
what the expert did, and the depth that the geometry stand-in learns from. `train.py` calls `collect` by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import tyro
from tqdm import tqdm

from envs import Env, benchmark
from experts import EXPERTS
from pipeline.data.demos import write_episode
from pipeline.errors import UserError, at_least, short_errors
from pipeline.jobs import Job
from pipeline.workers import Workers

ATTEMPTS = 30  # fresh resets that one demonstration may take before we give up


@dataclass(frozen=True)
class Options:
    """Write scripted demonstrations. Those already in the folder are kept, so a stopped run continues."""

    bench: str = "tabletop"
    """The benchmark: tabletop, libero, libero-mem or mikasa."""
    tasks: tuple[str, ...] = ()
    """Task or suite names. Default: all that have a scripted expert, but for order and delay."""
    episodes: int | None = None
    """Demonstrations per task. Default: as many as train.py uses."""
    workers: int | None = None
    """Simulator processes. Default: one per core, but at most 4."""
    out: Path = Path("demos")
    """The files go to OUT/BENCH/TASK/NUMBER.npz."""


def demonstrate(env: Env, job: Job, bench: str, path: Path) -> None:
    """Run the expert from fresh random resets until it succeeds, and write that episode to `path`."""
    expert, stride = EXPERTS[bench], benchmark(bench).stride
    for attempt in range(ATTEMPTS):
        observation, _ = env.reset(seed=job.seed("demonstration", attempt))
        observations, depths, actions, patience = [], [], [], min(expert.patience, env.max_steps)
        for step, action in enumerate(islice(expert.script(env), patience)):
            if step % stride == 0:
                observations.append(env.observe() if step else observation)
                depths.append(env.depth)
                # Push the hand off course, but record what the expert meant. The data then show how to recover
                # from the small errors that a learner makes (DART, Laskey et al. 2017).
                push = np.pad(env.np_random.normal(0, expert.push, 3), (0, len(action) - 3))
                # A learner is also slower than the expert, and its bank shows it. So we sometimes hold the hand back,
                # which puts such histories into the data.
                dawdling = expert.dawdle > 0 and step > 0 and env.np_random.random() < expert.dawdle
                instead = expert.blunder(env)
            actions.append(action)
            if not dawdling:
                gripper = action[-1]
            executed = next(instead, np.append(action[:-1] * (0.3 if dawdling else 1), gripper))
            env.execute(executed + push * (step % stride >= stride - expert.push_steps))
            if env.lost:
                break
        if env.won and len(actions) < patience:
            arrays = {
                "actions": np.array(actions, np.float32),
                "states": np.stack([seen["state"] for seen in observations]),
            }
            if env.depth is not None:
                arrays["depth"] = np.array(depths, np.float16)
            for camera in observation["images"]:
                arrays[f"images/{camera}"] = np.stack([seen["images"][camera] for seen in observations])
            task = env.task
            write_episode(path, arrays, bench=bench, task=task.name, instruction=task.instruction, stride=stride)
            return
    raise UserError(f"the expert failed {env.task.name} {ATTEMPTS} times in a row. Leave it out with --tasks.")


def collect(options: Options) -> list[Path]:
    """Make whichever of the demonstrations are missing. Return the paths of them all."""
    at_least(1, episodes=options.episodes, workers=options.workers)
    bench = benchmark(options.bench)
    if options.bench not in EXPERTS:
        raise UserError(f"{options.bench} has no scripted expert. Give train.py demonstrations with --data.")
    expert = EXPERTS[options.bench]
    known = expert.episodes
    counts = {task: options.episodes or count for name, count in known.items() for task in bench.select([name])}
    tasks = bench.select(options.tasks or expert.usual or list(known))
    for task in tasks:
        if task not in counts:
            raise UserError(f"{task.name} has no scripted expert. Pass --tasks from {', '.join(known)}.")
    jobs = [Job(task, episode) for task in tasks for episode in range(counts[task])]
    paths = {job: options.out / options.bench / job.task.name / f"{job.episode:04d}.npz" for job in jobs}
    missing = [job for job in jobs if not paths[job].exists()]
    print(f"Scripted demonstrations in {options.out / options.bench}: {len(jobs) - len(missing)} of {len(jobs)} exist")
    progress = tqdm(total=len(missing), desc="demonstrations", disable=not missing)
    with progress, Workers(bench, missing, options.workers) as workers:
        while workers.busy:
            for slot, job in workers.assign():
                workers.call(slot, demonstrate, job, options.bench, paths[job])
            progress.update(len(list(workers.ready())))
    return list(paths.values())


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    collect(tyro.cli(Options, args=argv))


if __name__ == "__main__":
    main()
