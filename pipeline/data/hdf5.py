"""LIBERO's HDF5 files, one per task. Three kinds are about, with the same names for things that differ.

                     known by              pictures                 observation t was recorded
    the official     `problem_info`        upside down, 128 px      after action t
    OpenVLA's replay neither mark          upside down, 256 px      before action t
    LIBERO-Mem       no `states`           upright, 256 px          before action t

Our simulator gives upright, mirrored pictures (see simulators/libero.py), so each kind is turned into those.
"""

import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pipeline.data.episode import Episode, unreadable
from pipeline.data.keys import Keys, choose_cameras
from pipeline.errors import UserError

CAMERAS = ("agentview_rgb", "eye_in_hand_rgb")


def read_frames(path: Path, name: str, upright: bool, frames: Sequence[int]) -> np.ndarray:
    try:
        with h5py.File(path, locking=False) as file:
            pictures = np.stack([file[name][frame] for frame in frames])
    except OSError as error:
        raise unreadable(path, error) from None
    return pictures[:, :, ::-1] if upright else pictures[:, ::-1, ::-1]


def instruction_of(path: Path, data: Any) -> str:
    """The simulator takes a task's instruction from its name. The text inside some files is worded differently."""
    if path.stem.endswith("_demo"):
        return re.sub(r"^[A-Z_]+SCENE\d+_(\d+_)?", "", path.stem.removesuffix("_demo")).replace("_", " ")
    if "problem_info" not in data.attrs:
        raise UserError(f"{path} does not say what its task is. Give it back its name, TASK_demo.hdf5.")
    return "".join(json.loads(data.attrs["problem_info"])["language_instruction"]).strip('"')


def read_demo(path: Path, demo: Any, keys: Keys) -> Episode:
    data, seen = demo.parent, demo.get("obs", {})
    present = [camera for camera in CAMERAS if camera in seen]
    if not present:
        raise UserError(f"{path} has no pictures. Use the data set that has them, and not its raw counterpart.")
    upright = "states" not in demo or data.attrs.get("macros_image_convention") == "opencv"
    cameras = choose_cameras(present, keys.cameras, path)
    actions = demo["actions"][()].astype(np.float32)
    if any(len(seen[key]) != len(actions) for key in [*cameras, "ee_states", "gripper_states"]):
        raise UserError(f"{demo.name} of {path} has not one observation per action. Download or copy it again.")
    states = np.hstack([seen["ee_states"], seen["gripper_states"]], dtype=np.float32)
    if "problem_info" in data.attrs:  # what followed observation t is action t + 1
        states, actions = states[:-1], actions[1:]
    return Episode(
        f"{demo.name} of {path}",
        actions,
        states,
        {camera: partial(read_frames, path, seen[camera].name, upright) for camera in cameras},
        {0: instruction_of(path, data)},
        fps=20,
        task=path.stem.removesuffix("_demo"),
    )


def read_hdf5(path: Path, keys: Keys) -> list[Episode]:
    if keys.state or keys.action:
        raise UserError(f"--state and --action have no effect on {path}, whose layout is LIBERO's. Leave them out.")
    try:
        with h5py.File(path, locking=False) as file:
            names = sorted(file["data"], key=lambda name: (len(name), name))  # demo_2 before demo_10
            return [read_demo(path, file["data"][name], keys) for name in names]
    except KeyError as error:
        raise UserError(f"{path} is not laid out as LIBERO's files are ({error}). Convert it to LeRobot.") from None
    except OSError as error:
        raise unreadable(path, error) from None
