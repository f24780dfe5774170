import cv2
import numpy as np
import pytest
import skimage.data
from hypothesis import given, settings, strategies

from edge_derain.runtime.inference.temporal.alignment import Aligner
from edge_derain.runtime.inference.temporal.changes import (
    MISSING,
    ZERO_DIFFERENCE,
    Neighbours,
    compute_frame_differences,
    rgb_to_luma,
)
from edge_derain.runtime.inference.temporal.optical_flow import LumaFrame
from edge_derain.runtime.pipeline.video_pipeline import limit_opencv_threads

SCENE = cv2.resize(rgb_to_luma(skimage.data.astronaut()), (1400, 900))


def align_neighbours(before, current, after):
    return Aligner().align_neighbours(
        LumaFrame(current), (LumaFrame(before), LumaFrame(before)), LumaFrame(after)
    )


def compute_mean_error(first, second):
    return cv2.absdiff(first, second)[16:-16, 16:-16].mean()


@pytest.mark.parametrize(("height", "width"), [(180, 320), (361, 643), (540, 960), (720, 1280)])
def test_aligner_compensates_pan_at_any_size(height, width):
    before, current, after = (
        SCENE[50 + 2 * t :, 50 + 5 * t :][:height, :width].copy() for t in (-1, 0, 1)
    )
    for aligned in align_neighbours(before, current, after):
        assert compute_mean_error(aligned, current) < 0.2 * compute_mean_error(before, current)


@settings(max_examples=12)
@given(strategies.integers(3, 70), strategies.sampled_from([(180, 320), (360, 640)]))
def test_aligner_compensates_sudden_pan_over_repeating_thin_lines(speed, shape):
    wall = np.hstack([skimage.data.brick()] * 2)
    frames = [wall[: shape[0], speed * t :][:, : shape[1]].copy() for t in (0, 0, 0, 0, 1, 2, 3)]
    aligner = Aligner()
    for before, current, after in zip(frames, frames[1:], frames[2:], strict=False):
        history = LumaFrame(before), LumaFrame(before)
        for aligned in aligner.align_neighbours(LumaFrame(current), history, LumaFrame(after)):
            looks_like_rain = cv2.subtract(current, aligned)[:, speed:-speed] > 40
            assert looks_like_rain.mean() < 0.015  # without alignment, over 0.1


def test_aligner_fills_edge_pixels_that_downscaling_drops():
    before, current, after = (SCENE[50 + 2 * t :, 50 + 5 * t :][:361, :641] for t in (-1, 0, 1))
    neighbours = align_neighbours(before, current, after)
    for aligned, source in zip(neighbours, (before, before, after), strict=True):
        assert np.array_equal(aligned[-1], source[-1])
        assert np.array_equal(aligned[:, -1], source[:, -1])


def test_aligner_keeps_history_frames_apart_with_any_thread_count():
    frames = [SCENE[50 + 2 * t :, 50 + 5 * t :][:180, :320] // 2 for t in range(5)]

    def align_clip(thread_count):
        aligner = Aligner()
        with limit_opencv_threads(thread_count):
            return [
                aligner.align_neighbours(
                    LumaFrame(current), (LumaFrame(before), LumaFrame(before + 3)), LumaFrame(after)
                )
                for before, current, after in zip(frames, frames[1:], frames[2:], strict=False)
            ]

    serial = align_clip(1)
    assert np.array_equal(serial, align_clip(2))
    for neighbours, current in zip(serial, frames[1:], strict=False):
        assert compute_mean_error(neighbours.previous_result, current) < 1
        assert np.median(cv2.subtract(neighbours.previous, neighbours.previous_result)) == 3


def test_aligner_ignores_rain_on_textureless_background():
    wall, rng = np.full((180, 320), 90, np.uint8), np.random.default_rng(0)
    current, after = wall.copy(), wall.copy()
    for y, x in rng.integers(0, (160, 310), (150, 2)):
        current[y : y + 15, x : x + 2] = after[y + 3 : y + 18, x + 3 : x + 5] = 160
    assert np.array_equal(align_neighbours(wall, current, after).next_frame, after)


def test_aligner_does_not_follow_rain_that_remains_in_previous_result():
    background = cv2.convertScaleAbs(cv2.GaussianBlur(SCENE[:180, :320], (0, 0), 3), alpha=0.3)
    frames, rng = [background.copy() for _ in range(3)], np.random.default_rng(0)
    for y, x in rng.integers(0, (165, 315), (500, 2)):
        for index, frame in enumerate(frames):
            frame[y + 4 * index : y + 4 * index + 5, x : x + 3] = 170
    aligned = align_neighbours(*frames)
    assert compute_mean_error(aligned.previous, frames[1]) > 0.95 * compute_mean_error(*frames[:2])


@pytest.mark.parametrize("shift", [0.2, 0.4])
def test_aligner_compensates_subpixel_pan(shift):
    before, current, after = (
        cv2.warpAffine(
            SCENE,
            np.array([(1, 0, shift * t - 99), (0, 1, -99)]),
            (640, 480),
            flags=cv2.INTER_LANCZOS4,
        )
        for t in range(3)
    )
    for aligned in align_neighbours(before, current, after):
        assert compute_mean_error(aligned, current) < 0.7 * compute_mean_error(before, current)


def test_aligner_does_not_move_thin_static_foreground():
    frames = [SCENE[50:, 50 + 8 * t :][:360, :640] // 2 for t in range(3)]
    for frame in frames:
        frame[:, 100:600:90] = 250
    for aligned in align_neighbours(*frames):
        assert (aligned[:, 100:600:90] > 220).mean() > 0.95


def test_aligner_drops_neighbours_across_scene_cut():
    first, second = SCENE[:180, :320].copy(), 255 - SCENE[500:680, 600:920]
    assert [n is None for n in align_neighbours(first, second, second)] == [True, True, False]
    assert [n is None for n in align_neighbours(first, first, second)] == [False, False, True]


@settings(max_examples=30)
@given(strategies.integers(1, 700), strategies.integers(1, 1300))
def test_aligner_returns_all_neighbours_with_frame_shape(height, width):
    frames = [SCENE[3 * t :, 3 * t :][:height, :width].copy() for t in range(3)]
    assert [neighbour.shape for neighbour in align_neighbours(*frames)] == [(height, width)] * 3


def test_frame_differences_use_sentinel_for_missing_neighbours():
    current, darker, brighter = (np.full((1, 1), level, np.uint8) for level in (100, 70, 110))
    both = compute_frame_differences(current, Neighbours(darker, current, brighter))
    assert (both.astype(int) - ZERO_DIFFERENCE).ravel().tolist() == [30, 0, -10, -10]
    first = compute_frame_differences(current, Neighbours(next_frame=darker))
    assert first.ravel().tolist() == [MISSING, MISSING, ZERO_DIFFERENCE + 30, MISSING]
