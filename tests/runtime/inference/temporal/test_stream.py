"""Stream state handling, with a fake network that is exact on a static scene."""

import cv2
import numpy as np
import pytest
from hypothesis import given, strategies

from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import FunctionModel
from edge_derain.runtime.inference.tables import NOMINAL_SIGMA
from edge_derain.runtime.inference.temporal.changes import MISSING, ZERO_DIFFERENCE
from edge_derain.runtime.inference.temporal.stream import MAX_RAIN_FRAME_COUNT, Stream
from edge_derain.uncertainty.tabulation import build_nominal_tables


def remove_spikes(inputs):
    changes = inputs["changes"][..., [0, 2]].astype(int)
    min_difference = np.where(changes == MISSING, 255, changes).min(axis=2, keepdims=True)
    rain = np.where(min_difference == 255, 0, min_difference - ZERO_DIFFERENCE).clip(min=0)
    codes = np.zeros((*rain.shape[:2], 2), np.uint8)
    return Derained((inputs["frame"] - rain).astype(np.uint8), codes, None)


def make_frame(index, rainy, size=(20, 48)):
    """Return a level-100 frame with `index` in a corner. Consecutive streaks do not overlap."""
    image = np.full((*size, 3), 100, np.uint8)
    if rainy:
        image[:, (1 + 3 * index) % 8 :: 8] = 120  # a step of one pixel would be camera shake
    image[0, 0] = index
    return image


def run_stream(frames, frame_rate=None, **options):
    stream, results = Stream(FunctionModel(remove_spikes, "video"), **options), []
    for index, image in enumerate(frames):
        results += stream.push(image, frame_rate and index / frame_rate)
        assert len(results) >= index, "at most one frame behind"
    return stream, results + stream.flush()


def is_clean(result):
    return (result.image[1:] == 100).all()


@given(
    strategies.lists(
        strategies.tuples(strategies.booleans(), strategies.integers(0, 3)), max_size=100
    )
)
def test_stream_returns_each_frames_result_across_rain_and_size_changes(frame_specs):
    sizes = [(20, 48), (20, 48), (20, 48), (9, 31)]
    frames = [make_frame(n, rainy, sizes[size]) for n, (rainy, size) in enumerate(frame_specs)]
    # The network changes all channels equally, so blue minus red identifies the source frame.
    for index, image in enumerate(frames):
        image[0, 0] = 100, 100, 100 + index
    results = run_stream(frames)[1]
    assert [result.image[0, 0, 2] - result.image[0, 0, 0] for result in results] == [
        *range(len(frames))
    ]
    for image, result in zip(frames, results, strict=True):
        assert result.image.shape == image.shape and result.codes.shape[:2] == image.shape[:2]
        assert result.rain > 0 or np.array_equal(result.image, image)


def test_stream_derains_first_and_last_frame():
    stream, results = run_stream([make_frame(n, rainy=True) for n in range(6)])
    assert all(map(is_clean, results)) and stream.network_runs == 6
    assert [result.rain for result in results] == pytest.approx([1 / 8] * 6, abs=0.01)


@pytest.mark.parametrize("frame_rate", [5, 10, 15, 25, 30, 60])
def test_stream_detects_rain_onset_within_half_a_second(frame_rate):
    for start in range(frame_rate, 2 * frame_rate):
        _, results = run_stream(
            [make_frame(n, rainy=n >= start) for n in range(3 * frame_rate)], frame_rate
        )
        assert all(map(is_clean, results[start + int(frame_rate / 2) :]))


@pytest.mark.parametrize("frame_rate", [10, 15, 30])
def test_stream_skips_inference_without_rain_unless_always_on(frame_rate):
    frames = [make_frame(n % 2 * 200, rainy=False) for n in range(4 * frame_rate)]
    stream, results = run_stream(frames, frame_rate)
    assert stream.network_runs <= 0.2 * len(frames)
    assert np.array_equal([result.image for result in results], frames)
    assert run_stream(frames, frame_rate, always_on=True)[0].network_runs == len(frames)


def test_stream_resumes_skipping_after_rain_ends():
    stream, results = run_stream([make_frame(n % 200, rainy=n < 100) for n in range(400)], 10)
    assert results[-1].rain == 0 and stream.network_runs < 100 + 30 + 0.2 * 270


@pytest.mark.parametrize("dry_frame_count", [0, 20])
def test_stream_removes_rain_from_duplicate_frames(dry_frame_count):
    frames = [make_frame(n, rainy=n >= dry_frame_count) for n in range(40) for _ in range(2)]
    assert all(map(is_clean, run_stream(frames, 30)[1][2 * dry_frame_count + 20 :]))


def test_stream_is_unaffected_by_mutation_of_frames_and_results():
    stream, buffer, clean = (
        Stream(FunctionModel(remove_spikes, "video"), True),
        make_frame(0, rainy=True),
        [],
    )
    for index in range(8):
        buffer[:] = make_frame(index // 2, rainy=True)
        for result in stream.push(buffer):
            clean.append(is_clean(result))
            result.image[:] = 0
    assert all(clean[2:])


def test_stream_duplicate_detection_tolerates_exposure_jump():
    frames = np.full((12, 100, 100, 3), 100, np.uint8)
    frames[:4] = 94
    for index, image in enumerate(frames):
        image[10:14, 5 + 7 * index] += 35
    assert all(map(is_clean, run_stream(frames, always_on=True)[1][5:]))


def test_stream_runs_inference_on_frames_with_equal_timestamps():
    stream = Stream(FunctionModel(remove_spikes, "video"))
    for index in range(10):
        stream.push(make_frame(index * 20, rainy=False), seconds=0)
    assert stream.network_runs == 9


def test_stream_history_is_clamped_to_minimum_of_recent_frames():
    def clamp_to_previous_result(inputs):
        result_difference = inputs["changes"][..., :1].astype(int)
        rain = (result_difference - ZERO_DIFFERENCE).clip(min=0)
        codes = np.zeros((*rain.shape[:2], 2), np.uint8)
        return Derained((inputs["frame"] - rain).astype(np.uint8), codes, None)

    frames = [make_frame(n, rainy=True) for n in range(12)]
    frames[3][10:14, 10:14] = 0
    results = Stream(FunctionModel(clamp_to_previous_result, "video"), always_on=True).run_clip(
        frames
    )
    assert not is_clean(results[4]) and all(map(is_clean, results[4 + MAX_RAIN_FRAME_COUNT :]))


def make_spike_model(scale_code):
    """Return a model that removes spikes, with `scale_code` wherever it changes the frame."""

    def run_network(inputs):
        result = remove_spikes(inputs)
        result.codes[(result.image != inputs["frame"]).any(axis=2), 0] = scale_code
        result.tables = build_nominal_tables()
        return result

    return FunctionModel(run_network, "video")


def get_scale_code(sigma):
    return np.searchsorted(NOMINAL_SIGMA, sigma)


@pytest.mark.parametrize(("sigma", "is_preserved"), [(45, True), (3, False)])
def test_stream_preserves_unexplained_region_only_if_sigma_is_high(sigma, is_preserved):
    frames = [make_frame(n, rainy=True, size=(80, 240)) for n in range(5)]
    frames[2][30:46, 20:52] = 200
    # At this size, the aligner would take these evenly spaced streaks for a fence in a pan.
    stream = Stream(make_spike_model(get_scale_code(sigma)), always_on=True, align=False)
    result = stream.run_clip(frames)[2]
    assert (result.image[1:, 120:] == 100).all()
    assert (result.image[30:46, 20:52] == 200).all() == is_preserved
    # Sigma grows by the 100 levels that the network would have removed.
    assert (result.sigma[32:44, 22:50].mean() > 60) == is_preserved


@pytest.mark.parametrize(("max_sigma", "is_derained"), [(12, True), (4, False)])
def test_stream_leaves_pixels_above_max_sigma_unchanged(max_sigma, is_derained):
    frames = [make_frame(n, rainy=True) for n in range(5)]
    stream = Stream(make_spike_model(get_scale_code(6)), max_sigma=max_sigma)
    for frame, result in zip(frames, stream.run_clip(frames), strict=True):
        assert is_clean(result) if is_derained else np.array_equal(result.image, frame)
        assert (result.sigma.max() > 20) != is_derained


def test_stream_does_not_detect_rain_in_changes_with_high_sigma():
    frames = [make_frame(n, rainy=True) for n in range(6)]
    results = Stream(make_spike_model(get_scale_code(25))).run_clip(frames)
    assert np.array_equal([result.image for result in results], frames)


@pytest.mark.parametrize(("scene_change", "is_detected"), [(0, True), (8, False)])
def test_stream_needs_more_evidence_while_the_scene_moves(scene_change, is_detected):
    frames = np.full((8, 96, 192, 3), 100, np.uint8)
    frames[1::2, 72:] += scene_change
    for index, frame in enumerate(frames[2:]):
        frame[4:72:8, 3 * index :: 32] = 140  # 0.4% of each region
    results = run_stream(frames, frame_rate=2, align=False)[1]
    assert any(result.rain > 0 for result in results) == is_detected


@pytest.mark.parametrize("degrees", range(0, 180, 15))
def test_stream_detects_rain_at_any_angle(degrees):
    rng, frames = np.random.default_rng(degrees), np.full((5, 120, 180, 3), 100, np.uint8)
    streak = np.rint(14 * np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]))
    for frame in frames:
        for start in rng.integers((180, 120), size=(40, 2)):
            cv2.line(frame, start, start + streak.astype(int), (140, 140, 140))
    assert all(result.rain > 0 for result in run_stream(frames)[1])


@pytest.mark.parametrize("kind", ["image", "video"])
def test_stream_returns_payload_and_pixel_format_of_each_frame(kind):
    def copy_frame(inputs):
        frame = inputs["frame"]
        return Derained(frame.copy(), np.zeros_like(frame[..., :2]), None)

    rng = np.random.default_rng(0)
    shapes = [(32, 48, 3), (32, 48), (32, 48, 1), (16, 24, 3), (16, 24, 3)]
    frames = [rng.integers(256, size=shape, dtype=np.uint8) for shape in shapes]
    frames.append(frames[-1].copy())  # a duplicate
    stream = Stream(FunctionModel(copy_frame, kind), bgr=True)
    results = [result for frame in frames for result in stream.push(frame, payload=frame)]
    for frame, result in zip(frames, results + stream.flush(), strict=True):
        assert result.payload is frame
        np.testing.assert_array_equal(result.image, frame)
