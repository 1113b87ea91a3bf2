"""The bottleneck's two losses, against values worked out by hand and against torch.distributions."""

import math

import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from spatial import Posterior, SpatialCompressor, SpatialConfig


def test_kl_by_hand():
    # N(0, 1) costs 0, N(2, 1) costs 2, N(0, 4) costs (4 - 1 - ln 4) / 2, and N(1, 1) costs 1/2.
    posterior = Posterior(torch.tensor([[[0.0, 2.0], [0.0, 1.0]]]), torch.tensor([[[0.0, 0.0], [math.log(4), 0.0]]]))
    assert_close(posterior.kl(), torch.tensor((2 + (3 - math.log(4)) / 2 + 0.5) / 4))


def test_kl_matches_torch():
    mean, log_variance = torch.randn(2, 3, 4, 5)
    want = kl_divergence(Normal(mean, log_variance.exp().sqrt()), Normal(0.0, 1.0)).sum((1, 2)).mean() / (4 * 5)
    assert_close(Posterior(mean, log_variance).kl(), want)


def test_samples_have_the_posteriors_mean_and_variance():
    z = Posterior(torch.full((100_000,), 3.0), torch.full((100_000,), math.log(4))).sample(torch.randn(100_000))
    assert abs(z.mean() - 3) < 0.03 and abs(z.std() - 2) < 0.03


def test_reconstruction_loss_by_hand():
    compressor = SpatialCompressor(SpatialConfig(tokens=4, latent=2, heads=1), (2, 4), feature_width=2, width=3)
    compressor.decode = torch.nn.Identity()
    # Layer norm turns (30, 10) into (1, -1), and (0, 50) into (-1, 1). Each token answers for two patches of a row.
    up, down = [30.0, 10.0], [0.0, 50.0]
    features = torch.tensor([[[up, up, up, down], [down, down, up, up]]])
    target = torch.tensor([[[1.0, -1.0], [0.0, 0.0], [-1.0, 1.0], [1.0, -1.0]]])
    assert_close(compressor.reconstruction_loss(target, features), torch.tensor(0.0))
    assert_close(compressor.reconstruction_loss(torch.ones(1, 4, 2), features), torch.tensor((4 + 2 + 4 + 4) / 8))


def test_the_posterior_ignores_the_features_scale_but_not_their_place():
    compressor = SpatialCompressor(SpatialConfig(tokens=4, latent=6, heads=2), (3, 5), feature_width=8, width=3)
    features = torch.randn(2, 3, 5, 8)
    mean = compressor(features).mean
    assert mean.shape == (2, 4, 6)
    assert_close(compressor(100 * features).mean, mean, atol=1e-4, rtol=0)
    assert (compressor(features.flip(2)).mean - mean).abs().max() > 1e-2
