"""Selection of the footage windows with a reliable ground truth, and diagnosis of the others."""

from __future__ import annotations

from collections import Counter

import numpy as np

from edge_derain.runtime.checks.footage.ground_truth import GroundTruth, estimate_ground_truth
from edge_derain.runtime.checks.footage.windows import WINDOW_LENGTH, Window, estimate_camera_shift

MAX_CAMERA_SHIFT = 1.0  # pixels within one window
MAX_MOVING_FRACTION = 0.5
# Dry street footage measures up to 0.02%, and a light real rain over 0.5%.
MIN_RAIN_FRACTION = 0.001
# If a larger fraction of windows is shifted, the rest are probably misclassified as static.
_MAX_SHIFTED_FRACTION = 0.75

_CAMERA_MOTION, _SCENE_MOTION, _NO_RAIN = "camera motion", "scene motion", "no rain"


class WindowFilter:
    """Estimates ground truth for the windows of one source, and counts the rejected windows."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.window_count = self.usable_count = 0
        self._skip_counts: Counter[str] = Counter()
        self._moving_sum = self._rain_sum = 0.0

    @property
    def moving_fraction(self) -> float:
        """The fraction of the usable windows' pixels that is excluded because of motion."""
        return self._moving_sum / max(self.usable_count, 1)

    @property
    def rain_fraction(self) -> float:
        """The fraction of the remaining pixels that is covered by a visible streak."""
        return self._rain_sum / max(self.usable_count, 1)

    def estimate_if_usable(self, window: Window) -> list[GroundTruth]:
        """Return the ground truths of `window`, or an empty list if it is unusable."""
        self.window_count += 1
        if estimate_camera_shift(window.frames) > MAX_CAMERA_SHIFT:
            return self._skip_window(_CAMERA_MOTION)
        ground_truths = [*estimate_ground_truth(window.frames)]
        moving = _compute_mask_fraction([ground_truth.moving for ground_truth in ground_truths])
        if moving > MAX_MOVING_FRACTION:
            return self._skip_window(_SCENE_MOTION)
        # A slow lighting change can resemble a streak, but it persists across frames.
        rain = [ground_truth.visible_rain for ground_truth in ground_truths]
        transient = [
            current & ~before & ~after for before, current, after in zip(rain, rain[1:], rain[2:])
        ]
        if _compute_mask_fraction(transient) < MIN_RAIN_FRACTION * (1 - moving):
            return self._skip_window(_NO_RAIN)
        self.usable_count += 1
        self._moving_sum += moving
        self._rain_sum += _compute_mask_fraction(rain) / (1 - moving)
        return ground_truths

    def get_error_message(self, min_window_count: int) -> str | None:
        """Return an error message if the footage lacks `min_window_count` usable windows."""
        if self._skip_counts[_CAMERA_MOTION] > _MAX_SHIFTED_FRACTION * self.window_count:
            cause = _CAMERA_MOTION
        elif self.usable_count >= min_window_count:
            return None
        elif (
            self.window_count < min_window_count
            and self._skip_counts[_NO_RAIN] <= self.usable_count
        ):
            return (
                f"{self.name} has fewer than {min_window_count * WINDOW_LENGTH} distinct frames to "
                "use. Record at least ten seconds of rain."
            )
        else:
            cause = self._skip_counts.most_common(1)[0][0]
        window_summary = (
            f"{self._skip_counts[cause]} of {self.window_count} windows of {WINDOW_LENGTH} frames"
        )
        return {
            _CAMERA_MOTION: f"The camera moves in {self.name}: the scene shifts by more than "
            f"{MAX_CAMERA_SHIFT:g} pixel in {window_summary}. Use footage from a fixed camera.",
            _SCENE_MOTION: f"There is too much movement in {self.name}: over half of the frame "
            f"moves in {window_summary}. Use a segment with less motion.",
            _NO_RAIN: f"There is too little rain in {self.name}: almost no streaks are visible in "
            f"{window_summary}. Use footage in which the rain can be seen.",
        }[cause]

    def _skip_window(self, cause: str) -> list[GroundTruth]:
        self._skip_counts[cause] += 1
        return []


def _compute_mask_fraction(masks: list[np.ndarray]) -> float:
    return int(sum(map(np.count_nonzero, masks))) / (len(masks) * masks[0].size)
