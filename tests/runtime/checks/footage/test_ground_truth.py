import cv2
import numpy as np
import pytest
from helpers.runner import CLEAN_SCENE, iter_rainy_scene_frames
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_derain.runtime.checks.footage.ground_truth import (
    GROUND_TRUTH_INDICES,
    estimate_ground_truth,
)
from edge_derain.runtime.checks.footage.window_filter import WindowFilter
from edge_derain.runtime.checks.footage.windows import (
    WINDOW_LENGTH,
    estimate_camera_shift,
    iter_windows,
)


def make_noisy_window(seed, noise, streak_count, scene=CLEAN_SCENE[:96, :128]):
    """Return a window of rain-free frames with sensor noise, and the same frames with streaks."""
    rng = np.random.default_rng(seed)
    clean = (
        (scene + rng.normal(0, noise, (WINDOW_LENGTH, *scene.shape[:2], 1))).round().clip(0, 200)
    )
    rain = np.zeros(clean.shape[:3])
    for layer in rain:
        for row, column in rng.integers(-10, scene.shape[:2], (streak_count, 2)):
            layer[max(row, 0) : row + 20, column : column + 2] = 40
    return clean.astype(np.uint8), (clean + rain[..., None]).astype(np.uint8)


def get_filter_error(frames):
    window_filter = WindowFilter("site.mp4")
    for window in iter_windows((frame, 0.0) for frame in frames):
        window_filter.estimate_if_usable(window)
    return window_filter.get_error_message(1)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.floats(0, 4))
def test_ground_truth_removes_streaks_and_keeps_sensor_noise(seed, noise):
    clean, rainy = make_noisy_window(seed, noise, streak_count=10)
    for index, ground_truth in zip(
        GROUND_TRUTH_INDICES, estimate_ground_truth([*rainy]), strict=True
    ):
        streaks = (rainy[index] != clean[index]).any(axis=2)
        error = cv2.absdiff(ground_truth.clean, clean[index])
        far_from_streaks = cv2.dilate(streaks.view(np.uint8), np.ones((9, 9), np.uint8)) == 0
        assert np.mean(error[far_from_streaks] > 0) < 0.05
        assert error[streaks].mean() < 1.5 + noise
        assert (ground_truth.clean <= ground_truth.rainy).all()


def test_ground_truth_removes_rain_present_in_half_of_frames():
    clean, _ = make_noisy_window(0, 0, 0)
    columns = np.random.default_rng(0).random((WINDOW_LENGTH, 1, 128, 1)) < 0.55
    rainy = clean + np.uint8(12) * columns
    assert np.abs(np.median(rainy, axis=0) - clean[0]).mean() > 6
    assert (
        np.mean(
            [
                cv2.absdiff(ground_truth.clean, clean[0])
                for ground_truth in estimate_ground_truth([*rainy])
            ]
        )
        < 2
    )


def test_ground_truth_preserves_edges_under_subpixel_jitter():
    scene = np.random.default_rng(0).integers(0, 2, (12, 16)).astype(float)
    scene = cv2.GaussianBlur(scene.repeat(8, 0).repeat(8, 1) * 160 + 40, (0, 0), 1)
    frames = []
    for shift in [0] * 7 + [0.3] + [0] * 7:
        transform = np.c_[np.eye(2), (shift, 0)]
        moved = cv2.warpAffine(scene, transform, (128, 96), borderMode=cv2.BORDER_REPLICATE)
        frames.append(np.dstack([moved.round().astype(np.uint8)] * 3))
    assert cv2.absdiff(frames[7], frames[6]).max() > 15
    assert (
        max(
            cv2.absdiff(ground_truth.clean, ground_truth.rainy).max()
            for ground_truth in estimate_ground_truth(frames)
        )
        <= 6
    )


@pytest.mark.parametrize(("level", "width", "speed"), [(0, 8, 10), (255, 24, 10), (255, 9, 2)])
def test_ground_truth_masks_moving_objects(level, width, speed):
    frames = [*iter_rainy_scene_frames(WINDOW_LENGTH)]
    for index, frame in enumerate(frames):
        frame[60:90, 200 + speed * index :][:, :width] = level
    for index, ground_truth in zip(
        GROUND_TRUTH_INDICES, estimate_ground_truth(frames), strict=True
    ):
        assert ground_truth.moving[60:90, 200 + speed * index :][:, :width].all()
        assert not ground_truth.moving[:, :180].any()


def test_windows_drop_duplicate_frames_and_have_one_size():
    frames = [*iter_rainy_scene_frames(WINDOW_LENGTH)]
    footage = [frames[0][:64], *(frame for frame in frames for _ in range(3))]
    (window,) = ([*w.frames] for w in iter_windows((frame, 0.0) for frame in footage))
    np.testing.assert_array_equal(window, frames)


def test_camera_shift_measures_pan_and_ignores_rain():
    assert 10 < estimate_camera_shift([*iter_rainy_scene_frames(WINDOW_LENGTH, pan=1)]) < 15
    _, (layer, *_) = make_noisy_window(0, 0, 40, np.full((96, 128, 3), 60))
    assert (
        estimate_camera_shift([np.roll(layer, 25 * n, axis=0) for n in range(WINDOW_LENGTH)]) == 0
    )


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        (make_noisy_window(0, 3, 4)[1], None),
        (make_noisy_window(0, 3, 0)[1], "too little rain"),
        (make_noisy_window(0, 12, 0)[1], "too little rain"),
        ([*iter_rainy_scene_frames(WINDOW_LENGTH, pan=1)], "The camera moves"),
        ([CLEAN_SCENE[:96, :128] // (1 + n % 3 // 2) for n in range(30)], "too much movement"),
        ([CLEAN_SCENE] * 30, "fewer than 15 distinct frames"),
        (make_noisy_window(0, 3, 0, CLEAN_SCENE[:1, :3])[1].repeat(2, 0), "site.mp4"),
    ],
)
def test_window_filter_reports_why_footage_is_unusable(frames, reason):
    error_message = get_filter_error(frames)
    assert error_message is None if reason is None else reason in error_message
