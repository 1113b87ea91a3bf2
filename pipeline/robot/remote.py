"""The policy at the other end of a websocket, in the robot's own units."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
from websockets import WebSocketException
from websockets.sync.client import connect

from pipeline import wire
from pipeline.errors import UserError
from pipeline.robot.gdk import CAMERAS, G2, Frame, Stop

GRIPPER_VALUES = slice(14, 16)
Ends = tuple[float, float]  # the values for open and for closed


def in_background(function: Callable[..., Any], *arguments: Any) -> Future:
    """For whatever would hold up the stream of commands. The program does not wait for it at its end."""
    future: Future = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class Units:
    """Converts the grippers' values between the SDK and the training data, whose state and action may differ too."""

    def __init__(self, robot: G2, kind: str, seen: list[list[float]], given: Ends | None) -> None:
        values = np.array(seen)[:, GRIPPER_VALUES]
        self.sdk = robot.open, robot.closed
        self.data = given or self.sdk
        if given and not abs(given[1] - given[0]) > 0:
            raise UserError(f"--gripper-{kind} needs two different numbers: the one for open, and the one for closed.")
        closedness = (values - self.data[0]) / (self.data[1] - self.data[0])
        # Zeros alone would fit any units, in half of which they mean the opposite.
        if not (np.abs(closedness - 0.5) < 0.55).all() or not (given or np.abs(values).max() > 1e-3):
            raise UserError(
                f"the grippers' {kind} runs from {values.min():.3g} to {values.max():.3g} in the training data, which "
                f"does not match {'what you gave' if given else 'the range of these grippers'}. Say what it is when "
                f"they are open and when they are closed: --gripper-{kind} OPEN CLOSED"
            )

    def convert(self, values: np.ndarray, to_sdk: bool) -> np.ndarray:
        (a, b), (c, d) = (self.data, self.sdk) if to_sdk else (self.sdk, self.data)
        values = np.array(values, np.float64)
        values[..., GRIPPER_VALUES] = c + (values[..., GRIPPER_VALUES] - a) / (b - a) * (d - c)
        return values


class Remote:
    def __init__(self, address: str) -> None:
        key = os.environ.get("STVLA_API_KEY")
        headers, self.opened = {"Authorization": f"Api-Key {key}"} if key else None, ExitStack()
        try:
            self.socket = self.opened.enter_context(
                connect(address, additional_headers=headers, compression=None, proxy=None, close_timeout=0.2)
            )
            self.about = wire.unpack(self.socket.recv(timeout=10, decode=False))
        except (OSError, ValueError, WebSocketException) as error:
            raise UserError(f"no policy answers at {address} ({error}). Check serve.py and STVLA_API_KEY.") from None
        self.line = ThreadPoolExecutor(1)  # requests go one after another, in the order of their decisions
        about = self.about
        fits = (
            about.get("bench") == "g2" and set(about["cameras"]) <= set(CAMERAS) and max(about["delta"], default=0) < 14
        )
        if not fits:
            self.close()
            raise UserError(f"the policy at {address} is not for the G2. Serve one from train.py --bench g2.")

    def use_units(self, robot: G2, state: Ends | None, action: Ends | None) -> None:
        self.state_units = Units(robot, "state", self.about["state_range"], state)
        self.action_units = Units(robot, "action", self.about["action_range"], action)
        self.start_pose = self.state_units.convert(self.about["start_state"], to_sdk=True)

    def ask(self, frames: Mapping[str, Frame], pose: np.ndarray, instruction: str, reset: bool) -> Future:
        """A chunk (horizon, 16), when it comes."""
        state = self.state_units.convert(pose, to_sdk=False).astype(np.float32)
        return self.line.submit(
            self.exchange, dict(frames), {"state": state, "instruction": instruction, "reset": reset}
        )

    def exchange(self, frames: dict[str, Frame], request: dict[str, Any]) -> np.ndarray:
        try:
            images = {name: frame.decode() for name, frame in frames.items()}
        except (OSError, ValueError) as error:
            raise Stop(f"a camera's frame does not decode ({error})") from None
        try:
            self.socket.send(wire.pack(request | {"images": images}))
            reply = self.socket.recv()
        except (OSError, WebSocketException) as error:
            raise Stop(f"the server was lost ({error})") from None
        if isinstance(reply, str):
            raise Stop(f"the server answered: {reply}")
        chunk = np.asarray(wire.unpack(reply)["actions"])
        if chunk.shape != (self.about["horizon"], 16) or not np.isfinite(chunk).all():
            raise Stop(f"the server sent actions that are not finite, or have the wrong shape {chunk.shape}")
        return self.action_units.convert(chunk, to_sdk=True)

    def close(self) -> None:
        self.opened.close()
        self.line.shutdown(cancel_futures=True)
