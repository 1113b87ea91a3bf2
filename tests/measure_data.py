"""A benchmark, and no test: how the readers scale. `python tests/measure_data.py` takes about five minutes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import conftest  # noqa: F401 (keeps what is cached out of the user's own cache)
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from helpers import ROOT
from writers import write_lerobot, write_video

from envs import BENCHMARKS
from pipeline.data import sources
from pipeline.data.keys import Keys
from pipeline.prompt import Words
from pipeline.raycast import render
from pipeline.training.clips import Clips
from pipeline.training.options import Options
from pipeline.training.recipes import RECIPES
from pipeline.training.start import conventions
from stvla import PRESETS

CAMERAS = ("observation.images.head", "observation.images.wrist")
AV1 = {"codec": "libsvtav1", "options": {"g": "2", "crf": "30", "preset": "12"}}  # LeRobot's settings


def footage(frames):
    """The built-in world at 256 px, with a camera's noise."""
    bench, rng = BENCHMARKS["tabletop"], np.random.default_rng(0)
    env = bench.env(*bench.select(["stack"]))
    env.reset(seed=0)
    for _ in range(frames):
        env.execute(rng.uniform(-0.5, 0.5, 4))
    pictures = np.stack([render(scene, env.head, 256, env.light)[0] for scene in env.scenes[1:]])
    return (pictures + rng.normal(0, 3, pictures.shape)).clip(0, 255).astype(np.uint8)


def write_set(root, episodes, pictures):
    """Format v2.1, with three files per episode. The videos are links to one per camera, to spare the disk."""
    rng, rows = np.random.default_rng(0), len(pictures)
    columns = {"observation.state": rng.normal(size=(rows, 8)), "action": rng.normal(size=(rows, 7))}
    write_lerobot(root, [columns | dict.fromkeys(CAMERAS, pictures)], "stack the blocks", fps=20)
    table = pq.read_table(root / "data/chunk-000/episode_000000.parquet")
    for camera in CAMERAS:
        first = root / f"videos/chunk-000/{camera}/episode_000000.mp4"
        write_video(first, pictures, 20, **AV1)
        for number in range(1, episodes):
            path = root / f"videos/chunk-{number // 1000:03d}/{camera}/episode_{number:06d}.mp4"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(first)
    for number in range(1, episodes):
        path = root / f"data/chunk-{number // 1000:03d}/episode_{number:06d}.parquet"
        path.parent.mkdir(exist_ok=True)
        pq.write_table(table.set_column(0, "episode_index", pa.array([number] * rows)), path)


def train_one_step(root, out):
    """Seconds and peak GiB of the whole command."""
    command = [sys.executable, ROOT / "train.py", "--data", root, "--preset", "tiny", "--no-spatial", "--steps", "1"]
    started = time.monotonic()
    process = subprocess.Popen([*command, "--out", out], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.monotonic() - started:.0f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def one_worker(root):
    """What a loader worker does for the `paper` preset: decode, resize and assemble clips of 8."""
    bench, rng = BENCHMARKS["custom"], np.random.default_rng(0)
    episodes = sources.read([str(root)], bench, Keys())
    pre = conventions(episodes, PRESETS["paper"], bench, RECIPES["tiny"], Options(), Words([]))
    clips, decisions, frames, started = Clips(episodes, pre, 8), 0, 0, time.monotonic()
    for clip in clips.draw(rng, 40):
        batch = clips.batch([clip])
        decisions, frames = decisions + len(batch.actions), frames + len(CAMERAS) * len(batch.head)
    seconds = time.monotonic() - started
    return f"{decisions / seconds:.0f} decisions and {frames / seconds:.0f} frames a second"


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["SVT_LOG"] = "1"
    pictures = footage(270)
    for episodes, frames in [(100, 270), (5_000, 36), (50_000, 36)]:  # as long as LIBERO's, and as BridgeData's
        with tempfile.TemporaryDirectory() as folder:
            root, os.environ["HF_ASSETS_CACHE"] = Path(folder, "data"), f"{folder}/cache"
            write_set(root, episodes, pictures[:frames])
            first, second = (train_one_step(root, f"{folder}/{name}") for name in "ab")
            print(f"{episodes} episodes of {frames} frames: first {first}; second {second}; {one_worker(root)}")
