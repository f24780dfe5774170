"""Colour conversion, the live clock, URL redaction and V4L2 format selection."""

from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_derain.runtime.media import v4l2
from edge_derain.runtime.media.colour import Colour, rgb_to_yuv420, yuv_to_rgb

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)


@seeded
@given(st.sampled_from([1, 6, 7, 9]), st.booleans(), st.sampled_from([8, 10]), st.integers(0, 99))
def test_yuv_rgb_round_trip_is_accurate_and_unbiased(matrix, is_full_range, bits, seed):
    rng, step = np.random.default_rng(seed), 2 ** (bits - 8)
    dtype = np.uint8 if bits == 8 else np.uint16
    luma = rng.integers(70 * step, 180 * step, (8, 12), dtype)
    planes = [luma, *rng.integers(110 * step, 146 * step, (2, 4, 6), dtype)]
    colour = Colour(matrix, is_full_range=is_full_range)
    for before, after in zip(planes, rgb_to_yuv420(yuv_to_rgb(planes, colour, bits), colour, bits)):
        error = after.astype(int) - before
        assert np.abs(error).max() <= (bits == 8) and abs(error.mean()) < 0.3


@pytest.mark.parametrize(
    ("size", "fps", "selected_format"),
    [
        ((1280, 720), 30, "mjpeg"),
        ((1280, 720), 10, "raw"),
        ((1280, 720), None, "mjpeg"),
        ((640, 480), None, "raw"),
        ((1920, 1080), 5, "mjpeg"),
    ],
)
def test_open_device_selects_best_matching_format(monkeypatch, size, fps, selected_format):
    """The fake device selects its nearest supported mode, as a V4L2 driver does."""
    modes = {
        "raw": {(640, 480): [30], (1280, 720): [10]},
        "mjpeg": {(640, 480): [30], (1280, 720): [30], (1920, 1080): [30]},
    }

    def open_input(path, demuxer, *_, video_size, framerate="1000", input_format="raw"):
        if input_format not in modes:
            raise av.FFmpegError(22, "Invalid argument")
        requested_width = int(video_size.split("x")[0])
        width, height = actual_size = min(
            modes[input_format], key=lambda mode: abs(mode[0] - requested_width)
        )
        rate = min(modes[input_format][actual_size], key=lambda rate: abs(rate - int(framerate)))
        context = SimpleNamespace(width=width, height=height)
        stream = SimpleNamespace(codec_context=context, average_rate=Fraction(rate))
        streams = SimpleNamespace(video=[stream])
        return SimpleNamespace(streams=streams, close=lambda: None, selected_format=input_format)

    monkeypatch.setattr(v4l2, "open_input", open_input)
    assert (
        v4l2.open_device("/dev/video0", size, fps and Fraction(fps)).selected_format
        == selected_format
    )
