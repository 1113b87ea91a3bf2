"""Score a checkpoint in a simulator.

    python eval.py --ckpt runs/libero-tiny-1

Worker processes run the environments. This process holds the policy, with one memory per worker, and answers all the
workers that are waiting in one batch. Run the same command again to continue after an interruption.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from tqdm import tqdm

from envs import Benchmark, Env, Observation, benchmark
from pipeline.checkpoint import Checkpoint, fingerprint
from pipeline.errors import UserError, at_least, short_errors
from pipeline.figures import write_video
from pipeline.policy import Policy
from pipeline.results import Results
from pipeline.workers import Job, Workers

QUICK_TRIALS = 10  # episodes per task for `tiny`, whose users are mostly on a laptop


@dataclass(frozen=True)
class Options:
    """Score a checkpoint in a simulator. The same command again continues an interrupted run."""

    ckpt: str
    """The folder that train.py printed, or a hub id that holds its files."""
    bench: str | None = None
    """Default: the one that it was trained on."""
    tasks: tuple[str, ...] = ()
    """Task or suite names. Default: those that it was trained on."""
    episodes: int | None = None
    """Per task. Default: 10 for tiny, and the benchmark's own number for paper."""
    seed: int = 7
    """With the task and the episode number, this sets the scene and the policy's noise."""
    workers: int | None = None
    """Simulator processes. Default: one per core, at most 16."""
    out: Path | None = None
    """Default: CKPT/eval-BENCH-seedSEED."""
    blank_images: bool = False
    """A control: the policy gets black pictures. What it still solves needs no vision."""


# These two run in a worker. Each returns an observation and, once the episode is over, its outcome.


def begin(env: Env, episode: int, seed: int) -> tuple[Observation, None]:
    return env.reset(seed=seed, options={"episode": episode})[0], None


def advance(env: Env, actions: np.ndarray) -> tuple[Observation, dict[str, Any] | None]:
    observation, _, terminated, truncated, info = env.step(actions)
    return observation, info if terminated or truncated else None


def blanked(observation: Observation) -> Observation:
    return observation | {"images": {camera: np.zeros_like(image) for camera, image in observation["images"].items()}}


def roll_out(policy: Policy, bench: Benchmark, jobs: Sequence[Job], results: Results, options: Options) -> None:
    """Run the episodes that `results` does not have yet. Keep a video of the first success and of the first failure."""
    todo = [job for job in jobs if not results.has(job)]
    films: dict[int, list[np.ndarray]] = {}  # each running episode so far: one frame per decision, cameras side by side
    bar = tqdm(total=len(jobs), initial=len(jobs) - len(todo), desc="episodes", smoothing=0)
    with bar, Workers(bench.env, todo, options.workers) as workers:
        while workers.busy:
            for worker, job in workers.assign():
                policy.reset(worker, seed=job.seed("noise", options.seed))
                workers.call(worker, begin, job.episode, job.seed("evaluation", options.seed))
                films[worker] = []

            waiting = {}
            for worker, (observation, outcome) in workers.ready():
                films[worker].append(np.hstack(list(observation["images"].values())))
                if outcome is None:
                    waiting[worker] = blanked(observation) if options.blank_images else observation
                    continue
                job, kind = workers.jobs[worker], "success" if outcome["success"] else "failure"
                if not any(results.folder.glob(f"{kind}-*.mp4")):
                    video = results.folder / f"{kind}-{job.task.name}-{job.episode}.mp4"
                    write_video(films[worker], Fraction(bench.fps, policy.stride), video)
                results.add(job, outcome["success"], outcome["steps"])
                bar.update()

            if waiting:
                for worker, actions in policy.act_batch(waiting).items():
                    workers.call(worker, advance, actions[: policy.stride])


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv, config=(tyro.conf.FlagCreatePairsOff,))
    at_least(1, episodes=options.episodes, workers=options.workers)
    checkpoint = Checkpoint.load(options.ckpt)
    training, config = checkpoint.training, checkpoint.model.config
    name, tiny = options.bench or training["bench"], training["preset"] == "tiny"
    bench = benchmark(name)

    tasks = bench.select(options.tasks or training["tasks"])
    episodes = options.episodes or (min(QUICK_TRIALS, bench.trials) if tiny else bench.trials)
    if episodes > bench.trials:
        raise UserError(f"{name} has {bench.trials} start states per task. Pass --episodes {bench.trials} or fewer.")
    jobs = [Job(task, episode) for task in tasks for episode in range(episodes)]
    unseen = sum(task.name not in training["tasks"] for task in tasks)
    print(f"{name}: {len(tasks)} tasks ({unseen} of them not in training), {episodes} episodes each")

    # Everything that an episode's outcome depends on. Outcomes from other settings are never mixed in.
    settings = {
        "bench": name,
        "checkpoint_sha256": fingerprint(options.ckpt),
        "seed": options.seed,
        "blank_images": options.blank_images,
        "protocol": {
            "rules": bench.protocol,
            "stride": checkpoint.preprocessor.stride,
            "horizon": config.expert.horizon,
        },
        "versions": bench.env.prepare() | {"torch": str(torch.__version__)},
    }
    home = Path(options.ckpt).expanduser()
    home = home if home.is_dir() else Path("runs") / home.name  # a hub id has no folder of its own
    folder = options.out or home / f"eval-{name}-seed{options.seed}{'-blank' if options.blank_images else ''}"
    results = Results(folder, settings)

    if tiny:
        torch.set_num_threads(1)  # it gains nothing from more, and idle threads spin on the simulators' cores
    roll_out(Policy(checkpoint), bench, jobs, results, options)
    print(results.finish(jobs, options.ckpt))
    print(f"results.json, episodes.jsonl and videos are in {folder}")


if __name__ == "__main__":
    main()
