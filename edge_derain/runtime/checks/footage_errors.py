"""A model's error histogram on a user's footage, against the estimated ground truth."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable, Container, Iterator, Sequence

import numpy as np

from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.footage.ground_truth import GROUND_TRUTH_INDICES, GroundTruth
from edge_derain.runtime.checks.footage.reader import Footage
from edge_derain.runtime.checks.footage.window_filter import MAX_MOVING_FRACTION, WindowFilter
from edge_derain.runtime.checks.footage.windows import WINDOW_LENGTH, Window
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.temporal.stream import Stream

# Errors of neighbouring pixels are correlated, so a larger sample per frame adds little
# information.
_MAX_SAMPLED_PIXELS = 65_536
MIN_CALIBRATION_WINDOW_COUNT = 6


@dataclass(frozen=True)
class FootageSummary:
    """Statistics of the frames that were read and evaluated."""

    source: str
    width: int
    height: int
    frames: int
    """The number of distinct frames passed to the model."""
    judged_frames: int
    dry_frames: int
    """The number of evaluated frames, all rainy, in which the model detected no rain."""
    moving_share: float
    """The fraction of the evaluated frames' pixels that was excluded because of motion."""
    rain_share: float
    """The fraction of the remaining pixels that is covered by a visible streak."""
    site_calibration: bool
    """Whether a site calibration was evaluated instead of the bundle's tables."""

    @property
    def is_rain_missed(self) -> bool:
        """Whether the model detected no rain in most of the rainy frames."""
        return self.dry_frames > self.judged_frames / 2


WindowCallback = Callable[[Window, Sequence[GroundTruth]], None]
"""Receives a window and its ground truths, of which an unusable window has none."""


class FootageRun:
    """One pass of a stream over footage. The stream may skip inference, as it does in `run`.

    Windows without rain are derained but not counted, so that rain-free periods, whose errors are
    trivially small, cannot dominate the metrics.
    """

    def __init__(
        self, stream: Stream, footage: Footage, fitted_fingerprints: Container[int] = ()
    ) -> None:
        self._stream, self._footage = stream, footage
        self._fitted_fingerprints = fitted_fingerprints
        self._evaluated_frame_count = self._dry_frame_count = 0
        self._frame_shape = 0, 0
        self.window_filter = WindowFilter(footage.name)
        self.fitted_window_count = 0
        """The number of windows excluded because they are in `fitted_fingerprints`."""

    def iter_window_errors(
        self, on_window: WindowCallback | None = None
    ) -> Iterator[tuple[int, ErrorHistogram]]:
        """Yield the fingerprint and the errors of each usable window."""
        if preview := self._footage.preview:
            # Warm up first: a TensorRT engine build can take minutes, which would consume the
            # camera's capture duration.
            self._stream.run_clip([preview.to_rgb()])
        for window in self._footage.windows:
            self._frame_shape = window.frames[0].shape[:2]
            is_fitted = window.compute_fingerprint() in self._fitted_fingerprints
            self.fitted_window_count += is_fitted
            # `on_window` gets the same ground truths with and without a site calibration.
            window_filter = WindowFilter(self._footage.name) if is_fitted else self.window_filter
            ground_truths = window_filter.estimate_if_usable(window)
            histogram = self._count_errors(window, [] if is_fitted else ground_truths)
            if on_window:
                on_window(window, ground_truths)
            del ground_truths  # so that those of two windows are never in memory together
            if histogram.image_count:
                yield window.compute_fingerprint(), histogram

    def build_summary(self, site_calibration: bool) -> FootageSummary:
        """Describe the windows that have been read."""
        window_filter, (height, width) = self.window_filter, self._frame_shape
        frame_count = (window_filter.window_count + self.fitted_window_count) * WINDOW_LENGTH
        fractions = window_filter.moving_fraction, window_filter.rain_fraction
        return FootageSummary(
            window_filter.name,
            width,
            height,
            frame_count,
            self._evaluated_frame_count,
            self._dry_frame_count,
            *fractions,
            site_calibration,
        )

    def _count_errors(self, window: Window, ground_truths: list[GroundTruth]) -> ErrorHistogram:
        histogram = ErrorHistogram()
        ground_truth_by_index = dict(zip(GROUND_TRUTH_INDICES, ground_truths))
        for index, (frame, timestamp) in enumerate(zip(window.frames, window.timestamps)):
            payload = ground_truth_by_index.get(index), self._stream.frame_count
            for result in self._stream.push(frame, timestamp, payload):
                ground_truth, frame_index = result.payload
                if ground_truth and ground_truth.moving.mean() <= MAX_MOVING_FRACTION:
                    rainy, clean, image, codes = _sample_static_pixels(
                        ground_truth, result, frame_index
                    )
                    histogram.add(rainy, clean, image, codes, scene_index=0)
                    self._evaluated_frame_count += 1
                    self._dry_frame_count += result.rain == 0
        return histogram


def _sample_static_pixels(
    ground_truth: GroundTruth, result: Derained, frame_index: int
) -> list[np.ndarray]:
    """Subsample the static pixels on a grid, as one-row images for `ErrorHistogram.add`."""
    step = math.ceil(math.sqrt(ground_truth.moving.size / _MAX_SAMPLED_PIXELS))
    # The grid offset varies per frame, because errors can correlate with the network's stride.
    top, left = divmod(frame_index % step**2, step)
    grid = slice(top, None, step), slice(left, None, step)
    static_indices = np.flatnonzero(~ground_truth.moving[grid])
    arrays = ground_truth.rainy, ground_truth.clean, result.image, result.codes
    return [
        array[grid].reshape(1, -1, array.shape[2]).take(static_indices, axis=1) for array in arrays
    ]
