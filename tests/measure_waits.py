"""A benchmark, and no test: what else a user of `tiny` waits for. Run it as `python tests/measure_waits.py`."""

import subprocess
import sys
import tempfile
import time

import torch
from helpers import ROOT, tool

from envs import BENCHMARKS
from pipeline.policy import Policy

CHECKPOINT = ROOT / "notebooks/checkpoint"
typical_seconds = tool("peers").typical_seconds


def commands(folder):
    for script, *arguments in [
        *([script, "--help"] for script in ("train.py", "eval.py", "serve.py", "collect.py", "robot_g2.py")),
        ["collect.py", "--episodes", "200", "--workers", "1"],
        ["train.py", "--data", "demos", "--bench", "custom", "--stride", "4", "--steps", "1"],
    ]:
        started = time.monotonic()
        subprocess.run([sys.executable, ROOT / script, *arguments], cwd=folder, check=True, capture_output=True)
        print(f"{script} {' '.join(arguments)}: {time.monotonic() - started:.1f} s")


def decisions():
    print(f"Policy.load: {1000 * typical_seconds(lambda: Policy.load(CHECKPOINT), 5):.0f} ms")
    bench, policy = BENCHMARKS["tabletop"], Policy.load(CHECKPOINT)
    observation, _ = bench.env(*bench.select(["shell"])).reset(seed=0)
    for batch in (1, 2, 4, 8, 16):
        rows = dict.fromkeys(range(batch), observation)
        print(f"a batch of {batch}: {1000 * typical_seconds(lambda rows=rows: policy.act_batch(rows), 50):.1f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        commands(name)
    decisions()
