"""The encoder's chroma siting, and its error when memory runs out."""

import subprocess
import sys
from contextlib import closing

import pytest
from helpers.ffmpeg import MediaInfo, run_ffmpeg

from edge_derain.runtime.media.containers import Encoding
from edge_derain.runtime.media.recorder import Recorder
from edge_derain.runtime.media.source import AuxiliaryStreams
from edge_derain.runtime.media.video_reader import read_video

ENCODE_8K_WITH_LITTLE_MEMORY = """
import os, resource, av, numpy
from edge_derain.runtime.media.containers import Encoding
from edge_derain.runtime.media.encoder import VideoEncoder
from edge_derain.runtime.media.source import Frame, VideoFormat
frame = Frame(numpy.zeros((4320, 7680, 3), numpy.uint8), 0, VideoFormat())
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 100_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
VideoEncoder(av.open(os.devnull, "w", "matroska"), frame, Encoding(), is_live=False)
"""


@pytest.mark.parametrize("location", ["left", "center", "topleft"])
def test_chroma_location_is_preserved(tmp_path, location):
    source = run_ffmpeg(
        f"-f lavfi -i testsrc2=s=64x48:d=0.1 -chroma_sample_location {location} {tmp_path}/in.mp4"
    )
    recorder = Recorder(tmp_path / "out.mp4", AuxiliaryStreams(), Encoding())
    with read_video(source) as video, closing(recorder):
        recorder.write(next(video.iter_frames()))
        recorder.finish(0)
    assert MediaInfo(recorder.paths[0]).video["chroma_location"] == location


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_encoder_names_a_lack_of_memory():
    command = [sys.executable, "-c", ENCODE_8K_WITH_LITTLE_MEMORY]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert "DerainError: Out of memory in libx264, for frames of 7680x4320" in stderr
