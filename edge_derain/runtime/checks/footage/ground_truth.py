"""Estimation of rain-free ground truth from a window of fixed-camera frames.

A streak is bright, thin and brief, so other frames show the background behind it. Only the pixels
under streaks are replaced. The clean frame therefore keeps its sensor noise, which is not a model
error and which a model should not learn to remove.
"""

from __future__ import annotations

from functools import reduce
from typing import Iterator, NamedTuple, Sequence

import cv2
import numpy as np

from edge_derain.runtime.checks.footage.subpixel_alignment import SubpixelAligner
from edge_derain.runtime.checks.footage.windows import WINDOW_LENGTH

GROUND_TRUTH_INDICES = range(4, 12)
"""The window indices that get a ground truth. The other frames only provide context."""
VISIBLE_RAIN_THRESHOLD = 10

_MEDIAN_RANK = WINDOW_LENGTH // 2
_TEMPORAL_RADIUS = 2  # the number of neighbouring frames on each side
_STRIP_BYTES = 1 << 16  # keeps the strips of all frames in the CPU cache during sorting

# A streak must exceed the pixel's noise and the temporal flicker of sharp edges.
_MIN_STREAK_INTENSITY, _NOISE_WEIGHT, _EDGE_WEIGHT = 1.0, 0.6, 0.06
_MIN_VISIBLE_CONTRAST = (
    1.7  # the multiple of its threshold at which a streak counts as visible rain
)
_MAX_MEDIAN_BIAS = 16  # the maximum amount by which dense rain raises the temporal median

_MOTION_THRESHOLD = 12
_MAX_LIGHTING_CHANGE = 4  # of most of a frame's pixels, against their temporal medians
_MIN_OBJECT_SIZE, _MAX_STREAK_WIDTH, _MOTION_MARGIN = 3, 20, 10  # pixels


class GroundTruth(NamedTuple):
    """One frame with and without its rain, both uint8 RGB."""

    rainy: np.ndarray
    clean: np.ndarray
    moving: np.ndarray
    """Bool H x W: pixels with motion other than rain, where `clean` is unreliable."""
    visible_rain: np.ndarray
    """Bool H x W: static pixels where a streak adds more than VISIBLE_RAIN_THRESHOLD."""


def estimate_ground_truth(frames: Sequence[np.ndarray]) -> Iterator[GroundTruth]:
    """Yield the estimated ground truth for each of a window's `GROUND_TRUTH_INDICES`."""
    lumas = [_rgb_to_luma(frame) for frame in frames]
    ranked = _compute_order_statistics(lumas)
    # Rain only brightens, so the spread of a pixel's darkest values is noise.
    noise = cv2.blur(cv2.subtract(ranked[3], ranked[0]).astype(np.float32), (5, 5))
    edges = cv2.morphologyEx(ranked[_MEDIAN_RANK], cv2.MORPH_GRADIENT, _make_square_kernel(3))
    threshold = _MIN_STREAK_INTENSITY + _NOISE_WEIGHT * noise + np.float32(_EDGE_WEIGHT) * edges
    motion_threshold = _MOTION_THRESHOLD + 2 * int(np.median(noise[::8, ::8]))
    background = _estimate_background(frames, _estimate_rainy_frame_count(lumas, threshold))
    background_luma, median = _rgb_to_luma(background), ranked[_MEDIAN_RANK]
    aligner = SubpixelAligner(background, background_luma)
    del ranked, noise, edges

    for index in GROUND_TRUTH_INDICES:
        neighbourhood = lumas[index - _TEMPORAL_RADIUS : index + _TEMPORAL_RADIUS + 1]
        moving = _compute_motion_mask(neighbourhood, background_luma, median, motion_threshold)
        if _is_flash(lumas[index], median):
            moving = np.ones_like(moving)
        aligned_background = aligner.align_background(lumas[index], moving)
        excess = cv2.subtract(lumas[index], _rgb_to_luma(aligned_background), dtype=cv2.CV_32F)
        contrast = _apply_gaussian_blur(excess) / threshold
        streaks = cv2.dilate((contrast > 1).view(np.uint8), _make_square_kernel(3))
        clean = cv2.copyTo(
            cv2.min(frames[index], aligned_background), streaks, frames[index].copy()
        )
        visible_rain = (
            (excess > VISIBLE_RAIN_THRESHOLD) & (contrast > _MIN_VISIBLE_CONTRAST) & ~moving
        )
        yield GroundTruth(frames[index], clean, moving, visible_rain)


def _estimate_rainy_frame_count(lumas: Sequence[np.ndarray], threshold: np.ndarray) -> np.ndarray:
    """Estimate in how many of the window's frames rain covers each pixel."""
    frame_indices = range(_TEMPORAL_RADIUS, WINDOW_LENGTH - _TEMPORAL_RADIUS)
    count, detection_threshold = np.zeros_like(lumas[0]), 2 * threshold
    for index in frame_indices:
        darkest = reduce(cv2.min, lumas[index - _TEMPORAL_RADIUS : index + _TEMPORAL_RADIUS + 1])
        count += (
            _apply_gaussian_blur(cv2.subtract(lumas[index], darkest, dtype=cv2.CV_32F))
            > detection_threshold
        )
    return cv2.blur(count * np.float32(WINDOW_LENGTH / len(frame_indices)), (15, 15))


def _estimate_background(frames: Sequence[np.ndarray], rainy_frame_count: np.ndarray) -> np.ndarray:
    """Return each pixel's median over its rain-free frames, which are its darkest.

    The median over all frames would be too bright wherever rain is dense.
    """
    rank = ((WINDOW_LENGTH + 0.5 - rainy_frame_count) / 2).clip(0, _MEDIAN_RANK).astype(np.uint8)
    background = np.empty_like(frames[0])
    for rows in _iter_row_strips(frames[0]):
        ranked = _sort_lower_half([frame[rows] for frame in frames])
        selected = ranked[_MEDIAN_RANK].copy()
        for lower in range(rank[rows].min(), _MEDIAN_RANK):
            cv2.copyTo(ranked[lower], (rank[rows] == lower).view(np.uint8), selected)
        # Values below this bound belong to a passing object, not to the background.
        background[rows] = cv2.max(
            selected, cv2.subtract(ranked[_MEDIAN_RANK], np.full_like(selected, _MAX_MEDIAN_BIAS))
        )
    return background


def _is_flash(luma: np.ndarray, median: np.ndarray) -> bool:
    """Return whether most of the frame is brighter than usual, as in lightning."""
    return bool(np.median(cv2.subtract(luma[::8, ::8], median[::8, ::8])) > _MAX_LIGHTING_CHANGE)


def _compute_motion_mask(
    neighbourhood: Sequence[np.ndarray], background: np.ndarray, median: np.ndarray, threshold: int
) -> np.ndarray:
    """Return a mask of changes in the middle frame of `neighbourhood` that rain cannot cause."""

    def find_regions(change: np.ndarray, side: int) -> np.ndarray:
        return cv2.morphologyEx(
            (change > threshold).view(np.uint8), cv2.MORPH_OPEN, _make_square_kernel(side)
        )

    before, frame, after = neighbourhood[_TEMPORAL_RADIUS - 1 : _TEMPORAL_RADIUS + 2]
    dark = find_regions(cv2.subtract(background, reduce(cv2.min, neighbourhood)), _MIN_OBJECT_SIZE)
    wide = find_regions(cv2.subtract(frame, median), _MAX_STREAK_WIDTH + 1)
    persistent = find_regions(
        cv2.subtract(cv2.min(cv2.min(before, after), frame), median), _MIN_OBJECT_SIZE
    )
    return cv2.dilate(dark | wide | persistent, _make_square_kernel(2 * _MOTION_MARGIN + 1)).view(
        bool
    )


def _compute_order_statistics(frames: Sequence[np.ndarray]) -> list[np.ndarray]:
    strips = [
        _sort_lower_half([frame[rows] for frame in frames]) for rows in _iter_row_strips(frames[0])
    ]
    return [np.concatenate(rank) for rank in zip(*strips)]


def _sort_lower_half(frames: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return each pixel's order statistics, from the minimum up to the median.

    A partial bubble sort on whole arrays is many times faster than `np.sort`.
    """
    values = list(frames)
    for first in range(_MEDIAN_RANK + 1):
        for i in range(len(values) - 2, first - 1, -1):
            values[i : i + 2] = cv2.min(*values[i : i + 2]), cv2.max(*values[i : i + 2])
    return values[: _MEDIAN_RANK + 1]


def _iter_row_strips(frame: np.ndarray) -> Iterator[slice]:
    row_count = max(_STRIP_BYTES // frame[0].size, 1)
    return (slice(top, top + row_count) for top in range(0, len(frame), row_count))


def _apply_gaussian_blur(values: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(values, (5, 5), 1)


def _make_square_kernel(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


def _rgb_to_luma(frame: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
