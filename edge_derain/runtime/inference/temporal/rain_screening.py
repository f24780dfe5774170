"""A test without the network that shows most frames of a fixed camera to be free of rain.

Rain makes a pixel brighter than its surroundings in both neighbouring frames, which camera shake
and compression rarely do. Moving objects do, so pixels near a difference between those two frames
are excluded. The test never detects rain: where it is inconclusive, as with a moving camera or
strong noise, the network decides.
"""

from __future__ import annotations

import cv2
import numpy as np

from edge_derain.runtime.inference.temporal.motion_guard import subsample_image
from edge_derain.runtime.inference.temporal.rain_detector import (
    MIN_SAMPLES_PER_SIDE,
    RAIN_ON_THRESHOLD,
    average_regions,
)

# All three are stricter than the detector's thresholds, even for luma in limited range.
MIN_DRY_REGION_FRACTION = 0.75
MIN_TRANSIENT_LEVELS, MAX_TRANSIENT_FRACTION = 5, 0.45 * RAIN_ON_THRESHOLD
MOTION_LEVELS = 8
_SHAKE_KERNEL = np.ones((3, 3), np.uint8)  # pixels
# In samples. The erosion removes the streaks of the neighbouring frames.
_EROSION_KERNEL, _MOTION_MARGIN_KERNEL = np.ones((2, 2), np.uint8), np.ones((7, 7), np.uint8)
MIN_STATIC_FRACTION = 0.5  # a region with fewer static samples counts as rainy


def is_rain_free(previous: np.ndarray, current: np.ndarray, next_frame: np.ndarray) -> bool:
    """Return whether `current` has too few transient pixels for rain. All are uint8 luma."""
    stride = max(max(current.shape) // MIN_SAMPLES_PER_SIDE, 1)
    background = cv2.dilate(cv2.max(previous, next_frame), _SHAKE_KERNEL)
    previous, current, next_frame, background = (
        subsample_image(luma, stride) for luma in (previous, current, next_frame, background)
    )
    motion = cv2.erode(cv2.absdiff(previous, next_frame), _EROSION_KERNEL)
    is_static = cv2.dilate(motion, _MOTION_MARGIN_KERNEL) <= MOTION_LEVELS
    is_transient = cv2.subtract(current, background) > MIN_TRANSIENT_LEVELS
    static_fractions = average_regions(is_static)
    is_region_dry = (static_fractions >= MIN_STATIC_FRACTION) & (
        average_regions(is_transient & is_static) <= MAX_TRANSIENT_FRACTION * static_fractions
    )
    return bool(is_region_dry.mean() > MIN_DRY_REGION_FRACTION)
