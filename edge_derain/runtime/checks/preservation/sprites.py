"""Alpha masks of the objects that a model must preserve. Each is float32, from 0 to 1."""

from __future__ import annotations

from typing import Sequence, Tuple

import cv2
import numpy as np

Polygon = Sequence[Tuple[float, float]]

_SUPERSAMPLING = 8
# Coordinates are fractions of the sprite's width and height.
_FIGURE: Sequence[Polygon] = (
    [(0.3, 0), (0.7, 0), (0.7, 0.17), (0.3, 0.17)],  # head
    [(0.1, 0.17), (0.9, 0.17), (1, 0.55), (0, 0.55)],  # torso and arms
    [(0.15, 0.55), (0.5, 0.55), (0.38, 1), (0.05, 1)],  # legs
    [(0.5, 0.55), (0.85, 0.55), (0.95, 1), (0.62, 1)],
)
_CAR: Sequence[Polygon] = (
    [(0, 0.4), (1, 0.45), (1, 0.85), (0, 0.85)],  # body
    [(0.1, 0.4), (0.2, 0), (0.65, 0), (0.8, 0.45), (0.74, 0.45), (0.62, 0.12), (0.23, 0.12)],
    [(0.1, 0.85), (0.3, 0.85), (0.26, 1), (0.14, 1)],  # wheels
    [(0.7, 0.85), (0.9, 0.85), (0.86, 1), (0.74, 1)],
)
_MOTORCYCLE: Sequence[Polygon] = (
    [(0.42, 0), (0.58, 0), (0.58, 0.16), (0.42, 0.16)],  # the rider's head
    [(0.32, 0.16), (0.58, 0.16), (0.78, 0.45), (0.56, 0.36), (0.56, 0.6), (0.28, 0.6)],  # torso
    [(0.05, 0.55), (0.7, 0.6), (0.78, 0.42), (0.92, 0.75), (0.1, 0.78)],  # frame
    [(0, 0.75), (0.28, 0.75), (0.22, 1), (0.06, 1)],  # wheels
    [(0.72, 0.75), (1, 0.75), (0.94, 1), (0.78, 1)],
)


def draw_figure(height: int) -> np.ndarray:
    return _rasterize_polygons(_FIGURE, round(height / 3), height)


def draw_car(length: int) -> np.ndarray:
    return _rasterize_polygons(_CAR, length, round(length * 0.4))


def draw_motorcycle(size: int) -> np.ndarray:
    return _rasterize_polygons(_MOTORCYCLE, size, size)


def draw_lamp(diameter: int) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    outline = [(0.5 + np.cos(angle) / 2, 0.5 + np.sin(angle) / 2) for angle in angles]
    return _rasterize_polygons([outline], diameter, diameter)


def draw_marking(width: int, height: int, slant: int) -> np.ndarray:
    """Draw a lane marking whose top is `slant` pixels to the right of its bottom."""
    offset = slant / (width + slant)
    outline = [(offset, 0), (1, 0), (1 - offset, 1), (0, 1)]
    return _rasterize_polygons([outline], width + slant, height)


def _rasterize_polygons(polygons: Sequence[Polygon], width: int, height: int) -> np.ndarray:
    canvas = np.zeros((height * _SUPERSAMPLING, width * _SUPERSAMPLING), np.float32)
    for polygon in polygons:
        vertices = np.rint(np.multiply(polygon, canvas.shape[::-1])).astype(np.int32)
        cv2.fillPoly(canvas, [vertices], (1.0,))
    return cv2.resize(canvas, (width, height), interpolation=cv2.INTER_AREA)
