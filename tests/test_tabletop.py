"""The built-in world: its pictures, its rules, and that only memory can solve its memory tasks."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from envs import BENCHMARKS
from experts.tabletop import play as play_tabletop
from pipeline.raycast import BALL, BOX, CYLINDER, FAR, Camera, Solid, entry, render
from tabletop import DISTURBANCES, HALF, HAND_IS_FREE, SPEED, TOP

BENCH = BENCHMARKS["tabletop"]
LONGEST_WINDOW = 5  # in the paper's sweep


def started(name, seed=0):
    env = BENCH.env(*BENCH.select([name]))
    env.reset(seed=seed)
    return env


def go(env, goal, gripper):
    while np.abs(goal - env.hand).max() > 1e-9 and not (env.won or env.lost) and env.steps < 200:
        env.execute(np.array([*np.clip((goal - env.hand) / SPEED, -1, 1), gripper]))


@pytest.mark.parametrize("shape", [BOX, CYLINDER, BALL])
def test_rays_enter_a_solid_where_marching_along_them_does(shape):
    rng = np.random.default_rng(0)
    solid = Solid((0.1, -0.2, 0.3), (0.4, 0.4 if any(shape) else 0.2, 0.4 if shape == BALL else 0.3), (1, 1, 1), shape)
    origin = np.array([[1.0], [-1.0], [1.0]])
    direction = rng.normal(0, 0.3, (3, 300)) - origin
    t = np.linspace(0, 3, 6001)
    offset = (origin - np.array(solid.centre)[:, None]).T[:, None] + t[:, None] * direction.T[:, None]
    inside = (np.abs(offset) < solid.half).all(-1) & ((offset**2 * shape).sum(-1) < 0.4**2)
    assert 30 < inside.any(1).sum() < 270
    want = np.where(inside.any(1), t[inside.argmax(1)], np.inf)
    np.testing.assert_allclose(entry(solid, origin, direction, 1 / direction), want, atol=1e-3)


def test_depth_is_true_and_the_nearer_solid_hides_the_farther():
    wall, ball = Solid((0, 1.5, -0.4), (5, 0.25, 0.6), (0, 0, 1)), Solid((0, 1, 0), (0.1, 0.1, 0.1), (1, 0, 0), BALL)
    picture, depth = render([wall, ball], Camera((0, 0, 0), (0, 1, 0), degrees=60), 21, light=(1, 1, 1))
    assert depth[10, 10] == pytest.approx(0.9) and picture[10, 10].argmax() == 0
    np.testing.assert_allclose(depth[-1], 1.25, rtol=1e-5)  # along the line of sight, not along each ray
    assert picture[-1, 0].argmax() == 2 and (depth[0] == FAR).all()


@pytest.mark.parametrize("name", ["shell", "colour", "shell.occluder", "colour.moved_camera"])
def test_nothing_but_the_bank_carries_the_cue_to_the_choice(name):
    """Two episodes that differ only in the answer, and in what the policy tries while it can still know it."""
    a, b = started(name), started(name)
    b.answer = (a.answer + 1) % 3
    b.scenes = [b.scene()]
    decisions = [(a.observe(), b.observe())]
    while a.steps < HAND_IS_FREE:
        decisions.append((a.step(np.ones((BENCH.stride, 4)))[0], b.step(-np.ones((BENCH.stride, 4)))[0]))
    assert (decisions[0][0]["images"]["head"] != decisions[0][1]["images"]["head"]).any()
    for first, second in decisions[-LONGEST_WINDOW:]:
        np.testing.assert_equal(first, second)
    assert first in a.observation_space
    assert (a.step(-np.ones(4))[0]["state"] != first["state"]).any()  # and now the hand is free


@pytest.mark.parametrize("name", ["shell", "colour"])
@pytest.mark.parametrize("choice", range(3))
def test_the_first_thing_touched_counts(name, choice):
    env = started(name)
    go(env, np.array([*env.places[choice], 0.2]), -1)
    assert not env.won and not env.lost
    _, _, terminated, _, info = env.step(np.array([[0, 0, -1, -1]] * 4))
    assert terminated and info["success"] == (choice == env.answer) and env.hand[2] > TOP - SPEED


@pytest.mark.parametrize(
    "offset, stays", [((0.01, -0.01, 0.01), True), ((0.03, 0, 0.01), False), ((0, 0, 0.05), False)], ids=str
)
def test_the_block_must_stay_after_release(offset, stays):
    env = started("stack")
    go(env, env.blue, -1)
    go(env, np.array([*env.hand[:2], 0.25]), 1)
    goal = env.red + (0, 0, 2 * HALF) + offset
    go(env, np.array([*goal[:2], 0.25]), 1)
    go(env, goal, 1)
    assert env.held and not env.won and not env.lost
    _, _, terminated, _, info = env.step(np.array([0, 0, 0, -1]))
    assert terminated and info["success"] == stays


def test_a_block_cannot_be_carried_through_the_tower_or_grasped_from_afar():
    env = started("stack")
    go(env, env.blue + (0, 0, 0.04), -1)
    env.step(np.array([[0, 0, 0, 1], [0, 0, -0.8, 1]]))
    assert not env.held
    env.step(np.array([[0, 0, 0, -1], [0, 0, 0, 1]]))
    go(env, np.array([*env.red[:2], HALF]), 1)
    assert env.held and env.lost


@pytest.mark.parametrize("name", ["stack", "shell", "colour", "order", "delay"])
def test_the_expert_succeeds_and_doing_nothing_does_not(name):
    played = []
    for env in (started(name, seed) for seed in range(30)):
        for action in islice(play_tabletop(env), env.task.max_steps):
            env.execute(action)
        played += [env.won and not env.lost] * (env.steps > 0)  # it declines some starts of `colour`
    assert len(played) >= 10 and all(played)
    assert started(name).step(np.zeros((500, 4)))[1:4] == (0, False, True)


def test_answers_colours_and_heights_are_even():
    colour, stack, counts = started("colour"), started("stack"), Counter()
    for _ in range(900):
        colour.start(0)
        stack.start(0)
        counts.update([colour.answer, tuple(colour.colours[colour.answer]), round(stack.red[2], 3)])
    assert len(counts) == 9 and all(250 < count < 350 for count in counts.values())


@pytest.mark.parametrize("suite", DISTURBANCES)
def test_a_disturbance_changes_the_picture_and_not_the_task(suite):
    plain, disturbed = started("stack"), started(f"stack.{suite}")
    first, second = (env.step(np.zeros((20, 4)))[0] for env in (plain, disturbed))
    np.testing.assert_equal([plain.blue, plain.red, first["state"]], [disturbed.blue, disturbed.red, second["state"]])
    assert (first["images"]["head"] != second["images"]["head"]).mean() > 0.05
