"""Procedural backgrounds and rain. They share no code with the generator of the training data."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

# NumPy guarantees that RandomState generates the same sequence in every version.
Rng = np.random.RandomState


class StreakLayer(NamedTuple):
    pixels_per_streak: int
    length: int
    thickness: int
    blur_sigma: float
    intensity: int
    """The maximum, before blurring."""


def draw_street(width: int, height: int, rng: Rng) -> np.ndarray:
    """Return a daylight RGB scene with thin bright details: window frames, fences and twigs."""
    image = (
        _generate_noise(width, height, 96, rng) * 14 + _generate_noise(width, height, 12, rng) * 5
    )
    image = (image + 95).clip(0, 255).astype(np.uint8)
    for index in range(width * height // 5000):
        x, y = rng.randint(width), rng.randint(height)
        colour = (rng.randint(60, 130) + rng.randint(-15, 15, 3)).tolist()
        light = [level + 50 for level in colour]
        if index % 3 == 0:
            corner = x + rng.randint(20, 70), y + rng.randint(20, 60)
            cv2.rectangle(image, (x, y), corner, colour, cv2.FILLED)
            cv2.rectangle(image, (x + 5, y + 5), (x + 14, y + 18), light)
        elif index % 3 == 1:
            for post in range(x, x + 42, 7):
                cv2.line(image, (post, y), (post, y + 20), light)
            cv2.line(image, (x, y + 4), (x + 35, y + 4), light)
        else:
            for dx, dy in rng.randint(-20, 20, (5, 2)).tolist():
                cv2.line(image, (x, y), (x + dx, y - abs(dy) - 6), light, 1, cv2.LINE_AA)
    textured = cv2.GaussianBlur(image + _generate_noise(width, height, 2, rng) * 4, (0, 0), 0.6)
    return textured.clip(0, 255).astype(np.uint8)


def draw_night(width: int, height: int, rng: Rng) -> np.ndarray:
    """Return a dark grey scene with little texture, as an infrared camera records."""
    luma = cv2.cvtColor(draw_street(width, height, rng), cv2.COLOR_RGB2GRAY)
    dimmed = cv2.convertScaleAbs(cv2.GaussianBlur(luma, (0, 0), 1.5), alpha=0.5)
    return cv2.cvtColor(dimmed, cv2.COLOR_GRAY2RGB)


def add_rain(image: np.ndarray, layers: list[StreakLayer], slope: float, rng: Rng) -> np.ndarray:
    """Return `image` with one frame's streaks, which move `slope` pixels right per row."""
    height, width = image.shape[:2]
    rain = np.zeros((height, width), np.uint8)
    for layer in layers:
        streaks = np.zeros_like(rain)
        for x, y, length, intensity in rng.rand(width * height // layer.pixels_per_streak, 4):
            half_extent = np.multiply((slope, 1), layer.length * (0.25 + length / 4))
            start, end = (
                np.rint((x * width, y * height) + sign * half_extent).astype(int).tolist()
                for sign in (-1, 1)
            )
            level = layer.intensity * (0.3 + 0.7 * intensity)
            cv2.line(streaks, tuple(start), tuple(end), (level,), layer.thickness, cv2.LINE_AA)
        cv2.add(rain, cv2.GaussianBlur(streaks, (0, 0), layer.blur_sigma), rain)
    return cv2.add(image, cv2.cvtColor(rain, cv2.COLOR_GRAY2RGB))


def _generate_noise(width: int, height: int, scale: int, rng: Rng) -> np.ndarray:
    """Return smooth float32 RGB noise with features of `scale` pixels, mostly in the luma."""
    shape = height // scale + 2, width // scale + 2
    coarse = rng.randn(*shape, 1) + 0.3 * rng.randn(*shape, 3)
    return cv2.resize(coarse.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
