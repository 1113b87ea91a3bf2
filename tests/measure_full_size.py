"""A benchmark, and no test: the `paper` preset, from random files with the released names and shapes.

`python tests/measure_full_size.py` needs LIBERO, STVLA_TEST_DATA, 45 GB of disk and 22 GB of memory.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from helpers import PARITY, ROOT, write_tokenizer
from safetensors.torch import save_file

import collect
from envs import BENCHMARKS
from pipeline.policy import Policy

BENCH = BENCHMARKS["libero"]


def random_tensors(keys):
    values, tensors = 0.02 * torch.randn(2**20), {}
    for name, shape in json.loads((PARITY / keys).read_text()).items():
        tensors[name] = torch.empty(shape)
        for piece in tensors[name].view(-1).split(len(values)):
            piece.copy_(1 + values[: len(piece)] if name.endswith("periods") else values[: len(piece)])
    return tensors


def watch(*arguments):
    """Run Python, and note its peak memory. Pages of mapped files do not count, as the system can take them back."""
    process, started, peak = (
        subprocess.Popen([sys.executable, "-u", *arguments], stdout=subprocess.PIPE),
        time.time(),
        0,
    )
    os.set_blocking(process.stdout.fileno(), False)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) / 2**20 for line in status if line.startswith("RssAnon"))])
        time.sleep(0.1)
        for line in process.stdout.readlines():
            print(f"{time.time() - started:4.0f} s, peak {peak:4.1f} GiB | {line.decode().rstrip()}", flush=True)
    assert process.returncode == 0


def drive(checkpoint):
    task = BENCH.select(["libero_object"])[0]
    print("loading")
    policy = Policy.load(checkpoint)
    print("loaded")
    env = BENCH.env(task)
    observation, _ = env.reset(seed=0, options={"episode": 0})
    print("the simulator is ready")
    for decision in range(3):
        observation = env.step(policy.act(observation)[: policy.stride])[0]
        print(f"after decision {decision}, the hand is at {observation['state'][:3]}")


def main(folder):
    save_file(random_tensors("pi05_keys.json"), folder / "model.safetensors")
    torch.save(random_tensors("vggt_omega_keys.json"), folder / "vggt_omega_1b_512.pt")
    write_tokenizer(folder / "tokenizer.model")
    collect.collect(collect.Options("libero", (BENCH.select(["libero_object"])[0].name,), 1, out=folder / "demos"))
    weights = [word for option in ("--pi05", "--vggt", "--tokenizer") for word in (option, folder)]
    one_short_step = ["--lora", "--steps", "1", "--batch", "2", "--clip", "2", "--capacity", "2"]
    watch(ROOT / "train.py", "--data", folder / "demos", *weights, *one_short_step, "--out", folder / "run")
    print((folder / "run/metrics.jsonl").read_text())
    watch(__file__, folder / "run")


if __name__ == "__main__":
    if sys.argv[1:]:
        drive(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(name))
