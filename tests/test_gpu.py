"""What only a CUDA GPU can show. These skip without one, in CI too."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import small_paper
import torch
from helpers import ROOT, losses, observations, random_checkpoint, random_episode

import stvla
import train
from pipeline.checkpoint import Checkpoint
from pipeline.policy import Policy
from pipeline.training import footprint, lora
from pipeline.training.parallel import World
from pipeline.training.recipes import RECIPES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
RUN = ["--bench", "custom", "--data", "data", "--batch", "8", "--clip", "2", "--steps", "6"]


@pytest.fixture
def episode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return random_episode(tmp_path / "data/a.npz", 30)


@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_on_the_gpu_acts_like_float32_on_the_cpu(compile, episode):
    random_checkpoint("state").save(Path("run"))
    gpu, cpu = Policy.load("run", "cuda", compile), Policy.load("run", "cpu")
    for observation in observations(episode):
        assert np.abs(gpu.act(observation) - cpu.act(observation)).mean() < 0.05


@pytest.mark.parametrize("extra", [[], ["--lora"]])
def test_training_and_resuming(extra, episode, tmp_path, monkeypatch):
    monkeypatch.setitem(stvla.PRESETS, "paper", small_paper.SMALL)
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


def test_lora_at_full_size_takes_no_more_memory_than_it_announces(episode, tmp_path):
    _, pre, _ = random_checkpoint("state")
    config, world = stvla.PRESETS["paper"], World(torch.device("cuda"))
    recipe = train.replace(RECIPES["paper"], batch=8)
    with world.device:
        model = stvla.STVLA(config)
    lora.attach(model)
    train.cast_frozen(model, torch.bfloat16)
    train.parallel.recompute_activations(model)
    torch.cuda.reset_peak_memory_stats()
    trainer = train.Trainer(Checkpoint(model, pre, {}), recipe, world, tmp_path, "test")
    steps = train.Steps(train.Clips([episode], train.replace(pre, config=config), 8), recipe, 0, world)
    lines = [trainer.learn(passes) for passes in steps.load(range(1, 6))]
    measured, announced = (
        torch.cuda.max_memory_allocated() / 2**30,
        footprint.estimate(config, recipe, 8, True, world)[2],
    )
    print(json.dumps({"measured GiB": measured, "announced GiB": announced, "last step": lines[-1]}))
    assert measured < announced < 23
