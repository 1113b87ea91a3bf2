"""Evaluation without a simulator: run a policy along recorded episodes, and compare its actions with the recorded ones.

The policy sees each decision's frame in turn, so its memory fills as it would in a rollout. But its actions change
nothing, so errors never add up. A small error is needed for success, and does not show it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from pipeline.data.episode import Episode
from pipeline.explain import Explaining
from pipeline.files import write_json
from pipeline.policy import Policy

STAMP = {"format": "stvla-replay", "version": 1}
DECODED = 32  # decisions at a time, which bounds the memory that a long episode takes
PLOTTED = 3  # episodes
PREDICTORS = {
    "policy": "the policy",
    "hold": "baseline: repeat the last recorded action before the decision",
    "mean": "baseline: always the average action",
}


def replay(policy: Policy, episode: Episode, seed: int) -> np.ndarray:
    """The actions that the policy would have executed, one for each of the recorded ones."""
    policy.reset(seed=seed)
    decisions, actions = episode.decisions(policy.stride).tolist(), []
    for first in range(0, len(decisions), DECODED):
        frames = decisions[first : first + DECODED]
        pictures = {camera: read(frames) for camera, read in episode.cameras.items()}
        for index, frame in enumerate(frames):
            images = {camera: each[index] for camera, each in pictures.items()}
            observation = {"images": images, "state": episode.states[frame], "instruction": episode.instruction(frame)}
            actions.append(policy.act(observation)[: policy.stride])
    return np.concatenate(actions)[: len(episode.actions)]


def plot(episode: Episode, predicted: np.ndarray, held: np.ndarray, path: Path) -> None:
    width = episode.actions.shape[1]
    columns = min(width, 4)
    rows = -(-width // columns)
    figure = Figure(figsize=(max(3.2 * columns, 7), 1.6 * rows + 1), layout="constrained")
    for index in range(width):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.plot(episode.actions[:, index], color="black", linewidth=1.6, label="recorded")
        axes.plot(held[:, index], color="grey", linewidth=0.7, label="last action repeated")
        axes.plot(predicted[:, index], color="C1", linewidth=1, label="policy")
        axes.set_title(f"action value {index}", fontsize=9)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, title="against the step")
    figure.suptitle(path.stem)
    figure.savefig(path, dpi=90)


def compare(policy: Policy, episodes: Sequence[Episode], folder: Path, settings: dict[str, Any]) -> str:
    """Write results.json and plots of the first episodes. Returns the table."""
    folder.mkdir(parents=True, exist_ok=True)
    recorded = np.concatenate([episode.actions for episode in episodes])
    average = recorded.mean(axis=0, dtype=np.float64)
    guesses: dict[str, list[np.ndarray]] = {name: [] for name in PREDICTORS}
    for number, episode in enumerate(tqdm(episodes, desc="episodes")):
        before = np.arange(len(episode.actions)) // policy.stride * policy.stride - 1
        guesses["policy"].append(replay(policy, episode, settings["seed"]))
        guesses["hold"].append(episode.actions[before.clip(0)])  # for the first decision, it is given the first action
        guesses["mean"].append(np.broadcast_to(average, episode.actions.shape))
        if isinstance(policy, Explaining):
            policy.film(0, folder / "explain" / f"episode-{number}.mp4")
        if number < PLOTTED:
            plot(episode, guesses["policy"][-1], guesses["hold"][-1], folder / f"episode-{number}.png")

    # Values differ in their units, so each error is divided by that value's spread. Those that never move have none.
    spread = recorded.std(axis=0, dtype=np.float64)
    moving, errors = spread > 1e-6, {}
    for name, guess in guesses.items():
        absolute = np.abs(np.concatenate(guess) - recorded).mean(axis=0)
        relative = float((absolute[moving] / spread[moving]).sum() / max(moving.sum(), 1))
        errors[name] = {"relative": relative, "absolute": absolute.tolist()}
    write_json(folder / "results.json", STAMP | settings | {"episodes": [e.name for e in episodes], "errors": errors})
    rows = [f"{errors[name]['relative']:7.3f}   {label}" for name, label in PREDICTORS.items()]
    return "\n".join(["Mean absolute error, in standard deviations of the recorded actions:", *rows])
