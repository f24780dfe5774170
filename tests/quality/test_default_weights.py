"""Quality requirements for the default image models, measured on their INT8 artifacts."""

from itertools import product

import numpy as np
import pytest
import skimage.data
from lib.contrast_metrics import score_bars, score_street

from edge_derain import Derainer
from edge_derain.data.synthetic.rain_presets import DISTANT, DRIZZLE
from edge_derain.data.synthetic.streaks import Canvas, Wind


@pytest.fixture(params=["umffnet-t", "balanced", "realtime"])
def derain_frame(request, export_bundle):
    derain = Derainer(export_bundle("x86", request.param), threads=1)
    return lambda frame: derain(frame, always_on=True).image


def test_image_model_preserves_contrast_of_thin_bars(derain_frame):
    assert min(score_bars(derain_frame).values()) >= 0.9


def test_image_model_preserves_half_contrast_of_lane_dashes_and_pedestrians(derain_frame):
    assert min(score_street(derain_frame).values()) > 0.5


def test_image_model_removes_faint_rain_confined_to_corner(derain_frame):
    corner, in_frame, in_crop = np.s_[-96:, :128], [], []
    scenes = skimage.data.coffee(), skimage.data.chelsea(), skimage.data.astronaut()[:400]
    for scene, layer in product(scenes, (DISTANT, DRIZZLE)):
        opacity = layer.render(Canvas(96, 128), Wind(0.1, 0.02), 1, np.random.default_rng(0))
        rainy, clean = scene.copy(), scene[corner].astype(float)
        rainy[corner] = np.rint(clean + opacity[..., None].clip(max=1) * (255 - clean))
        in_frame.append(compute_removed_fraction(rainy[corner], derain_frame(rainy)[corner], clean))
        in_crop.append(
            compute_removed_fraction(rainy[corner], derain_frame(rainy[corner].copy()), clean)
        )
    assert np.mean(in_frame) > max(0.8 * np.mean(in_crop), 0.45)


@pytest.mark.parametrize("model", ["umffnet-t", "balanced", "realtime"])
def test_image_model_passes_dry_photograph_through_unless_always_on(export_bundle, model):
    derain, dry = Derainer(export_bundle("x86", model), threads=1), skimage.data.coffee()[:240]
    passed, forced = derain(dry), derain(dry, always_on=True)
    assert np.array_equal(passed.image, dry) and passed.rain == 0
    assert not np.array_equal(forced.image, dry)
    opacity = DRIZZLE.render(Canvas(*dry.shape[:2]), Wind(0.1, 0.02), 1, np.random.default_rng(0))
    rainy = np.rint(dry + opacity[..., None].clip(max=1) * (255 - dry)).astype(np.uint8)
    assert derain(rainy).rain > 0
    assert np.array_equal(derain(rainy).image, derain(rainy, always_on=True).image)


def compute_removed_fraction(rainy, result, clean):
    streaks = rainy - clean > 8
    return 1 - np.abs(result - clean)[streaks].sum() / (rainy - clean)[streaks].sum()
