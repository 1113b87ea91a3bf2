"""The AGIBOT G2 through its SDK, `agibot_gdk`: 16 values in, 16 values out, three cameras, and every sign of trouble.

The 16 values are the left arm's 7 joints, the right arm's, the left gripper and the right gripper, in the SDK's units.
The SDK is not thread-safe, so only the thread that made a `G2` may call it. Nothing here clears a fault.
"""

import io
import time
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pipeline.errors import UserError

ARMS = [f"idx{base + n}_arm_{side}_joint{n}" for side, base in (("l", 20), ("r", 60)) for n in range(1, 8)]
# The SDK's limits, in radians. They are narrower than the URDF's, and a target beyond them is refused, not clamped.
ARM_LOW = [-3.071796, -2.059505, -3.071796, -2.495838, -3.071796, -1.012308, -1.535907] * 2
ARM_HIGH = [3.071796, 2.059505, 3.071796, 1.012308, 3.071796, 1.012308, 1.535907] * 2
GRIPPERS = {"omnipicker": (-0.785, 0.0), "ctek90d": (-0.91, 0.0), "dahuan": (0.0, 0.025)}  # open, closed
CAMERAS = {"top_head": "kHeadColor", "hand_left": "kHandLeftColor", "hand_right": "kHandRightColor"}
SIDES = ("left", "right")

PERIOD = 0.01  # seconds from one command to the next
STALE = 0.5  # seconds without a new stamp, by our own clock. The robot's may be minutes off.
WAKING = 3  # seconds that the SDK's constructors go on working in the background


class Stop(UserError):
    """Something has gone wrong, and the robot must not move again in this run."""


class Fault(Stop):
    """The robot itself is in trouble. It gets no further command at all, not even one to stay where it is."""


class Frame(NamedTuple):
    """A camera's frame, copied out of the SDK but not yet decoded, which would take too long for its thread."""

    data: bytes
    size: tuple[int, int]  # width, height
    layout: str  # "RGB" or "BGR" for raw pixels, and otherwise empty: the data are a JPEG or PNG file

    def decode(self) -> np.ndarray:
        if self.layout:
            return np.asarray(Image.frombytes("RGB", self.size, self.data, "raw", self.layout))
        return np.asarray(Image.open(io.BytesIO(self.data)).convert("RGB"))


class G2:
    def __init__(self, gdk: Any, cameras: list[str]) -> None:
        self.gdk, self.robot, self.camera, self.cameras = gdk, gdk.Robot(), gdk.Camera(), cameras
        time.sleep(WAKING)
        self.frames: dict[str, Frame] = {}
        self.stamps: dict[str, tuple[int, float]] = {}  # per source: its last stamp, and when we first saw that
        self.turn = 0

        body, ends = self.robot.get_whole_body_status(), self.robot.get_end_state()
        models = [body[f"{side}_end_model"] for side in SIDES]
        names = [list(ends[f"{side}_end_state"]["names"]) for side in SIDES]
        for side, model, joints in zip(SIDES, models, names, strict=True):
            if model not in GRIPPERS or len(joints) != 1:
                raise UserError(
                    f"the {side} tool is {model!r}, with the joints {joints}. We know the ranges of "
                    f"{', '.join(GRIPPERS)}, with one joint each. Check its cable, or add it to GRIPPERS."
                )
        self.names = [*ARMS, names[0][0], names[1][0]]
        self.open, self.closed = np.transpose([GRIPPERS[model] for model in models])
        # In float64, since float32 rounds several of these to just beyond the limit.
        self.low = np.array([*ARM_LOW, *np.minimum(self.open, self.closed)])
        self.high = np.array([*ARM_HIGH, *np.maximum(self.open, self.closed)])
        reported = self.robot.get_joint_limits() if hasattr(self.robot, "get_joint_limits") else {}  # from GDK 3 on
        for index, name in enumerate(self.names):
            if name in reported:
                self.low[index] = max(self.low[index], reported[name]["min"])
                self.high[index] = min(self.high[index], reported[name]["max"])
        self.control_mode = getattr(self.robot.get_motion_control_status(), "control_mode", 1)  # likewise
        if int(self.control_mode) not in (1, 3):
            raise UserError(
                f"the robot is in control mode {self.control_mode}. Set 1 (position) or 3 (joint impedance)."
            )

        for name in cameras:  # a first frame from each, or a stop
            self.stamps[name] = -1, time.monotonic() + 1
        while len(self.frames) < len(cameras):
            self.look()
            time.sleep(PERIOD)
        for name in cameras:
            self.stamps[name] = self.stamps[name][0], time.monotonic()

    def is_fresh(self, source: str, stamp: int | None) -> bool:
        now = time.monotonic()
        if stamp is not None and stamp != self.stamps.get(source, [None])[0]:
            self.stamps[source] = stamp, now
        return now - self.stamps[source][1] < STALE

    def look(self) -> None:
        """Fetch the newest frame of one camera, taking turns. At 100 calls a second, that keeps up with all three."""
        self.turn += 1
        name = self.cameras[self.turn % len(self.cameras)]
        try:
            image = self.camera.get_latest_image(getattr(self.gdk.CameraType, CAMERAS[name]), 3.0)  # milliseconds
        except RuntimeError:  # like None, this only says that there is no frame just now
            image = None
        if usable := image is not None and image.width > 0:
            kind = f"{image.encoding} {image.color_format}".upper()  # enums in some versions, and strings in others
            layout = "" if "JPEG" in kind or "PNG" in kind else "BGR" if "BGR" in kind else "RGB"
            self.frames[name] = Frame(bytes(image.data), (image.width, image.height), layout)
        if not self.is_fresh(name, image.timestamp_ns if usable else None):
            raise Stop(f"camera {name} has given no new frame for {STALE} s")

    def measure(self) -> np.ndarray:
        """The 16 values, if all is well."""
        try:
            joints, ends = self.robot.get_joint_states(), self.robot.get_end_state()
            body, motion = self.robot.get_whole_body_status(), self.robot.get_motion_control_status()
            by_name = {state["name"]: state for state in joints["states"]}
            grippers = [ends[f"{side}_end_state"]["end_states"][0] for side in SIDES]
            # `position` is reserved in the arms' states, and does not hold the angle.
            pose = np.array(
                [by_name[name]["motor_position"] for name in ARMS] + [each["position"] for each in grippers]
            )
        except (RuntimeError, KeyError, IndexError) as error:
            raise Fault(f"the robot's state could not be read ({error!r})") from None

        signs = {f"emergency stop of the {side} arm": body[f"{side}_arm_estop"] for side in SIDES}
        signs |= {f"{key} {code}": code for key, code in body.items() if key.endswith("_error")}
        signs |= {f"error {state['error_code']} in {name}": state["error_code"] for name, state in by_name.items()}
        for side, gripper in zip(SIDES, grippers, strict=True):
            signs[f"error {gripper['err_code']} in the {side} gripper"] = gripper["err_code"]
        signs[f"motion error {motion.error_code} ({motion.error_msg})"] = motion.error_code
        signs[f"collision of {motion.collision_pairs_1} with {motion.collision_pairs_2}"] = len(
            motion.collision_pairs_1
        )
        signs["a change of control mode, as after a contact"] = getattr(motion, "control_mode", 1) != self.control_mode
        signs[f"no new joint state for {STALE} s"] = not self.is_fresh("joints", joints["timestamp"])
        signs["a joint position that is not finite"] = not np.isfinite(pose).all()
        if present := [sign for sign, value in signs.items() if value]:
            raise Fault(f"the robot reports: {'; '.join(present)}")
        return pose

    def send(self, target: np.ndarray) -> None:
        """Arms and grippers go in one request, as a second kind of call would interrupt the stream."""
        request = self.gdk.JointServoControlReq()
        request.control_period = 1.5 * PERIOD  # the vendor advises a little more than the interval
        request.joint_names, request.joint_positions = self.names, target.tolist()
        try:
            result = self.robot.joint_servo_control(request)  # not with low latency, which bypasses collision checks
        except RuntimeError as error:
            raise Fault(f"the robot refused a command ({error})") from None
        if int(result) != 0:
            raise Fault(f"the robot refused a command, with code {int(result)}")
