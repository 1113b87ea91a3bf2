"""Where a run's first weights come from: the hub, released fine-tunes and earlier runs. And LoRA."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import small_paper
import torch
from helpers import BUNDLED, observations, random_checkpoint, random_episode, shake, write_tokenizer
from huggingface_hub import constants
from mock_hub import Hub
from safetensors.torch import load_file, save_file

import eval as evaluation
import stvla
import train
from pipeline.checkpoint import Checkpoint
from pipeline.errors import UserError
from pipeline.policy import Policy
from pipeline.training import footprint, lora
from pipeline.training.augment import augment
from pipeline.training.clips import Clip, Clips
from pipeline.training.parallel import World
from pipeline.training.recipes import RECIPES

SETS = BUNDLED.parent / "datasets/written_by_lerobot"
RUN = ["--bench", "custom", "--data", "data", "--batch", "2", "--clip", "2", "--steps", "2"]


@pytest.fixture(autouse=True)
def episode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(stvla.PRESETS, "paper", small_paper.SMALL)
    return random_episode(tmp_path / "data/a.npz", 3)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    small_paper.write_weights(tmp_path)
    with Hub() as server:
        for name, (source, filename) in train.hub.DEFAULTS.items():
            (folder := tmp_path / "served" / name).mkdir(parents=True)
            shutil.copy({"pi05": small_paper.PI05, "vggt": "vggt.pt"}.get(name, filename), folder / filename)
            server.repositories[source] = folder
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        yield server
        server.shutdown()


def test_the_default_weights_and_data_come_from_the_hub_and_then_work_offline(hub, monkeypatch):
    hub.repositories["lab/g2"] = SETS / "g2_v21_video"
    arguments = [*RUN, "--preset", "paper", "--data", "lab/g2", "--cameras", "hand_right", "top_head"]
    train.main([*arguments, "--out", "online"])
    assert len(hub.downloads) == len(set(hub.downloads)) and not any("hand_left" in file for file in hub.downloads)
    moved = (
        Checkpoint.load("online").model.expert.time_mlp_in.weight - load_file(small_paper.PI05)["time_mlp_in.weight"]
    )
    assert 0 < moved.abs().max() < 1e-3

    hub.repositories = {"lab/policy": Path("online")}
    evaluation.main(["--ckpt", "lab/policy", "--data", str(SETS / "g2_v21_video")])
    assert "lab/policy/resume.safetensors" not in hub.downloads and list(Path("runs/policy").glob("*/results.json"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    train.main([*arguments, "--out", "offline"])
    assert Policy.load("lab/policy").preprocessor.cameras == ("hand_right", "top_head")
    with pytest.raises(SystemExit, match="lab/other is no local path.*connection"):
        train.main([*arguments, "--pi05", "lab/other"])


def test_a_gated_model_is_refused_before_anything_is_downloaded(hub):
    hub.gated.add("facebook/VGGT-Omega")
    with pytest.raises(SystemExit, match="huggingface.co/facebook/VGGT-Omega .*Noncommercial.*--no-spatial"):
        train.main([*RUN, "--preset", "paper"])
    with pytest.raises(SystemExit, match="lab/typo is no local path"):
        train.main([*RUN, "--preset", "paper", "--no-spatial", "--pi05", "lab/typo"])
    assert not hub.downloads and not Path("runs").exists()
    train.main([*RUN, "--preset", "paper", "--no-spatial"])
    assert Checkpoint.load("runs/custom-paper-1").model.config.spatial is None


def released(kind, name):
    """A folder as each project writes it, for LIBERO. The statistics map 2 to -1 and 6 to +1."""
    (folder := Path(name)).mkdir()
    weights = load_file(small_paper.PI05)
    write_tokenizer(folder / "tokenizer.model")
    if kind == "openpi":
        config = {"action_dim": 32, "action_horizon": 10, "paligemma_variant": "gemma_2b", "precision": "bfloat16"}
        each = {"mean": [0] * 32, "std": [1] * 32, "q01": [2] * 32, "q99": [6] * 32}
        (assets := folder / "assets/physical-intelligence/libero").mkdir(parents=True)
        (assets / "norm_stats.json").write_text(json.dumps({"norm_stats": {"state": each, "actions": each}}))
    else:
        weights = {f"model.{key}": value for key, value in weights.items()}
        inputs = {f"observation.images.{key}": {"type": "VISUAL"} for key in ("image", "image2", "empty_camera_0")}
        config = {"type": "pi05", "chunk_size": 50, "n_action_steps": 50, "input_features": inputs}
        config["normalization_mapping"] = {"VISUAL": "IDENTITY", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
        file = "policy_preprocessor_step_2_normalizer_processor.safetensors"
        steps = [{"registry_name": "to_batch_processor"}, {"registry_name": "normalizer_processor", "state_file": file}]
        (folder / "policy_preprocessor.json").write_text(json.dumps({"steps": steps}))
        widths, values = {"observation.state": 8, "action": 7}, {"mean": 4.0, "std": 2.0, "q01": 0.0, "q99": 1.0}
        save_file({f"{k}.{s}": torch.full((widths[k],), values[s]) for k in widths for s in values}, folder / file)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return name


@pytest.mark.parametrize(
    "kind, name, conventions",
    [
        ("openpi", "converted", ("plain", 5, 10, ("head", "wrist"))),
        ("lerobot", "pi05_libero_finetuned_v044", ("state32", 10, 50, ("head", "wrist"))),
        ("lerobot", "mine", ("state", 50, 50, ("image", "image2"))),
    ],
)
def test_a_released_fine_tune_acts_with_its_own_conventions(kind, name, conventions):
    policy = Policy.load(released(kind, name), "cpu")
    pre = policy.preprocessor
    assert (pre.prompt_format, pre.stride, pre.config.expert.horizon, pre.cameras) == conventions
    np.testing.assert_allclose(pre.state.normalise(np.full(8, 5.0)), 0.5, atol=1e-5)
    np.testing.assert_allclose(pre.action.restore(np.full(7, -0.5)), 3, atol=1e-5)
    assert torch.equal(policy.model.expert.time_mlp_in.weight, load_file(small_paper.PI05)["time_mlp_in.weight"])
    assert Checkpoint.load(name, prompt="state").preprocessor.prompt_format == "state"
    evaluation.main(["--ckpt", name, "--data", str(SETS / "libero_v30_video"), "--episodes", "1", "--out", "out"])
    assert json.loads(Path("out/results.json").read_text())["errors"]["policy"]["relative"] > 0


def test_a_released_folder_without_statistics_is_refused():
    os.remove(Path(released("lerobot", "base"), "policy_preprocessor.json"))
    with pytest.raises(UserError, match="no usable statistics.*--pi05"):
        Policy.load("base")


def test_a_run_starts_from_a_released_fine_tune_and_gains_the_new_parts(tmp_path):
    small_paper.write_weights(tmp_path)
    train.main([*RUN, "--init", released("openpi", "start"), "--vggt", "vggt.pt", "--lr", "0", "--out", "run"])
    model, pre, _ = Checkpoint.load("run")
    assert pre.prompt_format == "plain" and model.config.memory and model.config.spatial
    assert torch.equal(model.expert.time_mlp_in.weight, load_file(small_paper.PI05)["time_mlp_in.weight"])


def test_a_run_starts_from_one_of_ours_and_learns_new_words():
    train.main([*RUN, "--preset", "tiny", "--out", "first"])
    random_episode(Path("data/a.npz"), 3, seed=1)  # another instruction
    train.main([*RUN, "--init", "first", "--lr", "0", "--out", "second"])
    first, second = (load_file(f"{name}/model.safetensors") for name in ("first", "second"))
    assert all(torch.equal(second[name][: len(weight)], weight) for name, weight in first.items())
    words = [Checkpoint.load(name).preprocessor.tokenizer for name in ("first", "second")]
    assert words[0].encode("lift the cup") == words[1].encode("lift the cup") and words[1].encode("blue") != [1]
    with pytest.raises(SystemExit, match="sized for another robot"):
        train.main(["--init", "first", "--data", str(SETS / "g2_v21_video")])


def test_lora_trains_few_weights_and_its_checkpoint_is_the_adapted_model(tmp_path, episode):
    train.main([*RUN, *small_paper.write_weights(tmp_path), "--lora", "--lr", "0.01", "--out", "run"])
    saved, released_weights = load_file("run/model.safetensors"), load_file(small_paper.PI05)
    assert torch.equal(saved["expert.time_mlp_in.weight"], released_weights["time_mlp_in.weight"])
    name = "paligemma_with_expert.paligemma.model.language_model.layers.0.mlp.up_proj.weight"
    assert (saved["gemma.layers.0.up_proj.weight"] - released_weights[name]).abs().max() > 1e-3
    assert not any("embed_tokens" in name for name in load_file("run/resume.safetensors"))

    adapted = random_checkpoint()
    lora.attach(adapted.model)
    shake(adapted.model)
    adapted.save(tmp_path / "merged", lora.merge(adapted.model.state_dict()))
    before, after = Policy(adapted, "cpu"), Policy.load("merged", "cpu")
    for observation in observations(episode):
        np.testing.assert_allclose(after.act(observation), before.act(observation), atol=1e-4)


@pytest.mark.parametrize(
    "gib, processes, adapt, outcome",
    [
        (79, 8, False, "keeps"),
        (79, 1, False, "recomputes"),
        (23, 1, True, "recomputes"),
        (23, 1, False, "--lora"),
        (11, 1, True, "--no-spatial"),
    ],
)
def test_a_run_recomputes_only_if_it_must_and_is_refused_if_it_cannot_fit(gib, processes, adapt, outcome, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gib * 2**30, gib * 2**30))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    world = World(torch.device("cuda"), 0, processes)
    plan = footprint.estimate(stvla.Config(), RECIPES["paper"], 8, adapt, world)
    if outcome.startswith("--"):
        with pytest.raises(UserError, match=outcome):
            footprint.check_room(plan, adapt, world)
    else:
        assert footprint.check_room(plan, adapt, world) == (outcome == "recomputes")
    assert 5e7 < plan.trainable < 2e8 if adapt else 3.35e9 < plan.trainable < 3.5e9


@pytest.mark.parametrize("extended", [False, True])
def test_long_episodes_take_more_memory_only_with_the_extended_memory(extended):
    config = stvla.Config(memory=stvla.MemoryConfig(extended=extended))
    short, long = (
        footprint.estimate(config, RECIPES["paper"], 8, True, World(torch.device("cpu")), n) for n in (9, 200)
    )
    assert (long.least > short.least) == extended


def test_augmentation_is_one_per_clip_and_keeps_hues(episode):
    batch = Clips([episode], random_checkpoint().preprocessor, 8).batch([Clip(episode, [0, 1]), Clip(episode, [2])])
    batch.images[:] = torch.tensor([140, 100, 80])[:, None, None]
    changed = augment(batch, [torch.Generator().manual_seed(seed) for seed in (1, 2)])
    assert batch.clips.tolist() == [0, 0, 1, 1, 1] and changed.head is batch.head
    assert [torch.equal(image, changed.images[0]) for image in changed.images] == [True, True, False, False, False]
    red, green, blue = changed.images[:, :, :, 32, 32].float().unbind(-1)
    torch.testing.assert_close((green - blue) / (red - blue), torch.full_like(red, 1 / 3), atol=0.06, rtol=0)
