"""Splitting of footage into short windows, and estimation of camera motion within them."""

from __future__ import annotations

from itertools import product
from typing import Iterable, Iterator, NamedTuple, Sequence

import cv2
import numpy as np

from edge_derain.runtime.files import compute_sha256

WINDOW_LENGTH = 15
_DUPLICATE_FRAME_THRESHOLD = 2
_PATCH_SIDE, _MIN_PATCH_SIDE = 192, 16
_COMPARED_INDICES = 4, 7, 11, 14
_MAX_DARKENING_RATIO = 0.75


class Window(NamedTuple):
    """`WINDOW_LENGTH` consecutive, distinct uint8 RGB frames of one size, with timestamps."""

    frames: list[np.ndarray]
    timestamps: list[float]

    def compute_fingerprint(self) -> int:
        """Return a 64-bit hash that identifies this window in a later run."""
        return int(compute_sha256(self.frames[0][::4, ::4].tobytes())[:16], 16)


def iter_windows(timed_frames: Iterable[tuple[np.ndarray, float]]) -> Iterator[Window]:
    """Yield non-overlapping windows. Each one is cleared when the next is requested.

    Duplicate frames are dropped, because their rain would appear static.
    """
    window, previous = Window([], []), None
    for frame, timestamp in timed_frames:
        if previous is None or frame.shape != previous.shape:
            window = Window([], [])
        elif cv2.norm(frame, previous, cv2.NORM_INF) <= _DUPLICATE_FRAME_THRESHOLD:
            continue
        previous = frame
        window.frames.append(frame)
        window.timestamps.append(timestamp)
        if len(window.frames) == WINDOW_LENGTH:
            yield window
            window.frames.clear()  # so that two windows are never in memory together
            window = Window([], [])


def estimate_camera_shift(frames: Sequence[np.ndarray]) -> float:
    """Return the maximum displacement from the start of the window, in pixels.

    The result is the median of four patches, so that one large moving object does not affect it.
    """
    height, width = frames[0].shape[:2]
    side = min(_PATCH_SIDE, height // 2, width // 2)
    if side < _MIN_PATCH_SIDE:
        return 0.0
    shifts = []
    for row, column in product((1, 3), repeat=2):
        top, left = row * height // 4 - side // 2, column * width // 4 - side // 2
        patches = [
            frame[top : top + side, left : left + side, 1].astype(np.float32) for frame in frames
        ]
        reference = np.minimum.reduce(patches[:3])  # the minimum removes most streaks
        shifts.append(
            max(_estimate_patch_shift(reference, patches[index]) for index in _COMPARED_INDICES)
        )
    return float(np.median(shifts))


def _estimate_patch_shift(reference: np.ndarray, patch_after: np.ndarray) -> float:
    """Return a float32 patch's displacement, or 0 if no translation explains its change."""
    size = reference.shape[::-1]
    taper = cv2.createHanningWindow(size, cv2.CV_32F)
    first, second = ((patch - patch.mean()) * taper for patch in (reference, patch_after))
    origin = cv2.phaseCorrelate(first, first)[0]  # half a pixel off for some sizes
    x, y = np.subtract(cv2.phaseCorrelate(first, second)[0], origin)

    def compute_darkening(sign: int) -> float:
        transform = np.array([[1, 0, sign * x], [0, 1, sign * y]])
        warped = cv2.warpAffine(reference, transform, size, borderMode=cv2.BORDER_REPLICATE)
        return float((np.maximum(warped - patch_after, 0) * taper).sum())

    # On a textureless scene the correlation tracks the rain. Rain only brightens, so a translation
    # is accepted only if it leaves less darkening than both zero and the opposite translation.
    is_translation = compute_darkening(1) < _MAX_DARKENING_RATIO * min(
        compute_darkening(0), compute_darkening(-1)
    )
    return float(np.hypot(x, y)) if is_translation else 0.0
