"""Synthetic video: a photograph with camera motion and moving objects, rendered in rain.

Rain is brighter than its background and falls somewhere else in every frame. The same is true of
much that must be preserved, such as shaking texture, vehicles, distant people and lamps, so these
clips contain all of it.
"""

import math
from collections.abc import Mapping

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_derain.data.synthetic.distributions import (
    LogUniform,
    sample_bernoulli,
    sample_categorical,
)
from edge_derain.data.synthetic.moving_objects import (
    Frames,
    add_counter,
    add_moving_objects,
    sample_direction,
    sample_time_step,
)
from edge_derain.data.synthetic.rain import render_rainy_clip
from edge_derain.data.synthetic.rain_presets import VIDEO_PRESETS, RainPreset

# Speeds are in pixels per frame.
CAMERA_MOTIONS = {"still": 0.45, "shake": 0.22, "pan": 0.15, "drive": 0.1, "sway": 0.08}
SHAKE = LogUniform(0.05, 1.0)
PAN_SPEED = LogUniform(0.15, 14)
DRIVE_ZOOM = LogUniform(0.003, 0.05)
MAX_DRIVE_ZOOM = 0.15
SWAY_PROBABILITY = 0.2  # in addition to any other motion: parallax and foliage
SWAY = LogUniform(0.2, 2.5)
SWAY_CELL_SIZE = LogUniform(6, 48)

FLICKER_PROBABILITY = 0.15
FLICKER = LogUniform(0.005, 0.08)
CUT_PROBABILITY = 0.02
MONOCHROME_PROBABILITY = 0.06
SIDEWAYS_RAIN_PROBABILITY = 0.04  # a camera that is mounted on its side
COUNTER_PROBABILITY = 0.06


def synthesize_clip(
    photo: NDArray[np.uint8],
    rng: np.random.Generator,
    frame_count: int,
    presets: Mapping[RainPreset, float] = VIDEO_PRESETS,
) -> tuple[Frames, Frames]:
    """Return `(rainy, clean)` clips of `frame_count` frames, each the size of `photo`."""
    time_step = sample_time_step(rng)
    scenes = _move_camera(photo, frame_count, rng, time_step)
    add_moving_objects(scenes, rng, time_step)
    if sample_bernoulli(rng, FLICKER_PROBABILITY):
        gains = rng.normal(1, FLICKER.sample(rng), frame_count)
        for scene, gain in zip(scenes, gains, strict=True):
            cv2.convertScaleAbs(scene, dst=scene, alpha=gain)
    if sample_bernoulli(rng, CUT_PROBABILITY):
        cut_index = rng.integers(frame_count)
        scenes[cut_index:] = scenes[cut_index:, ::-1, ::-1]
    return add_rain_to_clip(scenes, rng, presets)


def add_rain_to_clip(
    scenes: Frames, rng: np.random.Generator, presets: Mapping[RainPreset, float] = VIDEO_PRESETS
) -> tuple[Frames, Frames]:
    """Return `(rainy, clean)`: the rain-free `scenes` as one random camera records them."""
    preset = sample_categorical(rng, presets)
    if sample_bernoulli(rng, SIDEWAYS_RAIN_PROBABILITY):
        rainy, clean = map(
            _transpose_frames, render_rainy_clip(_transpose_frames(scenes), preset, rng)
        )
    else:
        rainy, clean = render_rainy_clip(scenes, preset, rng)
    if sample_bernoulli(rng, preset.monochrome_probability or MONOCHROME_PROBABILITY):
        rainy, clean = _to_monochrome(rainy), _to_monochrome(clean)
    if sample_bernoulli(rng, COUNTER_PROBABILITY):
        add_counter((rainy, clean), rng)
    return rainy, clean


def _move_camera(
    photo: NDArray[np.uint8], frame_count: int, rng: np.random.Generator, time_step: float
) -> Frames:
    motion = sample_categorical(rng, CAMERA_MOTIONS)
    if motion == "still":
        return np.repeat(photo[None], frame_count, axis=0)
    height, width = photo.shape[:2]
    grid = np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
    shake = SHAKE.sample(rng) * time_step * (motion != "sway")
    velocity = sample_direction(rng, 0.6) * PAN_SPEED.sample(rng) * time_step * (motion == "pan")
    zoom = min(DRIVE_ZOOM.sample(rng) * time_step, MAX_DRIVE_ZOOM) * (motion == "drive")
    zoom *= sample_categorical(rng, {-1: 0.8, 1: 0.2})
    focus = rng.uniform(-1.5, 2.5, 2) * (width, height)
    sway = (
        SWAY.sample(rng)
        * time_step**0.5
        * (motion == "sway" or sample_bernoulli(rng, SWAY_PROBABILITY))
    )
    cell_counts = (int(side / SWAY_CELL_SIZE.sample(rng)) + 2 for side in (height, width))
    offsets = rng.normal(0, sway, (frame_count, *cell_counts, 2)).astype(np.float32)
    offsets *= rng.random((*offsets.shape[1:3], 1)) < rng.uniform(0.3, 1)  # trees, not walls
    interpolation = sample_categorical(rng, {cv2.INTER_LINEAR: 0.4, cv2.INTER_CUBIC: 0.6})

    scenes = np.empty((frame_count, *photo.shape), np.uint8)
    for index, scene in enumerate(scenes):
        time = index - (frame_count - 1) / 2
        scale = math.exp(zoom * time)
        shift = focus * (1 - scale) + velocity * time + rng.normal(0, shake, 2)
        coordinates = cv2.transform(grid, np.column_stack([scale * np.eye(2), shift]))
        if sway:
            coordinates = cv2.add(coordinates, cv2.resize(offsets[index], (width, height)))
        cv2.remap(photo, coordinates, None, interpolation, scene, cv2.BORDER_REFLECT)
    return scenes


def _transpose_frames(clip: Frames) -> Frames:
    return np.ascontiguousarray(clip.swapaxes(1, 2))


def _to_monochrome(clip: Frames) -> Frames:
    grey = cv2.transform(clip.reshape(-1, *clip.shape[2:]), np.full((3, 3), 1 / 3))
    return np.asarray(grey, np.uint8).reshape(clip.shape)
