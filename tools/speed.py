"""Time us and the peers in one run, at the paper's size, with random weights and the same precision and threads.

    python tools/speed.py --peer-python ../lerobot-venv/bin/python --out speed.json

Each measurement has a process of its own, so that it has the machine's memory to itself and we can read its peak.
`ours.py` and `peers.py` are the two sides. docs/speed.md says what is compared with what.
"""

import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import ours
import torch
import tyro

from envs import BENCHMARKS
from pipeline.device import best_device, compute_dtype
from pipeline.errors import UserError, at_least, short_errors
from pipeline.files import write_json
from stvla import PRESETS

Name = Literal["pi05_decision", "decision", "train_step", "libero_eval"]


@dataclass(frozen=True)
class Options:
    """Time us and the peers in one run, at the paper's size."""

    peer_python: Path | None = None
    """The Python of an environment that has lerobot[pi]. Without it, only libero_eval has a peer."""
    only: tuple[Name, ...] = ("pi05_decision", "decision", "train_step", "libero_eval")
    """Which to measure."""
    repeats: int = 3
    """Timed calls, after one that warms up. The median counts."""
    compile: Literal["neither", "ours", "both"] = "both" if torch.cuda.is_available() else "neither"
    """Which sides use torch.compile. The peer's takes very long."""
    cameras: Literal[2, 3] = 2
    """LIBERO has 2, and the G2 has 3."""
    memory: Literal["paper", "extended"] = "paper"
    """Ours, in `decision`."""
    out: Path | None = None
    """A JSON file for the ratios and all that they come from."""


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peer(name: str, options: Options) -> dict[str, Any]:
    """It gets our device, precision and threads, and this checkout on its path for VGGT and the retrieval."""
    device, here = best_device(), Path(__file__).resolve()
    dtype = str(compute_dtype(device, ours.PAPER)).removeprefix("torch.")
    settings = [
        name,
        device.type,
        dtype,
        torch.get_num_threads(),
        options.cameras,
        options.repeats,
        options.compile == "both",
    ]
    command = [str(options.peer_python), str(here.with_name("peers.py")), json.dumps(settings)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(here.parents[1])}, capture_output=True, text=True
    )
    if done.returncode:
        complaint = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise UserError(f'the peer failed ({complaint}). In its environment, run pip install "lerobot[pi]==0.7.1"')
    return json.loads(done.stdout.splitlines()[-1])


def measure(name: Name, options: Options, theirs: dict[str, Any]) -> dict[str, Any]:
    """Returns ours, and adds the peer's to `theirs`."""
    if name == "libero_eval":
        with tempfile.TemporaryDirectory() as folder:
            ours.checkpoint(replace(PRESETS["tiny"], vocab_size=4)).save(Path(folder))
            theirs[name] = alone(ours.libero_eval_in_sequence, Path(folder))
            return ours.libero_eval(Path(folder))
    if options.peer_python and name == "decision":
        base, added = theirs.get("pi05_decision") or peer("pi05_decision", options), peer("additions", options)
        theirs[name] = {key: base[key] + added[key] for key in ("seconds", "peak_gib")}
        theirs[name]["details"] = {"pi0.5": base["seconds"], **added["details"]}
    elif options.peer_python:
        theirs[name] = peer(name, options)
    settings = options.repeats, options.compile != "neither"
    if name == "train_step":
        return alone(ours.train_step, options.cameras, *settings)
    config = replace(ours.PAPER if name == "decision" else ours.PI05, cameras=options.cameras)
    if config.memory:
        config = replace(config, memory=replace(config.memory, extended=options.memory == "extended"))
    return alone(ours.decision, config, *settings)


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv)
    at_least(1, repeats=options.repeats)
    if "libero_eval" in options.only:
        BENCHMARKS["libero"].env.prepare()  # if it is missing, say so now
    device, rate = best_device(), ours.matmul_rate()
    machine = f"{torch.cuda.get_device_name() if device.type == 'cuda' else f'{torch.get_num_threads()} CPU threads'}"
    machine += f", torch {torch.__version__}, {compute_dtype(device, ours.PAPER)}"
    print(f"{machine}: large matrix products run at {rate / 1e9:,.0f} GFLOP/s", flush=True)

    record: dict[str, Any] = {"ratios": {}, "machine": machine, "matmul_flops": rate, "ours": {}, "peers": {}}
    for name in options.only:
        started = time.monotonic()
        record["ours"][name] = mine = measure(name, options, record["peers"])
        print(f"\n{name} (measured in {time.monotonic() - started:.0f} s)")
        for side, figures in {"ours": mine, "peer": record["peers"].get(name)}.items():
            if figures:
                memory = f", peak {figures['peak_gib']:.1f} GiB" if "peak_gib" in figures else ""
                print(f"  {side}: {figures['seconds']:.4g} s{memory}")
                for label, seconds in figures.get("details", {}).items():
                    print(f"    {label:30}{seconds:8.4g} s")
                for stage, each in figures.get("stages", {}).items():
                    share = f"{each['flops'] / each['seconds'] / rate:5.0%} of the matrix rate"
                    print(f"    {stage:30}{each['seconds']:8.3f} s {each['flops'] / 1e9:6.0f} GFLOP {share}")
        if name in record["peers"]:
            record["ratios"][name] = record["peers"][name]["seconds"] / mine["seconds"]
            print(f"  ratio: {record['ratios'][name]:.2f}", flush=True)
    if "train_step" in options.only:
        record["clip_costs"] = ours.clip_costs()
        costs = ", ".join(f"{cost:.1f}x at --clip {length}" for length, cost in record["clip_costs"].items())
        print(f"\nSTVLA's training operations per decision, against pi0.5's: {costs}")
    if options.out:
        write_json(options.out, record)


if __name__ == "__main__":
    main()
