"""Quality requirements for the video model, measured on its INT8 artifact through `stream`."""

import cv2
import numpy as np
import pytest
import skimage.data
from lib.video_metrics import (
    compute_false_motion_reduction,
    compute_psnr_gains,
    compute_rain_removal,
    compute_small_object_retention,
)

from edge_derain import Derainer
from edge_derain.data.synthetic.rain import render_rainy_clip
from edge_derain.data.synthetic.rain_presets import MIDDLE, NEAR, RainPreset

FRAME_COUNT = 10
PHOTOS = {"coffee": skimage.data.coffee, "rocket": skimage.data.rocket}


@pytest.fixture(scope="module")
def derain_frames(export_bundle):
    derain = Derainer(export_bundle("x86", "video"), threads=1)
    return lambda frames, rate=15: np.stack([r.image for r in derain.stream(frames, rate)])


def make_clip(name="coffee", step=(0, 0)):
    photo = cv2.convertScaleAbs(PHOTOS[name](), alpha=0.7)
    corners = (np.multiply(step, frame_index) + 100 for frame_index in range(FRAME_COUNT))
    return np.stack([photo[y : y + 168, x : x + 280] for x, y in corners])


def add_rain(dry, strength=0.5):
    """At `strength` 1, the PSNR is about 22 dB, far below that of the available real footage."""
    rainy, _ = render_rainy_clip(
        dry, RainPreset((MIDDLE, NEAR), edited=True), np.random.default_rng(3)
    )
    return np.rint(strength * rainy + (1 - strength) * dry).astype(np.uint8)


@pytest.mark.parametrize("grey", [False, True])
def test_video_model_removes_rain_and_false_motion_for_fixed_camera(derain_frames, grey):
    rainy = add_rain(make_clip())
    rainy = rainy[..., 1:2].repeat(3, axis=3) if grey else rainy
    result = derain_frames(rainy)
    assert (
        compute_rain_removal(rainy, result) > 0.8
        and compute_false_motion_reduction(rainy, result) > 0.9
    )


@pytest.mark.parametrize("step", [(1, 0), (6, 2), (-9, 0)])
def test_video_model_improves_moving_pixels_for_panning_camera(derain_frames, step):
    dry = make_clip(step=step)
    assert min(compute_psnr_gains(add_rain(dry), derain_frames(add_rain(dry)), dry)) > 4


@pytest.mark.parametrize("speed", [10, 23, 40])
def test_video_model_preserves_mortar_lines_in_fast_pan(derain_frames, speed):
    wall = np.dstack([np.hstack([skimage.data.brick()] * 2)] * 3)
    dry = np.stack([wall[:192, speed * max(t - 2, 0) :][:, :320] for t in range(FRAME_COUNT)])
    darkening = dry.astype(int) - derain_frames(add_rain(dry))
    assert (darkening[1:-1] > 50).mean() < 0.003


@pytest.mark.parametrize("speed", [7, 10, 14])
def test_video_model_preserves_pale_pillars_of_passing_vehicle(derain_frames, speed):
    scene, rows = cv2.resize(skimage.data.coffee() // 2, (640, 240)), np.s_[140:]
    dry = np.stack([scene] * FRAME_COUNT)
    is_pillar = (np.arange(640) + speed * np.arange(FRAME_COUNT)[:, None]) % 24 < 3
    dry[:, rows] = np.where(is_pillar, 200, 70)[:, None, :, None]
    darkening = (dry.astype(int) - derain_frames(add_rain(dry)))[1:-1, rows]
    assert (darkening[dry[1:-1, rows] == 200] > 65).mean() < 0.05


@pytest.mark.parametrize("columns", [np.s_[80:240], np.s_[:]], ids=["central", "full width"])
def test_video_model_preserves_figure_beside_striped_vehicle(derain_frames, columns):
    dry = np.full((FRAME_COUNT, 180, 320, 3), 70, np.uint8)
    is_pillar = (np.arange(320) + 10 * np.arange(FRAME_COUNT)[:, None]) % 24 < 3
    dry[:, 45:135, columns] = np.where(is_pillar, 200, 90)[:, None, columns, None]
    for index, frame in enumerate(dry):
        frame[150:164, 140 + 5 * index :][:, :4] = 190
    result, is_figure = derain_frames(add_rain(dry))[1:-1], dry[1:-1] == 190
    assert (result[is_figure].clip(max=190).mean() - 70) / 120 > 0.9


@pytest.mark.parametrize("name", PHOTOS)
@pytest.mark.parametrize("size", [(3, 8), (4, 12), (8, 24)])
@pytest.mark.parametrize("speed", [0, 1, 5])
def test_video_model_preserves_contrast_of_small_objects(derain_frames, name, size, speed):
    rainy = add_rain(make_clip(name))
    assert (
        compute_small_object_retention(derain_frames, rainy, derain_frames(rainy), size, (speed, 0))
        > 0.95
    )


def test_video_model_preserves_small_objects_among_brighter_streaks(derain_frames):
    rainy = add_rain(make_clip(), strength=1)
    assert (
        compute_small_object_retention(derain_frames, rainy, derain_frames(rainy), (4, 12), (5, 0))
        > 0.7
    )


@pytest.mark.parametrize("radius", [2, 5, 15])
def test_video_model_shows_switched_on_lamp_without_delay(derain_frames, radius):
    dark, lit = make_clip("rocket"), make_clip("rocket")
    for frame in lit[5:]:
        cv2.circle(frame, (60, 60), radius, (250, 240, 210), cv2.FILLED)
    lamp = (lit[5] != dark[5]).any(axis=2)
    difference = derain_frames(add_rain(lit)).astype(int) - dark
    assert all(frame[lamp].sum() > 0.9 * (lit[5] - dark[5])[lamp].sum() for frame in difference[5:])


@pytest.mark.parametrize("step", [(0, 0), (4, 1)])
def test_video_model_leaves_rain_free_video_unchanged(derain_frames, step):
    dry = make_clip(step=step)
    noise = np.random.default_rng(0).normal(0, 2, dry.shape)
    noisy = (dry + noise).clip(0, 255).astype(np.uint8)
    assert np.array_equal(derain_frames(noisy), noisy)


def test_video_model_improves_every_frame_across_scene_cut(derain_frames):
    dry = np.concatenate([make_clip("rocket")[:5], make_clip("coffee")[:5]])
    rainy = add_rain(dry)
    for before, after, clean in zip(rainy, derain_frames(rainy), dry, strict=True):
        assert cv2.PSNR(after, clean) > cv2.PSNR(before, clean) + 4


@pytest.mark.parametrize("name", PHOTOS)
def test_video_model_does_not_degrade_single_frame(derain_frames, name):
    dry = make_clip(name)[:1]
    assert np.array_equal(derain_frames(dry), dry)
    assert cv2.PSNR(derain_frames(add_rain(dry))[0], dry[0]) >= cv2.PSNR(add_rain(dry)[0], dry[0])


@pytest.mark.parametrize("frame_rate", [2, 5, 25])
def test_video_model_passes_dry_traffic_through(export_bundle, frame_rate):
    frames = (skimage.data.coffee()[None, 100:268, 100:380] // 2).repeat(8, axis=0)
    for index, frame in enumerate(frames):
        for lane in range(5):
            left = (53 * lane + 125 * index // frame_rate) % 250
            frame[8 + 32 * lane :][:16, left : left + 30] = 230
            frame[11 + 32 * lane :][:10, left + 18 : left + 24] = 40
    results = Derainer(export_bundle("x86", "video"), threads=1).stream(frames, frame_rate)
    assert np.array_equal([result.image for result in results], frames)
