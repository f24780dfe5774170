"""Background augmentation with hard negatives: thin structures that are not rain.

Streaks are short, blurred, translucent and irregular. Every structure drawn here differs in at
least one way: it is long and regular, sharp-edged, dark, coloured or attached to an object.
"""

import math
import string
from collections.abc import Callable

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
from edge_derain.data.synthetic.drawing import draw_paths, sample_colour, sample_point
from edge_derain.data.synthetic.street import (
    draw_lights,
    draw_pedestrians,
    draw_reflections,
    draw_road,
    draw_spiked_railing,
)

UNCHANGED_PROBABILITY = 0.25
RAILING_PROBABILITY = 0.03
GENERATED_PROBABILITY = 0.09
ENLARGE_PROBABILITY = 0.22
ENLARGEMENT = LogUniform(1.2, 3.0)
SHRINK_PROBABILITY = 0.3
TRANSPOSE_PROBABILITY = 0.25
SATURATION = Uniform(0.2, 1.3)
CHANNEL_GAIN = Uniform(0.88, 1.12)
SWAP_CHANNELS_PROBABILITY = 0.2
OBJECT_COUNT = {0: 0.36, 1: 0.44, 2: 0.2}

CLUTTER_PROBABILITY = 0.25
CLUTTER_DEPTH = Uniform(0.12, 0.55)  # standard deviation of a shard's log gain
SHARD_SIZE = LogUniform(1.5, 12)
SHARD_WARP = 0.7  # in units of the shard size
SHARD_TINT = LogUniform(0.03, 0.3)
SHARD_SOFTNESS = Uniform(0.45, 1.1)

BAR_WIDTH = {1: 0.4, 2: 0.25, 3: 0.21, 4: 0.08, 6: 0.06}
BAR_GAP = LogUniform(2.5, 44)
BAR_DEGREES = {
    Uniform(0, 0): 0.38,
    Uniform(-20, 20): 0.36,
    Uniform(-45, 45): 0.22,
    Uniform(-90, 90): 0.04,
}
BAR_OPACITY = {Uniform(1, 1): 0.6, Uniform(0.25, 1): 0.4}
FENCE_SIZE = Uniform(0.4, 1.0)
FULL_FENCE_PROBABILITY = 0.35
MESH_PROBABILITY = 0.15
RAILING_WIDTH = {1: 0.8, 2: 0.2}
RAILING_PERIOD = LogUniform(5, 56)
RAILING_DEGREES = {Uniform(0, 0): 0.4, Uniform(-30, 30): 0.6}
RAILING_CONTRAST = LogUniform(25, 190)
MASONRY_DEGREES = {Uniform(-25, 25): 0.55, Uniform(75, 105): 0.45}

TUBE_RADIUS = LogUniform(2, 9)
TUBE_DEGREES = Uniform(-30, 30)
TUBE_HIGHLIGHT = Uniform(50, 230)
TUBE_HIGHLIGHT_FRACTION = Uniform(0.15, 0.5)  # of the radius

TEXTURE_GRAIN = LogUniform(1.2, 4.0)
TEXTURE_HARDNESS = Uniform(0, 6)
TEXTURE_DEPTH = LogUniform(0.04, 0.22)

DrawFunction = Callable[[MatLike, np.random.Generator], None]


def vary_scene(photo: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return a new rain-free image, uint8 RGB H x W x 3 like `photo` and usually made from it."""
    if sample_bernoulli(rng, UNCHANGED_PROBABILITY):
        return photo.copy()
    if sample_bernoulli(rng, RAILING_PROBABILITY):
        return _generate_railing_scene(photo.shape, rng)
    generated = sample_bernoulli(rng, GENERATED_PROBABILITY)
    scene = (
        _generate_background(photo.shape, rng)
        if generated
        else _jitter_colour(_jitter_geometry(photo, rng), rng)
    )
    if sample_bernoulli(rng, CLUTTER_PROBABILITY):
        scene = _add_clutter(scene, rng)
    for _ in range(sample_categorical(rng, OBJECT_COUNT) + generated):
        sample_categorical(rng, DRAW_FUNCTIONS)(scene, rng)
    return np.asarray(scene, np.uint8)


def _jitter_geometry(photo: MatLike, rng: np.random.Generator) -> MatLike:
    height, width = photo.shape[:2]
    if height == width and sample_bernoulli(rng, TRANSPOSE_PROBABILITY):
        # Transposed, ripples, planks and horizons are parallel to rain.
        photo = cv2.transpose(photo)
    if sample_bernoulli(rng, ENLARGE_PROBABILITY):
        # Photograph data sets are downscaled, and therefore sharper than camera frames.
        factor = ENLARGEMENT.sample(rng)
        corner = photo[: math.ceil(height / factor), : math.ceil(width / factor)]
        photo = cv2.resize(corner, (width, height), interpolation=cv2.INTER_CUBIC)
    elif sample_bernoulli(rng, SHRINK_PROBABILITY):
        # Outdoor scenes have more fine detail than the close-ups that dominate those data sets.
        small = cv2.resize(photo, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
        bottom_padding, right_padding = height - height // 2, width - width // 2
        photo = cv2.copyMakeBorder(
            small, 0, bottom_padding, 0, right_padding, cv2.BORDER_REFLECT_101
        )
    return photo


def _add_clutter(photo: MatLike, rng: np.random.Generator) -> MatLike:
    """Multiply `photo` by random light and dark shards, which resemble foliage, gravel or bark.

    Few photographs have so much texture, and a model not trained on it fails to remove rain there.
    """
    height, width = photo.shape[:2]
    grid = np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
    shade, depth = np.zeros((height, width, 3), np.float32), CLUTTER_DEPTH.sample(rng)
    for size in SHARD_SIZE.sample_many(rng, 2).tolist():
        cells = int(height / size) + 2, int(width / size) + 2
        shards = rng.normal(0, 1, (*cells, 1)) + rng.normal(0, SHARD_TINT.sample(rng), (*cells, 3))
        warp = cv2.resize(
            rng.normal(0, SHARD_WARP, (*cells, 2)).astype(np.float32), (width, height)
        )
        source = cv2.scaleAdd(grid, 1 / size, warp)
        shade += cv2.remap(shards.astype(np.float32), source, None, cv2.INTER_NEAREST)
    shade = cv2.GaussianBlur(shade, (5, 5), SHARD_SOFTNESS.sample(rng))
    return cv2.multiply(photo, cv2.exp(depth * (shade - 2 * depth)), dtype=cv2.CV_8U)


def _jitter_colour(photo: MatLike, rng: np.random.Generator) -> MatLike:
    saturation = SATURATION.sample(rng)
    mixing = saturation * np.eye(3) + (1 - saturation) / 3
    mixing *= CHANNEL_GAIN.sample_many(rng, 3)[:, None]
    if sample_bernoulli(rng, SWAP_CHANNELS_PROBABILITY):
        mixing = rng.permutation(mixing)
    return cv2.transform(photo, mixing)


def _generate_background(shape: tuple[int, ...], rng: np.random.Generator) -> MatLike:
    """Return a flat or smoothly shaded background, sometimes with rectangles and discs."""
    height, width = shape[:2]
    cells = sample_categorical(rng, {1: 0.4, 2: 0.3, 5: 0.3})
    shades = np.clip(rng.normal(sample_colour(rng), 20, (cells, cells, 3)), 0, 255)
    scene = cv2.resize(shades.astype(np.uint8), (width, height))
    for _ in range(sample_categorical(rng, {0: 0.5, 8: 0.25, 60: 0.25})):
        centre, radii = sample_point(scene, rng), LogUniform(3, 60).sample_many(rng, 2)
        if sample_bernoulli(rng, 0.5):
            corners = np.array([centre - radii, centre + radii]).astype(int).tolist()
            cv2.rectangle(scene, corners[0], corners[1], sample_colour(rng), cv2.FILLED)
        else:
            x, y = centre.astype(int).tolist()
            cv2.circle(scene, (x, y), int(radii[0]), sample_colour(rng), cv2.FILLED, cv2.LINE_AA)
    return scene


def _generate_railing_scene(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return thin, bright, sparse, vertical bars. Only regularity distinguishes them from rain."""
    wall = rng.normal(rng.uniform(15, 190), sample_categorical(rng, {0: 0.6, 10: 0.4}), 3)
    angle = math.radians(sample_categorical(rng, RAILING_DEGREES).sample(rng))
    coverage = _render_bars(
        shape, sample_categorical(rng, RAILING_WIDTH), RAILING_PERIOD.sample(rng), angle, rng
    )
    scene = wall.astype(np.float32) + coverage[..., None] * RAILING_CONTRAST.sample(rng)
    return np.asarray(scene.clip(0, 255) + 0.5, np.uint8)


def _draw_fence(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw regular bars over the whole scene, or over a region with optional rails."""
    is_partial = not sample_bernoulli(rng, FULL_FENCE_PROBABILITY)
    region = _sample_region(scene, rng) if is_partial else scene
    bar_width = sample_categorical(rng, BAR_WIDTH)
    period = bar_width + BAR_GAP.sample(rng)
    angle = math.radians(sample_categorical(rng, BAR_DEGREES).sample(rng))
    coverage = _render_bars(region.shape, bar_width, period, angle, rng)
    if sample_bernoulli(rng, MESH_PROBABILITY):
        crossing = -angle if abs(angle) > math.pi / 8 else angle + math.pi / 2
        coverage = np.maximum(
            coverage, _render_bars(region.shape, bar_width, period, crossing, rng)
        )
    elif is_partial and sample_bernoulli(rng, 0.5):
        coverage[: bar_width + 1] = coverage[-bar_width - 1 :] = 1
    coverage *= sample_categorical(rng, BAR_OPACITY).sample(rng)
    foreground = cv2.merge(
        [np.full(coverage.shape, level, np.uint8) for level in sample_colour(rng)]
    )
    region[:] = cv2.blendLinear(foreground, region, coverage, 1 - coverage)


def _render_bars(
    shape: tuple[int, ...], width: float, period: float, angle: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Return the fraction of each pixel that parallel bars cover, float32 H x W."""
    start = rng.uniform(0, period)
    if sample_bernoulli(rng, 0.6):
        # Aligned to the pixel grid, vertical bars are as sharp as in a test chart.
        period, start = round(period), round(start) + (width - 1) / 2
    rows, columns = (np.arange(size, dtype=np.float32) for size in shape[:2])
    phase = (columns * math.cos(angle) - start - rows[:, None] * math.sin(angle)) / period
    distance = np.abs(phase - np.rint(phase)) * period
    return np.asarray(np.clip(width / 2 + 0.5 - distance, 0, 1), np.float32)


def _draw_poles(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw nearly vertical poles, much longer than any streak."""
    for _ in range(rng.integers(1, 6)):
        anchor = sample_point(scene, rng)
        extent = np.array([rng.normal(0, 0.08) * sample_bernoulli(rng, 0.6), 1]) * rng.uniform(
            90, 300
        )
        draw_paths(scene, [np.array([anchor - extent, anchor + extent])], sample_colour(rng), rng)


def _draw_tubes(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw glossy cylinders, whose specular highlights resemble streaks."""
    rows, columns = np.indices(scene.shape[:2], np.float32)
    for _ in range(rng.integers(1, 4)):
        (x, y), angle = sample_point(scene, rng).tolist(), math.radians(TUBE_DEGREES.sample(rng))
        radius = TUBE_RADIUS.sample(rng)
        across = ((columns - x) * math.cos(angle) - (rows - y) * math.sin(angle)) / radius
        coverage = np.clip((1 - np.abs(across)) * radius + 0.5, 0, 1)
        on_tube = coverage > 0
        across = across[on_tube][:, None]
        highlight = np.exp(
            -(((across - rng.uniform(-0.5, 0.5)) / TUBE_HIGHLIGHT_FRACTION.sample(rng)) ** 2)
        )
        body = np.array(sample_colour(rng)) * rng.uniform(0.1, 0.7) * (1 - 0.4 * across**2)
        foreground = np.clip(body + TUBE_HIGHLIGHT.sample(rng) * highlight, 0, 255)
        scene[on_tube] = (
            scene[on_tube] + coverage[on_tube][:, None] * (foreground - scene[on_tube]) + 0.5
        )


def _draw_wires(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw a bundle of sagging cables across the whole scene."""
    span = 2 * max(scene.shape[:2])
    angle, centre = rng.uniform(0, math.pi), sample_point(scene, rng)
    along = np.array([math.cos(angle), math.sin(angle)])
    across = np.array([-along[1], along[0]])
    position = np.linspace(-1, 1, 32)[:, None]
    wire = centre + span * (position * along + rng.uniform(0, 0.3) * position**2 * across)
    spacing = rng.uniform(5, 25) * across
    draw_paths(
        scene, [wire + i * spacing for i in range(rng.integers(1, 6))], sample_colour(rng), rng
    )


def _draw_plants(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw tufts of bent grass or twigs, in greens and browns."""
    position = np.linspace(0, 1, 6)[None, :, None]
    for _ in range(rng.integers(2, 9)):
        count, size = rng.integers(6, 30), rng.uniform(15, 70)
        roots = sample_point(scene, rng) + rng.normal(0, (size / 4, 3), (count, 1, 2))
        growth = rng.normal((0, -1), (0.3, 0.25), (count, 1, 2))
        bend = rng.normal(0, (0.35, 0.15), (count, 1, 2))
        blades = roots + size * (position * growth + position**2 * bend)
        colour = rng.uniform(30, 220) * rng.uniform((0.6, 0.8, 0.2), (1.1, 1.1, 0.65))
        draw_paths(scene, list(blades), tuple(colour.tolist()), rng)


def _draw_texture(scene: MatLike, rng: np.random.Generator) -> None:
    """Add an isotropic texture, like foliage or gravel, to a region of the scene."""
    region = _sample_region(scene, rng)
    height, width = region.shape[:2]
    min_grain = TEXTURE_GRAIN.sample(rng)
    relief = np.zeros((height, width), np.float32)
    for grain in (min_grain, 2.3 * min_grain, 6 * min_grain):
        cells = rng.standard_normal((int(height / grain) + 2, int(width / grain) + 2), np.float32)
        relief += np.asarray(cv2.resize(cells, (width, height), interpolation=cv2.INTER_CUBIC))
    # Saturation gives the texture the sharp edges of overlapping leaves.
    relief += np.tanh(TEXTURE_HARDNESS.sample(rng) * relief)
    gain = cv2.cvtColor(np.exp(TEXTURE_DEPTH.sample(rng) * relief), cv2.COLOR_GRAY2RGB)
    region[:] = cv2.multiply(region, gain, dtype=cv2.CV_8U)


def _draw_text(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw text like signs and burned-in timestamps, whose vertical strokes resemble streaks."""
    alphabet = list(string.ascii_letters + string.digits + "1Il/:- ")
    for _ in range(rng.integers(1, 6)):
        text = "".join(rng.choice(alphabet, rng.integers(4, 20)))
        x, y = sample_point(scene, rng).astype(int).tolist()
        origin, size = (x - scene.shape[1] // 4, y), LogUniform(0.35, 1.3).sample(rng)
        colour, thickness = sample_colour(rng), int(rng.integers(1, 3))
        cv2.putText(
            scene, text, origin, cv2.FONT_HERSHEY_SIMPLEX, size, colour, thickness, cv2.LINE_AA
        )


def _draw_windows(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw a grid of window frames, whose sides are as short as streaks but end in corners."""
    size = rng.uniform((8, 12), (35, 60))
    pitch, origin = size + rng.uniform(4, 20, 2), sample_point(scene, rng)
    frame = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]) * size
    grid = np.ndindex(*rng.integers(2, 6, 2).tolist())
    frames = [origin + (np.array(cell) - 1) * pitch + frame for cell in grid]
    draw_paths(scene, frames, sample_colour(rng), rng)


def _draw_masonry(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw the joints of bricks, tiles or paving: long lines with short links between them."""
    region = _sample_region(scene, rng)
    course = LogUniform(9, 40).sample(rng)
    unit, extent = course * rng.uniform(1, 5), math.hypot(*region.shape[:2]) / 2
    joints = []
    for x in np.arange(-extent, extent, course):
        joints.append([(x, -extent), (x, extent)])
        links = np.arange(-extent - rng.uniform(0, unit), extent, unit)
        joints += [[(x, y), (x + course, y)] for y in links]
    angle = math.radians(sample_categorical(rng, MASONRY_DEGREES).sample(rng))
    rotation = np.array([(math.cos(angle), math.sin(angle)), (-math.sin(angle), math.cos(angle))])
    centre = np.array(region.shape[1::-1]) / 2
    overlay = region.copy()
    draw_paths(overlay, list(np.array(joints) @ rotation + centre), sample_colour(rng), rng)
    opacity = sample_categorical(rng, BAR_OPACITY).sample(rng)
    region[:] = cv2.addWeighted(overlay, opacity, region, 1 - opacity, 0)


DRAW_FUNCTIONS: dict[DrawFunction, float] = {
    _draw_fence: 0.38,
    _draw_texture: 0.17,
    _draw_poles: 0.07,
    _draw_tubes: 0.07,
    _draw_plants: 0.08,
    _draw_text: 0.07,
    _draw_masonry: 0.07,
    _draw_wires: 0.05,
    _draw_windows: 0.04,
    draw_road: 0.45,
    draw_pedestrians: 0.45,
    draw_lights: 0.07,
    draw_spiked_railing: 0.05,
    draw_reflections: 0.04,
}


def _sample_region(scene: MatLike, rng: np.random.Generator) -> MatLike:
    """Return a view of a random rectangle of `scene`."""
    height, width = (math.ceil(size * FENCE_SIZE.sample(rng)) for size in scene.shape[:2])
    top = rng.integers(scene.shape[0] - height + 1)
    left = rng.integers(scene.shape[1] - width + 1)
    return scene[top : top + height, left : left + width]
