"""Synthetic rain: generates a rainy frame and its training target from a rain-free photograph.

The two frames of a pair differ only in the streaks. Exposure, haze, focus, noise and compression
are identical, so a model learns to remove rain and to preserve everything else.
"""

import math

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
from edge_derain.data.synthetic.rain_presets import TYPICAL_HARD_RAIN, RainPreset, get_image_presets
from edge_derain.data.synthetic.simulated_camera import SimulatedCamera
from edge_derain.data.synthetic.streaks import Canvas, Floats, Wind

DRY_PROBABILITY = 0.08

# Scales the presets to resolutions from 360p to 1080p.
ZOOM = {LogUniform(0.75, 1.3): 0.65, LogUniform(1.3, 2.2): 0.35}
UPSCALED_PROBABILITY = 0.2
UPSCALING = LogUniform(1.2, 2.4)
WIND_DEGREES = {Uniform(-8, 8): 0.35, Uniform(-30, 30): 0.56, Uniform(-55, 55): 0.09}
WIND_SPREAD_DEGREES = LogUniform(0.5, 6.0)
UPRIGHT_ANGLE_FACTOR = 0.2  # multiplies the wind angle
OUTLIER_FRACTION = {Uniform(0, 0): 0.5, Uniform(0, 0.5): 0.5}
CURVATURE = {Uniform(0, 0): 0.7, Uniform(-0.003, 0.003): 0.3}

EDITED_ZOOM = Uniform(0.85, 1.2)
EDITED_SPREAD_DEGREES = LogUniform(0.2, 2.5)
EDITED_ADDITIVE_PROBABILITY = 0.8

NIGHT_PROBABILITY = 0.2
NIGHT_GAMMA = Uniform(1.3, 2.4)
NIGHT_EXPOSURE = Uniform(0.3, 0.9)
DAY_EXPOSURE = Uniform(0.4, 1.15)
HAZE_PROBABILITY = 0.35
HAZE_DENSITY = Uniform(0.05, 0.35)
HAZE_LEVEL = Uniform(120, 220)

ADDITIVE_PROBABILITY = 0.25
ADDITIVE_GAIN = 0.6
STREAK_LEVEL = Uniform(200, 275)
DAY_TINT = 0.06
LOCAL_COLOUR_PROBABILITY = 0.2
LOCAL_COLOUR_FRACTION = Uniform(0.3, 1.0)
LOCAL_COLOUR_BLUR_SIZE = 15
LAMP_TINT = 0.13
TINT_DEVIATION = 0.03
UNEVEN_PROBABILITY = 0.4
UNEVEN_GAIN = Uniform(0.0, 1.7)
UNEVEN_CELL = 96
MOTTLED_PROBABILITY = 0.5
MOTTLE_GAIN = Uniform(0.5, 1.5)
MOTTLE_CELL = LogUniform(2.5, 12)
SHARPEN_PROBABILITY = 0.35
SHARPEN_PEAK = Uniform(0.5, 1.0)
SHARPEN_THRESHOLD = Uniform(0.03, 0.25)
SHARPEN_SLOPE = Uniform(1.3, 3.5)
FAINT_PROBABILITY = 0.15
FAINT_GAIN = LogUniform(0.35, 0.8)
PARTIAL_PROBABILITY = 0.1
PARTIAL_GAIN = Uniform(-1.5, 2.0)
# The fraction of pixels whose opacity is at most the veil's. In a clip it is about 0.5, as in the
# ground truth estimated from footage. With that value on single frames, a model removes too little
# rain.
VEIL_QUANTILE, DENSE_VEIL_QUANTILE = Uniform(0.25, 0.5), 0.18
CLIP_VEIL_QUANTILE, DENSE_CLIP_VEIL_QUANTILE = Uniform(0.45, 0.75), 0.45
MAX_OPACITY = 0.97
# Rain composited after the camera model simulates a sharp lens and a high bit rate.
UNCOMPRESSED_PROBABILITY = 0.5
JOINT_COMPRESSION_PROBABILITY = 0.25


def synthesize_pair(
    photo: NDArray[np.uint8], rng: np.random.Generator, hard_rain: float = TYPICAL_HARD_RAIN
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return `(rainy, clean)`, both uint8 RGB H x W x 3 like `photo`.

    `clean` is the scene as the same camera would record it without streaks. With DRY_PROBABILITY
    there is no rain, and the two are equal. `hard_rain` is the frequency of opaque, wide and
    blob-like streaks, relative to their frequency in training.
    """
    preset, factor = sample_categorical(rng, get_image_presets(hard_rain)), 1.0
    if not preset.edited and sample_bernoulli(rng, UPSCALED_PROBABILITY):
        # Digital zoom and upscaling blur the streaks as much as the scene.
        factor = UPSCALING.sample(rng)
    height, width = photo.shape[:2]
    corner = photo[: math.ceil(height / factor), : math.ceil(width / factor)]
    rainy, clean = (
        np.asarray(cv2.resize(frame, (width, height), interpolation=cv2.INTER_CUBIC), np.uint8)
        for (frame,) in render_rainy_clip(corner[None], preset, rng)
    )
    return rainy, clean


def render_rainy_clip(
    scenes: NDArray[np.uint8], preset: RainPreset, rng: np.random.Generator
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return `(rainy, clean)` for T x H x W x 3 `scenes`, with one random camera and weather."""
    canvas = Canvas(scenes.shape[1], scenes.shape[2], frame_count=len(scenes))
    scene: MatLike = scenes.reshape(*canvas.shape, 3)
    night = not preset.edited and sample_bernoulli(
        rng, preset.night_probability or NIGHT_PROBABILITY
    )
    camera = SimulatedCamera()
    if not preset.edited:
        scene, camera = (
            _apply_exposure_and_haze(scene, rng, night=night),
            SimulatedCamera.sample(rng, night=night),
        )
    exposed = camera.add_blur_and_noise(scene, rng)
    dry = np.array(camera.compress(exposed), np.uint8)
    if sample_bernoulli(rng, DRY_PROBABILITY):
        return dry.reshape(scenes.shape).copy(), dry.reshape(scenes.shape)

    opacity, veil = _render_opacity(preset, canvas, rng, night=night)
    light = _compute_streak_light(scene, rng, edited=preset.edited, night=night)
    # Only neighbouring frames reveal the compression artifacts that a streak causes in the
    # background, so joint compression applies only to clips.
    compress_jointly = canvas.frame_count > 1 and sample_bernoulli(
        rng, JOINT_COMPRESSION_PROBABILITY
    )
    if not compress_jointly and sample_bernoulli(rng, UNCOMPRESSED_PROBABILITY):
        camera = SimulatedCamera()

    def record_with_opacity(layer_opacity: Floats) -> NDArray[np.uint8]:
        change = cv2.multiply(
            light, cv2.cvtColor(layer_opacity, cv2.COLOR_GRAY2RGB), dtype=cv2.CV_16S
        )
        if compress_jointly:
            recorded = camera.compress(cv2.add(exposed, camera.apply_blur(change), dtype=cv2.CV_8U))
        else:
            recorded = cv2.add(dry, camera.record_change(change), dtype=cv2.CV_8U)
        return np.asarray(recorded, np.uint8).reshape(scenes.shape)

    return record_with_opacity(opacity), dry.reshape(
        scenes.shape
    ) if veil is None else record_with_opacity(veil)


def _render_opacity(
    preset: RainPreset, canvas: Canvas, rng: np.random.Generator, *, night: bool
) -> tuple[Floats, Floats | None]:
    """Return the opacity of the rain, and that of the veil that stays in the target, if any.

    Dense streaks merge into a uniform veil. A model cannot distinguish it from haze or a brighter
    scene, so a target without it would only teach the model to darken images.
    """
    opacity = _render_rain_layers(preset, canvas, rng)
    if preset.edited:
        return opacity.clip(0, MAX_OPACITY), None
    if canvas.frame_count > 1:
        quantile = DENSE_CLIP_VEIL_QUANTILE if preset.dense else CLIP_VEIL_QUANTILE.sample(rng)
    else:
        quantile = DENSE_VEIL_QUANTILE if preset.dense else VEIL_QUANTILE.sample(rng)
    level = float(np.quantile(opacity[::4, ::4], quantile))
    frame = canvas.height, canvas.width
    gain = np.full(
        frame, FAINT_GAIN.sample(rng) if sample_bernoulli(rng, FAINT_PROBABILITY) else 1, np.float32
    )
    if night or sample_bernoulli(rng, UNEVEN_PROBABILITY):
        # Rain is most visible under a lamp or open sky, and barely visible under a roof.
        gain *= _sample_gain_map(frame, UNEVEN_CELL, UNEVEN_GAIN, rng)
    if sample_bernoulli(rng, PARTIAL_PROBABILITY):
        gain *= _sample_gain_map(frame, 2 * UNEVEN_CELL, PARTIAL_GAIN, rng).clip(0, 1)
    gain = np.tile(gain, (canvas.frame_count, 1))
    if preset.dense:
        opacity, veil = (opacity * gain).clip(0, MAX_OPACITY), (level * gain).clip(0, MAX_OPACITY)
        # The gaps between streaks are identifiable only over several frames.
        return opacity, veil if canvas.frame_count > 1 else np.minimum(veil, opacity)
    if sample_bernoulli(rng, MOTTLED_PROBABILITY):
        # A camera's denoiser and video codec fragment streaks.
        gain *= _sample_gain_map(canvas.shape, MOTTLE_CELL.sample(rng), MOTTLE_GAIN, rng)
    opacity = (opacity - level) * gain
    return (
        _sharpen_opacity(opacity, rng) if sample_bernoulli(rng, SHARPEN_PROBABILITY) else opacity
    ).clip(0, MAX_OPACITY), None


def _sharpen_opacity(opacity: Floats, rng: np.random.Generator) -> Floats:
    """Simulate video codecs and sharpening, which remove a streak's tails and flatten its peak."""
    peak = float(opacity.max()) * SHARPEN_PEAK.sample(rng) + 1e-3
    return peak * np.tanh(
        SHARPEN_SLOPE.sample(rng) * (opacity / peak - SHARPEN_THRESHOLD.sample(rng))
    )


def _apply_exposure_and_haze(photo: MatLike, rng: np.random.Generator, *, night: bool) -> MatLike:
    """Apply a random day or night exposure, and sometimes haze, to `photo`."""
    levels = np.arange(256) / 255
    if night:
        levels = 255 * NIGHT_EXPOSURE.sample(rng) * levels ** NIGHT_GAMMA.sample(rng)
    else:
        levels = 255 * DAY_EXPOSURE.sample(rng) * levels
        if sample_bernoulli(rng, HAZE_PROBABILITY):
            levels += HAZE_DENSITY.sample(rng) * (HAZE_LEVEL.sample(rng) - levels)
    return cv2.LUT(photo, np.clip(np.rint(levels), 0, 255).astype(np.uint8))


def _render_rain_layers(preset: RainPreset, canvas: Canvas, rng: np.random.Generator) -> Floats:
    """Return the summed opacity of all layers of `preset`, under one random wind."""
    angle = math.radians(sample_categorical(rng, WIND_DEGREES).sample(rng))
    if preset.upright:
        angle *= UPRIGHT_ANGLE_FACTOR
    if preset.edited or preset.upright:
        wind, zoom = Wind(angle, math.radians(EDITED_SPREAD_DEGREES.sample(rng))), EDITED_ZOOM
    else:
        spread = math.radians(WIND_SPREAD_DEGREES.sample(rng))
        wind = Wind(
            angle,
            spread,
            sample_categorical(rng, OUTLIER_FRACTION).sample(rng),
            sample_categorical(rng, CURVATURE).sample(rng),
        )
        zoom = sample_categorical(rng, ZOOM)
    factor, opacity = zoom.sample(rng), np.zeros(canvas.shape, np.float32)
    for layer in preset.layers:
        opacity += layer.render(canvas, wind, factor, rng)
    return opacity


def _sample_gain_map(
    shape: tuple[int, ...], cell_size: float, gain: Uniform, rng: np.random.Generator
) -> Floats:
    """Return a float32 H x W gain map that varies randomly over about `cell_size` pixels."""
    height, width = shape
    rows, columns = int(height / cell_size) + 2, int(width / cell_size) + 2
    gains = gain.sample_many(rng, rows * columns).reshape(rows, columns).astype(np.float32)
    return np.asarray(cv2.resize(gains, (width, height)), np.float32)


def _compute_streak_light(
    scene: MatLike, rng: np.random.Generator, *, edited: bool, night: bool
) -> MatLike:
    """Return the intensity that an opaque streak would add to each pixel, float32 H x W x 3."""
    if edited:
        colour = np.full(3, 255.0)
    else:
        warmth = rng.normal(0, LAMP_TINT if night else DAY_TINT) * np.array([1, 0, -1.3])
        colour = STREAK_LEVEL.sample(rng) * rng.normal(1 + warmth, TINT_DEVIATION)
    if not edited and sample_bernoulli(rng, LOCAL_COLOUR_PROBABILITY):
        # A drop refracts its surroundings, and codecs discard its own chroma.
        local_mean = cv2.blur(scene, (LOCAL_COLOUR_BLUR_SIZE,) * 2).astype(np.float32) + 16
        hue = local_mean / cv2.transform(local_mean, np.full((3, 3), 1 / 3))
        tint = 1 + LOCAL_COLOUR_FRACTION.sample(rng) * (hue - 1)
        return tint * float(ADDITIVE_GAIN * colour.mean())
    if sample_bernoulli(rng, EDITED_ADDITIVE_PROBABILITY if edited else ADDITIVE_PROBABILITY):
        occlusion, colour = 0, colour * (1.0 if edited else ADDITIVE_GAIN)
    else:
        occlusion = 1  # A drop occludes the scene for part of the exposure: a screen blend.
    return cv2.transform(
        scene.astype(np.float32), np.column_stack([-occlusion * np.eye(3), colour])
    )
