import math

import cv2
import numpy as np
import pytest
from numpy.typing import NDArray

from edge_derain.data.synthetic import rain, rain_presets
from edge_derain.data.synthetic.rain import synthesize_pair
from edge_derain.data.synthetic.simulated_camera import SimulatedCamera
from edge_derain.data.synthetic.streaks import Canvas, SmearedNoise, StreakLayer, Wind

Image = NDArray[np.uint8]
GREY = np.full((96, 96, 3), 90, np.uint8)


def make_noise_image(height: int, width: int) -> Image:
    return np.random.default_rng(0).integers(40, 140, (height, width, 3), np.uint8)


@pytest.fixture(scope="module")
def pairs() -> list[tuple[Image, Image]]:
    rng = np.random.default_rng(0)
    return [synthesize_pair(GREY, rng) for _ in range(400)]


@pytest.fixture(scope="module")
def residuals(pairs: list[tuple[Image, Image]]) -> list[NDArray[np.float64]]:
    """The intensity levels that rain adds, for each pair that has rain."""
    differences = (rainy.astype(float) - clean for rainy, clean in pairs)
    return [difference.mean(axis=2) for difference in differences if difference.any()]


@pytest.mark.parametrize("size", [(16, 16), (16, 131), (97, 17)])
def test_synthesize_pair_accepts_any_size_and_does_not_modify_input(size: tuple[int, int]) -> None:
    photo, rng = make_noise_image(*size), np.random.default_rng(0)
    for _ in range(100):
        rainy, clean = synthesize_pair(photo, rng)
        assert rainy.shape == clean.shape == photo.shape
        assert rainy.dtype == clean.dtype == np.uint8
        assert not np.shares_memory(clean, photo)
        assert not np.shares_memory(clean, rainy)
    assert np.array_equal(photo, make_noise_image(*size))


def test_synthesize_pair_is_deterministic_given_seed() -> None:
    def synthesize_pairs(seed: int) -> Image:
        rng = np.random.default_rng(seed)
        return np.array([synthesize_pair(GREY, rng) for _ in range(20)])

    assert np.array_equal(synthesize_pairs(1), synthesize_pairs(1))
    assert not np.array_equal(synthesize_pairs(1), synthesize_pairs(2))


def test_synthesize_pair_is_rain_free_about_one_time_in_twelve(
    pairs: list[tuple[Image, Image]],
) -> None:
    assert 0.05 < np.mean([np.array_equal(*pair) for pair in pairs]) < 0.12


def test_synthesize_pair_rain_intensity_is_visible_and_bounded(
    residuals: list[NDArray[np.float64]],
) -> None:
    assert np.mean([residual.max() > 20 for residual in residuals]) > 0.9
    assert np.mean([0 < residual.mean() < 25 for residual in residuals]) > 0.95


def test_synthesize_pair_rain_is_mostly_vertical(
    residuals: list[NDArray[np.float64]],
) -> None:
    upright = [np.diff(r, axis=0).std() < np.diff(r, axis=1).std() for r in residuals]
    assert np.mean(upright) > 0.9  # splashes are horizontal


def test_synthesize_pair_frames_are_equal_without_streak_layers(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setattr(rain_presets, "IMAGE_PRESETS", {rain.RainPreset(layers=()): 1.0})
    photo, rng = make_noise_image(40, 40), np.random.default_rng(0)
    for _ in range(60):
        rainy, clean = synthesize_pair(photo, rng)
        assert np.array_equal(rainy, clean)
        assert not np.array_equal(clean, photo)


def test_record_change_compression_affects_only_blocks_near_streak() -> None:
    streak = np.zeros((64, 64, 3), np.int16)
    streak[3:14, 5] = 180
    recorded = SimulatedCamera(jpeg_quality=50).record_change(streak)
    assert not np.array_equal(recorded, streak)
    assert recorded[3:14, 5].mean() == pytest.approx(180, rel=0.1)
    assert not recorded[24:].any()
    assert not recorded[:, 24:].any()


@pytest.mark.parametrize(
    "layer", [rain_presets.MIDDLE, rain_presets.SMEARED], ids=["drops", "smeared"]
)
@pytest.mark.parametrize("degrees", [-40, 0, 20])
def test_layer_streaks_follow_wind_angle(layer: StreakLayer | SmearedNoise, degrees: int) -> None:
    wind = Wind(math.radians(degrees), spread=0.0)
    opacity = layer.render(Canvas(320, 320), wind, 1.0, np.random.default_rng(0))
    # Finite differences give a biased direction for thin lines, so blur first.
    smooth = cv2.GaussianBlur(opacity, (0, 0), 2.0).astype(float)
    down, right = np.gradient(smooth[8:-8, 8:-8])
    angle = math.atan2(-2 * np.sum(down * right), np.sum(right**2 - down**2)) / 2
    assert math.degrees(angle) == pytest.approx(degrees, abs=3)


def test_layer_density_is_uniform_up_to_borders() -> None:
    rng = np.random.default_rng(0)
    layers = [
        rain_presets.DISTANT.render(Canvas(48, 48), Wind(0.4, 0.02), 1.0, rng) for _ in range(200)
    ]
    mean = np.mean(layers, axis=0)
    for border in (mean[0], mean[-1], mean[:, 0], mean[:, -1]):
        assert border.mean() == pytest.approx(mean.mean(), rel=0.15)


def test_layer_columns_are_correlated_between_frames_only_for_drips() -> None:
    def compute_correlation(layer: StreakLayer) -> float:
        rng, wind = np.random.default_rng(0), Wind(0.0, 0.0)
        clips = (layer.render(Canvas(128, 256, 2), wind, 1.0, rng) for _ in range(10))
        return np.mean([np.corrcoef(clip.reshape(2, 128, 256).sum(1))[0, 1] for clip in clips])

    assert (
        compute_correlation(rain_presets.DRIPS)
        > 0.7
        > 0.2
        > compute_correlation(rain_presets.MIDDLE)
    )
