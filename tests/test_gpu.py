"""What only a CUDA GPU can show. These skip without one, in CI too."""

import gc
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import small_paper
import torch
from helpers import ROOT, losses, observations, random_checkpoint, random_episode

import stvla
import train
from pipeline import device
from pipeline.checkpoint import Checkpoint
from pipeline.policy import Policy
from pipeline.training import footprint, lora, parallel
from pipeline.training.parallel import World
from pipeline.training.recipes import RECIPES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
RUN = ["--bench", "custom", "--data", "data", "--batch", "8", "--clip", "2", "--steps", "6"]


@pytest.fixture
def episode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return random_episode(tmp_path / "data/a.npz", 30)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("large", [False, True], ids=["float32", "bfloat16"])
def test_the_gpu_acts_like_float32_on_the_cpu(compile, large, episode, monkeypatch):
    """Past a full bank, across a reset, and with two episodes in one batch."""

    def actions(policy):
        seen = observations(episode)
        chunks = [policy.act(each) for each in seen]
        policy.reset()
        return np.array(
            chunks + [chunk for i in range(3) for chunk in policy.act_batch({0: seen[i], 1: seen[-i]}).values()]
        )

    random_checkpoint("state", memory=replace(stvla.PRESETS["tiny"].memory, extended=large)).save(Path("run"))
    plain = actions(Policy.load("run", "cpu"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if large:
        monkeypatch.setattr(device, "LARGE_WIDTH", 0)
    error = np.abs(actions(Policy.load("run", "cuda", compile)) - plain)
    print(f"mean error {error.mean():.2g}, largest {error.max():.2g}")
    assert error.mean() < 0.02 if large else error.max() < 1e-4


@pytest.mark.parametrize("extra", [[], ["--lora"], ["--compile"], ["--no-memory"]])
def test_training_and_resuming(extra, episode, tmp_path, monkeypatch):
    monkeypatch.setitem(stvla.PRESETS, "paper", small_paper.SMALL)
    monkeypatch.setattr(device, "LARGE_WIDTH", 0)
    train.main([*RUN, *small_paper.write_weights(tmp_path), *extra, "--out", "run"])
    train.main(["--out", "run", "--resume", "--steps", "8"])
    assert len(losses("run")) == 8 and np.isfinite(Policy.load("run").act(observations(episode)[0])).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_match_one(episode, tmp_path):
    arguments = [ROOT / "tests/small_paper.py", *RUN, *small_paper.write_weights(tmp_path)]
    subprocess.run([sys.executable, *arguments, "--out", "one"], check=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    subprocess.run([*torchrun, *arguments, "--out", "two"], check=True)
    np.testing.assert_allclose(losses("two"), losses("one"), rtol=0.03)


@pytest.mark.parametrize("adapt, recompute", [(True, True), (True, False), (False, True), (False, False)])
def test_training_at_full_size_takes_no_more_memory_than_it_announces(adapt, recompute, episode, tmp_path):
    _, pre, _ = random_checkpoint("state")
    config, recipe, world = stvla.PRESETS["paper"], replace(RECIPES["paper"], batch=16), World(torch.device("cuda"))
    plan = footprint.estimate(config, recipe, 8, adapt, world)
    announced = plan.least if recompute else plan.fastest
    gc.collect(), torch.cuda.empty_cache()
    if announced > torch.cuda.mem_get_info()[0] / 2**30:
        pytest.skip(f"needs {announced:.0f} GiB")
    with world.device:
        model = stvla.STVLA(config)
    if adapt:
        lora.attach(model)
    parallel.tune(model, world.device, recompute, compile=False)
    torch.cuda.reset_peak_memory_stats()
    trainer = train.Trainer(Checkpoint(model, pre, {}), recipe, world, tmp_path, "test")
    steps = train.Steps(train.Clips([episode], replace(pre, config=config), 8), recipe, 0, world)
    for passes in steps.load(range(1, 4)):
        started = time.monotonic()
        trainer.learn(passes)
        seconds = (time.monotonic() - started) / recipe.batch
    measured = torch.cuda.max_memory_allocated() / 2**30
    print(f"{measured:.1f} GiB of the {announced:.1f} announced, and {seconds:.3f} s per decision")
    assert measured < announced
