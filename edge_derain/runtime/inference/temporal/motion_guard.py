"""Finding the regions of a frame that its aligned neighbours cannot explain.

A pale object that moves by its own length between frames is bright in one frame only, as rain is.
Unlike most rain, it makes a difference over a wide area. A defocused drop does so too, but the
network is sure of those, so a region is protected only if its sigma is also high.
"""

from __future__ import annotations

import cv2
import numpy as np

from edge_derain.runtime.inference.tables import NOMINAL_SIGMA
from edge_derain.runtime.inference.temporal.changes import ZERO_DIFFERENCE

SAMPLE_STRIDE = 4  # pixels; the windows below are in samples
EROSION_WINDOW = 2, 2  # removes streaks
UNEXPLAINED_WINDOW, SIGMA_WINDOW, MARGIN_WINDOW = (7, 7), (3, 3), (3, 3)
# In intensity levels. Sigma is the nominal one, so that recalibration does not change the image.
MAX_UNEXPLAINED, MAX_MEAN_SIGMA = 4, 24

_ABSOLUTE_DIFFERENCES = np.abs(np.arange(256) - ZERO_DIFFERENCE).astype(np.uint8)
_SIGMA_LEVELS = np.rint(NOMINAL_SIGMA).astype(np.uint8)


def measure_unexplained(changes: np.ndarray) -> np.ndarray:
    """Return the local mean of the wide differences to the better neighbour, one per sample.

    The neighbours are the previous result and the next frame. A missing one explains nothing.
    """
    differences = cv2.LUT(subsample_image(changes, SAMPLE_STRIDE), _ABSOLUTE_DIFFERENCES)
    wide = cv2.blur(cv2.erode(differences, np.ones(EROSION_WINDOW, np.uint8)), UNEXPLAINED_WINDOW)
    return np.minimum(wide[..., 0], wide[..., 2])


def find_protected_mask(unexplained: np.ndarray, codes: np.ndarray) -> np.ndarray | None:
    """Return a uint8 H x W mask of the pixels to leave unchanged, or None if there are none."""
    is_unexplained = unexplained > MAX_UNEXPLAINED
    if not is_unexplained.any():
        return None
    sigma = cv2.LUT(subsample_image(codes, SAMPLE_STRIDE)[..., 0], _SIGMA_LEVELS)
    is_protected = is_unexplained & (cv2.blur(sigma, SIGMA_WINDOW) > MAX_MEAN_SIGMA)
    if not is_protected.any():
        return None
    mask = cv2.dilate(is_protected.view(np.uint8), np.ones(MARGIN_WINDOW, np.uint8))
    mask = cv2.resize(mask, None, None, SAMPLE_STRIDE, SAMPLE_STRIDE, cv2.INTER_NEAREST)
    return mask[: codes.shape[0], : codes.shape[1]]


def subsample_image(image: np.ndarray, stride: int) -> np.ndarray:
    """Return `image[::stride, ::stride]` as a contiguous array, faster than NumPy copies it."""
    rows = image[::stride]
    if image.shape[1] % stride:
        return np.ascontiguousarray(rows[:, ::stride])
    return cv2.resize(rows, (image.shape[1] // stride, len(rows)), interpolation=cv2.INTER_NEAREST)
