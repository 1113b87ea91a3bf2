"""The readers, against every sample that `lerobot`'s own reader gave, and on other people's data sets."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, losses, shared
from PIL import Image
from writers import write_lerobot, write_video

import eval as evaluation
import train
from envs import benchmark
from pipeline.data import sources
from pipeline.data.keys import Keys, short
from pipeline.data.video import count_frames, read_frames
from pipeline.policy import Policy
from pipeline.training import scratch, start
from pipeline.training.clips import Clip, Clips

WRITTEN = DATA / "datasets/written_by_lerobot"
EXPECTED = json.loads((WRITTEN / "expected.json").read_bytes())


def read(*paths, bench="custom", **keys):
    return sources.read(list(map(str, paths)), benchmark(bench), Keys(**keys))


def blocks(image):
    """The mean colour of the middle of each block of a 3 x 3 grid."""
    height, width, _ = image.shape
    return [
        image[
            (4 * r + 1) * height // 12 : (4 * r + 3) * height // 12,
            (4 * c + 1) * width // 12 : (4 * c + 3) * width // 12,
        ].mean((0, 1))
        for r in range(3)
        for c in range(3)
    ]


def label(image):
    """The episode, the frame and the camera that a picture of written_by_lerobot spells out."""
    digits = (np.array(blocks(image)) > 128) @ [4, 2, 1]
    return digits[1], digits[3:6] @ [64, 8, 1], digits[7]


@pytest.mark.parametrize("name", EXPECTED)
def test_every_sample(name):
    want = EXPECTED[name]
    episodes = read(
        WRITTEN / name, cameras=tuple(want["cameras"]), state=(want["state_key"],), action=(want["action_key"],)
    )
    assert [(len(e.actions), e.instruction(0)) for e in episodes] == [
        (e["length"], e["task"]) for e in want["episodes"]
    ]
    by_number = dict(zip((each["episode_index"] for each in want["episodes"]), episodes, strict=True))
    assert want["samples"]
    for sample in want["samples"]:
        episode, frame = by_number[sample["episode_index"]], sample["frame_index"]
        np.testing.assert_allclose(episode.states[frame], sample["state"], rtol=1e-6)
        np.testing.assert_allclose(episode.actions[frame], sample["action"], rtol=1e-6)
        assert (episode.instruction(frame), episode.fps) == (sample["task"], want["fps"])
        for key, camera in want["cameras"].items():
            (image,) = episode.cameras[short(key)]([frame])
            assert image.shape == (camera["height"], camera["width"], 3)
            np.testing.assert_allclose(blocks(image), sample["blocks"][key], atol=3)


@pytest.mark.parametrize("name", [*(f"written_by_lerobot/{name}" for name in EXPECTED), "gr1_picknplace_v20"])
def test_data_alone_trains_and_evaluates(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scratch, "SCENES", 1)
    data = shared(f"datasets/{name}")
    before = {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    train.main(["--data", str(data), "--preset", "tiny", "--steps", "2"])
    evaluation.main(capsys.readouterr().out.rpartition("eval.py")[2].split())
    assert "episodes that training held out" in capsys.readouterr().out
    assert len(losses("runs/custom-tiny-1")) == 2 and "held_out" in Path("runs/custom-tiny-1/metrics.jsonl").read_text()
    (folder,) = Path("runs/custom-tiny-1").glob("eval-*")
    errors = json.loads((folder / "results.json").read_text())["errors"]
    assert errors["policy"]["relative"] > 0 and 0 < errors["hold"]["relative"] < errors["mean"]["relative"]
    assert Image.open(folder / "episode-0.png").width > 600
    assert before == {path: path.stat().st_mtime_ns for path in data.rglob("*")}


def test_gr1_is_read_by_frame_number_and_not_by_its_late_timestamps(capsys):
    episodes = read(shared("datasets/gr1_picknplace_v20"))
    assert "cameras ego_view;" in (output := capsys.readouterr().out) and "without files: egoview" in output
    assert [len(episode.states) for episode in episodes] == [416, 470, 470, 412, 328]
    assert episodes[0].instruction(0) == "pick the pear from the counter and place it in the plate"
    pictures = episodes[0].cameras["ego_view"]([0, 100, 415])
    np.testing.assert_allclose(pictures[:2].mean((1, 2)), [[109.2, 98.2, 85.4], [113.3, 101.6, 87.9]], atol=1)
    _, action, _ = start.statistics(episodes, (), 10)
    assert (action.low[0], action.high[0]) == pytest.approx((0.009604, 0.034317), abs=1e-5)


@pytest.mark.parametrize(
    "name, last_state, colour",
    [("lerobotv2", 0.2, (0, 0, 254)), ("lerobotv2-image", 0.2, (0, 100, 255)), ("lerobotv3", 0.5, (0, 0, 254))],
)
def test_studio_with_its_doubles_and_bare_bytes(name, last_state, colour):
    first, second = read(shared(f"datasets/studio_synthetic/{name}"))
    np.testing.assert_allclose([*first.states[:, 0], second.states[2, 0]], [0, 0.1, 0.2, last_state], rtol=1e-6)
    np.testing.assert_allclose(second.actions, second.states / 2)
    np.testing.assert_allclose(first.cameras["cam"]([0])[0].mean((0, 1)), colour, atol=2)
    assert second.instruction(0) == "pick cube" and second.cameras["cam"](range(3)).shape == (3, 64, 64, 3)


def test_droid_is_told_what_to_do():
    data = ["--preset", "tiny", "--data", str(shared("datasets/droid_v30_partial"))]
    with pytest.raises(SystemExit, match=r"--state with .*cartesian_position.*--action with .*gripper_position"):
        train.main(data)
    with pytest.raises(SystemExit, match="tasks.parquet has no instruction for task 0.*Write one"):
        train.main([*data, "--state", "observation.state.cartesian_position", "--action", "action.gripper_position"])


@pytest.mark.parametrize(
    "codec, options", [("libx264", {"g": "7", "bf": "3"}), ("libx264", {"g": "300"}), ("libsvtav1", {"g": "2"})]
)
def test_any_frames_of_a_video_are_the_right_ones(codec, options, tmp_path):
    write_video(
        tmp_path / "a.mp4", [np.full((64, 64, 3), 4 * n + 8, np.uint8) for n in range(60)], 30, codec, options=options
    )
    assert count_frames(tmp_path / "a.mp4") == 60
    rng = np.random.default_rng(0)
    for _ in range(40):
        first = rng.integers(50)
        frames = np.sort(rng.choice(60 - first, rng.integers(1, 10), replace=False))
        shades = read_frames(tmp_path / "a.mp4", first / 30 + rng.uniform(-1e-3, 1e-3), frames.tolist()).mean((1, 2, 3))
        np.testing.assert_allclose(shades, 4 * (first + frames) + 8, atol=1.9)


@pytest.fixture
def g2(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = Path(__file__).parent / "data/datasets/written_by_lerobot/g2_v21_video"
    train.main(
        ["--bench", "g2", "--preset", "tiny", "--data", str(data), "--steps", "1", "--no-spatial", "--out", "run"]
    )
    return Policy.load("run"), read(data, bench="g2")


@pytest.mark.parametrize("held", [True, False])
def test_a_clip_of_dense_data_keeps_frame_0_and_its_phase(g2, held):
    policy, episodes = g2
    clips = Clips(episodes, policy.preprocessor, 8)
    clips.fits = held
    batch = clips.batch([Clip(episodes[1], [2, 3], phase=4)])
    assert [label(image.movedim(0, -1).numpy()) for image in batch.images[:, 2]] == [(1, f, 2) for f in (26, 41, 0, 11)]
    actions = policy.preprocessor.decode_actions(batch.actions, episodes[1].states[[26, 41]])
    np.testing.assert_allclose(actions, [episodes[1].actions[26:56], episodes[1].actions[41:71]], atol=1e-5)
    assert {clip.phase for clip in clips.draw(np.random.default_rng(0), 300)} == set(range(15))


def test_joints_are_deltas_and_those_that_never_move_do_not_drift(g2):
    policy, (episode, *_) = g2
    assert policy.preprocessor.delta == tuple(range(7, 14))  # the left arm stands still in these data
    assert max(policy.preprocessor.action.high[7:14]) < 0.2
    images = {camera: frames([0])[0] for camera, frames in episode.cameras.items()}
    actions = policy.act({"images": images, "state": episode.states[0] + 0.05, "instruction": "go"})
    np.testing.assert_array_equal(actions[:, [*range(7), 14]], episode.actions[:30, [*range(7), 14]])


def test_sources_with_other_names_mix():
    bundled = Path(__file__).parent / "data/datasets/written_by_lerobot"
    for bench, names in [("custom", ["image", "wrist_image"]), ("libero", ["head", "wrist"])]:
        episodes = read(bundled / "libero_v21_images", bundled / "libero_v30_video", bench=bench)
        assert len(episodes) == 10 and all(list(episode.cameras) == names for episode in episodes)
        assert label(episodes[9].cameras[names[1]]([28])[0]) == (5, 28, 1)


def test_agibots_long_vectors_are_cut_by_name(tmp_path):
    pictures = {f"observation.images.{name}": np.zeros((3, 16, 16, 3), np.uint8) for name in benchmark("g2").cameras}
    vectors = {"observation.state": np.tile(np.arange(159.0), (3, 1)), "action": np.tile(np.arange(40.0), (3, 1))}
    info = write_lerobot(tmp_path / "set", [pictures | vectors], "go", fps=30) / "meta/info.json"
    record = json.loads(info.read_text())
    for key, kind, arms in [("observation.state", "state", 30), ("action", "action", 16)]:
        fields = {"left_effector": [0], "right_effector": [1], "joint": list(range(arms, arms + 14))}
        record["features"][key]["field_descriptions"] = {f"{kind}/{n}/position": {"indices": fields[n]} for n in fields}
    info.write_text(json.dumps(record))
    (episode,) = read(tmp_path / "set", bench="g2")
    assert episode.states[0].tolist() == [*range(30, 44), 0, 1] and episode.actions[0].tolist() == [
        *range(16, 30),
        0,
        1,
    ]
    assert read(tmp_path / "set", action=("action[3:5]", "action[0:1]"))[0].actions[0].tolist() == [3, 4, 0]
