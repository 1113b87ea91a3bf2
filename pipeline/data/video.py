"""Video files. We read frames by number, as the timestamps in some data sets' tables are a whole frame off."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from pipeline.data.episode import unreadable
from pipeline.files import atomic


def count_frames(path: Path) -> int:
    """From the video's index, without decoding anything."""
    try:
        # With no codec allowed, FFmpeg does not decode a test frame, which would take most of the time.
        with av.open(str(path), container_options={"codec_whitelist": "none"}) as container:
            index = container.streams.video[0].index_entries
            last = index[len(index) - 1]
            if last.pos + last.size > path.stat().st_size:
                raise unreadable(path, "it ends before its last frame")
            return len(index)
    except (av.FFmpegError, IndexError) as error:
        raise unreadable(path, getattr(error, "strerror", "it has no frames")) from None


def read_frames(path: Path, start: float, frames: Sequence[int]) -> np.ndarray:
    """Decode in one pass. Frame 0 is `start` seconds into the video, as several episodes may share a file."""
    try:
        with av.open(str(path)) as container:
            stream, to_rgb = container.streams.video[0], VideoReformatter()
            stream.codec_context.thread_count = 1  # the loader's workers fill the cores
            assert stream.time_base and stream.guessed_rate
            ticks = float(1 / (stream.guessed_rate * stream.time_base))  # per frame
            origin = (stream.start_time or 0) + start / stream.time_base

            pictures, position = [], None  # the time of the last frame that was decoded
            for number in frames:
                wanted = origin + number * ticks
                # A frame needs all those since the last key frame. If that is still ahead of us, jump to it.
                key = stream.index_entries[max(stream.index_entries.search_timestamp(round(wanted)), 0)]
                if position is None or key.timestamp > position + ticks:
                    container.seek(round(wanted + ticks / 4), stream=stream)
                    decoded = container.decode(stream)
                frame = next((each for each in decoded if each.pts is not None and each.pts > wanted - ticks / 2), None)
                if frame is None or (position := frame.pts or 0) > wanted + ticks / 2:
                    raise unreadable(path, f"it has no frame at {float(wanted * stream.time_base):.3f} s")
                pictures.append(to_rgb.reformat(frame, format="rgb24", threads=1).to_ndarray())
            return np.stack(pictures)
    except av.FFmpegError as error:
        raise unreadable(path, error.strerror) from None


def write_video(frames: Iterable[np.ndarray], fps: Fraction, path: Path) -> None:  # each (height, width, 3) uint8
    with atomic(path) as partial, av.open(str(partial), "w", format="mp4") as container:
        for number, frame in enumerate(frames):
            if number == 0:
                height, width = (side + side % 2 for side in frame.shape[:2])  # H.264 needs even ones
                stream = container.add_stream("libx264", rate=fps, pix_fmt="yuv420p", height=height, width=width)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
