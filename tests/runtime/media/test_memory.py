"""Lost connections release their codecs without Python's automatic garbage collection."""

import gc
from contextlib import closing

import av
import pytest
from helpers.http_camera import run_http_camera
from helpers.runner import wait_until

from edge_derain.runtime.media.camera import Camera
from edge_derain.runtime.media.memory import _HAS_REFERENCE_CYCLES


@pytest.fixture(autouse=True)
def _disable_garbage_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def count_video_streams():
    return sum(type(item) is av.video.stream.VideoStream for item in gc.get_objects())


def send_four_frames(handler):
    handler.send_mjpeg(["grey"] * 4, 0.02)


@pytest.mark.skipif(not _HAS_REFERENCE_CYCLES, reason="this PyAV frees codecs on closing")
def test_streams_do_not_accumulate_over_reconnections():
    initial_count = count_video_streams()
    with run_http_camera(send_four_frames) as server, closing(Camera(server.url)) as camera:
        camera.peek_first_frame()
        wait_until(lambda: camera.reconnection_count >= 5)
        assert count_video_streams() - initial_count <= 2
