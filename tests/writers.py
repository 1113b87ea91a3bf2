"""Small data sets in other people's layouts."""

import io
import json
import os
import sys

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

LOSSLESS = {"codec": "libx264rgb", "pix_fmt": "rgb24", "options": {"crf": "0", "preset": "ultrafast"}}


def write_video(path, frames, fps=10, codec="libx264", pix_fmt="yuv420p", options=None, movflags=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": movflags} if movflags else {}) as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream(codec, fps, options or {}, height=height, width=width, pix_fmt=pix_fmt)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode(None))
    if sys.platform == "linux":  # as root, the AV1 encoder leaves this thread at real-time priority, to starve the rest
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def png(frame):
    file = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(frame)).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def write_lerobot(root, episodes, instruction, fps=10, embedded=False):
    """Format v2.1. Each episode maps a column's name to an array; those with four axes are cameras."""
    features = {}
    for number, columns in enumerate(episodes):
        rows = len(next(iter(columns.values())))
        table = {"episode_index": [number] * rows, "frame_index": range(rows), "task_index": [0] * rows}
        for key, values in columns.items():
            kind = "float32" if values.ndim == 2 else "image" if embedded else "video"
            features[key] = {"dtype": kind, "shape": list(values.shape[1:])}
            if kind == "video":
                write_video(root / f"videos/chunk-000/{key}/episode_{number:06d}.mp4", values, fps, **LOSSLESS)
            else:
                table[key] = list(map(png, values)) if kind == "image" else list(values.astype(np.float32))
        (root / "data/chunk-000").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), root / f"data/chunk-000/episode_{number:06d}.parquet", row_group_size=4)
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    info = {"codebase_version": "v2.1", "fps": fps, "chunks_size": 1000, "video_path": video_path, "features": features}
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": instruction}) + "\n")
    return root


def write_hdf5(path, head, wrist, states, actions, problem_info=None, simulator_states=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        demo = file.create_group("data/demo_0")
        demo["obs/agentview_rgb"], demo["obs/eye_in_hand_rgb"], demo["actions"] = head, wrist, actions
        demo["obs/ee_states"], demo["obs/gripper_states"] = states[:, :6], states[:, 6:]
        if simulator_states:
            demo["states"] = np.zeros((len(actions), 5))
        if problem_info:
            file["data"].attrs.update(problem_info=json.dumps(problem_info), macros_image_convention="opengl")
    return path
