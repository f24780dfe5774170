"""Raindrops on a glass pane in front of the camera. Lengths are in pixels.

A frame is (1 - M) * B + D, for the scene B, the drop mask M and the light D that the drops refract
toward the camera. The camera is focused on the scene, so its aperture blurs M and D. A drop smaller
than the blur radius is therefore translucent.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from edge_derain.data.synthetic.distributions import (
    LogUniform,
    Uniform,
    sample_bernoulli,
    sample_categorical,
)
from edge_derain.data.synthetic.streaks import Floats


@dataclass(frozen=True)
class GlassPane:
    """A pane at one distance from the lens. Nearer drops are larger and more blurred."""

    radius: Uniform
    """The median drop radius."""
    defocus: Uniform
    """The blur radius, as a fraction of `radius`."""
    coverage: Uniform
    """The fraction of the pane that drops cover."""


PANES = {
    GlassPane(
        radius=LogUniform(3, 8), defocus=Uniform(0.3, 0.9), coverage=LogUniform(0.015, 0.15)
    ): 0.3,
    GlassPane(
        radius=LogUniform(6, 14), defocus=Uniform(0.7, 1.5), coverage=LogUniform(0.02, 0.15)
    ): 0.4,
    GlassPane(
        radius=LogUniform(10, 22), defocus=Uniform(1.1, 2.0), coverage=LogUniform(0.03, 0.15)
    ): 0.3,
}
RADIUS_SPREAD = 0.35  # The standard deviation of log(radius) among the drops of one pane.
ASPECT_RATIO = Uniform(0.9, 1.35)  # height / width
TRICKLE_PROBABILITY = 0.04
TRICKLE_ASPECT_RATIO = Uniform(2, 4)
OUTLINE_DISTORTION = Uniform(0.02, 0.12)
OUTLINE_POINT_COUNT = 20

# The environment map is small, because a drop reduces it to a few pixels.
ENVIRONMENT_MAP_SIZE = 24
SKY_FRACTION = Uniform(0.3, 0.55)  # of the environment map
SKY_TO_HIGHLIGHT_RATIO = LogUniform(0.7, 2.2)
SKY_TINT = 0.04
SKY_BLUE = Uniform(0.0, 0.15)
RIM_DARKNESS = Uniform(0.2, 0.8)
GLINT_PROBABILITY = 0.3
GLINT_TO_SKY_RATIO = LogUniform(3, 12)
# At twice this blur radius, drops can be rendered at half resolution without visible loss.
MIN_BLUR_RADIUS = 3


def add_drops(scene: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return the uint8 RGB `scene` behind a wet pane. Pixels outside the drops are unchanged."""
    height, width = scene.shape[:2]
    glass = sample_categorical(rng, PANES)
    radius = glass.radius.sample(rng)
    blur = radius * glass.defocus.sample(rng)
    downscale_factor = max(blur // MIN_BLUR_RADIUS, 1)
    shape = math.ceil(height / downscale_factor), math.ceil(width / downscale_factor)

    # Blend in linear light. Squaring approximates the inverse of a camera's tone curve.
    light = np.square(scene, dtype=np.float32)
    mask, local_x, local_y = _render_drop_mask(
        shape, radius / downscale_factor, glass.coverage.sample(rng), rng
    )
    refracted = (
        _render_refraction(_make_environment_map(light, rng), local_x, local_y, rng)
        * mask[..., None]
    )
    aperture = _make_disc_kernel(blur / downscale_factor)
    occlusion, added = (
        cv2.resize(cv2.filter2D(layer, -1, aperture), (width, height))
        for layer in (mask, refracted)
    )
    radiance = cv2.multiply(light, cv2.cvtColor(1 - occlusion, cv2.COLOR_GRAY2RGB)) + added
    return np.asarray(cv2.convertScaleAbs(np.sqrt(radiance.clip(min=0))), np.uint8)


def _render_drop_mask(
    shape: tuple[int, int], radius: float, coverage: float, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
    """Return the mask, and each pixel's x and y within its drop, from -1 to 1."""
    height, width = shape
    count = max(rng.poisson(coverage * height * width / (math.pi * radius**2)), 1)
    centres = rng.uniform(0, (width, height), (count, 2))
    aspect_ratios = np.where(
        rng.random(count) < TRICKLE_PROBABILITY,
        TRICKLE_ASPECT_RATIO.sample_many(rng, count),
        ASPECT_RATIO.sample_many(rng, count),
    )
    sizes = radius * rng.lognormal(0, RADIUS_SPREAD, count)
    axes = sizes[:, None] * aspect_ratios[:, None] ** np.array([-0.5, 0.5])
    outlines = centres[:, None] + axes[:, None] * _sample_outlines(count, rng)

    # Fill each drop with its centre and inverse axes, so that the rest is vectorized.
    canvas = np.zeros((height, width, 4), np.float32)
    for outline, colour in zip(outlines.round(), np.hstack([centres, 1 / axes]), strict=True):
        cv2.fillPoly(canvas, [outline.astype(np.int32)], colour.tolist())
    x, y, inverse_width, inverse_height = cv2.split(canvas)
    rows, columns = np.indices(shape, np.float32, sparse=True)
    return (
        (inverse_width > 0).astype(np.float32),
        (columns - x) * inverse_width,
        (rows - y) * inverse_height,
    )


def _sample_outlines(count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return unit circles with random radial distortion, as `count` x points x 2."""
    angles = np.linspace(0, 2 * math.pi, OUTLINE_POINT_COUNT, endpoint=False)
    lobes = np.array([2, 3, 4])[:, None]
    depths = rng.normal(0, OUTLINE_DISTORTION.sample(rng), (count, 3, 1)) * 2 / lobes
    phases = rng.uniform(0, 2 * math.pi, (count, 3, 1))
    radii = 1 + (depths * np.cos(lobes * angles + phases)).sum(axis=1)
    return radii[..., None] * np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def _make_environment_map(light: Floats, rng: np.random.Generator) -> Floats:
    """Return the scene with sky above it. A drop has a wider field of view than the camera."""
    side = ENVIRONMENT_MAP_SIZE
    view = np.asarray(cv2.resize(light, (side, side), interpolation=cv2.INTER_AREA), np.float32)
    # The sky illuminates the scene, so its level is near or above the scene's highlights.
    level = np.quantile(view, 0.98) * SKY_TO_HIGHLIGHT_RATIO.sample(rng)
    tint = rng.normal(1 + SKY_BLUE.sample(rng) * np.array([-1, 0, 1]), SKY_TINT)
    sky_fraction = SKY_FRACTION.sample(rng)
    sky = np.full(
        (round(side * sky_fraction / (1 - sky_fraction)), side, 3), level * tint, np.float32
    )
    if sample_bernoulli(rng, GLINT_PROBABILITY):  # the sun or a lamp
        row, column = rng.integers(len(sky) // 2, len(sky)), rng.integers(side // 4, side * 3 // 4)
        sky[row - 2 : row + 2, column - 2 : column + 2] *= GLINT_TO_SKY_RATIO.sample(rng)
    return np.vstack([sky, view])


def _render_refraction(
    environment_map: Floats, local_x: Floats, local_y: Floats, rng: np.random.Generator
) -> MatLike:
    """Render each drop as a fisheye lens: an inverted environment map inside a dark rim."""
    rows, columns = environment_map.shape[:2]
    x, y = (1 - local_x) * (columns / 2), (1 - local_y) * (rows / 2)
    image = cv2.remap(environment_map, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    # The steep surface near the rim causes total internal reflection.
    steepness = np.minimum(local_x**2 + local_y**2, 1)
    return image * (1 - RIM_DARKNESS.sample(rng) * steepness**2)[..., None]


def _make_disc_kernel(radius: float) -> Floats:
    """Return the blur kernel of a circular aperture, with an anti-aliased edge."""
    offsets = np.arange(-math.ceil(radius), math.ceil(radius) + 1, dtype=np.float32)
    disc = (radius + 0.5 - np.hypot(offsets, offsets[:, None])).clip(0, 1)
    return disc / disc.sum()
