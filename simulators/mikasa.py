"""MIKASA-Robo: the five original `-v0` tasks that the paper reports, on ManiSkill 3 with CPU physics.

Each cue is shown for the first 5 steps only. So there are no settling steps: the reset frame is the first decision.
"""

import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any, cast

import numpy as np

from envs import Env, Observation, Task
from pipeline.errors import UserError
from simulators import check_vulkan, installed

# The tasks come with no instructions. These are ours, and none of them depends on the answer.
COLOUR = "touch the cube of the colour that was shown"
TASKS = [
    Task("ShellGameTouch", "mikasa", "touch the mug that hides the ball", 90),
    Task("InterceptMedium", "mikasa", "hit the rolling ball into the target", 90),
    *(Task(f"RememberColor{colours}", "mikasa", COLOUR, 60) for colours in (3, 5, 9)),
]
CAMERAS = {"head": "base_camera", "wrist": "hand_camera"}
FIRST_TRAINING_SEED = 10**6  # evaluation's seeds count from 1


def mug() -> str:
    """Which mug ShellGameTouch would use. The tests make a stand-in, and a score with it is no benchmark score."""
    assets = Path(os.environ.get("MS_ASSET_DIR", Path.home() / ".maniskill"))
    listing = assets / "data/assets/mani_skill2_ycb/info_pick_v0.json"
    if not listing.exists():
        return "not installed"
    return "stand-in" if json.loads(listing.read_bytes())["025_mug"].get("stand_in") else "YCB 025_mug"


def simplify_housing(world: Any) -> None:
    """Draw the wrist camera's housing as its convex hull. It is a rounded box, made of 425,000 triangles.

    That is three quarters of the scene, and most of a software renderer's time. A few pixels of the head camera's
    picture change. The wrist camera's picture and the physics do not.
    """
    import sapien
    import trimesh

    link = world.agent.robot.links_map["camera_link"]._objs[0].entity
    detailed = link.find_component_by_type(sapien.render.RenderBodyComponent)
    (shape,) = detailed.render_shapes
    (part,) = shape.parts
    hull = trimesh.convex.convex_hull(np.round(part.vertices * shape.scale, 4))
    corners = hull.triangles.reshape(-1, 3).astype(np.float32)  # no shared corners, so that each face is flat
    faces, normals = np.arange(len(corners), dtype=np.uint32).reshape(-1, 3), hull.face_normals.repeat(3, axis=0)
    mesh = sapien.render.RenderShapeTriangleMesh(corners, faces, normals, corners[:, :2], part.material)
    mesh.local_pose = shape.local_pose
    link.remove_component(detailed)
    link.add_component(sapien.render.RenderBodyComponent().attach(mesh))


class Mikasa(Env):
    """A Panda arm at 20 Hz.

    state (3): the position between the fingertips, in metres.
    action (7): hand translation (1 = a target 10 cm away) and rotation, then the gripper (+1 opens, -1 closes).
    """

    pixels, state_dim, action_dim = 128, 3, 7

    @staticmethod
    @functools.cache
    def prepare() -> dict[str, str]:
        versions = installed(
            ["mani_skill", "sapien", "mikasa-robo-suite"],
            'In the checkout, run pip install -e ".[mikasa]" and pip install --no-deps mikasa-robo-suite==1.0.0',
        )
        return versions | {"renderer": check_vulkan("import sapien; sapien.render.RenderSystem()"), "mug": mug()}

    @staticmethod
    def tasks() -> list[Task]:
        return TASKS

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if task.name == "ShellGameTouch" and mug() == "not installed":  # ManiSkill would ask a question here
            raise UserError("ShellGameTouch needs a mug. Run python -m mani_skill.utils.download_asset ycb -y")
        with warnings.catch_warnings(action="ignore"):  # about optional packages that these tasks do not use
            import gymnasium as gym
            import mikasa_robo_suite.rl.memory_envs  # noqa: F401 (registers the tasks)
            import torch

            made = gym.make(
                f"{task.name}-v0",
                control_mode="pd_ee_delta_pose",  # the default is in joint space
                obs_mode="none",  # we render on demand. The modes with state would also hold the answer.
                reward_mode="none",
                sim_backend="cpu",
                render_backend="gpu" if torch.cuda.is_available() else "cpu",
                reconfiguration_freq=0,  # do not rebuild the scene for each episode
            )
        self.world = cast(Any, made.unwrapped)
        if not torch.cuda.is_available():
            simplify_housing(self.world)
        # The things to choose from, under the names that the task has for them, and the step from which they show.
        self.choices: dict[Any, Any] = {}
        self.choice_opens = 0
        if task.name == "ShellGameTouch":
            self.choices = {name: getattr(self.world, name) for name in ("mug_left", "mug_center", "mug_right")}
            self.choice_opens = self.world.TIME_OFFSET
        elif task.name != "InterceptMedium":
            self.choices, self.choice_opens = self.world.cubes, self.world.TIME_OFFSET + self.world.DELTA_TIME

    @property
    def hand(self) -> np.ndarray:
        return self.world.agent.tcp.pose.sp.p

    @property
    def places(self) -> np.ndarray:  # (choices, 3)
        return np.array([thing.pose.sp.p for thing in self.choices.values()])

    def start(self, episode: int | None) -> None:
        seed = int(self.np_random.integers(FIRST_TRAINING_SEED, 2**31)) if episode is None else episode + 1
        self.world.reset(seed=seed)
        self.reached: int | None = None  # the first of the choices that the hand came to

    def move(self, action: np.ndarray) -> bool:
        # The tasks hide things by lifting them 1,000 m after each step. GPU physics overwrites that, but CPU physics
        # takes it for real: cubes never return, and mugs fall through the table. So we put them back first.
        for name, thing in self.choices.items():
            thing.set_pose(self.world.original_poses[name])
        *_, info = self.world.step(action.astype(np.float32))
        if self.choices and self.reached is None and self.steps >= self.choice_opens:
            distances = np.linalg.norm(self.places - self.hand, axis=1)
            if distances.min() <= self.world.GOAL_THRESH:  # the task's own measure of touching
                self.reached = int(distances.argmin())
        return self.won or bool(info["success"])  # success at any step

    def measures(self) -> dict[str, bool | float]:
        """Visiting each candidate in turn wins the usual metric with no memory at all. It does not win this one."""
        return {"first_choice": self.reached == int(self.world.oracle_info)} if self.choices else {}

    def observe(self) -> Observation:
        self.world.scene.update_render(update_sensors=True, update_human_render_cameras=False)
        images = {}
        for name, key in CAMERAS.items():
            camera = self.world.scene.sensors[key]
            camera.capture()
            seen = camera.get_obs(rgb=True, depth=True, position=False, segmentation=False)
            images[name] = seen["rgb"][0].cpu().numpy().copy()
            if name == "head":
                millimetres = seen["depth"][0, :, :, 0].cpu().numpy()
                self.depth = np.where(millimetres > 0, millimetres / 1000, 32)  # 0 marks the empty sky
        return {"images": images, "state": self.hand.astype(np.float32), "instruction": self.task.instruction}

    def close(self) -> None:
        self.world.close()
