"""Streams skip the network, and the conversion to RGB, only where there is no rain."""

import cv2
import numpy as np
import pytest
from helpers.runner import CLEAN_SCENE

from edge_derain import Derainer
from edge_derain.runtime.inference.temporal import stream as stream_module
from edge_derain.runtime.inference.temporal.rain_screening import is_rain_free
from edge_derain.runtime.media import yuv
from edge_derain.runtime.media.colour import Colour, rgb_to_yuv420

FRAME_RATE = 25


def render_frame(index, streak_count=0, streak_levels=40, streak_width=1):
    """Return a fixed camera's frame, with sensor noise and a moving white box."""
    rng, frame = np.random.default_rng(index), CLEAN_SCENE[:128, :384].copy()
    frame[90:110, 5 * index % 340 :][:, :40] = 220
    overlay = rng.integers(4, size=frame.shape[:2], dtype=np.uint8)
    for row, column in rng.integers((116, 380), size=(streak_count, 2)):
        overlay[row : row + 12, column : column + streak_width] = streak_levels
    return cv2.add(frame, cv2.merge([overlay] * 3))


def to_planes(frame):
    return yuv.YuvPlanes(rgb_to_yuv420(frame, Colour(1), 8), Colour(1), 8)


def run_planar_stream(derainer, images):
    stream, results = derainer.open_stream(), []
    for index, image in enumerate(images):
        results += stream.push_planar(image, index / FRAME_RATE)
    return stream, results + stream.flush()


@pytest.fixture(scope="module")
def derainer(export_bundle):
    with Derainer(export_bundle("x86", "video"), threads=1) as derainer:
        yield derainer


def test_dry_frames_need_neither_the_network_nor_rgb(derainer, monkeypatch):
    images, conversions = [to_planes(render_frame(index)) for index in range(60)], []
    convert = yuv.yuv_to_rgb
    monkeypatch.setattr(yuv, "yuv_to_rgb", lambda *args: conversions.append(1) or convert(*args))
    stream, results = run_planar_stream(derainer, images)
    assert all(result.is_pass_through for result in results)
    assert stream.network_runs == 1 and len(conversions) == 2  # the first frame and its neighbour
    assert np.array_equal(results[30].image, images[30].to_rgb())


def test_screening_does_not_delay_rain_detection(derainer, monkeypatch):
    def detect_rain(*streak_options):
        frames = (render_frame(index, *streak_options * (index >= 5)) for index in range(14))
        results = run_planar_stream(derainer, map(to_planes, frames))[1]
        return [result.rain > 0 for result in results]

    sparse, faint, wide = (24, 60, 1), (60, 14, 1), (15, 30, 6)
    screened = [detect_rain(*options) for options in (sparse, faint, wide)]
    monkeypatch.setattr(stream_module, "is_rain_free", lambda *_: False)
    assert screened == [detect_rain(*options) for options in (sparse, faint, wide)]
    assert any(screened[0])


def test_screening_is_inconclusive_for_a_moving_camera():
    texture = np.random.default_rng(0).integers(256, size=(16, 48), dtype=np.uint8)
    scene = cv2.resize(texture, None, fx=8, fy=8, interpolation=cv2.INTER_LINEAR)
    assert not is_rain_free(*(scene[:, shift:][:, :320] for shift in (0, 4, 8)))


def test_screening_tolerates_camera_shake():
    luma = CLEAN_SCENE[:128, :, 1]
    assert is_rain_free(*(luma[:, shift:][:, :384] for shift in (0, 1, 0)))


def test_planar_frames_give_the_same_results_as_their_rgb(derainer):
    images = [to_planes(render_frame(index, streak_count=60)) for index in range(6)]
    results = run_planar_stream(derainer, images)[1]
    expected = derainer.stream([image.to_rgb() for image in images], FRAME_RATE)
    assert results[0].rain > 0
    assert np.array_equal([r.image for r in results], [r.image for r in expected])
