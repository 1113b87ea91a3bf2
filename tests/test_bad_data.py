"""Each fault in a data set gets one message that names the file, before there is a run or a model."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_datasets import read
from writers import write_hdf5, write_lerobot, write_video

import train
from pipeline.data import lerobot, tables
from pipeline.errors import UserError

ROOT = Path("my dätä [1] 数据")
VIDEO, TABLE = ROOT / "videos/chunk-000/cam/episode_000001.mp4", ROOT / "data/chunk-000/episode_000001.parquet"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
PICTURES = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
EPISODE = {"cam": PICTURES, "state": np.arange(12.0).reshape(6, 2), "action": np.arange(18.0).reshape(6, 3)}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lerobot(ROOT, [EPISODE] * 3, "lift the cup")


def change(**columns):
    pq.write_table(pa.table(pq.read_table(TABLE).to_pydict() | columns), TABLE)


def cut_with_its_index_whole():
    write_video(VIDEO, PICTURES, movflags="faststart")
    os.truncate(VIDEO, VIDEO.stat().st_size - 20)


FAULTS = {
    "episode_000001.mp4 is a Git LFS pointer": lambda: VIDEO.write_text(POINTER),
    "episode_000001.parquet is a Git LFS pointer": lambda: TABLE.write_text(POINTER),
    "episode_000001.mp4 is missing": VIDEO.unlink,
    "episode_000001.mp4 is damaged or cut off": lambda: os.truncate(VIDEO, 2000),
    "episode_000001.mp4 .* ends before its last frame": cut_with_its_index_whole,
    "episode_000001.parquet is damaged or cut off": lambda: os.truncate(TABLE, 500),
    "episode_000001.mp4 has 5 frames for the 6 rows": lambda: write_video(VIDEO, PICTURES[:5]),
    "episode_000001.parquet has NaN": lambda: change(state=[[0, float("nan")]] * 6),
    "episode_000001.parquet has a row whose action is not 3 wide": lambda: change(action=[[0.0]] + [[0.0] * 3] * 5),
    "episode_000001.parquet has a row whose state is not 2 wide": lambda: change(state=[None] + [[0.0] * 2] * 5),
    "episode_000001.parquet lacks or repeats frames": lambda: change(frame_index=[0, 1, 2, 4, 5, 6]),
    "tasks.jsonl has no instruction for task 7": lambda: change(task_index=[7] * 6),
    "tasks.jsonl has no instruction for task 0": lambda: (ROOT / "meta/tasks.jsonl").write_text(
        '{"task_index": 0, "task": " "}'
    ),
    "info.json is damaged": lambda: os.truncate(ROOT / "meta/info.json", 30),
    "data has no Parquet files": lambda: shutil.rmtree(ROOT / "data"),
    "has 0 colour cameras": lambda: shutil.rmtree(ROOT / "videos"),
    "holds no episode": lambda: shutil.rmtree(ROOT / "meta"),
}


def refused(message, *arguments):
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as error:
        train.main(["--preset", "tiny", "--steps", "1", "--data", *map(str, arguments)])
    assert "\n" not in str(error.value) and not Path("runs").exists()


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    FAULTS[message]()
    refused(message, ROOT)


def test_sources_that_do_not_match_and_choices_that_are_open():
    refused(
        "has 2 action values, and .* has 3",
        ROOT,
        write_lerobot(Path("a"), [EPISODE | {"action": EPISODE["state"]}], "go"),
    )
    refused("has 30 steps per second", ROOT, write_lerobot(Path("b"), [EPISODE], "go", fps=30))
    many = write_lerobot(Path("c"), [EPISODE | dict.fromkeys(["left", "right", "top"], PICTURES)], "go")
    refused("Its cameras: cam, left, right, top. Choose with --cameras", many)
    assert list(read(many, cameras=("top", "left"))[0].cameras) == ["top", "left"]
    refused("no pictures from came", ROOT, "--cameras", "came")
    refused("action in .* is 3 wide", ROOT, "--action", "action[0:4]")
    refused("this robot has 8 and 7", ROOT, "--bench", "libero", "--cameras", "cam")
    refused("where we never write", ROOT, "--out", ROOT / "run")
    refused("no episode of 'lift the mug'", ROOT, "--tasks", "lift the mug")


def test_bad_hdf5_files():
    path = write_hdf5(Path("set/stop_demo.hdf5"), PICTURES, PICTURES[:5], np.zeros((6, 8)), np.zeros((6, 7)))
    refused("stop_demo.hdf5 has not one observation per action", "set")
    os.truncate(path, 3000)
    refused("stop_demo.hdf5 is damaged or cut off", "set")


def test_files_as_editors_and_macs_leave_them():
    text = json.dumps({"task_index": 0, "task": "拿起 $cup$"}, ensure_ascii=False)
    (ROOT / "meta/tasks.jsonl").write_bytes(f"\ufeff{text}\r\n\r\n".encode())
    TABLE.with_name(f"._{TABLE.name}").write_text("resource fork")
    change(frame_index=[5, 4, 3, 2, 1, 0])
    episodes = read(ROOT)
    assert [episode.instruction(0) for episode in episodes] == ["拿起 $cup$"] * 3
    np.testing.assert_array_equal(episodes[1].states, EPISODE["state"][::-1])


def test_a_broken_line_is_named_by_its_number():
    (ROOT / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "lift"}\n\n{"task_index": 1, "task": put}')
    with pytest.raises(UserError, match="tasks.jsonl .* line 3 column 27"):
        read(ROOT)


def test_an_instruction_may_change_within_an_episode():
    with (ROOT / "meta/tasks.jsonl").open("a") as file:
        file.write('{"task_index": 1, "task": "put it down"}')
    change(task_index=[0, 0, 0, 0, 1, 1])
    assert [read(ROOT)[1].instruction(frame) for frame in (3, 4)] == ["lift the cup", "put it down"]


def test_the_index_is_cached_until_a_file_changes(monkeypatch):
    monkeypatch.setattr(tables, "FEW_FILES", 0)
    first = read(ROOT)
    with monkeypatch.context() as patch:
        patch.setattr(lerobot, "read_columns", lambda *_: pytest.fail("the tables were read again"))
        patch.setattr(lerobot, "count_frames", None)
        assert [each.fingerprint() for each in read(ROOT)] == [each.fingerprint() for each in first]
    change(state=[[7.0, 7.0]] * 6)
    assert read(ROOT)[1].states.min() == 7
    VIDEO.write_text(POINTER)
    refused("Git LFS pointer", ROOT)


def test_a_fault_that_a_loader_worker_finds_is_one_message_too(monkeypatch):
    monkeypatch.setattr("pipeline.training.clips.HELD_BYTES", 0)
    monkeypatch.setattr("pipeline.training.loop.run.metrics_until", lambda *_: shutil.rmtree(ROOT / "videos") or [])
    with pytest.raises(SystemExit, match=r"^error: [^\n]*\.mp4 is missing[^\n]*$"):
        train.main(["--preset", "tiny", "--steps", "1", "--no-spatial", "--data", str(ROOT)])
