"""The loss plot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

LOSS_TITLES = {
    "loss": "total",
    "action": "action (flow matching)",
    "recon": "spatial reconstruction",
    "kl": "spatial KL",
}


def plot_losses(metrics: Sequence[dict[str, float]], path: Path) -> None:
    names = [name for name in LOSS_TITLES if name in metrics[0]]
    figure = Figure(figsize=(3.4 * len(names), 3), layout="constrained")
    steps, width = np.array([line["step"] for line in metrics]), max(len(metrics) // 50, 1)
    for name, axes in zip(names, figure.subplots(1, len(names)), strict=True):
        values = np.array([line[name] for line in metrics])
        smooth = [np.convolve(series, np.ones(width) / width, mode="valid") for series in (steps, values)]
        axes.plot(steps, values, color="C0", alpha=0.25, linewidth=0.6)
        axes.plot(*smooth, color="C0")
        if name == "action" and (held := [line for line in metrics if "held_out" in line]):
            axes.plot(*zip(*((line["step"], line["held_out"]) for line in held), strict=True), ".-C1", label="held out")
            axes.legend()
        axes.set(title=LOSS_TITLES[name], xlabel="step", yscale="log")
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
