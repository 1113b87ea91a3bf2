"""Things to look at: the loss plot, and videos of episodes."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from matplotlib.figure import Figure

from pipeline.files import atomic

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


def write_video(frames: Sequence[np.ndarray], fps: Fraction, path: Path) -> None:  # each (height, width, 3) uint8
    with atomic(path) as partial, av.open(str(partial), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps)
        stream.height, stream.width, stream.pix_fmt = frames[0].shape[0], frames[0].shape[1], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
