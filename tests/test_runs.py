"""No lost run, and the same run on one process or two: real processes, real signals."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import small_paper
import torch
from helpers import ROOT, losses, random_episode
from safetensors.torch import load_file

import stvla
import train
from pipeline.checkpoint import Checkpoint
from pipeline.training import run
from pipeline.training.loop import Trainer
from pipeline.training.parallel import World
from pipeline.training.recipes import RECIPES

COMMON = ["--bench", "custom", "--data", "data", "--batch", "8", "--clip", "2"]
TINY = [*COMMON, "--preset", "tiny"]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(stvla.PRESETS, "paper", small_paper.SMALL)
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # rounding depends on it
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for seed, decisions in enumerate([1, 4, 7, 3]):
        random_episode(tmp_path / "data" / f"{seed}.npz", decisions, seed)


@pytest.fixture(params=["tiny", "paper", "lora"])
def recipe(request, tmp_path):
    if request.param == "tiny":
        return TINY
    return [*COMMON, *small_paper.write_weights(tmp_path), "--lr", "1e-3", *["--lora"] * (request.param == "lora")]


def launch(*arguments, processes=1):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(processes)] * (processes > 1)
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if processes > 1 else {})
    line = [sys.executable, *torchrun, ROOT / "tests/small_paper.py", *arguments]
    return subprocess.Popen(line, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.0005)


def steps_done():
    return Path("run/metrics.jsonl").read_text().count("\n") if Path("run/metrics.jsonl").exists() else 0


def assert_same_run(folder, other, **tolerance):
    np.testing.assert_allclose(losses(folder), losses(other), **{"rtol": 0} | tolerance)
    ours, theirs = (load_file(f"{each}/model.safetensors") for each in (folder, other))
    assert ours.keys() == theirs.keys()
    # On average, since Adam turns the rounding error of a gradient that should be zero into a step of full size.
    assert sum((ours[n] - theirs[n]).abs().sum() for n in ours) / sum(map(torch.numel, ours.values())) <= tolerance.get(
        "atol", 0
    )


def test_kills_between_and_during_saves_lose_nothing():
    arguments = [*TINY, "--steps", "40", "--save-every", "4"]
    train.main([*arguments, "--out", "unbroken"])
    for extra, moment in [
        ([], lambda: steps_done() >= 6),
        (["--resume"], lambda: steps_done() >= 12 and any(Path("run").glob(".resume*.partial"))),
    ]:
        process = launch(*arguments, "--out", "run", *extra)
        wait_until(moment, process)
        process.kill()
        process.communicate()
        assert steps_done() < 40 and Checkpoint.load("run").training["step"] % 4 == 0
    train.main(["--out", "run", "--resume"])
    assert_same_run("run", "unbroken")
    assert not [path for path in Path("run").glob(".*") if path.name != ".lock"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_that_it_interrupts(stop):
    process = launch(*TINY, "--no-spatial", "--steps", "5000", "--out", "run")
    wait_until(lambda: steps_done() >= 2, process)
    with pytest.raises(SystemExit, match="another process is training in run"):
        train.main(["--out", "run", "--resume"])
    os.killpg(process.pid, stop)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 128 + stop
    assert Checkpoint.load("run").training["step"] == steps_done() < 1000


def interrupted(arguments, step, monkeypatch):
    learn = Trainer.learn

    def learn_and_signal(self, passes):
        if self.step + 1 == step:
            signal.raise_signal(signal.SIGTERM)
        return learn(self, passes)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Trainer, "learn", learn_and_signal)
        train.main(arguments)


def test_one_process_two_processes_and_a_run_that_moves_between_them_agree(recipe, monkeypatch):
    arguments = [*recipe, "--steps", "6"]
    train.main([*arguments, "--out", "unbroken"])
    interrupted([*arguments, "--out", "run"], 2, monkeypatch)
    shutil.copytree("run", "two")

    monkeypatch.setattr("pipeline.training.clips.HELD_BYTES", 0)  # and with a loader worker
    train.main(["--out", "run", "--resume"])
    assert_same_run("run", "unbroken")

    process = launch("--out", "two", "--resume", processes=2)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert_same_run("two", "unbroken", rtol=1e-3, atol=1e-5)
    for folder in ("two", "unbroken"):  # what two processes saved, one can go on from
        train.main(["--out", folder, "--resume", "--steps", "8"])
    assert_same_run("two", "unbroken", rtol=1e-3, atol=1e-5)


def test_two_processes_from_the_start():
    train.main([*TINY, "--steps", "4", "--out", "one"])
    process = launch(*TINY, "--steps", "4", processes=2)
    errors = process.communicate()[1]
    assert process.returncode == 0 and os.listdir("runs") == ["custom-tiny-1"], errors
    assert_same_run("runs/custom-tiny-1", "one", rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("fault", ["full disk", "not finite"])
def test_the_last_save_outlives_a_fault(fault, monkeypatch):
    interrupted([*TINY, "--steps", "6", "--out", "run"], 2, monkeypatch)
    before = {path.name: path.read_bytes() for path in Path("run").iterdir() if path.name != "metrics.jsonl"}
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault == "full disk":  # Python ignores SIGXFSZ, so the write fails as it would on one
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limit[1]))
    else:
        monkeypatch.setattr("pipeline.training.recipes.Recipe.rate", lambda *_: 1e30)
    try:
        with pytest.raises(SystemExit, match="could not be written" if fault == "full disk" else "the loss became"):
            train.main(["--out", "run", "--resume"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert before == {path.name: path.read_bytes() for path in Path("run").iterdir() if path.name != "metrics.jsonl"}


@pytest.mark.parametrize(
    "damage, arguments, message",
    [
        (lambda: os.truncate("run/resume.safetensors", 50_000), "", "resume.safetensors is damaged"),
        (lambda: shutil.copy("run/model.safetensors", "run/resume.safetensors"), "", "not in the format"),
        (lambda: run.save_state(Path("run"), {}, id="other", step=1), "", "belongs to another run"),
        (lambda: os.remove("run/resume.safetensors"), "", "start a new run with --init"),
        (lambda: os.remove("data/1.npz"), "", "the data have changed"),
        (lambda: None, "--seed 1", "this run has its default for --seed"),
        (lambda: None, "--steps 1", "at step 2 already"),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_left_alone(damage, arguments, message):
    train.main([*TINY, "--no-spatial", "--steps", "2", "--out", "run"])
    damage()
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with pytest.raises(SystemExit, match=message):
        train.main(["--out", "run", "--resume", *arguments.split()])
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_the_checkpoint_is_the_moving_average(tmp_path):
    train.main([*COMMON, *small_paper.write_weights(tmp_path), "--steps", "1", "--lr", "0.01", "--out", "run"])
    start, name = load_file(small_paper.PI05)["time_mlp_in.weight"], "expert.time_mlp_in.weight"
    trained = load_file("run/resume.safetensors")[f"weight/{name}"]
    assert (trained - start).abs().max() > 0.005
    torch.testing.assert_close(load_file("run/model.safetensors")[name], start.lerp(trained, 9 / 11))


def test_recomputing_and_compiling_change_nothing(tmp_path, monkeypatch, capsys):
    arguments, graphs = [*COMMON, *small_paper.write_weights(tmp_path), "--steps", "2"], []
    train.main([*arguments, "--out", "plain"])
    assert "activations kept" in capsys.readouterr().out
    monkeypatch.setattr("pipeline.training.footprint.SAFE_SHARE", 0)
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, *_, **__: graphs.append(1) or graph)
    )
    torch.compiler.reset()
    train.main([*arguments, "--compile", "--out", "tuned"])
    assert graphs and "activations recomputed" in capsys.readouterr().out
    assert_same_run("tuned", "plain", rtol=1e-3, atol=1e-5)


def test_passes_add_up_to_the_batch(monkeypatch):
    train.main([*TINY, "--steps", "3", "--out", "whole"])
    monkeypatch.setitem(RECIPES, "tiny", train.replace(RECIPES["tiny"], per_pass=2))
    train.train(
        train.Options("custom", "tiny", data=("data",), batch=8, clip=2, steps=3, out=Path("parts")),
        World(torch.device("cpu")),
    )
    assert_same_run("parts", "whole", rtol=1e-3, atol=1e-5)


def test_weights_and_biases_offline(monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": "w", "CONFIG_DIR": "w"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    process = launch(*TINY, "--no-spatial", "--steps", "3", "--out", "run", "--wandb", "test")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    (log,) = Path("run/wandb").glob(f"offline-run-*/run-{json.loads(Path('run/run.json').read_text())['id']}.wandb")
    assert all(repr(loss).encode() in log.read_bytes() for _, loss in losses("run"))
