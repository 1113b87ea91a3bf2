"""A strict stand-in for the G2's SDK, written from its documented rules. It is no evidence of how a real robot behaves.

`world` is the robot. Tests replace it, inject faults into it, and read what it was sent. A broken rule is both
raised and noted in `world.violations`, so that catching the exception does not hide it.
"""

import enum
import io
import threading
import time
from types import SimpleNamespace

import numpy as np
from PIL import Image

GDKRes = enum.IntEnum("GDKRes", "kSuccess kInvalidInput kInvalidOutput kRuntimeError kUnknown", start=0)
CameraType = enum.Enum("CameraType", "kHeadColor kHandLeftColor kHandRightColor")
Encoding = enum.Enum("Encoding", "UNCOMPRESSED JPEG PNG")
ColorFormat = enum.Enum("ColorFormat", "RGB BGR")

RANGES = [(-3.071796, 3.071796), (-2.059505, 2.059505), (-3.071796, 3.071796), (-2.495838, 1.012308)]
RANGES += [(-3.071796, 3.071796), (-1.012308, 1.012308), (-1.535907, 1.535907)]
ARMS = [f"idx2{n}_arm_l_joint{n}" for n in range(1, 8)] + [f"idx6{n}_arm_r_joint{n}" for n in range(1, 8)]
GRIPPERS = {"left": "idx31_gripper_l_inner_joint1", "right": "idx71_gripper_r_inner_joint1"}
LIMITS = dict(zip([*ARMS, *GRIPPERS.values()], RANGES * 2 + [(-0.785, 0)] * 2, strict=True))
START = [1.7301, -1.15, -1.5999, -1.7999, -0.4199, 0, 0, -1.7301, -1.15, 1.5999, -1.6253, 0.42, 0, 0, -0.785, -0.785]
COLOURS = dict(zip(CameraType, [(200, 40, 40), (40, 200, 40), (40, 40, 200)], strict=True))
LONGEST_STEP = 0.032  # radians per command: the arms' top speed


class World:
    def __init__(self, sizes=((160, 100), (96, 96), (96, 96))):
        self.pose = dict(zip(LIMITS, START, strict=True))
        self.commands, self.violations = [], []  # a command is (time, positions)
        self.thread, self.running, self.blocked = None, False, False
        self.on_command = lambda: None
        errors = "left_arm right_arm left_end right_end waist lift neck chassis".split()  # noqa: SIM905
        self.body = {f"{part}_error": 0 for part in errors}
        for side in GRIPPERS:
            self.body |= {f"{side}_arm_estop": False, f"{side}_arm_control": True, f"{side}_end_model": "omnipicker"}
        self.motion = {"mode": 1, "control_mode": 1, "error_code": 0, "error_msg": ""}
        self.motion |= {"collision_pairs_1": [], "collision_pairs_2": []}
        self.joint_error = self.gripper_error = self.looks = 0
        self.frozen = {}  # camera or "joints": the stamp at which it stopped
        self.sizes, self.jpegs = dict(zip(CameraType, sizes, strict=True)), {}
        for camera, (width, height) in self.sizes.items():
            grain = np.random.default_rng(0).integers(-20, 20, (height, width, 1))
            Image.fromarray(np.uint8(grain + COLOURS[camera])).save(file := io.BytesIO(), "JPEG")
            self.jpegs[camera] = file.getvalue()

    def demand(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise RuntimeError(rule)

    def enter(self):
        self.demand(self.running, "gdk_init comes first")
        self.demand(threading.get_ident() == self.thread, "the SDK is not thread-safe")

    def stamp(self, source, rate):  # the robot's clock is three minutes off
        return self.frozen.get(source, int(int(time.time() * rate) / rate * 1e9) + 183 * 10**9)


world = World()


def gdk_init():
    world.thread, world.running = threading.get_ident(), True
    return GDKRes.kSuccess


def gdk_release():
    world.enter()
    world.running = False


class JointServoControlReq:
    __slots__ = "control_period", "joint_names", "joint_positions", "joint_velocities"


class Robot:
    """It has no way to clear a fault, so trying to is an AttributeError."""

    def get_joint_states(self):
        world.enter()
        names = ["idx01_body_joint1", *reversed(ARMS), "idx11_head_joint1"]  # in no promised order, without grippers
        states = [
            {"name": name, "motor_position": world.pose.get(name, 0), "position": 0.0, "error_code": world.joint_error}
            for name in names
        ]
        return {"timestamp": world.stamp("joints", 200), "nums": len(states), "states": states}

    def get_end_state(self):
        world.enter()
        return {
            f"{side}_end_state": {
                "names": [name],
                "end_states": [{"position": world.pose[name], "err_code": world.gripper_error}],
            }
            for side, name in GRIPPERS.items()
        }

    def get_whole_body_status(self):
        world.enter()
        return {"timestamp": world.stamp("body", 200), **world.body}

    def get_motion_control_status(self):
        world.enter()
        return SimpleNamespace(**world.motion)

    def joint_servo_control(self, request, enable_low_latency=False):
        world.enter()
        names, positions = request.joint_names, request.joint_positions
        world.demand(names and len(names) == len(positions), "JointServoControlRequest failed")
        world.demand(0.01 <= request.control_period <= 0.02 and not enable_low_latency, "an unsafe setting")
        for name, position in zip(names, positions, strict=True):
            world.demand(
                type(position) is float and LIMITS[name][0] <= position <= LIMITS[name][1], f"{name} is out of range"
            )
            jump = abs(position - world.pose[name])
            world.demand(world.commands or jump < 1e-6, "the first target must be the measured pose")
            world.demand(jump <= LONGEST_STEP or world.blocked, f"{name} jumps")
        if not world.blocked:
            world.pose.update(zip(names, positions, strict=True))
        world.commands.append((time.monotonic(), positions))
        world.on_command()
        return 0


class Camera:
    def get_latest_image(self, camera, timeout_ms):
        world.enter()
        world.looks += 1
        if world.looks % 7 == 0:
            return None
        if world.looks % 11 == 0:
            raise RuntimeError("timed out")
        (width, height), data = world.sizes[camera], np.frombuffer(world.jpegs[camera], np.uint8)
        kind = {"encoding": Encoding.JPEG, "color_format": ColorFormat.BGR, "bit_depth": 8}
        return SimpleNamespace(timestamp_ns=world.stamp(camera, 30), width=width, height=height, data=data, **kind)

    def close_camera(self):
        world.enter()
