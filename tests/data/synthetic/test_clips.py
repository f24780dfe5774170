import numpy as np
import pytest
import skimage.data

from edge_derain.data.synthetic import moving_objects, rain
from edge_derain.data.synthetic.clips import synthesize_clip
from edge_derain.data.synthetic.rain_presets import RIPPLES
from edge_derain.data.synthetic.streaks import Canvas, Wind

PHOTO = skimage.data.coffee()[100:164, 200:280].copy()


@pytest.mark.parametrize("size", [(16, 16), (17, 80)])
@pytest.mark.parametrize("frame_count", [1, 5])
def test_synthesize_clip_accepts_any_size_and_does_not_modify_input(size, frame_count):
    photo, rng = PHOTO[: size[0], : size[1]].copy(), np.random.default_rng(0)
    for _ in range(40):
        rainy, clean = synthesize_clip(photo, rng, frame_count)
        assert rainy.shape == clean.shape == (frame_count, *size, 3)
        assert rainy.dtype == clean.dtype == np.uint8
    assert np.array_equal(photo, PHOTO[: size[0], : size[1]])


def test_synthesize_clip_is_deterministic_given_seed():
    first, repeated, other = (
        synthesize_clip(PHOTO, np.random.default_rng(s), 4) for s in (1, 1, 2)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_synthesize_clip_rain_is_uncorrelated_between_frames():
    rng = np.random.default_rng(0)
    layers = (np.subtract(*synthesize_clip(PHOTO, rng, 2), dtype=float) for _ in range(60))
    correlations = [
        np.corrcoef(r.reshape(2, -1))[0, 1] for r in layers if r.std(axis=(1, 2, 3)).all()
    ]
    assert len(correlations) > 40 and abs(np.median(correlations)) < 0.1


def test_ripples_persist_for_several_frames():
    canvas, rng = Canvas(64, 64, frame_count=8), np.random.default_rng(0)
    layers = [RIPPLES.render(canvas, Wind(0, 0), 1, rng).reshape(8, -1) for _ in range(10)]
    correlations = np.mean([np.corrcoef(layer)[0] for layer in layers], axis=0)
    assert correlations[1] > 0.4 and correlations[4] < correlations[1] - 0.1


def test_synthesize_clip_includes_scene_motion_in_clean_clip(monkeypatch):
    monkeypatch.setattr(rain, "DRY_PROBABILITY", 1)
    monkeypatch.setattr(moving_objects, "PEDESTRIAN_PROBABILITY", 1)
    rng = np.random.default_rng(0)
    pairs = [synthesize_clip(PHOTO, rng, 4) for _ in range(30)]
    assert all(np.array_equal(rainy, clean) for rainy, clean in pairs)
    assert np.mean([np.ptp(clean, axis=0).max() > 30 for _, clean in pairs]) > 0.7
