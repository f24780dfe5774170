"""The built-in scenes: each set of objects by day and by night, in rain and without it."""

from __future__ import annotations

import functools
from itertools import product
from typing import NamedTuple, Sequence

import cv2
import numpy as np

from edge_derain.runtime.checks.preservation.backgrounds import (
    Rng,
    StreakLayer,
    add_rain,
    draw_night,
    draw_street,
)
from edge_derain.runtime.checks.preservation.compositing import CompositeFrame, composite_objects
from edge_derain.runtime.checks.preservation.objects import (
    APPEARANCE_INDEX,
    CLIP_LENGTH,
    SceneObject,
    build_object_sets,
)
from edge_derain.runtime.inference.bundle import IMAGE, VIDEO

# An image fits one tile of the fixed-size networks. A video is as wide as a detection stream, so
# that optical flow runs at reduced resolution, as it does on a camera.
_FRAME_SIZES = {IMAGE: (256, 160), VIDEO: (640, 128)}
_SENSOR_NOISE_SIGMA = 1.5
_LIGHT_RAIN = [StreakLayer(700, 22, 1, 0.7, 60), StreakLayer(5000, 50, 2, 1.2, 45)]
_HEAVY_RAIN = [StreakLayer(450, 16, 1, 0.6, 90), StreakLayer(2500, 44, 2, 1.0, 70)]
_SETTINGS = [
    ("by day", draw_street, _LIGHT_RAIN, 0.1),
    ("at night", draw_night, _HEAVY_RAIN, -0.25),
]


class Scene(NamedTuple):
    """A clip with objects. For an image model it has one frame."""

    description: str
    objects: Sequence[SceneObject]
    clean_frames: list[CompositeFrame]
    inputs: list[np.ndarray]
    is_rain_free: bool


@functools.lru_cache(maxsize=None)
def render_built_in_scenes(kind: str) -> Sequence[Scene]:
    """Return the scenes for a model of this kind. Callers share them and must not modify them."""
    rng, scenes = Rng(0), []
    object_sets = build_object_sets(kind)
    for (lighting, draw_background, layers, slope), object_set in product(_SETTINGS, object_sets):
        frames = _add_sensor_noise(draw_background(*_FRAME_SIZES[kind], rng), rng)
        composites = composite_objects(frames, object_set)
        if kind == IMAGE:
            composites = [composites[APPEARANCE_INDEX]]
        dry = [composite.image for composite in composites]
        rainy = [add_rain(image, layers, slope, rng) for image in dry]
        scenes.append(Scene(f"{lighting} without rain", object_set, composites, dry, True))
        scenes.append(Scene(f"{lighting} in rain", object_set, composites, rainy, False))
    return scenes


def _add_sensor_noise(image: np.ndarray, rng: Rng) -> list[np.ndarray]:
    """Return CLIP_LENGTH noisy copies of `image`. Each takes another crop of one noise field."""
    height, width = image.shape[:2]
    luma_noise = rng.randn(height + 2 * CLIP_LENGTH, width) * _SENSOR_NOISE_SIGMA
    noise = cv2.merge([np.rint(luma_noise).astype(np.int16)] * 3)
    return [
        cv2.add(image, noise[2 * index : 2 * index + height], dtype=cv2.CV_8U)
        for index in range(CLIP_LENGTH)
    ]
