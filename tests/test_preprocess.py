"""Normalisation, prompts and pictures, and what `Policy` makes of odd observations."""

import numpy as np
import pytest
from helpers import CAMERAS, INSTRUCTIONS, random_checkpoint
from PIL import Image

from pipeline.errors import UserError
from pipeline.policy import Policy
from pipeline.preprocess import Normaliser, centre_crop, resize_with_crop
from pipeline.prompt import BOS, UNKNOWN, Words, encode_prompt


@pytest.mark.parametrize("seed", range(5))
def test_normaliser_maps_percentiles_to_one_and_is_invertible(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(1000, 6)) * 10 ** rng.uniform(-2, 3, 6) + rng.normal(size=6)
    normaliser = Normaliser.fit(values)
    np.testing.assert_allclose(
        np.quantile(normaliser.normalise(values), [0.01, 0.99], axis=0).T, [[-1, 1]] * 6, atol=1e-3
    )
    np.testing.assert_allclose(normaliser.restore(normaliser.normalise(values)), values, atol=1e-9)


def test_still_dimensions_neither_blow_up_nor_drift():
    values = np.stack([np.full(1000, 0.25), np.where(np.arange(1000) < 3, 1.0, -1.0)], axis=1)  # never, and rarely
    normaliser = Normaliser.fit(values)
    assert np.abs(normaliser.normalise(values + [0.1, 0])).max() <= 1
    assert normaliser.restore(np.array([3.0, 1.0])).tolist() == [0.25, pytest.approx(1, abs=1e-5)]


def test_words_ignore_case_and_punctuation_and_accept_anything():
    words = Words.fit("token", INSTRUCTIONS)
    assert words.encode("  Lift the CUP.") == words.encode("lift the cup")
    assert len(set(words.encode("lift the cup put red blue"))) == 6 and UNKNOWN not in words.encode("lift the cup")
    assert encode_prompt(words, "token", "拿起 Würfel", np.zeros(8)) == [BOS, UNKNOWN, UNKNOWN]


def test_words_cover_every_state_bin():
    words = Words.fit("state", INSTRUCTIONS)
    tokens = encode_prompt(words, "state", "stop", np.array([-5, -1, -0.99, 0, 5]))
    assert UNKNOWN not in tokens and max(tokens) < words.vocab_size()
    assert len(set(tokens[4:9])) == 5  # the bins -1, 0, 1, 128 and 255


def test_geometry_pictures_are_cropped_and_not_padded():
    image = np.zeros((20, 60, 3), np.uint8)
    image[:, 15:45] = 200
    assert (resize_with_crop(image, (16, 16)) == 200).all()


@pytest.mark.parametrize("shape, size", [((256, 256), (512, 512)), ((90, 160), (32, 48)), ((40, 20), (64, 64))])
def test_vggts_resize_is_pillows(shape, size):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)[::-1]
    want = Image.fromarray(centre_crop(image[None], size)[0]).resize(size[::-1], Image.Resampling.BICUBIC)
    np.testing.assert_allclose(resize_with_crop(image, size).astype(int), want, atol=2)


def observation(**changes):
    images = {camera: np.full((30, 40, 3), 90, np.uint8) for camera in CAMERAS}
    return {"images": images, "state": [0.5] * 8, "instruction": "juggle three oranges", **changes}


@pytest.mark.parametrize("shape", [(1, 1, 3), (480, 640, 3), (701, 5, 3)])
def test_policy_takes_pictures_of_any_size_and_any_instruction(shape):
    images = {"head": np.zeros(shape, np.uint8), "wrist": np.zeros((33, 17, 3), np.uint8)[::-1]}
    actions = Policy(random_checkpoint()).act(observation(images=images))
    assert actions.shape == (10, 7) and np.isfinite(actions).all()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"images": {"head": np.zeros((8, 8, 3), np.uint8)}}, "'wrist' is missing"),
        ({"images": dict.fromkeys(CAMERAS, np.zeros((8, 8, 3)))}, "float64 .* Pass uint8"),
        ({"images": dict.fromkeys(CAMERAS, np.zeros((3, 8, 8), np.uint8))}, r"\(3, 8, 8\)"),
        ({"state": np.zeros(7)}, r"\(7,\).*\(8,\)"),
        ({"state": np.full(8, np.nan)}, "finite"),
        ({"instruction": " "}, "blank"),
        ({"instruction": "go " * 300}, "301 tokens"),
    ],
)
def test_a_bad_observation_is_refused_and_leaves_the_episode_as_it_was(changes, message):
    checkpoint = random_checkpoint()
    policy, undisturbed = Policy(checkpoint), Policy(checkpoint)
    policy.act(observation())
    undisturbed.act(observation())
    with pytest.raises(UserError, match=message):
        policy.act(observation(**changes))
    np.testing.assert_array_equal(policy.act(observation()), undisturbed.act(observation()))
