"""SimplerEnv's four Bridge tasks, on the original simulator (ManiSkill2_real2sim), which the published scores use.

The policy trains on BridgeData, which a real robot recorded. So we speak BridgeData's conventions, and convert.
"""

import functools
from typing import Any

import numpy as np

from envs import Env, Observation, Task
from simulators import check_vulkan, installed

SCENES = {  # the paper's column: the simulator's id, and its instruction
    "spoon": ("PutSpoonOnTableClothInScene-v0", "put the spoon on the towel"),
    "carrot": ("PutCarrotOnPlateInScene-v0", "put carrot on plate"),
    "stack": ("StackGreenCubeOnYellowCubeBakedTexInScene-v0", "stack the green block on the yellow block"),
    "eggplant": ("PutEggplantInBasketScene-v0", "put eggplant into yellow basket"),
}
STEPS = 120  # for all four, as in MemoryVLA's protocol. The simulator's own limit is 60 for the first three.
PIXELS = 256  # BridgeData's frames are the camera's 480 x 640, squeezed to this square
POINTING_DOWN = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]])  # the hand's rotation at which BridgeData's angles are 0


def to_simulator(action: np.ndarray) -> np.ndarray:
    """BridgeData: roll, pitch and yaw, and a gripper from 0 (closed) to 1. Here: a rotation vector, and -1 or +1."""
    from scipy.spatial.transform import Rotation

    return np.array([*action[:3], *Rotation.from_euler("xyz", action[3:6]).as_rotvec(), 1 if action[6] > 0.5 else -1])


def to_bridge(base: np.ndarray, hand: np.ndarray, openness: float) -> np.ndarray:
    """Two poses in the world, each (x, y, z, qw, qx, qy, qz) -> BridgeData's state, which is relative to the base."""
    from scipy.spatial.transform import Rotation

    base_rotation, hand_rotation = (Rotation.from_quat(pose[[4, 5, 6, 3]]) for pose in (base, hand))
    position = base_rotation.inv().apply(hand[:3] - base[:3])
    angles = (base_rotation.inv() * hand_rotation * Rotation.from_matrix(POINTING_DOWN.T)).as_euler("xyz")
    return np.array([*position, *angles, 0, openness], np.float32)


class Simpler(Env):
    """A WidowX arm at 5 Hz.

    state (8): hand position, roll, pitch, yaw, an unused 0, and the gripper's openness.
    action (7): hand translation in metres, roll, pitch and yaw in radians, then the gripper (1 opens, 0 closes).
    """

    cameras = ("head",)
    pixels, state_dim, action_dim = PIXELS, 8, 7
    ends_at_success = False  # the object has to stay where it was put

    @staticmethod
    @functools.cache
    def prepare() -> dict[str, str]:
        versions = installed(
            ["mani_skill2_real2sim", "sapien"],
            "It needs an environment of its own. There, run git clone https://github.com/simpler-env/ManiSkill2_real2sim"
            ' and, in this checkout, pip install -e ".[simpler]" -e PATH/TO/ManiSkill2_real2sim',
        )
        renderer = check_vulkan("import sapien.core as sapien; sapien.SapienRenderer(offscreen_only=True)")
        from mani_skill2_real2sim import ASSET_DIR

        meshes = "stand-in" if (ASSET_DIR / "STAND_IN").exists() else "original"  # see tests/stand_ins.py
        return versions | {"renderer": renderer, "meshes": meshes}

    @staticmethod
    def tasks() -> list[Task]:
        return [Task(name, "bridge", instruction, STEPS) for name, (_, instruction) in SCENES.items()]

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        import gymnasium as gym
        import mani_skill2_real2sim.envs  # noqa: F401 (registers the tasks)

        # "Prepackaged" is the benchmark's set-up: its robot, its camera, and a photograph as the background.
        self.world: Any = gym.make(
            SCENES[task.name][0], obs_mode="rgbd", prepackaged_config=True, renderer_kwargs={"offscreen_only": True}
        ).unwrapped

    def start(self, episode: int | None) -> None:
        options = {} if episode is None else {"obj_init_options": {"episode_id": episode}}
        self.world.reset(seed=int(self.np_random.integers(2**31)), options=options)
        self.ever_won = False

    def move(self, action: np.ndarray) -> bool:
        self.world.step_action(to_simulator(action))  # the physics of `step`, without its rendering
        success = bool(self.world.evaluate()["success"])
        self.ever_won |= success
        return success

    def measures(self) -> dict[str, bool | float]:
        return {"any_step": self.ever_won}  # some papers report this, which can be far higher

    def observe(self) -> Observation:
        from PIL import Image

        seen = self.world.get_obs()
        colour = (seen["image"]["3rd_view_camera"]["Color"][..., :3] * 255).clip(0, 255).astype(np.uint8)
        head = np.asarray(Image.fromarray(colour).resize((PIXELS, PIXELS), Image.Resampling.LANCZOS))
        openness = 1 - self.world.agent.get_gripper_closedness()
        state = to_bridge(seen["agent"]["base_pose"], seen["extra"]["tcp_pose"], openness)
        return {"images": {"head": head}, "state": state, "instruction": self.task.instruction}

    def close(self) -> None:
        self.world.close()
