"""Helpers for tests of `run`: a fake derainer, test frames, and the runner as a subprocess."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import skimage.data
from lib.rtsp_server import TIMEOUT_SECONDS
from lib.rtsp_server import wait_until as wait_until

from edge_derain.runtime.media.video_reader import read_video

CLEAN_SCENE = skimage.data.coffee() // 2 + 30
# Root ignores permissions unless it drops these capabilities.
UNPRIVILEGED_PREFIX = (
    []
    if os.geteuid()
    else ["setpriv", "--bounding-set", "-dac_override,-dac_read_search", "--inh-caps", "-all"]
)


class FakeDerainer:
    """A fake `Derainer` with bit-exact, known output.

    Like the video model, its stream has a delay of one frame.
    """

    image_model = SimpleNamespace(model=SimpleNamespace(kind="image"))

    def __init__(self, transform):
        self._transform, self._pending, self.timestamps, self.network_runs = transform, [], [], 0

    def __call__(self, frame, always_on=False):
        self.network_runs += 1
        image = self._transform(frame)
        return SimpleNamespace(
            image=image, sigma=frame[..., 0] / np.float32(10), rain=0.5, is_pass_through=False
        )

    def open_stream(self, always_on=False):
        return self

    def push(self, frame, seconds=None, payload=None):
        self.timestamps.append(seconds)
        result = self(frame)
        result.payload, result.is_pass_through = payload, False
        ready, self._pending = self._pending, [result]
        return ready

    def push_planar(self, image, seconds=None, payload=None):
        return self.push(image.to_rgb(), seconds, payload)

    def flush(self):
        ready, self._pending = self._pending, []
        return ready


def make_offset_derainer(rgb_offset):
    return FakeDerainer(
        lambda frame: np.clip(frame + np.array(rgb_offset), 0, 255).astype(np.uint8)
    )


def start_runner(bundle, *arguments, **options):
    """`run.pyz run`, with pipes for its three streams."""
    command = [sys.executable, bundle / "run.pyz", "run", *arguments, "--threads", 1]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(list(map(str, command)), **{**pipes, **options})


def wait_for_process(process, input_bytes=None):
    """Return the exit status, standard output as bytes, and standard error as text."""
    try:
        out, err = process.communicate(input_bytes, TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert b"Traceback" not in err, err.decode()
    return SimpleNamespace(status=process.returncode, out=out, err=err.decode())


def make_numbered_frames(count, height=48, width=64):
    """Red at the top left, and elsewhere a grey that rises by 4 with each frame."""
    levels = (40 + 4 * np.arange(count)).astype(np.uint8)
    frames = np.tile(levels[:, None, None, None], (1, height, width, 3))
    frames[:, :16, :16] = 200, 30, 30
    return frames


def iter_rainy_scene_frames(count, pan=0):
    """Two tiles of `CLEAN_SCENE` under streaks that last one frame."""
    rng = np.random.default_rng(0)
    for frame_index in range(count):
        frame = CLEAN_SCENE[:128, pan * frame_index :][:, :384].copy()
        for row, column in rng.integers((110, 383), size=(40, 2)):
            frame[row : row + 16, column : column + 2] = 230
        yield frame


def read_frames(path):
    with read_video(path) as video:
        return np.array(list(video))
