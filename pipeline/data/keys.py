"""Which columns of a data set are the cameras, the state and the action. We choose only where there is no doubt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UserError

MAX_CAMERAS = 3  # without --cameras. It is as many as pi0.5 was trained with.
USUAL = {"state": ("observation.state", "state"), "action": ("action", "actions")}
# AGIBOT's own exports put everything that the robot knows into one long vector, and name its parts. These are ours.
G2_FIELDS = ("joint/position", "left_effector/position", "right_effector/position")

Part = tuple[str, slice | list[int]]  # a column, and the positions to take from it


@dataclass(frozen=True)
class Keys:
    """What the user or the benchmark asked for. Whatever is empty, we find."""

    cameras: tuple[str, ...] = ()  # head camera first. "image2,wrist_image" stands for whichever a source has.
    state: tuple[str, ...] = ()  # columns, joined in this order. "name[30:44]" takes a part of one.
    action: tuple[str, ...] = ()


def short(camera: str) -> str:
    return re.sub(r"^observation\.images?\.", "", camera)


def choose_cameras(present: Sequence[str], asked: Sequence[str], where: object) -> list[str]:
    """The keys of the cameras to read, out of those that a source has."""
    remedy = f"Its cameras: {', '.join(map(short, present)) or 'none'}. Choose with --cameras, the head camera first."
    if asked:
        chosen = []
        for names in asked:
            matches = [key for name in names.split(",") for key in present if name in (key, short(key))]
            if not matches:
                raise UserError(f"{where} has no pictures from {names.replace(',', ' or ')}. {remedy}")
            chosen.append(matches[0])
        return chosen
    colour = [key for key in present if not re.search("depth|segment", key)]
    if not 1 <= len(colour) <= MAX_CAMERAS:
        raise UserError(f"{where} has {len(colour)} colour cameras, and we take 1 to {MAX_CAMERAS} unasked. {remedy}")
    return sorted(colour, key=lambda key: bool(re.search("wrist|hand|gripper", key)))  # a fixed camera leads


def choose_vectors(features: Mapping[str, Any], keys: Keys, where: object) -> dict[str, list[Part]]:
    """The parts that make up the state, and those that make up the action."""
    numeric = [name for name, feature in features.items() if re.match("float|double|u?int|bool", feature["dtype"])]
    chosen, problems = {}, []
    for kind, asked in [("state", keys.state), ("action", keys.action)]:
        candidates = [name for name in numeric if kind in name and not name.startswith("annotation")]
        usual = [name for name in USUAL[kind] if name in numeric]
        chosen[kind] = [part for text in asked or usual[:1] or candidates for part in parts(text, kind, features)]
        unknown = [column for column, _ in chosen[kind] if column not in numeric]
        if unknown or not (asked or usual or len(candidates) == 1):
            problems.append(
                f"It has no column {(unknown or USUAL[kind])[0]}. Pass --{kind} with one or several of: "
                f"{', '.join(candidates or numeric)}."
            )
    if problems:
        raise UserError(f"{where} cannot be trained on as it is. {' '.join(problems)}")
    return chosen


def parts(text: str, kind: str, features: Mapping[str, Any]) -> list[Part]:
    if match := re.fullmatch(r"(.+)\[(\d+):(\d+)\]", text):
        return [(match[1], list(range(int(match[2]), int(match[3]))))]
    described = features.get(text, {}).get("field_descriptions") or {}
    fields = [(described.get(f"{kind}/{field}") or {}).get("indices") for field in G2_FIELDS]
    return [(text, [index for field in fields for index in field or []] if all(fields) else slice(None))]


def dimensions(ranges: Sequence[str], width: int) -> list[int]:
    """ "0:7" "8:15" -> 0 ... 6, 8 ... 14."""
    chosen: set[int] = set()
    for text in ranges:
        match = re.fullmatch(r"(\d+):(\d+)", text)
        if not match or not int(match[1]) <= int(match[2]) <= width:
            raise UserError(f"--delta takes ranges within 0:{width}, such as 0:{width - 1}, and not {text!r}.")
        chosen.update(range(int(match[1]), int(match[2])))
    return sorted(chosen)
