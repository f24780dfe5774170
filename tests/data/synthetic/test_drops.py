import cv2
import numpy as np
import pytest

from edge_derain.data.synthetic import drops
from edge_derain.data.synthetic.distributions import Uniform
from edge_derain.data.synthetic.drops import GlassPane, add_drops
from edge_derain.data.synthetic.rain import synthesize_pair
from edge_derain.data.synthetic.rain_types import (
    BOTH,
    DROPS,
    STREAKS,
    add_rain_of_type,
    add_synthetic_rain,
)


def make_texture(height, width):
    return np.random.default_rng(0).integers(60, 160, (height, width, 3), np.uint8)


def patch_panes(monkeypatch, radius, defocus, coverage):
    glass = GlassPane(*(Uniform(value, value) for value in (radius, defocus, coverage)))
    monkeypatch.setattr(drops, "PANES", {glass: 1.0})


@pytest.mark.parametrize("size", [(1, 1), (16, 131), (97, 17)])
def test_add_drops_accepts_any_size_and_is_deterministic(size):
    scene = make_texture(*size)
    for seed in range(40):
        wet, repeated = (add_drops(scene, np.random.default_rng(seed)) for _ in range(2))
        assert (wet.shape, wet.dtype) == (scene.shape, np.uint8)
        assert np.array_equal(wet, repeated)
    assert np.array_equal(scene, make_texture(*size))


def test_add_drops_changes_only_covered_fraction(monkeypatch):
    patch_panes(monkeypatch, radius=8, defocus=0.01, coverage=0.1)
    scene = make_texture(512, 512)
    changed = (add_drops(scene, np.random.default_rng(0)) != scene).any(axis=2)
    assert 0.08 < changed.mean() < 0.17


@pytest.mark.parametrize(("defocus", "minimum", "maximum"), [(0.01, 0, 0.1), (2.0, 0.4, 0.9)])
def test_add_drops_is_opaque_in_focus_and_translucent_when_defocused(
    monkeypatch, defocus, minimum, maximum
):
    patch_panes(monkeypatch, radius=12, defocus=defocus, coverage=0)
    stripes = np.tile(np.uint8([80, 140])[:, None], (256, 128, 3))
    wet = add_drops(stripes, np.random.default_rng(0)).astype(float)
    transmitted = (wet[:, 1::2] ** 2 - wet[:, ::2] ** 2) / (140**2 - 80**2)
    assert minimum <= np.abs(transmitted).min() < maximum


def test_add_drops_inverts_scene(monkeypatch):
    patch_panes(monkeypatch, radius=20, defocus=0.01, coverage=0)
    scene = np.zeros((400, 400, 3), np.uint8)
    scene[:, :200, 0] = scene[:, 200:, 2] = 200  # red on the left, blue on the right
    wet = add_drops(scene, np.random.default_rng(0))
    left, top, width, height = cv2.boundingRect((wet != scene).any(axis=2).astype(np.uint8))
    drop = wet[top : top + height, left : left + width].astype(int)
    red, green, blue = drop[height // 4].T
    assert blue[width // 3] > red[width // 3] and red[-width // 3] > blue[-width // 3]
    assert drop[3 * height // 4, width // 2, 1] > green[width // 2] + 50  # only the sky has green


def test_rain_type_streaks_has_no_drops_and_both_mixes_all_types():
    scene = make_texture(48, 48)
    pairs = add_synthetic_rain(scene, STREAKS, np.random.default_rng(0))
    assert np.array_equal(pairs, synthesize_pair(scene, np.random.default_rng(0)))

    def classify_frame(seed):
        frame = add_synthetic_rain(scene, BOTH, np.random.default_rng(seed))
        if np.array_equal(*frame):
            return "dry"
        for rain_type in STREAKS, DROPS, BOTH:
            rng = np.random.default_rng(seed)
            rng.random()  # consume the sample that selects the type
            if np.array_equal(frame, add_rain_of_type(scene, rain_type, rng)):
                return rain_type
        return None

    assert set(map(classify_frame, range(60))) == {"dry", STREAKS, DROPS, BOTH}
