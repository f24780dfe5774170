"""Layers of rain streaks, as float32 opacity maps. Lengths are in pixels.

A layer is drawn for all frames of a clip at once, with the frames stacked from top to bottom.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_derain.data.synthetic.distributions import LogUniform, Uniform

Floats = NDArray[np.floating[Any]]

DENSITY_AREA = 100 * 100
LENGTH_SPREAD = Uniform(0.55, 1.35)
# A falling drop oscillates, so its streak glints at intervals (Garg and Nayar, 2006).
GLINT_PERIOD = LogUniform(5, 50)
OUTLIER_SPREAD = math.radians(12)
MAX_ANGLE = math.radians(60)  # beyond it, one sample per row leaves gaps
SPECK_PROBABILITY = 0.06
SPECK_LENGTH = Uniform(3, 7)
DEFAULT_TAPER = LogUniform(0.05, 1.0)
DEFAULT_GLINT = Uniform(0.1, 0.7)
DRIP_JITTER = LogUniform(0.3, 2.5)  # horizontal, between the drops of a column
DRIP_STRENGTH = LogUniform(0.3, 1.0)
PERSISTENCE_GAIN = Uniform(0.7, 1.15)

NOISE_BRIGHTNESS = LogUniform(0.2, 1.2)
SMEAR_SOFTNESS = Uniform(0.3, 0.65)
# The exponent of a Hann window: near 0 it gives a box motion blur, and at 1 the ends fade out.
SMEAR_TAPER = Uniform(0.0, 1.0)


class Canvas(NamedTuple):
    """The size of one frame, and the number of frames."""

    height: int
    width: int
    frame_count: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.frame_count * self.height, self.width


@dataclass(frozen=True)
class Wind:
    """The direction of fall in one frame, in radians from vertical."""

    angle: float
    spread: float
    outlier_fraction: float = 0.0
    """The fraction of drops with a widely scattered direction: drips, splashes and gusts."""
    curvature: float = 0.0
    """The typical curvature of a streak, in radians per pixel."""


@dataclass(frozen=True)
class StreakLayer:
    """The drops at one distance from the camera, each rendered as a separate streak."""

    density: Uniform
    """Streaks per 100 x 100 pixels."""
    length: Uniform
    width: Uniform
    defocus: Uniform
    """Standard deviation of the blur."""
    opacity: Uniform
    """Opacity of the brightest streaks."""
    min_relative_opacity: float = 0.3
    """Opacity of the faintest streaks, relative to the brightest."""
    taper: Uniform = DEFAULT_TAPER
    """The fraction of a streak's length over which its ends fade."""
    glint: Uniform = DEFAULT_GLINT
    """Amplitude of the brightness modulation along a streak."""
    columns: Uniform | None = None
    """For drips from an edge, which fall in fixed columns: the columns per 100 pixels."""
    lifetime: Uniform | None = None
    """For streaks that persist, such as ripples or codec artifacts: the mean frame count."""

    def render(self, canvas: Canvas, wind: Wind, zoom: float, rng: np.random.Generator) -> Floats:
        """Render the layer's opacity at `zoom` times the presets' resolution."""
        lines = self._rasterize_lines(canvas, wind, zoom, rng)
        defocus = self.defocus.sample(rng) * zoom
        kernel_x = _make_cross_section(
            self.width.sample(rng) * zoom / math.cos(wind.angle), defocus
        )
        kernel_y = _make_gaussian_kernel(defocus)
        return np.asarray(cv2.sepFilter2D(lines, -1, kernel_x, kernel_y)) * self.opacity.sample(rng)

    def _rasterize_lines(
        self, canvas: Canvas, wind: Wind, zoom: float, rng: np.random.Generator
    ) -> Floats:
        """Rasterize all streaks one pixel wide, vectorized, with one sample per row crossed."""
        height, width = canvas.shape
        typical_length = self.length.sample(rng) * zoom
        # Also place streaks outside the frame, so that the density is uniform up to its borders.
        margin = typical_length * LENGTH_SPREAD.high / 2
        area = (height + 2 * margin) * (width + 2 * margin)
        count = rng.poisson(self.density.sample(rng) * area / (DENSITY_AREA * zoom**2))

        spread = np.where(rng.random(count) < wind.outlier_fraction, OUTLIER_SPREAD, wind.spread)
        angle = rng.normal(wind.angle, spread).clip(-MAX_ANGLE, MAX_ANGLE)
        length = typical_length * LENGTH_SPREAD.sample_many(rng, count)
        specks = rng.random(count) < SPECK_PROBABILITY
        length[specks] = np.minimum(length, SPECK_LENGTH.sample_many(rng, count))[specks]
        rows = np.maximum(1, np.rint(length * np.cos(angle))).astype(np.intp)

        def repeat_per_sample(values: NDArray[Any]) -> Floats:
            return np.repeat(values.astype(np.float32), rows)

        step = np.arange(rows.sum(), dtype=np.float32) - repeat_per_sample(np.cumsum(rows) - rows)
        offset = step - repeat_per_sample(rows // 2)
        y = repeat_per_sample(np.rint(rng.uniform(-margin, height + margin, count))) + offset
        brightness = LogUniform(self.min_relative_opacity, 1).sample_many(rng, count)
        if self.columns is None:
            x = repeat_per_sample(rng.uniform(-margin, width + margin, count))
            curvature = rng.normal(wind.curvature, abs(wind.curvature), count)
            x += offset * (
                repeat_per_sample(np.tan(angle)) + offset * repeat_per_sample(curvature / 2)
            )
        else:
            columns = math.ceil(self.columns.sample(rng) * width / (100 * zoom))
            column = rng.integers(columns, size=count)
            jitter = rng.normal(0, DRIP_JITTER.sample(rng) * zoom, count)
            slopes = np.tan(rng.normal(wind.angle / 3, wind.spread, columns))
            x = repeat_per_sample(rng.uniform(0, width, columns)[column] + jitter)
            x += (y % canvas.height - canvas.height / 2) * repeat_per_sample(slopes[column])
            brightness *= DRIP_STRENGTH.sample_many(rng, columns)[column]

        position = (step + 0.5) / repeat_per_sample(rows)
        fade = np.minimum(1, (1 - np.abs(2 * position - 1)) / self.taper.sample(rng))
        phase = repeat_per_sample(rng.uniform(0, math.tau, count))
        phase += step * repeat_per_sample(math.tau / (GLINT_PERIOD.sample_many(rng, count) * zoom))
        glint = 1 + repeat_per_sample(self.glint.sample(rng) * rng.random(count)) * np.sin(phase)
        value = repeat_per_sample(brightness) * fade * glint
        lines = _accumulate_samples(canvas.shape, x, y, value)
        if self.lifetime is not None:
            lifetime = rng.geometric(1 / self.lifetime.sample(rng), count)
            for age in range(1, canvas.frame_count):
                gain = repeat_per_sample(
                    (lifetime > age) * PERSISTENCE_GAIN.sample_many(rng, count)
                )
                # np.roll wraps around, so that the first frames get persistent streaks too.
                lines += np.roll(
                    _accumulate_samples(canvas.shape, x, y, value * gain), age * canvas.height, 0
                )
        return lines


@dataclass(frozen=True)
class SmearedNoise:
    """Rain as made in a photo editor: thresholded noise, motion blur, then levels."""

    density: Uniform
    length: Uniform
    grain: Uniform
    """Size of a noise cell, which sets the width of the streaks."""
    black_level: Uniform
    """The level that is subtracted, relative to an isolated streak."""
    opacity: Uniform

    def render(self, canvas: Canvas, wind: Wind, zoom: float, rng: np.random.Generator) -> Floats:
        height, width = canvas.shape
        grain = self.grain.sample(rng)
        cells = max(3, round(self.length.sample(rng) / grain))
        side = math.ceil(math.hypot(height, width) / (grain * zoom)) + cells

        noise = np.zeros((side, side), np.float32)
        count = rng.poisson(self.density.sample(rng) * (side * grain) ** 2 / DENSITY_AREA)
        noise.flat[rng.integers(noise.size, size=count)] = NOISE_BRIGHTNESS.sample_many(rng, count)
        smear = np.hanning(cells + 2)[1:-1] ** SMEAR_TAPER.sample(rng)
        smeared = cv2.sepFilter2D(
            noise, -1, _make_cross_section(1, SMEAR_SOFTNESS.sample(rng)), smear
        )

        centre = (side / 2, side / 2)
        rotation = cv2.getRotationMatrix2D(centre, math.degrees(wind.angle), grain * zoom)
        to_frame = rotation + np.array([(0, 0, width - side), (0, 0, height - side)]) / 2
        layer = cv2.warpAffine(smeared, to_frame, (width, height)) - self.black_level.sample(rng)
        return np.asarray(layer.clip(min=0) * self.opacity.sample(rng), np.float32)


@dataclass(frozen=True)
class Ellipses:
    """Elliptical drops: out of focus near the lens, or thin droplets that bounce off the ground."""

    density: Uniform
    """Drops per 100 x 100 pixels."""
    width: Uniform
    elongation: Uniform
    """Length over width."""
    defocus: Uniform
    opacity: Uniform
    angle_spread: float
    """Standard deviation around the wind's direction, in radians."""

    def render(self, canvas: Canvas, wind: Wind, zoom: float, rng: np.random.Generator) -> Floats:
        height, width = canvas.shape
        count = rng.poisson(self.density.sample(rng) * height * width / (DENSITY_AREA * zoom**2))
        layer = np.zeros(canvas.shape, np.uint8)
        for drop_width in np.sort(self.width.sample_many(rng, count))[::-1] * zoom:
            size = drop_width, drop_width * self.elongation.sample(rng)
            angle = -math.degrees(rng.normal(wind.angle, self.angle_spread))
            box = rng.uniform((0, 0), (width, height)).tolist(), size, angle
            cv2.ellipse(layer, box, (rng.uniform(70, 255),), cv2.FILLED, cv2.LINE_AA)
        # A drop's glints and the codec make its interior uneven.
        texture = rng.normal(1, rng.uniform(0, 0.2), (height // 4 + 1, width // 4 + 1))
        textured = layer * cv2.resize(texture.astype(np.float32), (width, height))
        blurred = cv2.GaussianBlur(textured, (0, 0), self.defocus.sample(rng) * zoom)
        return np.asarray(blurred * (self.opacity.sample(rng) / 255), np.float32)


def _accumulate_samples(shape: tuple[int, int], x: Floats, y: Floats, value: Floats) -> Floats:
    """Add each `value` at integer row `y`, split linearly between the columns nearest to `x`."""
    height, width = shape
    visible = (y >= 0) & (y < height) & (x > -1) & (x < width)
    x, y, value = x[visible], y[visible], value[visible]
    left = np.floor(x)
    right_value = value * (x - left)
    canvas = np.zeros((height, width + 2), np.float32)
    index = y.astype(np.intp) * (width + 2) + left.astype(np.intp) + 1
    np.add.at(canvas.ravel(), index, value - right_value)
    np.add.at(canvas.ravel(), index + 1, right_value)
    return canvas[:, 1:-1]


def _make_gaussian_kernel(sigma: float) -> Floats:
    return np.ravel(cv2.getGaussianKernel(2 * math.ceil(2.5 * sigma) + 1, sigma)).astype(np.float64)


def _make_cross_section(width: float, defocus: float) -> Floats:
    """Return a blurred box kernel with peak 1, so that opacity is independent of `width`."""
    radius = math.ceil(width / 2)
    box = np.clip(width / 2 + 0.5 - np.abs(np.arange(-radius, radius + 1)), 0, 1)
    profile: Floats = np.convolve(box, _make_gaussian_kernel(defocus))
    return profile / float(profile.max())
