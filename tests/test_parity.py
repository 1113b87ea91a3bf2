"""Our networks against the references' outputs, through the real loaders, on every case in the test data."""

import json
import re
from dataclasses import fields

import numpy as np
import pytest
import torch
from helpers import parity_files
from safetensors.torch import load_file

from action_expert import ExpertConfig, time_embedding
from backbones.paligemma import GemmaConfig, SigLIP, SigLIPConfig
from backbones.vggt import VGGT, VGGTConfig
from pipeline.hub import locate
from pipeline.preprocess import Normaliser, resize_with_pad
from pipeline.pretrained import PI05_NAMES, SIGLIP_NAMES, load_pi05, load_vggt, read_tensors, rename
from pipeline.prompt import prompt_pieces
from stvla import PRESETS, STVLA, Batch, Config, Inputs, Noise, Prompt, prefix_layout


def close(ours, theirs, name):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0, msg=lambda message: f"{name}: {message}")


def model_files(case):
    """The sizes and the weights that a case was made with."""
    stem = case.name.split("_case_")[0]
    return json.loads(case.with_name(f"{stem}_tiny.json").read_text()), case.with_name(f"{stem}_tiny.safetensors")


def known(kind, sizes):
    return {field.name: sizes[field.name] for field in fields(kind) if field.name in sizes}


def pi05_config(sizes):
    chunk = {"action_dim": sizes["action_dim"], "horizon": sizes["action_horizon"], "steps": sizes["num_steps"]}
    return Config(
        SigLIPConfig(**sizes["vision"]),
        GemmaConfig(**known(GemmaConfig, sizes["vlm"])),
        ExpertConfig(**known(GemmaConfig, sizes["expert"]), **chunk),
        spatial=None,
        memory=None,
        vocab_size=sizes["vocab_size"],
    )


@pytest.mark.parametrize("path", parity_files("pi05*_case_*.safetensors"))
def test_with_both_parts_off_the_model_is_pi05(path):
    sizes, weights = model_files(path)
    model, case = STVLA(pi05_config(sizes)), load_file(path)
    load_pi05(model, read_tensors(weights))
    loss, first7 = 0, 0

    # The reference computes masked cameras and 200 text slots. We get only the real cameras and the text that is
    # needed, so samples with the same cameras form a batch.
    for cameras in case["image_mask"].unique(dim=0):
        rows = (case["image_mask"] == cameras).all(dim=1)
        want = {
            name: value[rows] for name, value in case.items() if value.dim() and not name.startswith(("grad", "prefix"))
        }
        length = want["token_mask"].sum(dim=1).max()
        prompt = Prompt(want["tokens"][:, :length], want["token_mask"][:, :length], torch.zeros(int(rows.sum()), 0))
        images = want["images"][:, cameras]
        pixels = ((images.double() + 1) * 127.5).float()  # the model takes 0 to 255

        close(model.siglip(images.flatten(0, 1)), want["vision_output"][:, cameras].flatten(0, 1), "vision_output")
        visual, text = model.visual_tokens(pixels), model.gemma.embed(prompt.tokens)
        close(visual, want["image_tokens"][:, cameras].flatten(1, 2), "image_tokens")
        close(text, want["text_embeddings"][:, :length], "text_embeddings")

        real = case["prefix_mask"][rows]
        positions, valid, mask = prefix_layout(visual.shape[1], 0, prompt.valid)
        assert torch.equal(valid.sum(dim=1), real.sum(dim=1))
        assert torch.equal(positions[valid], case["prefix_positions"][rows][real])
        _, output = model.gemma(torch.cat([visual, text], dim=1), positions, mask, with_output=True)
        close(output[valid], case["prefix_output"][rows][real], "prefix_output")
        prefix = model.prefix(visual, prompt)
        for (k, v), keys, values in zip(prefix.cache, case["prefix_keys"], case["prefix_values"], strict=True):
            close(k[:, 0][valid], keys[rows, 0][real], "prefix_keys")
            close(v[:, 0][valid], values[rows, 0][real], "prefix_values")

        seen = {}
        with model.expert.norm.register_forward_hook(
            lambda _, args, out, seen=seen: seen.update(cond=args[1], out=out[0])
        ):
            close(model.expert(prefix, want["x_t"], want["time"]), want["velocity"], "velocity")
        close(time_embedding(want["time"], sizes["expert"]["width"]), want["time_embedding"], "time_embedding")
        close(seen["cond"], want["time_cond"], "time_cond")
        close(seen["out"], want["suffix_output"], "suffix_output")
        errors = model.expert.loss(prefix, want["actions"], want["noise"], want["time"])
        close(errors, want["loss_elementwise"], "loss_elementwise")

        # The two entry points that training and rollouts use, with the case's noise and time.
        sampled, _ = model.act(Inputs(pixels, pixels[:, 0], prompt), model.initial_state(len(pixels)), want["noise"])
        close(sampled, want["sampled_actions"], "sampled_actions")
        nothing = torch.zeros(len(pixels), 0, dtype=torch.long)
        batch = Batch(pixels, pixels[:, 0], nothing, nothing, prompt, want["actions"], nothing, nothing)
        share = rows.float().mean()
        loss += share * model(batch, Noise(nothing, want["time"][:, None], want["noise"][:, None]))["loss"]
        first7 += share * errors[..., :7].mean()

    close(loss, case["loss"], "loss")
    close(first7, case["loss_first7"], "loss_first7")
    loss.backward()
    gradients = {name.removeprefix("grad."): value for name, value in case.items() if name.startswith("grad.")}
    assert gradients
    for name, gradient in rename(gradients, PI05_NAMES).items():
        close(model.get_parameter(name).grad, gradient, f"gradient of {name}")


@pytest.mark.parametrize("path", parity_files("vggt*_case_*.safetensors"))
@torch.no_grad()
def test_vggt(path, tmp_path):
    sizes, weights = model_files(path)
    torch.save(load_file(weights), tmp_path / "released.pt")  # the release is a flat .pt file
    case, start = load_file(path), sizes["patch_token_start"]
    for group in sorted({name.split(".")[0] for name in case}):
        want = {name.split(".")[1]: value for name, value in case.items() if name.startswith(group + ".")}
        vggt = VGGT(VGGTConfig(**known(VGGTConfig, sizes)))
        load_vggt(vggt, read_tensors(tmp_path / "released.pt"))

        window = vggt.encoder(want["images"].flatten(0, 1)).unflatten(0, want["images"].shape[:2])
        close(window.flatten(2, 3), want["encoder_patches"], "encoder_patches")
        cos, sin = vggt.rope_embed(*window.shape[2:4], special=0)
        close(cos.repeat(1, 2), want["rope_cos"], "rope_cos")
        close(sin.repeat(1, 2), want["rope_sin"], "rope_sin")
        output = vggt.aggregate(window)
        close(output, want["output"], "output")
        close(output[:, -1, start:], want["last_frame_patches"], "last_frame_patches")
        close(vggt(window).flatten(1, 2), want["first_frame_patches"], "first_frame_patches")
        close(vggt.aggregate(window[:, -1:]), want["single_frame_output"], "single_frame_output")
        for layer in want["layers"].flip(0):  # peel off one layer at a time
            del vggt.frame_blocks[-1], vggt.inter_frame_blocks[-1]
            close(vggt.aggregate(window), layer, f"layer {len(vggt.frame_blocks) - 1}")


def full_size(path):
    """The paper preset and a released file, both as shapes without values."""
    with torch.device("meta"):
        return STVLA(PRESETS["paper"]), {
            name: torch.empty(shape) for name, shape in json.loads(path.read_text()).items()
        }


def size(tensors):
    return sum(tensor.numel() for tensor in tensors)


@pytest.mark.parametrize("path", parity_files("pi05_keys.json"))
def test_paper_preset_accounts_for_all_of_pi05(path):
    model, released = full_size(path)
    load_pi05(model, released)  # raises on any name or shape that does not fit, in either direction
    ours = [tensor for name, tensor in model.state_dict().items() if not re.match("vggt|spatial|memory", name)]
    assert size(ours) == size(released.values()) - released["paligemma_with_expert.gemma_expert.lm_head.weight"].numel()


@pytest.mark.parametrize("path", parity_files("vggt_omega_keys.json"))
def test_paper_preset_accounts_for_all_of_vggt(path):
    model, released = full_size(path)
    load_vggt(model.vggt, released)
    used = [tensor for name, tensor in released.items() if name.startswith("aggregator.") and "mask" not in name]
    assert size(model.vggt.state_dict().values()) == size(used)
    assert not any(weight.requires_grad for weight in model.vggt.parameters())


@torch.no_grad()
def test_siglip_with_real_weights_matches_transformers():
    transformers = pytest.importorskip("transformers")
    name = "google/siglip-base-patch16-224"
    try:
        reference = transformers.SiglipVisionModel.from_pretrained(name).eval()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    released = read_tensors(locate(name, "model.safetensors"))
    tower = {key: value for key, value in released.items() if key.startswith("vision_model.") and ".head." not in key}
    ours = SigLIP(SigLIPConfig(image_size=224, patch_size=16, width=768, depth=12, heads=12, mlp_dim=3072))
    ours.load_state_dict(rename(tower, SIGLIP_NAMES))
    images = torch.nn.functional.interpolate(torch.rand(2, 3, 9, 9) * 2 - 1, 224, mode="bilinear")
    close(ours(images), reference(pixel_values=images).last_hidden_state, "SigLIP's output")


@pytest.mark.parametrize("path", parity_files("pi05_text_cases.json"))
def test_prompts_and_normalisation(path):
    cases = json.loads(path.read_text())
    for case in cases["prompts"]:
        task, state = case["task"], np.array(case["state"])
        assert prompt_pieces("state", task, state) == [case["prompt"]]
        assert prompt_pieces("state32", task, state) == [case["prompt_state_padded_to_32"]]
        assert prompt_pieces("plain", task, state) == case["pieces_without_state"]
    case = cases["quantile_openpi"]
    normaliser = Normaliser(case["q01"], case["q99"])
    np.testing.assert_allclose(normaliser.normalise(np.array(case["raw"])), case["raw_normalised"], rtol=1e-9)
    np.testing.assert_allclose(
        normaliser.restore(np.array(case["model_output"])), case["model_output_unnormalised"], 1e-9
    )


@pytest.mark.parametrize("path", parity_files("pi05_resize_cases.safetensors"))
def test_resize_is_openpis(path):
    cases = load_file(path)
    for name in {name.split(".")[0] for name in cases}:
        want = cases[f"{name}.openpi_pil"].numpy()
        np.testing.assert_array_equal(resize_with_pad(cases[f"{name}.input"].numpy(), len(want)), want)
