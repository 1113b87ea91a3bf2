"""SimplerEnv Bridge. The conversions run everywhere; the simulator only in its own environment, with `-m simpler`."""

from contextlib import closing

import numpy as np
import pytest

import envs
from pipeline.errors import UserError
from simulators import simpler

BENCH = envs.BENCHMARKS["simpler"]


@pytest.fixture
def rotation():
    return pytest.importorskip("scipy.spatial.transform").Rotation


def test_the_state_at_a_reset_is_bridgedatas(rotation):
    base = np.array([0.147, 0.028, 0.87, 0, 0, 0, 1])  # as the simulator gives them
    hand = np.array([-0.145069, 0.0340915, 1.00532, 0.00808385, -0.726866, 0.00525695, 0.686712])
    want = [0.292, -0.006, 0.135, -0.005, 0.057, -0.019, 0, 1]
    np.testing.assert_allclose(simpler.to_bridge(base, hand, 1), want, atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_an_action_turns_the_hand_by_its_own_angles(rotation, seed):
    angles = np.random.default_rng(seed).uniform(-0.8, 0.8, 3)
    action = simpler.to_simulator(np.array([0.01, 0.02, 0.03, *angles, 0.4 + 0.05 * seed]))
    assert action[[0, 1, 2, 6]].tolist() == [0.01, 0.02, 0.03, 1 if seed > 2 else -1]
    turned = (rotation.from_rotvec(action[3:6]) * rotation.from_matrix(simpler.POINTING_DOWN)).as_quat()[[3, 0, 1, 2]]
    state = simpler.to_bridge(np.array([0, 0, 0, 1, 0, 0, 0]), np.array([0, 0, 0, *turned]), 0)
    np.testing.assert_allclose(state[3:6], angles, atol=1e-6)


def test_without_the_simulator_its_install_command_is_given(monkeypatch):
    monkeypatch.setattr("sys.path", [])
    with pytest.raises(UserError, match="git clone .*ManiSkill2_real2sim.*pip install"):
        simpler.Simpler.prepare.__wrapped__()


def stack(env):
    """Puts the green cube on the yellow one, with actions and states in BridgeData's conventions."""
    target = env.seen[0]["state"][:3].astype(float)  # actions add to the last target, and not to the measured pose

    def glide(thing, height, gripper, steps):
        goal = (env.world.agent.robot.pose.inv() * thing.pose).p + (0, 0, height)
        motion = (goal - target) / steps
        target[:] = goal
        env.step(np.array([[*motion, 0, 0, 0, gripper]] * steps + [[0, 0, 0, 0, 0, 0, gripper]] * 2))

    green, yellow = env.world.episode_source_obj, env.world.episode_target_obj
    for thing, height, gripper, steps in [
        *[(green, 0.07, 1, 8), (green, 0.003, 1, 5), (green, 0.003, 0, 2), (green, 0.07, 0, 5)],
        *[(yellow, 0.07, 0, 10), (yellow, 0.036, 0, 4), (yellow, 0.036, 1, 2), (yellow, 0.1, 1, 4)],
    ]:
        glide(thing, height, gripper, steps)


@pytest.mark.simpler
def test_a_script_in_bridgedatas_conventions_stacks_the_cubes():
    with closing(BENCH.env(*BENCH.select(["stack"]))) as env:
        outcomes = []
        for episode in range(4):
            env.reset(seed=0, options={"episode": episode})
            stack(env)
            outcomes.append(env.step(np.tile([0, 0, 0, 0, 0, 0, 1], (120, 1)))[-1])
    print(outcomes)
    assert {"success": True, "steps": 120, "any_step": True} in outcomes


@pytest.mark.simpler
@pytest.mark.parametrize("name", simpler.SCENES)
def test_doing_nothing_scores_nothing(name):
    with closing(BENCH.env(*BENCH.select([name]))) as env:
        observation, _ = env.reset(seed=0, options={"episode": 23})
        assert (
            observation in env.observation_space and observation["instruction"] == env.world.get_language_instruction()
        )
        assert env.step(np.tile([0, 0, 0, 0, 0, 0, 1], (120, 1)))[-1] == {
            "success": False,
            "steps": 120,
            "any_step": False,
        }
