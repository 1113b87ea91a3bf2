"""train.py on small generated demonstrations, and its optimiser."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TOY, losses, observations, random_checkpoint, random_episode
from PIL import Image

import envs
import train
from pipeline.checkpoint import Checkpoint
from pipeline.data.demos import read_episode, write_episode
from pipeline.policy import Policy
from pipeline.training import scratch
from pipeline.training.clips import Clips
from pipeline.training.optim import Muon, orthogonalise
from pipeline.training.recipes import RECIPES, choose_preset
from pipeline.training.scratch import train_stand_in


@pytest.fixture
def episodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(envs.BENCHMARKS, "toy", TOY)
    folder = tmp_path / "my dätä"
    return [random_episode(folder / f"{i}.npz", 3, i, task, steady=True) for i, task in enumerate(["near", "far"])]


def run(*arguments, steps=2):
    train.main(["--bench", "toy", "--data", "my dätä", "--preset", "tiny", "--steps", str(steps), *arguments])


def test_a_run_learns_its_data_and_writes_its_files(episodes, capsys):
    run(steps=120)
    output = capsys.readouterr().out
    assert output.startswith("Preset tiny: ") and output.endswith("python eval.py --ckpt runs/toy-tiny-1\n")
    lines = [json.loads(line) for line in Path("runs/toy-tiny-1/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 121))
    assert Image.open("runs/toy-tiny-1/loss.png").width > 600

    policy, errors = Policy.load("runs/toy-tiny-1"), []
    for episode in episodes:
        policy.reset()
        actions = np.concatenate([policy.act(observation)[:5] for observation in observations(episode)])
        errors.append(np.abs(actions[: len(episode.actions)] - episode.actions).mean())
    assert max(errors) < 0.25  # the actions are uniform in [-1, 1], so the best guess without learning is off by 0.5


def test_the_seed_decides_a_run_and_no_run_is_overwritten(episodes):
    for seed in "001":
        run("--seed", seed)
    assert losses("runs/toy-tiny-1") == losses("runs/toy-tiny-2") != losses("runs/toy-tiny-3")
    with pytest.raises(SystemExit, match="never overwritten"):
        run("--out", "runs/toy-tiny-1", steps=1)
    assert len(losses("runs/toy-tiny-1")) == 2


@pytest.mark.parametrize(
    "arguments, holds",
    [
        ("--no-memory --frames 1", lambda c: c.memory is None and c.spatial.frames == 1),
        (
            "--no-spatial --beta 0 --capacity 3",
            lambda c: c.spatial is None and (c.memory.beta, c.memory.capacity) == (0, 3),
        ),
        ("--no-memory --no-spatial --prompt state", lambda c: (c.memory, c.spatial, c.state_dim) == (None, None, 0)),
    ],
)
def test_ablations_reach_the_checkpoint(episodes, arguments, holds):
    run("--out", "run", "--tasks", "hard", *arguments.split())
    checkpoint = Checkpoint.load("run")
    assert holds(checkpoint.model.config) and checkpoint.training["tasks"] == ["far"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--no-memory --beta 1", "--beta has no effect with --no-memory"),
        ("--no-spatial --frames 2", "--frames has no effect with --no-spatial"),
        ("--pi05 somewhere", "--pi05 has no effect with the tiny preset"),
        ("--capacity 0", "--capacity must be a number of at least 1"),
        ("--beta nan", "--beta must be a number"),
        ("--bench liberoo", "one of: tabletop, libero"),
        ("--tasks nearr", "Did you mean near"),
        ("--data nowhere", "nowhere does not exist"),
        ("--bench libero", "shows toy"),
        ("--stride 4", "a frame every 5 steps"),
        ("--lora", "--lora has no effect with the tiny preset"),
        ("--resume", "--resume needs --out"),
        ("--resume --out elsewhere", "nothing to resume"),
        ("--delta 0:8", "ranges within 0:7"),
        ("--preset paper --tokenizer ./nowhere", "nowhere does not exist"),
    ],
)
def test_mistakes_get_one_message_and_no_run_folder(episodes, arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(*arguments.split())
    assert not Path("runs").exists()


def test_without_depth_the_stand_in_learns_from_the_built_in_world(episodes, monkeypatch):
    monkeypatch.setattr(scratch, "SCENES", 1)
    random_episode(Path(episodes[0].name), 3, depth=False)
    run("--out", "run")
    assert Checkpoint.load("run").training["stand_in"]["average_map_error"] < 0.2  # the random depths would give 0.3


def test_a_non_finite_loss_stops_the_run_without_a_checkpoint(episodes, monkeypatch):
    monkeypatch.setitem(RECIPES, "tiny", replace(RECIPES["tiny"], peak_rate=1e30))
    with pytest.raises(SystemExit, match="the loss became"):
        run("--out", "run", "--no-spatial", steps=5)
    assert not Path("run/config.json").exists()


@pytest.mark.parametrize(
    "asked, gib, torchrun, want",
    [(None, 0, False, "tiny"), (None, 24, False, "tiny"), (None, 139, False, "paper"), (None, 0, True, "paper")]
    + [("tiny", 139, True, "tiny"), ("paper", 0, False, "paper")],
)
def test_choice_of_preset(asked, gib, torchrun, want, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gib > 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * 2**30))
    if torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert choose_preset(asked, "libero")[0] == want
    assert choose_preset(None, "tabletop")[0] == "tiny"


def test_the_stand_in_learns_depth_from_pictures_and_ends_frozen(tmp_path):
    rng = np.random.default_rng(0)
    shade = rng.uniform(0, 1, (40, 4, 4)).repeat(16, axis=1).repeat(16, axis=2)  # brighter is farther
    pictures = np.uint8(255 * shade)[..., None].repeat(3, axis=-1)
    arrays = {"images/head": pictures, "images/wrist": pictures, "depth": np.exp(shade)}
    arrays |= {"actions": np.zeros((200, 7)), "states": np.zeros((40, 8))}
    write_episode(tmp_path / "a.npz", arrays, bench="toy", task="near", instruction="stop", stride=5)
    model, preprocessor, _ = random_checkpoint()
    errors = train_stand_in(model.vggt, Clips([read_episode(tmp_path / "a.npz")], preprocessor, 8), 4, 80, rng)
    assert errors["depth_error"] < errors["average_map_error"] / 3
    assert not any(weight.requires_grad for weight in model.vggt.parameters())


def test_muon_is_torchs():
    start = [torch.randn(shape) for shape in [(16, 48), (16, 48), (48, 16), (20, 20)]]
    ours, theirs = ([matrix.clone() for matrix in start] for _ in range(2))
    optimisers = Muon(ours, 0.01, 0.1), torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimiser in optimisers:
            optimiser.step()
    for a, b, origin in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - origin).norm()  # torch's rounds to bfloat16


@pytest.mark.parametrize("shape", [(4, 8, 30), (4, 30, 8)])
def test_orthogonalise_levels_the_singular_values(shape):
    values = torch.linalg.svdvals(orthogonalise(torch.randn(shape) * torch.tensor([1e-3, 1, 1, 1e3])[:, None, None]))
    assert values.min() > 0.6 and values.max() < 1.25
