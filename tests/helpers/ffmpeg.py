"""Create and inspect test media with ffmpeg and ffprobe, independently of PyAV."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest


def _run_program(program, arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    command = [program, "-v", "error", *shlex.split(arguments)]
    return subprocess.run(
        command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ).stdout


def run_ffmpeg(arguments):
    """Run ffmpeg, and return the path of its last output."""
    _run_program("ffmpeg", f"-y {arguments}")
    return Path(shlex.split(arguments)[-1])


def read_ffmpeg_output(path, arguments):
    return _run_program("ffmpeg", f"-i {shlex.quote(str(path))} {arguments} -")


class MediaInfo:
    """The parsed ffprobe output for a file."""

    def __init__(self, path):
        entries = "-show_format -show_streams -show_chapters -show_frames"
        info = json.loads(_run_program("ffprobe", f"{entries} -of json {shlex.quote(str(path))}"))
        self.streams, self.chapters = info["streams"], info["chapters"]
        self.video = self.get_streams("video")[0]
        self.frames = [frame for frame in info["frames"] if frame["media_type"] == "video"]
        self.tags = {key.lower(): text for key, text in info["format"].get("tags", {}).items()}
        self.start = max(float(info["format"].get("start_time", 0)), 0)
        self.duration = float(info["format"].get("duration", "nan"))

    def get_streams(self, codec_type):
        return [stream for stream in self.streams if stream["codec_type"] == codec_type]

    @property
    def timestamps(self):
        """The frames' timestamps, in seconds from the start of the file."""
        return np.array([float(f["best_effort_timestamp_time"]) for f in self.frames]) - self.start


def decode_frames(path, filters="null"):
    """Decode all frames to int RGB, using the file's colour tags unless `filters` override them."""
    flags = "-sws_flags accurate_rnd+full_chroma_int+neighbor"
    content = read_ffmpeg_output(
        path, f"{flags} -vf {filters} -vsync 0 -pix_fmt rgb24 -c:v ppm -f image2pipe"
    )
    _, size, _ = content.split(b"\n", 2)
    width, height = map(int, size.split())
    header_size = len(b"P6\n%s\n255\n" % size)
    frames = np.frombuffer(content, np.uint8).reshape(-1, header_size + 3 * width * height)
    return frames[:, header_size:].reshape(-1, height, width, 3).astype(int)


def find_loud_timestamps(path):
    """Return the timestamps of the samples above amplitude 0.05 in the first audio track."""
    content = read_ffmpeg_output(
        path, "-map 0:a:0 -af aresample=8000:async=1:first_pts=0 -ac 1 -f f32le"
    )
    return np.flatnonzero(np.abs(np.frombuffer(content, np.float32)) > 0.05) / 8000
