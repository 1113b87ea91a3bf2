"""The assembled model: its prefix, its loss, and where gradients go."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import random_checkpoint, random_episode
from torch.testing import assert_close

from action_expert import ActionExpert, ExpertConfig, draw_time
from pipeline.training.clips import Clip, Clips
from stvla import STVLA, Noise, Prompt, prefix_layout


@pytest.fixture
def checkpoint():
    return random_checkpoint()


@pytest.fixture
def batch(checkpoint, tmp_path):
    episodes = [random_episode(tmp_path / f"{seed}.npz", 6, seed) for seed in range(2)]
    return Clips(episodes, checkpoint.preprocessor, 2).batch([Clip(episodes[0], [0, 1]), Clip(episodes[1], [4, 5])])


def test_prefix_layout():
    positions, valid, mask = prefix_layout(visual=2, spatial=2, text_valid=torch.tensor([[True, True, False]]))
    assert positions.tolist() == [[0, 1, 0, 1, 2, 3, 4]]
    assert valid.tolist() == [[True] * 6 + [False]]
    original, spatial = [1, 1, 0, 0, 1, 1, 0], [1, 1, 1, 1, 0, 0, 0]
    assert mask[0, 0].int().tolist() == [original] * 2 + [spatial] * 2 + [original] * 3


@torch.no_grad()
def test_visual_and_text_outputs_do_not_depend_on_the_spatial_segment(checkpoint, batch):
    model, config = checkpoint.model, checkpoint.model.config
    fused, _ = model.perceive_clips(batch)
    visual, spatial = config.cameras * config.siglip.patches, config.spatial.tokens
    changed = torch.cat([fused[:, :visual], torch.randn_like(fused[:, visual:])], dim=1)
    without = STVLA(replace(config, spatial=None))
    without.load_state_dict(model.state_dict(), strict=False)
    first, second = model.prefix(fused, batch.prompt), model.prefix(changed, batch.prompt)
    third = without.prefix(fused[:, :visual], batch.prompt)

    others = torch.ones(first.valid.shape[1], dtype=torch.bool)
    others[visual : visual + spatial] = False
    assert torch.equal(first.length, third.length)
    for a, b, c in zip(*(torch.stack(sum(prefix.cache, ())) for prefix in (first, second, third)), strict=True):
        assert torch.equal(a[:, :, others], b[:, :, others])
        assert_close(a[:, :, others], c, atol=1e-4, rtol=0)  # nor on whether there is such a segment at all
    text = model.gemma.embed(batch.prompt.tokens)
    positions, _, mask = prefix_layout(visual, spatial, batch.prompt.valid)
    a, b = (model.gemma(torch.cat([x, text], 1), positions, mask, with_output=True)[1] for x in (fused, changed))
    assert torch.equal(a[:, :visual], b[:, :visual]) and torch.equal(a[:, visual + spatial :], b[:, visual + spatial :])

    noise = torch.randn_like(batch.actions)  # but the actions do depend on it
    assert (model.expert.sample(first, noise) - model.expert.sample(second, noise)).abs().max() > 1e-3


@torch.no_grad()
def test_text_padding_changes_nothing(checkpoint, batch):
    model, noise, (tokens, valid, state) = checkpoint.model, torch.randn_like(batch.actions), batch.prompt
    assert valid[:, -1].any() and not valid.all()  # padded to the batch's longest, and no further
    longer = Prompt(torch.cat([tokens, tokens], 1), torch.cat([valid, torch.zeros_like(valid)], 1), state)
    fused, _ = model.perceive_clips(batch)
    assert_close(*(model.expert.sample(model.prefix(fused, prompt), noise) for prompt in (batch.prompt, longer)))


def test_flow_matching_by_hand():
    expert = ActionExpert(ExpertConfig(width=4, depth=0))
    expert.forward = lambda prefix, x, t: x
    # x = 0.25 * 6 + 0.75 * 2 = 3, and the true velocity is 6 - 2 = 4.
    assert expert.loss(None, torch.full((1, 1, 1), 2.0), torch.full((1, 1, 1), 6.0), torch.tensor([0.25])).item() == 1
    # If the data are one point, the exact velocity leads any noise there.
    expert.forward = lambda prefix, x, t: (x - 2) / t[:, None, None]
    assert_close(expert.sample(None, torch.randn(3, 4, 5)), torch.full((3, 4, 5), 2.0))


def test_time_is_beta_distributed():
    time = draw_time((100_000,), ExpertConfig().time_skew, None)
    assert time.min() >= 0.001 and time.max() <= 1
    for t in (0.1, 0.5, 0.9):
        assert abs((time < t).float().mean() - ((t - 0.001) / 0.999) ** 1.5) < 0.005


def test_total_loss_weighs_its_parts(checkpoint, batch):
    losses = checkpoint.model(batch, checkpoint.model.draw_noise(4))
    assert min(losses.values()) > 0
    assert_close(losses["loss"], losses["action"] + 0.1 * losses["recon"] + 0.001 * losses["kl"])


def test_each_noise_draw_meets_its_own_observation_and_actions(checkpoint, batch):
    latent, time, actions = noise = checkpoint.model.draw_noise(4, draws=3)
    alone = [checkpoint.model(batch, Noise(latent, time[:, [r]], actions[:, [r]]))["loss"] for r in range(3)]
    assert_close(checkpoint.model(batch, noise)["loss"], sum(alone) / 3)


def test_training_samples_the_posterior_and_inference_takes_its_mean(checkpoint, batch):
    noise = checkpoint.model.draw_noise(4)

    def repeatable(model):
        return model(batch, noise)["action"] == model(batch, noise._replace(latent=-noise.latent))["action"]

    assert repeatable(checkpoint.model.eval()) and not repeatable(checkpoint.model.train())


def test_the_action_loss_trains_every_part_but_vggt(checkpoint, batch):
    checkpoint.model.train()(batch, checkpoint.model.draw_noise(4))["action"].backward()
    reached = {
        name for name, weight in checkpoint.model.named_parameters() if weight.grad is not None and weight.grad.any()
    }
    parts = {name.split(".")[0] for name in reached}
    assert parts == {"siglip", "projector", "gemma", "expert", "state_proj", "spatial", "memory"}
    assert "spatial.query_embedding.weight" in reached and "memory.layers.0.k_proj.weight" in reached


def test_history_gets_no_gradient(checkpoint, batch):
    images = batch.images.float().requires_grad_()
    checkpoint.model.perceive_clips(batch._replace(images=images))[0][-1].square().sum().backward()
    assert np.flatnonzero(images.grad.flatten(1).any(dim=1)).tolist() == [len(batch.slots) - 1]


def test_loss_and_gradients_survive_bfloat16(checkpoint, batch):
    noise = checkpoint.model.draw_noise(4)
    exact = checkpoint.model(batch, noise)["loss"]
    with torch.autocast("cpu", torch.bfloat16):
        loss = checkpoint.model(batch, noise)["loss"]
    loss.backward()
    assert_close(loss, exact, rtol=0.02, atol=0)
    assert all(weight.grad.isfinite().all() for weight in checkpoint.model.parameters() if weight.grad is not None)
