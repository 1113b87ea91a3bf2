"""Checkpoints, demonstrations and pretrained weights: what is written reads back, and what is wrong is refused."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import BUNDLED, observations, random_checkpoint, random_episode, write_tokenizer
from safetensors.torch import load_file, save_file
from test_parity import pi05_config

from pipeline.checkpoint import Checkpoint
from pipeline.data.demos import read_episode
from pipeline.data.keys import Keys
from pipeline.data.sources import read_source
from pipeline.errors import UserError
from pipeline.files import atomic
from pipeline.policy import Policy
from pipeline.pretrained import load_pi05, read_tensors, read_tokenizer
from stvla import STVLA

HEAD = "paligemma_with_expert.paligemma.lm_head.weight"
TABLE = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"


@pytest.mark.parametrize("changes", [{}, {"memory": None, "spatial": None}, {"prompt_format": "state"}])
def test_a_checkpoint_acts_the_same_after_saving_and_moving(changes, tmp_path):
    saved = random_checkpoint(**changes)
    if "prompt_format" in changes:
        tokenizer = read_tokenizer(write_tokenizer(tmp_path / "pieces"))
        saved = saved._replace(preprocessor=replace(saved.preprocessor, tokenizer=tokenizer))
    saved.save(tmp_path / "run")
    loaded = Checkpoint.load((tmp_path / "run").rename(tmp_path / "my rün"))
    assert loaded.model.config == saved.model.config and loaded.training == saved.training
    before, after = Policy(saved), Policy(loaded)
    for observation in observations(random_episode(tmp_path / "a.npz", 3)):
        np.testing.assert_array_equal(before.act(observation), after.act(observation))


def test_a_checkpoint_of_format_1_acts_as_it_did():
    folder = BUNDLED.parent / "checkpoint-v1"
    policy, image = Policy.load(folder, "cpu"), np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    observation = {"images": {"head": image, "wrist": image[::-1]}, "state": np.arange(8) / 8, "instruction": "stop"}
    np.testing.assert_allclose([policy.act(observation) for _ in range(3)], np.load(folder / "actions.npy"), atol=1e-4)


def edit(change):
    def damage(folder):
        record = json.loads((folder / "config.json").read_text())
        change(record)
        (folder / "config.json").write_text(json.dumps(record))

    return damage


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda folder: (folder / "config.json").unlink(), "config.json does not exist"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors does not exist"),
        (lambda folder: os.truncate(folder / "config.json", 100), "config.json is damaged"),
        (lambda folder: os.truncate(folder / "model.safetensors", 100_000), "model.safetensors is damaged"),
        (edit(lambda record: record.pop("format")), "not in the format"),
        (edit(lambda record: record.update(version=3)), "version 3"),
        (edit(lambda record: record.pop("action")), "incomplete.*action"),
        (edit(lambda record: record["model"]["memory"].pop("beta")), "incomplete.*beta"),
        (edit(lambda record: record["model"].update(memory=None)), "memory.* is not expected"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message, tmp_path):
    random_checkpoint().save(tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=message):
        Checkpoint.load(tmp_path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError), atomic(tmp_path / "file") as partial:
        partial.write_text("half of the n")
        raise OSError("No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_cut_off_demonstration_is_named(tmp_path):
    os.truncate(random_episode(tmp_path / "a.npz", 3).name, 500)
    with pytest.raises(UserError, match="a.npz is not a whole demonstration"):
        read_episode(tmp_path / "a.npz")


def test_hidden_files_are_not_demonstrations(tmp_path):
    random_episode(tmp_path / "task" / "a.npz", 3)
    (tmp_path / "task" / "._a.npz").write_text("resource fork")
    assert [len(episode.states) for episode in read_source(tmp_path, Keys())] == [3]


def loaded_pi05(tensors):
    model = STVLA(pi05_config(json.loads((BUNDLED / "pi05_tiny.json").read_text())))
    load_pi05(model, tensors)
    return model.state_dict()


@pytest.mark.parametrize(
    "variant",
    [
        lambda file: {f"model.{name}": value for name, value in file.items()},
        lambda file: {f"model._orig_mod.{name}": value for name, value in file.items()},
        lambda file: {name.replace("vision_model.", ""): value for name, value in file.items()},
        lambda file: file | {TABLE: file[HEAD], HEAD: torch.zeros_like(file[HEAD])},
        lambda file: {name: value.double() for name, value in file.items()},
    ],
)
def test_pi05_loads_alike_from_each_known_layout(variant):
    file = load_file(BUNDLED / "pi05_tiny.safetensors")
    torch.testing.assert_close(loaded_pi05(variant(file)), loaded_pi05(file), atol=0, rtol=0)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda file: file.pop(HEAD), "embed_tokens.weight is missing"),
        (lambda file: file.update({"state_proj.weight": torch.zeros(1)}), "state_proj.weight is not expected"),
        (lambda file: file.update({"time_mlp_in.bias": torch.zeros(1)}), r"time_mlp_in.bias has shape \[1\], not"),
        (lambda file: file.update({"model.time_mlp_in.bias": torch.zeros(1)}), "twice"),
    ],
)
def test_pi05_loading_is_strict(change, message, tmp_path):
    file = load_file(BUNDLED / "pi05_tiny.safetensors")
    change(file)
    save_file(file, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        loaded_pi05(read_tensors(tmp_path / "model.safetensors"))


def test_only_tensors_are_unpickled(tmp_path):
    torch.save({"weight": tmp_path}, tmp_path / "weights.pt")
    with pytest.raises(UserError, match="not a plain file of weights"):
        read_tensors(tmp_path / "weights.pt")
