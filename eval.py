"""Score a checkpoint in a simulator or, with --data, against recorded actions.

    python eval.py --ckpt runs/libero-tiny-1
    python eval.py --ckpt runs/custom-tiny-1 --data my/recordings

Worker processes run the environments. This process holds the policy, with one memory per environment, and answers
all that are waiting in one batch. Run the same command again to continue after an interruption.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from tqdm import tqdm

from envs import Benchmark, Env, Observation, benchmark
from pipeline.checkpoint import Checkpoint, fingerprint
from pipeline.data import sources
from pipeline.data.keys import Keys
from pipeline.data.video import write_video
from pipeline.errors import UserError, at_least, short_errors
from pipeline.explain import Explaining
from pipeline.jobs import Job
from pipeline.policy import Policy
from pipeline.prompt import PromptFormat
from pipeline.replay import compare
from pipeline.results import Results
from pipeline.workers import Workers


@dataclass(frozen=True)
class Options:
    """Score a checkpoint in a simulator. The same command again continues an interrupted run."""

    ckpt: str
    """The folder that train.py printed, a hub id that holds its files, or a released pi0.5 fine-tune."""
    bench: str | None = None
    """Default: the one that it was trained on."""
    tasks: tuple[str, ...] = ()
    """Task or suite names. Default: those that it was trained on."""
    data: tuple[str, ...] = ()
    """Folders or hub ids. Use no simulator, and compare with the actions of the episodes that training held out."""
    episodes: int | None = None
    """Per task. Default: the benchmark's own number, but 10 for tiny on LIBERO. With --data: in all, default 50."""
    seed: int = 7
    """With the task and the episode number, this sets the scene and the policy's noise."""
    workers: int | None = None
    """Simulator processes. Default: one per core, but at most 4."""
    out: Path | None = None
    """Default: CKPT/eval-BENCH-seedSEED."""
    blank_images: bool = False
    """A control: the policy gets black pictures. What it still solves needs no vision."""
    blank_memory: bool = False
    """A control: the bank is emptied before each decision."""
    explain: bool = False
    """Also write a video of each episode that shows the bank, and how much each entry was used."""
    compile: bool = False
    """For a GPU: wait for torch.compile, and then make each decision as one CUDA graph."""
    prompt: PromptFormat | None = None
    """For a released pi0.5: the prompt format that it was trained with, if the printed one is wrong."""
    tokenizer: str | None = None
    """For a released pi0.5: PaliGemma's tokenizer. Default: google/paligemma-3b-pt-224."""


# These three run in a worker.


def begin(env: Env, job: Job, seed: int) -> tuple[Observation, None]:
    return env.reset(seed=job.seed("evaluation", seed), options={"episode": job.episode})[0], None


def advance(env: Env, actions: np.ndarray) -> tuple[Observation, dict[str, Any] | None]:
    """The next observation and, if the episode is over, its outcome."""
    observation, _, terminated, truncated, info = env.step(actions)
    return observation, info if terminated or truncated else None


def film(env: Env, fps: float, path: Path) -> tuple[None, None]:
    frames = env.video()
    write_video(frames, Fraction(round(fps), round(env.steps / (len(frames) - 1))), path)  # plays in real time
    return None, None


def decide(policy: Policy, observations: dict[int, Observation], options: Options) -> dict[int, np.ndarray]:
    """The actions to execute in each slot, under whichever controls are switched on."""
    for slot, observation in observations.items():
        if options.blank_images:
            black = {camera: np.zeros_like(image) for camera, image in observation["images"].items()}
            observations[slot] = observation | {"images": black}
        if options.blank_memory:
            policy.forget(slot)
    return {slot: chunk[: policy.stride] for slot, chunk in policy.act_batch(observations).items()}


def roll_out(policy: Policy, bench: Benchmark, jobs: Sequence[Job], results: Results, options: Options) -> None:
    """Run the episodes that `results` does not have yet. Keep a video of the first success and of the first failure."""

    def explanation(job: Job, kind: str) -> Path:
        return results.folder / "explain" / f"{job.task.name}-{job.episode}-{kind}.mp4"

    def lacks_video(job: Job) -> bool:  # then it is run again, though its first outcome stands
        return options.explain and not any(explanation(job, kind).exists() for kind in ("success", "failure"))

    todo = [job for job in jobs if not results.has(job) or lacks_video(job)]
    filmed = {path.name.partition("-")[0] for path in results.folder.glob("*.mp4")}
    bar = tqdm(total=len(jobs), initial=len(jobs) - len(todo), desc="episodes", smoothing=0)
    with bar, Workers(bench, todo, options.workers) as workers:
        while workers.busy:
            for slot, job in workers.assign():
                policy.reset(slot, seed=job.seed("noise", options.seed))
                workers.call(slot, begin, job, options.seed)

            waiting = {}
            for slot, (observation, outcome) in workers.ready():
                if outcome is not None:
                    job, kind = workers.jobs[slot], "success" if outcome["success"] else "failure"
                    if not results.has(job):
                        results.add(job, outcome)
                    if isinstance(policy, Explaining):
                        policy.film(slot, explanation(job, kind), (observation, kind))
                    bar.update()
                    if kind not in filmed:
                        filmed.add(kind)
                        workers.call(
                            slot, film, bench.fps, results.folder / f"{kind}-{job.task.name}-{job.episode}.mp4"
                        )
                elif observation is not None:
                    waiting[slot] = observation

            if waiting:
                for slot, actions in decide(policy, waiting, options).items():
                    workers.call(slot, advance, actions)


def load(options: Options) -> tuple[Checkpoint, Path]:
    """The checkpoint, and the folder under which its evaluations go by default."""
    at_least(1, episodes=options.episodes, workers=options.workers)
    checkpoint = Checkpoint.load(options.ckpt, options.bench, options.prompt, options.tokenizer)
    trained = checkpoint.training["bench"]
    if options.bench not in (None, trained) and not benchmark(str(options.bench)).same_robot(benchmark(trained)):
        raise UserError(f"this checkpoint drives the robot of {trained}. Train one with --bench {options.bench}.")
    home = Path(options.ckpt).expanduser()
    return checkpoint, home if home.is_dir() else Path("runs") / home.name  # a hub id has no folder of its own


def policy_for(checkpoint: Checkpoint, options: Options) -> Policy:
    return (Explaining if options.explain else Policy)(checkpoint, compile=options.compile)


def evaluate_on_data(options: Options) -> None:
    for name in ("tasks", "workers", "blank_images", "blank_memory"):
        if getattr(options, name):
            raise UserError(f"--{name.replace('_', '-')} has no effect with --data. Leave it out.")
    checkpoint, home = load(options)
    training, pre = checkpoint.training, checkpoint.preprocessor
    folder = options.out or home / f"eval-{Path(options.data[0]).resolve().name}-recorded-seed{options.seed}"
    if (folder / "episodes.jsonl").exists():
        raise UserError(f"{folder} holds the results of a simulator. Pass another --out.")
    sources.check_outside(folder, options.data)

    bench = replace(benchmark(training["bench"]), widths=(len(pre.state.low), len(pre.action.low)))
    keys = Keys(**training.get("keys", {}))  # the columns that training was told to use
    episodes = sources.read(options.data, bench, keys, pre.cameras)
    if not bench.simulator and episodes[0].fps not in (None, training.get("fps", episodes[0].fps)):
        raise UserError(
            f"these data have {episodes[0].fps} steps a second. Pass some with {training['fps']}, as in training."
        )
    sources.check_stride(episodes, pre.stride)
    held_out = [episode for episode in episodes if episode.fingerprint() in training.get("held_out", ())]
    chosen = (held_out or episodes)[: options.episodes or sources.MAX_HELD_OUT]
    origin = "that training held out" if held_out else "that are not marked as held out, and may have been trained on"
    print(f"Replaying {len(chosen)} episodes {origin}")
    settings = {
        "bench": training["bench"],
        "checkpoint": options.ckpt,
        "seed": options.seed,
        "held_out": bool(held_out),
    }
    print(compare(policy_for(checkpoint, options), chosen, folder, settings))
    print(f"results.json and plots are in {folder}")


def evaluate(options: Options) -> Results:
    checkpoint, home = load(options)
    training, config = checkpoint.training, checkpoint.model.config
    name, tiny = options.bench or training["bench"], training["preset"] == "tiny"
    bench = benchmark(name)
    if options.blank_memory and not config.memory:
        raise UserError("--blank-memory has no effect, as this checkpoint has no memory. Leave it out.")

    labels = {*training["tasks"], *training.get("instructions", ())}
    known = bench.covered(labels)
    if not (tasks := bench.select(options.tasks) if options.tasks else known):
        raise UserError(f"this checkpoint was trained on none of the tasks of {name}. Name some with --tasks.")
    episodes = options.episodes or (bench.quick_trials if tiny else bench.trials)
    if bench.start_states and episodes > bench.start_states:
        raise UserError(f"{name} has {bench.start_states} start states per task. Pass --episodes with at most that.")
    jobs = [Job(task, episode) for task in tasks for episode in range(episodes)]
    unseen = sum(task not in known for task in tasks)
    print(f"{name}: {len(tasks)} tasks ({unseen} of them not in training), {episodes} episodes each")
    if config.memory and not config.memory.extended:  # that one spans the whole episode
        span = config.memory.capacity * checkpoint.preprocessor.stride
        for limit, count in Counter(task.max_steps for task in tasks).items():
            names = (
                ", ".join(task.name for task in tasks if task.max_steps == limit) if count < 10 else f"{count} tasks"
            )
            print(f"  The bank spans {min(span, limit)} of the {limit} steps of {names}")

    # Everything that an episode's outcome depends on. Outcomes from other settings are never mixed in.
    settings = {
        "bench": name,
        "checkpoint_sha256": fingerprint(options.ckpt),
        "seed": options.seed,
        "blank_images": options.blank_images,
        "blank_memory": options.blank_memory,
        "protocol": {
            "rules": bench.protocol,
            "stride": checkpoint.preprocessor.stride,
            "horizon": config.expert.horizon,
        },
        "versions": bench.env.prepare() | {"torch": str(torch.__version__)},
    }
    controls = "-blank-images" * options.blank_images + "-blank-memory" * options.blank_memory
    if options.prompt:
        settings["prompt"], controls = options.prompt, f"{controls}-{options.prompt}"
    folder = options.out or home / f"eval-{name}-seed{options.seed}{controls}"
    results = Results(folder, settings)

    if tiny:
        torch.set_num_threads(1)  # it gains nothing from more, and idle threads spin on the simulators' cores
    roll_out(policy_for(checkpoint, options), bench, jobs, results, options)
    print(results.finish(jobs, options.ckpt))
    print(f"results.json, episodes.jsonl and videos are in {folder}")
    return results


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv, config=(tyro.conf.FlagCreatePairsOff,))
    if options.data:
        evaluate_on_data(options)
    else:
        evaluate(options)


if __name__ == "__main__":
    main()
