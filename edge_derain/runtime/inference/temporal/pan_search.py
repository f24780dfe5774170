"""An exhaustive search for a fast pan, which dense optical flow loses over repeating structures."""

from __future__ import annotations

import cv2
import numpy as np

MAX_SHIFT_FRACTION = 0.25  # of each side
MAX_SIDEWAYS_SLOPE = 0.5  # a steeper shift could be that of falling rain
# A significantly better warp leaves at most this fraction of the difference.
SIGNIFICANT_RESIDUAL_RATIO = 0.6


def search_pan(
    image: np.ndarray, other: np.ndarray, error: np.ndarray, min_difference: float
) -> np.ndarray | None:
    """Return the sideways shift (x, y) from `image` to `other` that reduces `error`, if any.

    `error` is each pixel's absolute difference under the current alignment. Nothing is searched if
    its mean is below `min_difference`.
    """
    top, left = (int(MAX_SHIFT_FRACTION * length) for length in image.shape)
    centre = np.s_[top:-top, left:-left]
    template, difference = image[centre], cv2.mean(error[centre])[0]
    if difference < min_difference:
        return None
    rows, columns = np.ogrid[-top : top + 1, -left : left + 1]
    is_sideways = np.abs(rows) <= MAX_SIDEWAYS_SLOPE * np.abs(columns)
    squared_errors = cv2.matchTemplate(other, template, cv2.TM_SQDIFF)
    _, _, (x, y), _ = cv2.minMaxLoc(squared_errors, is_sideways.view(np.uint8))
    match = other[y : y + template.shape[0], x : x + template.shape[1]]
    if compute_mean_difference(template, match) > SIGNIFICANT_RESIDUAL_RATIO * difference:
        return None
    return np.array([x - left, y - top], np.float32)


def compute_mean_difference(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / first.size
