"""Compensation of a fixed camera's subpixel jitter, which makes sharp edges flicker."""

from __future__ import annotations

import cv2
import numpy as np

# Large enough for faint streaks to average out, since they are uncorrelated with edges.
_KERNEL_SIZE = 51, 51
# In pixels and intensity levels. A change that these cannot explain is a streak.
_MAX_SHIFT, _NOISE_LEVEL = 1.0, 3.0
_REGULARIZATION = 10.0  # suppresses the shift where the mean squared gradient is below about this


class SubpixelAligner:
    """Aligns a background with each frame, using one Lucas-Kanade iteration."""

    def __init__(self, background: np.ndarray, background_luma: np.ndarray) -> None:
        self._background, self._background_luma = background, background_luma
        self._gradients = x, y = [
            cv2.Sobel(background_luma, cv2.CV_32F, *order, ksize=1, scale=0.5)
            for order in ((1, 0), (0, 1))
        ]
        self._max_change = _MAX_SHIFT * cv2.magnitude(x, y) + _NOISE_LEVEL
        xx, yy, xy = (
            _compute_local_mean(x * x) + _REGULARIZATION,
            _compute_local_mean(y * y) + _REGULARIZATION,
            _compute_local_mean(x * y),
        )
        determinant = xx * yy - xy * xy
        self._weights = (yy * x - xy * y) / determinant, (xx * y - xy * x) / determinant

    def align_background(self, frame_luma: np.ndarray, moving: np.ndarray) -> np.ndarray:
        """Return the RGB background aligned with `frame_luma`, ignoring the `moving` pixels."""
        change = cv2.subtract(frame_luma, self._background_luma, dtype=cv2.CV_32F)
        change *= (np.abs(change) <= self._max_change) & ~moving
        horizontal, vertical = (
            weight * _compute_local_mean(gradient * change)
            for weight, gradient in zip(self._weights, self._gradients)
        )
        shift = cv2.cvtColor(horizontal + vertical, cv2.COLOR_GRAY2RGB)
        return cv2.add(self._background, shift, dtype=cv2.CV_8U)


def _compute_local_mean(values: np.ndarray) -> np.ndarray:
    return cv2.blur(values, _KERNEL_SIZE)
