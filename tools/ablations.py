"""The paper's ablations, on the built-in world: its parts, the retrieval bias beta, and the geometry window K.

    python tools/ablations.py

Trains one `tiny` model per variant and seed, scores each on the plain and the three disturbed suites, and writes
table.md and ablations.png. Run it again to continue, or with wider grids to add to what is there.
"""

import json
import multiprocessing
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure
from tqdm import tqdm

import collect
import train
from eval import Options as EvalOptions
from eval import evaluate
from memory import MemoryConfig
from pipeline.errors import at_least, short_errors
from pipeline.results import wilson_interval
from spatial import SpatialConfig
from tabletop import DISTURBANCES, INSTRUCTIONS

SUITES = ("tabletop", *DISTURBANCES)
PARTS: dict[str, dict[str, Any]] = {
    "pi0.5": {"no_memory": True, "no_spatial": True},
    "no memory": {"no_memory": True},
    "no spatial": {"no_spatial": True},
    "full": {},
}
Studies = dict[str, dict[str, list[Path]]]  # study -> variant -> its run folders, one per seed


@dataclass(frozen=True)
class Options:
    """Repeat the paper's ablations on the built-in world. The same command again continues."""

    seeds: int = 3
    """Training seeds for each of the four parts. The two sweeps take one."""
    betas: tuple[float, ...] = (0, 0.05, 0.3, 0.5, 0.8, 1)
    """The paper's grid."""
    frames: tuple[int, ...] = (1, 2, 3, 4, 5)
    """The paper's grid."""
    episodes: int = 50
    """Per task, suite and run."""
    jobs: int = 2
    """Runs at a time. Each takes one core and about 1.3 GB."""
    out: Path = Path("runs/ablations")


def plan(options: Options) -> tuple[Studies, dict[Path, train.Options]]:
    runs = {}

    def folders(name: str, seeds: int, **changes: Any) -> list[Path]:
        paths = [options.out / f"{name.replace(' ', '-')}-seed{seed}" for seed in range(seeds)]
        runs.update({path: replace(train.Options(seed=seed, out=path), **changes) for seed, path in enumerate(paths)})
        return paths

    studies = {"parts": {name: folders(name, options.seeds, **changes) for name, changes in PARTS.items()}}
    for study, values, default in [
        ("beta", options.betas, MemoryConfig.beta),
        ("frames", options.frames, SpatialConfig.frames),
    ]:
        studies[study] = {  # each sweep passes through the full model, which is trained only once
            f"{value:g}": folders("full", 1) if value == default else folders(f"{study} {value:g}", 1, **{study: value})
            for value in values
        }
    return studies, runs


def run(folder: Path, options: train.Options, episodes: int) -> None:
    """Train and score one model, unless that is done already. Its output goes to a log beside its folder."""
    torch.set_num_threads(1)
    with open(f"{folder}.log", "a", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
        if not (folder / "loss.png").exists():  # the last thing that a training writes
            train.train(replace(options, resume=(folder / "run.json").exists()))
        evaluate(EvalOptions(str(folder), tasks=SUITES, episodes=episodes, workers=1, out=folder / "eval-ablations"))


def rate(folders: Sequence[Path], suite: str, game: str) -> tuple[float, float, float]:
    """The success rate over all episodes of all these runs, and its 95% interval, in percent."""
    task = game if suite == "tabletop" else f"{game}.{suite}"
    scores = [json.loads((path / "eval-ablations/results.json").read_bytes())["tasks"][task] for path in folders]
    successes, episodes = (sum(score[key] for score in scores) for key in ("successes", "episodes"))
    low, high = wilson_interval(successes, episodes)
    return 100 * successes / episodes, 100 * low, 100 * high


def table(studies: Studies) -> str:
    lines = [f"| Suite | Model | Seeds | {' | '.join(INSTRUCTIONS)} |", "|---" * (3 + len(INSTRUCTIONS)) + "|"]
    for suite in SUITES:
        for study, variants in studies.items():
            for name, folders in variants.items():
                cells = ["{:.0f} ({:.0f}-{:.0f})".format(*rate(folders, suite, game)) for game in INSTRUCTIONS]
                label = name if study == "parts" else f"{study} = {name}"
                lines.append(f"| {suite} | {label} | {len(folders)} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def draw(studies: Studies, path: Path) -> None:
    figure = Figure(figsize=(13, 8), layout="constrained")
    grid = figure.subplots(len(studies), len(SUITES), sharey=True)
    for row, (study, variants) in zip(grid, studies.items(), strict=True):
        for axes, suite in zip(row, SUITES, strict=True):
            places = np.arange(len(variants))
            for offset, game in enumerate(INSTRUCTIONS, start=-1):
                mean, low, high = np.reshape([rate(folders, suite, game) for folders in variants.values()], (-1, 3)).T
                axes.bar(places + 0.27 * offset, mean, 0.25, yerr=np.abs([mean - low, high - mean]), label=game)
            axes.axhline(100 / 3, color="grey", linestyle=":", label="guessing, in shell and colour")
            axes.set_xticks(places, [name.replace(" ", "\n") for name in variants])
            axes.set(title=suite, xlabel=study, ylim=(0, 102))
        row[0].set_ylabel("success, % (95% interval)")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv)
    at_least(1, seeds=options.seeds, episodes=options.episodes, jobs=options.jobs)
    studies, runs = plan(options)
    options.out.mkdir(parents=True, exist_ok=True)
    collect.collect(collect.Options())  # once, before the runs that share the demonstrations start
    spawn, die_at_ctrl_c = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_DFL)
    with ProcessPoolExecutor(options.jobs, spawn, signal.signal, die_at_ctrl_c) as pool:
        list(tqdm(pool.map(run, runs, runs.values(), [options.episodes] * len(runs)), "runs", len(runs)))
    (options.out / "table.md").write_text(table(studies))
    draw(studies, options.out / "ablations.png")
    print(f"{table(studies)}\ntable.md and ablations.png are in {options.out}")


if __name__ == "__main__":
    main()
