"""The decoder's first frame, its crop, and formats whose streams appear while they are probed."""

import struct

import numpy as np
import pytest
from helpers.ffmpeg import decode_frames, run_ffmpeg
from helpers.runner import read_frames

PATTERN = "-f lavfi -i testsrc2=s=96x64:r=10:d=3"


@pytest.mark.parametrize(
    ("encoder", "suffix"),
    [
        ("libx265 -x265-params log-level=none:scenecut=0:open-gop=0", "mkv"),
        ("libx265 -x265-params log-level=none:scenecut=0:open-gop=0", "mp4"),
        ("libx264 -sc_threshold 0", "mp4"),
        ("mpeg4", "avi"),
    ],
)
def test_video_cut_between_key_frames_starts_at_the_first_key_frame(tmp_path, encoder, suffix):
    source = run_ffmpeg(f"{PATTERN} -c:v {encoder} -g 20 -bf 0 {tmp_path}/whole.{suffix}")
    cut = run_ffmpeg(f"-i {source} -ss 0.5 -c copy -copyinkf {tmp_path}/cut.{suffix}")
    frames = read_frames(cut)
    assert len(frames) == 10 and np.abs(frames - decode_frames(source)[20:]).mean() < 1


def test_flv_is_read(tmp_path):
    assert len(read_frames(run_ffmpeg(f"{PATTERN} -c:v libx264 {tmp_path}/video.flv"))) == 30


def test_clean_aperture_is_cropped(tmp_path):
    source = run_ffmpeg(f"{PATTERN} -t 0.1 -c:v libx264 {tmp_path}/whole.mp4")
    content = bytearray(source.read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", 40, 1, 32, 1, 4, 1, -2, 1)
    for name in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":
        offset = content.index(name, content.index(b"moov")) - 4
        struct.pack_into(">I", content, offset, struct.unpack_from(">I", content, offset)[0] + 40)
    offset = content.index(b"avcC") - 4
    (tmp_path / "cropped.mp4").write_bytes(content[:offset] + box + content[offset:])
    assert np.array_equal(
        read_frames(tmp_path / "cropped.mp4"), read_frames(source)[:, 14:46, 32:72]
    )
