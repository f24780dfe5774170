"""The video model's second input: luma differences between a frame and its neighbours."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

CHANGES, CHANGES_CHANNEL_COUNT = "changes", 4
ZERO_DIFFERENCE = 128
# The sentinel for a missing neighbour. Rain cannot produce this difference.
MISSING = 0


class Neighbours(NamedTuple):
    """The luma of the images that a frame is compared with, each uint8 H x W or None."""

    previous_result: np.ndarray | None = None
    previous: np.ndarray | None = None
    """Without the previous input, a light that stays on is indistinguishable from rain."""
    next_frame: np.ndarray | None = None


def rgb_to_luma(image: np.ndarray) -> np.ndarray:
    """Return the full-range BT.601 luma of an RGB image, uint8 H x W."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def compute_frame_differences(current: np.ndarray, neighbours: Neighbours) -> np.ndarray:
    """Return uint8 H x W x 4: `current` minus each neighbour, plus ZERO_DIFFERENCE.

    The fourth channel is the minimum of the first and the third. It is high on pixels that are
    bright in this frame only, as rain is.
    """
    result_difference, previous_difference, next_difference = (
        np.full_like(current, MISSING)
        if neighbour is None
        else cv2.addWeighted(current, 1, neighbour, -1, ZERO_DIFFERENCE)
        for neighbour in neighbours
    )
    return cv2.merge(
        [
            result_difference,
            previous_difference,
            next_difference,
            cv2.min(result_difference, next_difference),
        ]
    )
