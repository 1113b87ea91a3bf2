"""From `--data` to one list of episodes: fetch each source, read it, bring it to the robot's conventions, check it."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from envs import Benchmark
from pipeline import hub
from pipeline.data.demos import read_episode
from pipeline.data.episode import Episode, visible
from pipeline.data.hdf5 import read_hdf5
from pipeline.data.keys import Keys, choose_cameras
from pipeline.data.lerobot import declared_cameras, read_info, read_lerobot
from pipeline.errors import UserError

MAX_HELD_OUT = 50


def own_bench(sources: Sequence[str]) -> str:
    """The benchmark that is meant when none is named. Scripted demonstrations know theirs."""
    if not sources:
        return "tabletop"
    path = Path(sources[0]).expanduser()
    scripted = [] if (path / "meta").exists() else visible(path, "*.npz")
    return scripted and read_episode(scripted[0]).bench or "custom"


def fetch(source: str, keys: Keys) -> Path:
    """Where the source is on disk. From the hub we take the tables, and the videos of the cameras in use."""
    if not hub.is_hub_id(source):
        return Path(source).expanduser()
    root = hub.download_data(source, ["meta/*"])
    if not (root / "meta/info.json").exists():
        return hub.download_data(source, ["*.hdf5", "*.npz"])
    cameras = choose_cameras(declared_cameras(read_info(root)), keys.cameras, source)
    videos = [pattern for key in cameras for pattern in (f"videos/{key}/*", f"videos/*/{key}/*")]
    return hub.download_data(source, ["meta/*", "data/*", *videos])


def read_source(path: Path, keys: Keys) -> list[Episode]:
    if not path.exists():
        raise UserError(f"{path} does not exist. --data takes folders, HDF5 files and hub ids.")
    if (path / "meta/info.json").exists():
        return read_lerobot(path, keys)
    if inner := sorted(path.glob("*/meta/info.json")):
        raise UserError(f"{path} holds whole data sets, such as {inner[0].parents[1]}. Pass those to --data.")
    files = [path] if path.is_file() else visible(path, "*.npz") + visible(path, "*.hdf5")
    episodes = []
    for file in files:
        if file.suffix == ".npz":
            episode = read_episode(file)
            cameras = choose_cameras(list(episode.cameras), keys.cameras, file)
            episodes.append(replace(episode, cameras={name: episode.cameras[name] for name in cameras}))
        elif file.suffix == ".hdf5":
            episodes += read_hdf5(file, keys)
    if not episodes:
        raise UserError(f"{path} holds no episode. Pass a folder with meta/info.json, or with .hdf5 or .npz files.")
    return episodes


def conform(episodes: list[Episode], bench: Benchmark, source: str) -> list[Episode]:
    """Make one source speak as the benchmark's simulator does."""
    if bench.widths and (widths := (episodes[0].states.shape[1], episodes[0].actions.shape[1])) != bench.widths:
        raise UserError(
            f"{source} has {widths[0]} state and {widths[1]} action values, and this robot has {bench.widths[0]} and "
            f"{bench.widths[1]}. Change --bench, or choose the values with --state and --action, as in action[0:7]."
        )
    if bench.libero_gripper and min(episode.actions[:, -1].min() for episode in episodes) == 0:
        # LIBERO's gripper opens at -1 and closes at +1. Copies made from RLDS open it at 1 and close it at 0.
        print(f"  The gripper of {source} runs from 0 (closed) to 1 (open). It is converted to LIBERO's +1 and -1.")
        episodes = [replace(e, actions=np.hstack([e.actions[:, :-1], 1 - 2 * e.actions[:, -1:]])) for e in episodes]
    return episodes


def check(episodes: Sequence[Episode], same_rate: bool) -> None:
    def outline(episode: Episode) -> dict[str, object]:
        return {
            "state values": episode.states.shape[1],
            "action values": episode.actions.shape[1],
            "cameras": len(episode.cameras),
            "steps per second": episode.fps if same_rate else None,
        }

    first = outline(episodes[0])
    for episode in episodes:
        for what, value in outline(episode).items():
            if value != first[what]:
                raise UserError(
                    f"{episode.name} has {value} {what}, and {episodes[0].name} has {first[what]}. Train on them "
                    "apart, or choose what they share with --cameras, --state and --action."
                )
        if not len(episode.actions):
            raise UserError(f"{episode.name} is empty. Remove it.")
        if not (np.isfinite(episode.actions).all() and np.isfinite(episode.states).all()):
            raise UserError(f"{episode.name} has NaN or infinite actions or states. Mend or remove it.")
        if not all(text.strip() for text in episode.instructions.values()):
            raise UserError(f"{episode.name} has a blank instruction. Write one.")


def read(sources: Sequence[str], bench: Benchmark, keys: Keys, names: Sequence[str] = ()) -> list[Episode]:
    """All episodes of all sources, with their cameras under one set of `names`: by default, the robot's own."""
    if not keys.cameras and not names:
        keys, names = replace(keys, cameras=tuple(bench.cameras.values())), list(bench.cameras)
    episodes = []
    for source in dict.fromkeys(sources):
        found = conform(read_source(fetch(source, keys), keys), bench, source)
        own = list(found[0].cameras)
        if not names and bench.cameras:  # chosen with --cameras, out of the robot's
            known = {key: name for name, listed in bench.cameras.items() for key in listed.split(",")}
            names = [known.get(key, name) for key, name in zip(own, bench.cameras, strict=False)]
        names = names or own
        if not keys.cameras and set(own) == set(names):
            own = list(names)
        elif not keys.cameras and len(own) > 2:  # a head and a wrist camera pair off by themselves; two wrists do not
            raise UserError(
                f"{source} has the cameras {own}, and not {names}. Pair them: --cameras {own[0]},{names[0]} ..."
            )
        if len(own) != len(names):
            raise UserError(f"{source} has the cameras {own}, where {names} are needed. Choose with --cameras.")
        for frames in found[0].cameras.values() if found[0].bench is None else []:
            frames([0])  # a codec that we cannot decode shows now, and not after the model has loaded
        for episode in found:
            readers = [episode.cameras[key] for key in own] if set(episode.cameras) == set(own) else []
            if not readers:
                raise UserError(
                    f"{episode.name} has other cameras than {found[0].name}. Keep them in separate folders."
                )
            episodes.append(replace(episode, cameras=dict(zip(names, readers, strict=True))))
    check(episodes, same_rate=bench.simulator is None)  # copies of a simulator's data label its one rate in many ways
    return episodes


def check_stride(episodes: Sequence[Episode], stride: int) -> None:
    for episode in episodes:
        if stride % episode.spacing:
            raise UserError(
                f"{episode.name} has a frame every {episode.spacing} steps, not {stride}. Train with that --stride."
            )


def check_outside(folder: Path, sources: Sequence[str]) -> None:
    for source in sources:
        if folder.resolve().is_relative_to(Path(source).expanduser().resolve()):
            raise UserError(f"{folder} lies among the data in {source}, where we never write. Pass an --out elsewhere.")


def hold_out(episodes: Sequence[Episode]) -> tuple[list[Episode], list[Episode]]:
    """Those to train on, and one in 20 to keep back. No seed enters, so that runs on the same data compare."""
    count = min(math.ceil(len(episodes) / 20), MAX_HELD_OUT) if len(episodes) > 2 else 0
    held = set(np.random.default_rng(0).choice(len(episodes), count, replace=False).tolist())
    return [each for i, each in enumerate(episodes) if i not in held], [episodes[i] for i in sorted(held)]


def describe(episodes: Sequence[Episode], held_out: Sequence[Episode], bench: Benchmark) -> list[str]:
    """Say what the data cover. Returns the names of the simulator's tasks, as far as they can be told here."""
    steps, texts = sum(len(each.actions) for each in episodes), {each.instruction(0) for each in episodes}
    print(
        f"Data: {len(episodes)} episodes of {steps} steps in all, {len(texts)} instructions; {len(held_out)} held out"
    )
    with suppress(UserError):  # training needs no simulator, and a cluster may have none
        tasks = bench.covered(texts | {each.task for each in episodes if each.task})
        have, exist = (Counter(task.suite for task in each) for each in (tasks, bench.env.tasks()))
        print("Tasks covered:", ", ".join(f"{have[suite]} of {exist[suite]} in {suite}" for suite in have) or "none")
        return [task.name for task in tasks]
    return list(dict.fromkeys(each.task for each in episodes if each.task))
