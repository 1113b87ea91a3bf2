"""LeRobot data sets, in formats v2.0, v2.1 and v3.0.

    meta/info.json   the columns, the rate, and the pattern of the videos' paths
    meta/tasks.*     the instructions, by number
    data/            Parquet tables with a row per frame: one table per episode in v2, many episodes each in v3
    videos/          likewise, per camera, unless the pictures are embedded in the tables
    meta/episodes/   v3 only: in which file, and at what time, each episode's video starts

We trust the rows and the videos over the totals, sizes and statistics in meta/, which are often stale.
"""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.episode import Episode, Frames, unreadable, visible
from pipeline.data.keys import Keys, Part, choose_cameras, choose_vectors, short
from pipeline.data.tables import open_table, read_columns, read_pictures, remembered
from pipeline.data.video import count_frames, read_frames
from pipeline.errors import UserError


def read_json(path: Path) -> list[Any]:
    """The one record of a .json file, or each line's of a .jsonl file."""
    try:
        text = path.read_bytes()
    except FileNotFoundError as error:
        raise unreadable(path, error) from None
    records = []
    for number, each in enumerate(text.splitlines() if path.suffix == ".jsonl" else [text]):
        try:
            records += [json.loads(each)] if each.strip() else []
        except ValueError as error:  # the parser counts from the start of what it was given
            raise unreadable(path, str(error).replace("line 1 ", f"line {number + 1} ")) from None
    return records


def read_info(root: Path) -> dict[str, Any]:
    path = root / "meta/info.json"
    info = next(iter(read_json(path)), None)
    if not isinstance(info, dict) or not info.get("features") or not isinstance(info.get("fps"), int | float):
        raise UserError(f"{path} does not give the features and the fps of a LeRobot data set. Mend it.")
    if str(info.get("codebase_version"))[:3] not in ("v2.", "v3."):
        raise UserError(f"{path} has format {info.get('codebase_version')}, and we read v2 and v3. Convert it.")
    return info


def declared_cameras(info: dict[str, Any]) -> list[str]:
    return [key for key, feature in info["features"].items() if feature["dtype"] in ("image", "video")]


def read_instructions(root: Path, v3: bool) -> tuple[Path, dict[int, str]]:
    path = root / ("meta/tasks.parquet" if v3 else "meta/tasks.jsonl")
    records = open_table(path).read().to_pylist() if v3 else read_json(path)
    try:  # pandas stores the text as the table's index, which has no name in some releases
        return path, {int(each["task_index"]): each.get("task", each.get("__index_level_0__")) for each in records}
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} has an entry without a task_index. Mend it.") from None


def locate_videos(root: Path, info: dict[str, Any], key: str, numbers: list[int]) -> Iterator[tuple[Path, float, Any]]:
    """For each episode: its video, the second at which it starts there, and its number of frames if that is given."""
    if info["codebase_version"].startswith("v2"):
        for number in numbers:
            chunk = number // info.get("chunks_size", 1000)
            yield root / info["video_path"].format(video_key=key, episode_chunk=chunk, episode_index=number), 0, None
        return
    # Each camera numbers its files in its own way. The data files' numbers would give other episodes' pictures.
    columns = [f"videos/{key}/{name}" for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")]
    places: dict[int, Any] = {}
    for path in visible(root / "meta/episodes", "*.parquet"):
        table = open_table(path).read(["episode_index", *columns]).to_pydict()
        if any(column not in table for column in columns):
            raise UserError(f"{path} does not say where the videos of {key} are. Export the data again with lerobot.")
        places.update(zip(table["episode_index"], zip(*map(table.get, columns), strict=True), strict=True))
    for number in numbers:
        if number not in places:
            raise UserError(f"{root / 'meta/episodes'} lacks episode {number}. Download or copy the data set again.")
        chunk, file, start, end = places[number]
        name = info["video_path"].format(video_key=key, chunk_index=int(chunk), file_index=int(file))
        yield root / name, start, round((end - start) * info["fps"])


def open_videos(root: Path, info: dict[str, Any], key: str, lengths: dict[int, int]) -> list[Frames]:
    """A reader for each episode, once we know that its video has a frame for every row."""
    places = list(locate_videos(root, info, key, list(lengths)))
    paths = list(dict.fromkeys(path for path, _, _ in places))

    def count() -> dict[str, np.ndarray]:
        with ThreadPoolExecutor(4) as pool:  # waiting for a network disk is what takes the time
            return {"frames": np.fromiter(pool.map(count_frames, paths), int)}

    counts, longer = dict(zip(paths, remembered(paths, "frames", count)["frames"], strict=True)), []
    for (number, rows), (path, start, stated) in zip(lengths.items(), places, strict=True):
        frames = counts[path] - round(start * info["fps"])
        frames = frames if stated is None else min(frames, stated)
        if frames < rows:
            raise UserError(
                f"{path} has {max(frames, 0)} frames for the {rows} rows of episode {number}, so pictures and actions "
                "cannot be matched. Export that episode again, or remove it."
            )
        longer += [path] * int(frames > rows)
    if longer:
        print(f"  {len(longer)} episodes have more frames than rows, as in {longer[0]}. Their last ones are not used.")
    return [partial(read_frames, path, start) for path, start, _ in places]


def join(table: dict[str, np.ndarray], parts: list[Part], root: Path) -> np.ndarray:
    for column, positions in parts:
        if isinstance(positions, list) and not (positions and max(positions) < table[column].shape[1]):
            raise UserError(f"{column} in {root} is {table[column].shape[1]} wide. Take a range within that.")
    return np.hstack([table[column][:, positions] for column, positions in parts], dtype=np.float32)


def read_lerobot(root: Path, keys: Keys) -> list[Episode]:
    info, paths = read_info(root), visible(root / "data", "*.parquet")
    if not paths:
        raise UserError(f"{root / 'data'} has no Parquet files, and so no episode. Download or copy the data again.")
    features, columns = info["features"], open_table(paths[0]).schema_arrow.names

    # 1. Choose the columns. A declared camera may have no files, as when only some were downloaded.
    vectors = choose_vectors(features, keys, root)
    folders = {path.name for pattern in ("videos/*", "videos/chunk-*/*") for path in root.glob(pattern)}
    present = [
        key for key in declared_cameras(info) if key in (folders if features[key]["dtype"] == "video" else columns)
    ]
    cameras = choose_cameras(present, keys.cameras, root)
    chosen = {kind: " + ".join(dict(parts)) for kind, parts in vectors.items()}
    print(f"{root}: cameras {', '.join(map(short, cameras))}; state {chosen['state']}; action {chosen['action']}")
    if not keys.cameras and (absent := [short(key) for key in declared_cameras(info) if key not in present]):
        print(f"  Declared, but without files: {', '.join(absent)}")

    # 2. Read the numbers of all frames, and put them in order.
    counter = "frame_index" if "frame_index" in columns else "index"
    needed = ["episode_index", counter, "task_index", *dict(vectors["state"] + vectors["action"])]
    table = remembered(paths, needed, partial(read_columns, paths, needed))
    order = np.lexsort([table[counter][:, 0], table["episode_index"][:, 0]])
    episode, frame, task = (table[name][order, 0].astype(int) for name in needed[:3])
    states, actions = (join(table, vectors[kind], root)[order] for kind in ("state", "action"))
    files, rows = table["table"][order], order - np.searchsorted(table["table"], table["table"][order])
    first = np.diff(episode, prepend=-1) != 0  # marks each episode's first frame
    if (gaps := np.where(first, (frame != 0) & (counter == "frame_index"), np.diff(frame, prepend=0) != 1)).any():
        where = gaps.argmax()
        raise UserError(f"{paths[files[where]]} lacks or repeats frames of episode {episode[where]}. Export it again.")
    starts = np.flatnonzero(first)
    spans = dict(zip(episode[starts].tolist(), map(slice, starts, [*starts[1:], len(episode)]), strict=True))
    if len(spans) != info.get("total_episodes", len(spans)):
        print(f"  meta/info.json counts {info['total_episodes']} episodes, and data/ holds {len(spans)}.")

    # 3. The instructions. One may change within an episode, where sub-tasks are labelled.
    path, texts = read_instructions(root, info["codebase_version"].startswith("v3"))
    for number in np.unique(task):
        if not any(map(str.isalnum, str(texts.get(number) or ""))):
            raise UserError(f"{path} has no instruction for task {number}, only {texts.get(number)!r}. Write one.")
    instructions: dict[int, dict[int, str]] = {number: {} for number in spans}
    for row in np.flatnonzero(first | (np.diff(task, prepend=-1) != 0)):
        instructions[episode[row]][int(row - spans[episode[row]].start)] = str(texts[task[row]])

    # 4. A reader of pictures for each camera and episode.
    readers: dict[str, list[Frames]] = {}
    for key in cameras:
        if features[key]["dtype"] == "video":
            readers[key] = open_videos(root, info, key, {n: span.stop - span.start for n, span in spans.items()})
        elif (split := ~first & (np.diff(files, prepend=0) != 0)).any():
            raise UserError(f"{paths[files[split.argmax()]]} holds only a part of an episode. Export the data again.")
        else:
            readers[key] = [
                partial(read_pictures, paths[files[span.start]], key, rows[span]) for span in spans.values()
            ]
    return [
        Episode(
            f"episode {number} of {paths[files[span.start]]}",
            actions[span],
            states[span],
            {short(key): readers[key][index] for key in cameras},
            instructions[number],
            fps=info["fps"],
        )
        for index, (number, span) in enumerate(spans.items())
    ]
