"""`edge_derain.read_video`, and the absence of global side effects."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from helpers.ffmpeg import decode_frames, run_ffmpeg

import edge_derain

PROGRAM = """
import logging, os, sys, warnings
import av, cv2
from PIL import Image, PngImagePlugin

def get_settings():
    logger = logging.getLogger("libav")
    return (
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, cv2.getNumThreads(),
        av.logging.get_level(), av.logging.get_skip_repeated(), logger.propagate,
        logger.handlers[:], logging.root.handlers[:], dict(os.environ),
    )

av.logging.set_level(av.logging.WARNING)
before = get_settings()
import edge_derain
edge_derain.check, edge_derain.Derainer
for path in sys.argv[1:]:
    with edge_derain.read_video(path) as video:
        assert len(list(video)) == 2
assert get_settings() == before, (get_settings(), before)
"""


@pytest.fixture
def video_path(tmp_path):
    return run_ffmpeg(
        f"-f lavfi -i testsrc2=s=64x48:r=5:d=0.4 -movflags faststart {tmp_path}/a.mp4"
    )


def test_read_video_applies_rotation(video_path):
    content = bytearray(video_path.read_bytes())
    struct.pack_into(">2i4x2i", content, content.index(b"tkhd") + 44, 0, 1 << 16, -1 << 16, 0)
    video_path.write_bytes(content)
    with edge_derain.read_video(str(video_path)) as video:
        frames = np.array(list(video))
    assert video.fps == 5 and frames.dtype == np.uint8 and frames.shape == (2, 64, 48, 3)
    assert np.abs(frames - decode_frames(video_path)).mean() < 1


def test_read_video_raises_after_frames_of_truncated_file(video_path):
    video_path.write_bytes(video_path.read_bytes()[:-20])
    frames = []
    with pytest.raises(edge_derain.DerainError, match="truncated"):  # noqa: SIM117
        with edge_derain.read_video(video_path) as video:
            frames.extend(video)
    assert frames


def test_public_api_leaves_global_settings_unchanged(video_path, tmp_path):
    run_ffmpeg(f"-i {video_path} {tmp_path}/%d.png")
    subprocess.run([sys.executable, "-c", PROGRAM, video_path, tmp_path], cwd=tmp_path, check=True)
