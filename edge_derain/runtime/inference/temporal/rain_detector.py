"""Rain detection for images and streams, and scheduling of inference while there is no rain."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.tables import NOMINAL_SIGMA
from edge_derain.runtime.inference.temporal.changes import rgb_to_luma
from edge_derain.runtime.inference.temporal.motion_guard import subsample_image
from edge_derain.runtime.inference.temporal.optical_flow import LumaFrame

RAIN_THRESHOLD = 5  # a pixel that the network changes by more than this counts as rain
# In a rain-free scene, even with fast traffic, the network's changes are faint or come with a large
# sigma. A change is evidence of rain only if it is neither.
MIN_EVIDENCE_LEVELS, MIN_EVIDENCE_SIGMAS = 7, 1.5
MIN_SAMPLES_PER_SIDE = 320  # of the longer side
REGION_GRID = 6, 4  # columns, rows
# Moving objects affect a few regions, while rain may be visible only under a lamp or against a dark
# background.
REGION_QUANTILE = 0.67
# Hysteresis thresholds on the evidence in the region at REGION_QUANTILE.
RAIN_ON_THRESHOLD, RAIN_OFF_THRESHOLD = 0.002, 0.0007
# Without a previous frame, a video model is less certain, so its evidence counts for more.
FIRST_FRAME_EVIDENCE_SCALE = 2.5
# When the camera moves at a low frame rate, thin poles and lane markings pass for streaks, so the
# evidence counts for less. Motion is a difference between opened frames, which rain hardly changes.
MOTION_EVIDENCE_SCALE, MOTION_LEVELS, MIN_MOTION_FRACTION = 0.22, 3, 0.08
# Drops on the glass cover few regions, with a large sigma. They show as wide changes instead, by a
# model that also brightens pixels, which a model for streaks never does.
DROP_WINDOW, MIN_DROP_BRIGHTENING = (5, 5), 3  # samples, intensity levels

MAX_HOLD_SECONDS = 3.0  # seconds
MAX_DETECTION_DELAY_SECONDS = 0.501  # from the first rainy frame to the first derained one
# Inference runs slightly before the deadline, unless that is more than one frame in six.
DEFAULT_INFERENCE_INTERVAL, MIN_SKIP_COUNT = 0.399, 5


_EVIDENCE_THRESHOLDS = (
    (MIN_EVIDENCE_SIGMAS * NOMINAL_SIGMA).clip(MIN_EVIDENCE_LEVELS, 255).astype(np.uint8)
)


class RainMeasurement(NamedTuple):
    """The amount of rain that the network removed from one frame."""

    rain: float
    """The fraction of pixels with rain."""
    evidence: float
    """The fraction of pixels that are evidence of rain, in the region at REGION_QUANTILE."""

    @property
    def indicates_rain(self) -> bool:
        return self.evidence > RAIN_ON_THRESHOLD


def measure_rain(frame: np.ndarray, result: Derained, is_single_image: bool) -> RainMeasurement:
    """Measure the rain in an RGB `frame`. No test depends on the direction of a streak."""
    stride = max(max(frame.shape) // MIN_SAMPLES_PER_SIDE, 1)
    before, after, codes = (subsample_image(a, stride) for a in (frame, result.image, result.codes))
    change = rgb_to_luma(cv2.absdiff(before, after))
    is_evidence = change > cv2.LUT(codes[..., 0], _EVIDENCE_THRESHOLDS)
    by_region = np.sort(average_regions(is_evidence), None)
    evidence = float(by_region[int(REGION_QUANTILE * by_region.size)])
    if is_single_image:
        evidence = max(evidence, _measure_drops(before, after, change))
    rain = int(np.count_nonzero(change > RAIN_THRESHOLD)) / change.size
    return RainMeasurement(rain, evidence)


def compute_evidence_scale(current: LumaFrame, previous: LumaFrame | None) -> float:
    """Return the factor for a video model's evidence, while no rain has been detected."""
    if previous is None:
        return FIRST_FRAME_EVIDENCE_SCALE
    is_moving = cv2.absdiff(current.opened, previous.opened) > MOTION_LEVELS
    return MOTION_EVIDENCE_SCALE if is_moving.mean() > MIN_MOTION_FRACTION else 1.0


def _measure_drops(before: np.ndarray, after: np.ndarray, change: np.ndarray) -> float:
    """Return the fraction of the image from which drops on the glass were removed."""
    if cv2.subtract(after, before).max() <= MIN_DROP_BRIGHTENING:
        return 0.0
    wide_change = cv2.erode(change, np.ones(DROP_WINDOW, np.uint8))
    return int(np.count_nonzero(wide_change > MIN_EVIDENCE_LEVELS)) / change.size


def average_regions(mask: np.ndarray) -> np.ndarray:
    # Averaging is several times faster if the size is a multiple of the region grid.
    height, width = (
        max(length - length % count, min(length, count))
        for length, count in zip(mask.shape, REGION_GRID[::-1])
    )
    values = mask[:height, :width].astype(np.float32)
    return cv2.resize(values, REGION_GRID, interpolation=cv2.INTER_AREA)


class RainDetector:
    """Tracks whether it is raining. Timestamps are in seconds, from any origin."""

    def __init__(self) -> None:
        self.is_raining = False
        self._rain_start_time = self._last_detection_time = 0.0
        self._last_inference_time: float | None = None
        self._first_skip_time, self._skip_count = 0.0, 0
        self._was_detected = False

    def try_skip_inference(self, timestamp: float) -> bool:
        """Return whether inference can be skipped at `timestamp`. If so, record the skip."""
        if self.is_raining or self._was_detected or self._last_inference_time is None:
            return False
        if not self._skip_count:
            self._first_skip_time = timestamp
        elapsed = timestamp - self._last_inference_time
        is_due = elapsed >= DEFAULT_INFERENCE_INTERVAL and self._skip_count >= MIN_SKIP_COUNT
        next_timestamp = timestamp + elapsed / (self._skip_count + 1)
        if (
            is_due
            or elapsed <= 0
            or next_timestamp - self._first_skip_time > MAX_DETECTION_DELAY_SECONDS
        ):
            return False
        self._skip_count += 1
        return True

    def update_state(
        self, measurement: RainMeasurement, timestamp: float, *, is_confident: bool
    ) -> None:
        """Rain starts on one detection if `is_confident`, or else on two consecutive ones."""
        self._last_inference_time, self._skip_count = timestamp, 0
        if measurement.evidence > (RAIN_OFF_THRESHOLD if self.is_raining else RAIN_ON_THRESHOLD):
            if not self.is_raining:
                self.is_raining, self._rain_start_time = (
                    is_confident or self._was_detected,
                    timestamp,
                )
            self._last_detection_time, self._was_detected = timestamp, True
            return
        # Hold is_raining for the duration of the preceding detections, up to MAX_HOLD_SECONDS. A
        # single false positive has a duration of 0, so the next negative frame clears it.
        hold_seconds = min(self._last_detection_time - self._rain_start_time, MAX_HOLD_SECONDS)
        self.is_raining &= 0 <= timestamp - self._last_detection_time < hold_seconds
        self._was_detected = False
