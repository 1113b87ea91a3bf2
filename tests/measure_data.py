"""A benchmark, and no test: how the readers scale. `python tests/measure_data.py` takes about five minutes."""

import io
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from writers import write_lerobot, write_video

import train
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
    """Returns the time until the data were read, that until the end, and the peak memory."""
    times, read = [time.monotonic()], sources.read
    sources.read = lambda *arguments: (read(*arguments), times.append(time.monotonic()))[0]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        train.main(["--data", str(root), "--preset", "tiny", "--no-spatial", "--steps", "1", "--out", out])
    (peak,) = (line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    seconds = times[1] - times[0], time.monotonic() - times[0]
    return "read in {:.0f} s, done in {:.0f} s, {:.2f} GiB".format(*seconds, int(peak) / 2**20)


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


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    os.environ |= {"SVT_LOG": "1", "OMP_NUM_THREADS": "1"}
    pictures = footage(270)
    for episodes, frames in [(100, 270), (5_000, 36), (50_000, 36)]:  # as long as LIBERO's, and as BridgeData's
        with tempfile.TemporaryDirectory() as folder:
            root, os.environ["HF_ASSETS_CACHE"] = Path(folder, "data"), f"{folder}/cache"
            write_set(root, episodes, pictures[:frames])
            for start in ("first", "second") if episodes > 100 else ():
                print(f"{start} start: {alone(train_one_step, root, f'{folder}/{start}')}")
            print(f"{episodes} episodes of {frames} frames: {alone(one_worker, root)}")
