"""Drawing on uint8 RGB scenes with sub-pixel precision. Points are (x, y)."""

from collections.abc import Iterable

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from edge_derain.data.synthetic.distributions import Uniform, sample_categorical

FRACTION_BITS = 4
UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float)
UNIT_CIRCLE = np.array([(np.cos(angle), np.sin(angle)) for angle in np.arange(12) * np.pi / 6])

Colour = tuple[float, ...]
Points = NDArray[np.float64]


def draw_paths(
    scene: MatLike, paths: list[MatLike], colour: Colour, rng: np.random.Generator
) -> None:
    """Draw opaque paths, all of one random thickness."""
    thickness = sample_categorical(rng, {1: 0.65, 2: 0.27, 3: 0.08})
    points = [*map(_to_fixed_point, paths)]
    cv2.polylines(scene, points, False, colour, thickness, cv2.LINE_AA, FRACTION_BITS)


def fill_polygons(
    scene: MatLike, outlines: Iterable[Points], colour: Colour, *, smooth: bool
) -> None:
    """Fill convex outlines, with or without anti-aliasing."""
    line_type = cv2.LINE_AA if smooth else cv2.LINE_8
    for outline in outlines:
        cv2.fillConvexPoly(scene, _to_fixed_point(outline), colour, line_type, FRACTION_BITS)


def sample_colour(rng: np.random.Generator) -> Colour:
    """Return a random colour, most often a light grey, which is the most similar to rain."""
    level = sample_categorical(
        rng, {Uniform(185, 255): 0.5, Uniform(70, 185): 0.28, Uniform(0, 70): 0.22}
    ).sample(rng)
    tint = sample_categorical(rng, {0: 0.4, 8: 0.35, 45: 0.25})
    return tuple(np.clip(rng.normal(level, tint, 3), 0, 255).tolist())


def sample_point(scene: MatLike, rng: np.random.Generator) -> Points:
    return rng.uniform((0, 0), (scene.shape[1], scene.shape[0]), 2)


def _to_fixed_point(points: MatLike) -> NDArray[np.int32]:
    return np.rint(points * 2**FRACTION_BITS).astype(np.int32)
