"""Synthetic rainy video for timing. A stream's work per frame depends on the content."""

from __future__ import annotations

import itertools
import math
from typing import Iterator

import cv2
import numpy as np

CAMERAS = {"fixed": False, "moving": True}
"""Whether the camera moves, by name."""
PERIOD = 16
"""After this many frames, the moving camera is back where it started."""

_TRANSLATION, _ZOOM, _ROLL_DEGREES = 0.02, 0.02, 0.5  # amplitudes; translation is in frame widths
_PIXELS_PER_STREAK, _STREAK_LEVELS, _NOISE_LEVELS = 1000, 60, 4


def render_textured_scene(width: int, height: int) -> np.ndarray:
    """Return an RGB image with corners at every scale, which alignment can track."""
    rng, scene = np.random.default_rng(0), np.full((height, width, 3), 20, np.uint8)
    for cell in 96, 24, 6:
        blocks = rng.integers(60, size=(height // cell + 1, width // cell + 1, 3), dtype=np.uint8)
        scene += np.asarray(
            cv2.resize(blocks, (width, height), interpolation=cv2.INTER_NEAREST), np.uint8
        )
    return cv2.blur(scene, (2, 2))


def iter_rainy_frames(scene: np.ndarray, is_moving: bool) -> Iterator[np.ndarray]:
    """Yield `scene` indefinitely, each time with new rain and sensor noise."""
    rng, (height, width) = np.random.default_rng(0), scene.shape[:2]
    for frame_index in itertools.count():
        rain = rng.integers(_NOISE_LEVELS, size=(height, width), dtype=np.uint8)
        starts = rng.integers((width, height), size=(height * width // _PIXELS_PER_STREAK + 1, 2))
        streaks = np.stack([starts, starts + np.array([3, 20])], axis=1).astype(np.int32)
        cv2.polylines(rain, [*streaks], isClosed=False, color=(_STREAK_LEVELS,))
        background = (
            _simulate_camera_motion(scene, 2 * math.pi * frame_index / PERIOD)
            if is_moving
            else scene
        )
        yield cv2.add(background, cv2.cvtColor(rain, cv2.COLOR_GRAY2RGB))


def _simulate_camera_motion(scene: np.ndarray, phase: float) -> np.ndarray:
    height, width = scene.shape[:2]
    sine, cosine = math.sin(phase), math.cos(phase)
    warp = cv2.getRotationMatrix2D(
        (width / 2, height / 2), _ROLL_DEGREES * sine, 1 + _ZOOM * cosine
    )
    warp[:, 2] += _TRANSLATION * width * np.array([cosine, sine])
    return cv2.warpAffine(scene, warp, (width, height), borderMode=cv2.BORDER_REFLECT)
