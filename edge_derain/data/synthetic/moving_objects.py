"""Scene content that changes between frames as rain does, and that a video model must preserve.

Each function draws into a clip in place. Speeds are in pixels per frame, and `time_step` multiplies
those of large objects to simulate a lower frame rate.
"""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_derain.data.synthetic.distributions import (
    LogUniform,
    Uniform,
    sample_bernoulli,
    sample_categorical,
)
from edge_derain.data.synthetic.drawing import (
    UNIT_CIRCLE,
    UNIT_SQUARE,
    Points,
    draw_paths,
    fill_polygons,
    sample_colour,
    sample_point,
)
from edge_derain.data.synthetic.street import LIGHT_GLOW, Pedestrian

Frames = NDArray[np.uint8]
"""uint8 RGB, T x H x W x 3."""

LOW_FRAME_RATE_PROBABILITY = 0.3
LOW_FRAME_RATE_TIME_STEP = LogUniform(2, 8)  # in frames at 30 per second

OBJECT_COUNT = {0: 0.42, 1: 0.26, 2: 0.2, 4: 0.12}  # per REFERENCE_AREA
REFERENCE_AREA = 128 * 128
OBJECT_RADIUS = LogUniform(5, 60)
OBJECT_SPEED = LogUniform(1, 32)
MAX_OBJECT_SPEED = 80
OBJECT_PARTS_PROBABILITY = 0.6
OBJECT_DEFORMATION = {Uniform(0, 0): 0.5, Uniform(0, 0.12): 0.5}
PEDESTRIAN_PROBABILITY = 0.55
PEDESTRIAN_AREA = LogUniform(30**2, 75**2)  # of the scene, for each pedestrian
PEDESTRIAN_SPEED = {
    Uniform(0, 0): 0.15,
    Uniform(0.3, 2): 0.2,
    Uniform(2, 7): 0.43,
    Uniform(7, 16): 0.22,
}
PEDESTRIAN_VERTICAL_RATIO = 0.45
MAX_PEDESTRIAN_VERTICAL_SPEED = 8  # a small object that falls faster is a drop
PEDESTRIAN_SWITCH_PROBABILITY = 0.25
LAMP_PROBABILITY = 0.12
LAMP_RADIUS = LogUniform(1, 14)
BRANCH_PROBABILITY = 0.06
BRANCH_SWAY = LogUniform(0.2, 8)
SPARK_PROBABILITY = 0.04
SPARK_COLOURS = (255, 150, 30), (255, 90, 20), (255, 210, 50), (255, 40, 40), (40, 255, 90)


def add_moving_objects(scenes: Frames, rng: np.random.Generator, time_step: float = 1) -> None:
    """Add a random selection of vehicles, pedestrians, lamps, branches and sparks."""
    texture, area = scenes[0].copy(), scenes[0, ..., 0].size
    for _ in range(sample_categorical(rng, OBJECT_COUNT) * max(area // REFERENCE_AREA, 1)):
        _add_large_object(scenes, texture, rng, time_step)
    if sample_bernoulli(rng, PEDESTRIAN_PROBABILITY):
        for _ in range(math.ceil(area / PEDESTRIAN_AREA.sample(rng))):
            _add_pedestrian(scenes, rng)
    if sample_bernoulli(rng, LAMP_PROBABILITY):
        _add_lamps(scenes, rng)
    if sample_bernoulli(rng, BRANCH_PROBABILITY):
        _add_branch(scenes, rng)
    if sample_bernoulli(rng, SPARK_PROBABILITY):
        _add_sparks(scenes, rng)


def add_counter(clips: tuple[Frames, ...], rng: np.random.Generator) -> None:
    """Draw the same on-screen timestamp over each of `clips`, as a recorder does."""
    origin = (sample_point(clips[0][0], rng) - (50, 0)).astype(int).tolist()
    font = sample_categorical(rng, {cv2.FONT_HERSHEY_SIMPLEX: 2, cv2.FONT_HERSHEY_COMPLEX: 1})
    scale, thickness = rng.uniform(0.3, 1.1), sample_categorical(rng, {1: 2, 2: 1})
    colour = (255, 255, 255) if sample_bernoulli(rng, 0.7) else sample_colour(rng)
    layers = [((0, 0, 0), thickness + 2)] * sample_bernoulli(rng, 0.4) + [(colour, thickness)]
    first_value, increment = (
        int(rng.integers(10**6)),
        sample_categorical(rng, {1: 2, 40: 1, 67: 1, 1111: 1}),
    )
    period = sample_categorical(rng, {1: 2, 2: 1, 5: 1})
    for clip in clips:
        for index, frame in enumerate(clip):
            digits = f"{first_value + increment * (index // period):06d}"
            text = f"{digits[:2]}:{digits[2:4]}:{digits[4:]}"
            for layer_colour, layer_thickness in layers:
                cv2.putText(frame, text, origin, font, scale, layer_colour, layer_thickness)


def sample_time_step(rng: np.random.Generator) -> float:
    is_low_frame_rate = sample_bernoulli(rng, LOW_FRAME_RATE_PROBABILITY)
    return LOW_FRAME_RATE_TIME_STEP.sample(rng) if is_low_frame_rate else 1


def sample_direction(rng: np.random.Generator, vertical_ratio: float) -> Points:
    """Return a unit vector whose y is typically `vertical_ratio` times its x."""
    direction = rng.normal(0, (1, vertical_ratio))
    return direction / math.hypot(*direction)


def _add_large_object(
    scenes: Frames, texture: NDArray[np.uint8], rng: np.random.Generator, time_step: float
) -> None:
    """Add a vehicle or a nearby person, which may turn and grow as it crosses the scene."""
    sprite = _draw_sprite(texture, rng)
    speed = min(OBJECT_SPEED.sample(rng) * time_step, MAX_OBJECT_SPEED)
    velocity = sample_direction(rng, vertical_ratio=0.9) * speed
    if sample_bernoulli(rng, 0.4):
        blur_size = np.abs(velocity) * rng.uniform(0, 0.4) / time_step + 1
        sprite = cv2.blur(sprite, blur_size.astype(int).tolist())
    deformation, half_side = (
        sample_categorical(rng, OBJECT_DEFORMATION).sample(rng),
        len(sprite) / 2,
    )
    track = _sample_track(sample_point(texture, rng), velocity, len(scenes), rng)
    for scene, position in zip(scenes, track, strict=True):
        linear = np.eye(2) + rng.normal(0, deformation, (2, 2))
        matrix = np.c_[linear, position - linear.sum(axis=1) * half_side]
        layer = cv2.warpAffine(sprite, matrix, scene.shape[1::-1])
        opacity = layer[..., 3].astype(np.float32) / 255
        colours = cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB)
        scene[:] = cv2.blendLinear(colours, scene, opacity, 1 - opacity)


def _draw_sprite(texture: NDArray[np.uint8], rng: np.random.Generator) -> cv2.typing.MatLike:
    """Return a square RGBA image: a tinted part of `texture`, often with plates and highlights."""
    radii = OBJECT_RADIUS.sample(rng) * rng.uniform(0.4, 1, 2)
    side = 2 * math.ceil(radii.max()) + 4
    outline = 2 * UNIT_SQUARE - 1
    if sample_bernoulli(rng, 0.6):
        outline = UNIT_CIRCLE * rng.uniform(0.8, 1, (12, 1))
    image = cv2.getRectSubPix(texture, (side, side), sample_point(texture, rng).tolist())
    tint = rng.uniform(0, 0.95)
    image = cv2.transform(image, np.c_[(1 - tint) * np.eye(3), tint * np.array(sample_colour(rng))])
    alpha = np.zeros((side, side), np.uint8)
    fill_polygons(alpha, [side / 2 + outline * radii], (255,), smooth=True)
    for _ in range(rng.integers(2, 16) * sample_bernoulli(rng, OBJECT_PARTS_PROBABILITY)):
        angle, size = rng.normal(0, 0.6), radii * LogUniform(0.04, 0.6).sample_many(rng, 2)
        rotation = np.array([(np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle))])
        part = (
            (UNIT_CIRCLE if sample_bernoulli(rng, 0.5) else 2 * UNIT_SQUARE - 1) * size @ rotation
        )
        part = (part + side / 2 + rng.uniform(-0.85, 0.85, 2) * radii).clip(1, side - 2)
        fill_polygons(image, [part], sample_colour(rng), smooth=True)
        fill_polygons(alpha, [part], (255,), smooth=True)
    return cv2.merge([image, alpha])


def _add_pedestrian(scenes: Frames, rng: np.random.Generator) -> None:
    pedestrian = Pedestrian.sample(rng)
    velocity = sample_direction(rng, PEDESTRIAN_VERTICAL_RATIO) * sample_categorical(
        rng, PEDESTRIAN_SPEED
    ).sample(rng)
    velocity[1] = velocity[1].clip(-MAX_PEDESTRIAN_VERTICAL_SPEED, MAX_PEDESTRIAN_VERTICAL_SPEED)
    track = _sample_track(sample_point(scenes[0], rng), velocity, len(scenes), rng)
    frame_indices = range(len(scenes))
    if sample_bernoulli(rng, PEDESTRIAN_SWITCH_PROBABILITY):
        frame_indices = _sample_visible_frames(len(scenes), rng)
    for index in frame_indices:
        pedestrian.draw(scenes[index], track[index])


def _add_lamps(scenes: Frames, rng: np.random.Generator) -> None:
    """Add lamps and windows that are switched on or off during the clip."""
    light = np.zeros_like(scenes[0])
    for _ in range(rng.integers(1, 6)):
        shape = UNIT_CIRCLE if sample_bernoulli(rng, 0.6) else UNIT_SQUARE * rng.uniform(0.5, 2, 2)
        outline = sample_point(light, rng) + shape * LAMP_RADIUS.sample(rng)
        fill_polygons(light, [outline], sample_colour(rng), smooth=True)
    glow = cv2.GaussianBlur(light, (0, 0), LIGHT_GLOW.sample(rng))
    glow = cv2.max(light, glow) if sample_bernoulli(rng, 0.6) else glow
    for index in _sample_visible_frames(len(scenes), rng):
        cv2.add(scenes[index], glow, dst=scenes[index])


def _add_branch(scenes: Frames, rng: np.random.Generator) -> None:
    """Add a bare branch that sways. Its twigs are as thin and pale as streaks, but connected."""
    paths = [
        sample_point(scenes[0], rng) + np.cumsum(rng.normal(rng.normal(0, 16, 2), 4, (7, 2)), 0)
    ]
    for _ in range(rng.integers(4, 18)):
        start = rng.choice(paths[rng.integers(len(paths))])
        steps = np.cumsum(rng.normal(rng.normal(0, 8, 2), 2, (3, 2)), axis=0)
        paths.append(start + np.vstack([(0, 0), steps]))
    colour, sway, stroke_seed = sample_colour(rng), BRANCH_SWAY.sample(rng), rng.integers(2**32)
    for scene in scenes:
        shift, shear = rng.normal(0, sway, 2), rng.normal(0, sway / 200, (2, 2))
        swayed = [path + (path - paths[0][0]) @ shear + shift for path in paths]
        draw_paths(scene, swayed, colour, np.random.default_rng(stroke_seed))  # one thickness


def _add_sparks(scenes: Frames, rng: np.random.Generator) -> None:
    """Add sparks, which last one frame as streaks do and differ only by their saturated colour."""
    colour = tuple(np.clip(rng.normal(rng.choice(SPARK_COLOURS), 15), 0, 255).tolist())
    origin, length = sample_point(scenes[0], rng), LogUniform(2, 20).sample(rng)
    mean_count = LogUniform(2, 40).sample(rng)
    for scene in scenes:
        starts = rng.normal(origin, 35, (rng.poisson(mean_count) + 1, 1, 2))
        ends = starts + rng.normal(0, length, starts.shape)
        draw_paths(scene, [*np.concatenate([starts, ends], axis=1)], colour, rng)


def _sample_visible_frames(frame_count: int, rng: np.random.Generator) -> range:
    switch_index = int(rng.integers(frame_count))
    return (
        range(switch_index, frame_count) if sample_bernoulli(rng, 0.7) else range(switch_index + 1)
    )


def _sample_track(
    midpoint: Points, velocity: Points, frame_count: int, rng: np.random.Generator
) -> Points:
    """Return a position for each frame. Dropped frames and an uneven gait vary the steps."""
    times = np.cumsum(rng.normal(1, sample_categorical(rng, {0: 0.6, 0.3: 0.4}), frame_count))
    return midpoint + (times - times.mean())[:, None] * velocity
