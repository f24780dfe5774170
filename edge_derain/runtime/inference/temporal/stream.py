"""Deraining consecutive frames: frame history, and skipping inference while there is no rain."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Iterable, NamedTuple

import cv2
import numpy as np

from edge_derain.runtime.inference.bundle import FRAME, VIDEO
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import FunctionModel, LoadedModel
from edge_derain.runtime.inference.pixel_format import PixelFormat
from edge_derain.runtime.inference.temporal.alignment import Aligner
from edge_derain.runtime.inference.temporal.changes import (
    CHANGES,
    Neighbours,
    compute_frame_differences,
    rgb_to_luma,
)
from edge_derain.runtime.inference.temporal.motion_guard import (
    find_protected_mask,
    measure_unexplained,
)
from edge_derain.runtime.inference.temporal.optical_flow import LumaFrame
from edge_derain.runtime.inference.temporal.rain_detector import (
    RainDetector,
    RainMeasurement,
    compute_evidence_scale,
    measure_rain,
)
from edge_derain.runtime.inference.temporal.rain_screening import is_rain_free
from edge_derain.runtime.inference.temporal.stream_frame import PlanarImage, StreamFrame
from edge_derain.runtime.inference.temporal.withholding import apply_max_sigma, withhold_residual
from edge_derain.runtime.inference.tiling import Tensors

# Increment this when the alignment or a guard changes a video model's results.
STREAM_VERSION = 3
# The frame rate assumed for frames without a timestamp: that of a typical detection stream.
MIN_FRAME_RATE = 5
# A frame is a compressed duplicate if its RMS difference from the original is at most
# REPEAT_FRACTION of the baseline difference, which is capped at MAX_BASELINE_DIFFERENCE levels.
REPEAT_FRACTION, MAX_BASELINE_DIFFERENCE = 0.25, 4.0
# The baseline is the minimum of this many recent differences, so that a cut cannot raise it.
BASELINE_FRAME_COUNT = 8
MAX_REPEAT_COUNT = 5  # more consecutive duplicates are treated as a static scene
# The network runs at least this often, which updates the sigma of frames that pass through.
MAX_SCREENING_SECONDS = 30
MAX_RAIN_FRAME_COUNT = 4  # frames; a pixel value that persists this long belongs to the scene
_ALLOCATOR_WARM_UP_BYTES = 30 << 20  # glibc adapts to blocks of up to 32 MiB


@dataclass(frozen=True)
class _History:
    """The last frame that was not a duplicate, and its result."""

    frame: StreamFrame
    result: LumaFrame | None = None
    """The result's luma. None if the frame passed through."""
    derained: np.ndarray | None = None
    """The RGB result, for duplicates. None if none can follow, or the frame passed through."""


class _PendingFrame(NamedTuple):
    """A frame whose result is not returned yet, and the caller's data for that result."""

    frame: StreamFrame
    pixel_format: PixelFormat
    payload: object


class Stream:
    """The state of one video or camera. Not thread-safe.

    It copies what it keeps of a frame or a result, so callers may reuse their buffers. A video
    model needs the next frame, so its results are delayed by one frame. Unless `always_on` is set,
    frames without rain pass through unchanged, and inference runs only often enough to detect rain.

    Args:
        bgr: Whether colour frames and their results are in OpenCV's channel order.
        caller: The `caller` for `LoadedModel.run`. The default is the stream itself.
        max_sigma: Pixels with a higher calibrated sigma are left unchanged.
        align: Whether to compensate motion. Standalone video models do not.
    """

    def __init__(
        self,
        model: LoadedModel | FunctionModel,
        always_on: bool = False,
        bgr: bool = False,
        caller: object = None,
        max_sigma: float | None = None,
        align: bool = True,
    ) -> None:
        self._model, self._is_temporal, self._always_on = model, model.kind == VIDEO, always_on
        self._bgr, self._caller = bgr, caller
        self._max_sigma, self._align = max_sigma, align
        self.frame_count = 0
        """The number of frames pushed."""
        self.network_runs = 0
        """The number of inferences. Most frames without rain are skipped."""
        # Freeing one large block raises glibc's dynamic mmap and trim thresholds. Otherwise it
        # returns the temporaries of each frame to the kernel, and the next frame faults them in.
        np.empty(_ALLOCATOR_WARM_UP_BYTES, np.uint8)
        self._reset_state()

    def _reset_state(self) -> None:
        self._detector = RainDetector()
        self._aligner = Aligner() if self._align else None
        self._pending: _PendingFrame | None = None
        self._history: _History | None = None
        self._last_result: Derained | None = None
        self._last_inference_time = 0.0
        # A frame is replaced by its luma once that is needed, which frees its other buffers.
        self._recent_frames: deque[StreamFrame | np.ndarray] = deque(maxlen=MAX_RAIN_FRAME_COUNT)
        self._repeat_count = 0
        self._recent_differences: deque[float] = deque(maxlen=BASELINE_FRAME_COUNT)

    def push(
        self, frame: np.ndarray, seconds: float | None = None, payload: object = None
    ) -> list[Derained]:
        """Add a frame with the timestamp `seconds`, and return the finished results in order.

        `payload` is opaque, and is returned as the `payload` of this frame's result.
        """
        pixel_format = PixelFormat.from_frame(frame, self._bgr)
        return self._push_source(pixel_format.to_rgb(frame).copy(), pixel_format, seconds, payload)

    def push_planar(
        self, image: PlanarImage, seconds: float | None = None, payload: object = None
    ) -> list[Derained]:
        """Like `push`, for a decoded frame. It is converted to RGB only if something reads that."""
        return self._push_source(image, PixelFormat((3,), self._bgr), seconds, payload)

    def _push_source(
        self,
        source: np.ndarray | PlanarImage,
        pixel_format: PixelFormat,
        seconds: float | None,
        payload: object,
    ) -> list[Derained]:
        frame = StreamFrame(
            source, self.frame_count / MIN_FRAME_RATE if seconds is None else seconds
        )
        self.frame_count += 1
        previous = self._pending.frame if self._pending else self._history and self._history.frame
        is_resized = previous and previous.source_luma.shape != frame.source_luma.shape
        results = self.flush() if is_resized else []
        frame.is_repeat = is_repeat = self._is_temporal and self._is_repeat(frame.source_luma)
        current = _PendingFrame(frame, pixel_format, payload)
        if not self._is_temporal:
            return [self._make_result(current, None)]
        if self._pending:
            # A duplicate contains the same rain, which would be mistaken for part of the scene.
            results.append(self._make_result(self._pending, None if is_repeat else current.frame))
        self._pending = current
        return results

    def flush(self) -> list[Derained]:
        """Return the pending result, if any, and clear the history."""
        results = [self._make_result(self._pending, None)] if self._pending else []
        self._reset_state()
        return results

    def run_clip(self, frames: Iterable[np.ndarray]) -> list[Derained]:
        """Return the results of a whole short clip, and clear the history."""
        return [result for frame in frames for result in self.push(frame)] + self.flush()

    def _make_result(self, pending: _PendingFrame, next_frame: StreamFrame | None) -> Derained:
        result = pending.pixel_format.convert_result(self._derain_frame(pending.frame, next_frame))
        result.payload = pending.payload
        return result

    def _is_repeat(self, luma: np.ndarray) -> bool:
        previous = self._pending.frame if self._pending else None
        original = self._history.frame if self._history and self._repeat_count else previous
        if original is None:
            return False
        difference = cv2.norm(luma, original.source_luma) / luma.size**0.5
        if difference <= REPEAT_FRACTION * min(self._recent_differences, default=0.0):
            self._repeat_count += 1
        else:
            self._repeat_count = 0
            self._recent_differences.append(min(difference, MAX_BASELINE_DIFFERENCE))
        return 0 < self._repeat_count <= MAX_REPEAT_COUNT

    def _derain_frame(self, frame: StreamFrame, next_frame: StreamFrame | None) -> Derained:
        if frame.is_repeat:
            return self._derain_repeat(frame)
        if self._is_temporal:
            self._recent_frames.append(frame)
        if not self._always_on and self._can_skip_inference(frame, next_frame):
            self._history = _History(frame)
            return self._make_pass_through_result(frame)

        inputs = self._build_inputs(frame, next_frame)
        result = self._model.run(inputs, self._caller or self)
        self.network_runs, self._last_inference_time = self.network_runs + 1, frame.timestamp
        measurement = measure_rain(frame.image, result, is_single_image=not self._is_temporal)
        if self._is_temporal and not self._detector.is_raining:
            previous_luma = self._history.frame.luma_frame if self._history else None
            scale = compute_evidence_scale(frame.luma_frame, previous_luma)
            measurement = measurement._replace(evidence=scale * measurement.evidence)
        # Without the next frame, objects that have just appeared are detected as rain.
        is_reliable = next_frame is not None or self._history is None or not self._is_temporal
        # A first frame can hide its rain, so finding none there does not start a pause.
        if self._history or measurement.indicates_rain or not self._is_temporal:
            self._detector.update_state(measurement, frame.timestamp, is_confident=is_reliable)
        rain = measurement.rain if self._detector.is_raining else 0.0
        if not rain and not self._always_on:
            self._history = _History(frame)
            self._last_result = Derained(
                frame.image, _make_median_codes(result.codes), result.tables, rain=0.0
            )
            return self._make_pass_through_result(frame)
        result.rain = rain
        if not self._is_temporal:  # an image model needs no history
            apply_max_sigma(result, frame.image, self._max_sigma)
        else:
            protected_mask = find_protected_mask(measure_unexplained(inputs[CHANGES]), result.codes)
            if protected_mask is not None:
                withhold_residual(result, frame.image, protected_mask)
            result_luma = self._clamp_result_luma(rgb_to_luma(result.image))
            apply_max_sigma(result, frame.image, self._max_sigma)
            derained = result.image.copy() if next_frame is None else None  # a duplicate may follow
            self._history = _History(frame, result_luma, derained)
        self._last_result = Derained(frame.image, result.codes, result.tables, result.rain)
        return result

    def _can_skip_inference(self, frame: StreamFrame, next_frame: StreamFrame | None) -> bool:
        """Skip between two runs of the detector, and if `is_rain_free` makes one unnecessary."""
        if self._detector.try_skip_inference(frame.timestamp):
            return True
        is_recent = 0 < frame.timestamp - self._last_inference_time < MAX_SCREENING_SECONDS
        if self._detector.is_raining or not (is_recent and self._history and next_frame):
            return False
        frames = self._history.frame, frame, next_frame
        if not is_rain_free(*(each.source_luma for each in frames)):
            return False
        self._detector.update_state(RainMeasurement(0, 0), frame.timestamp, is_confident=True)
        return True

    def _clamp_result_luma(self, result_luma: np.ndarray) -> LumaFrame:
        """Return the result's luma, clamped from below to the per-pixel minimum of recent frames.

        The network treats pixels brighter than its previous result as rain. Without the clamp, a
        region that it once made too dark would persist and grow.
        """
        if len(self._recent_frames) < MAX_RAIN_FRAME_COUNT:
            return LumaFrame(result_luma)
        lumas = [
            frame.luma_frame.luma if isinstance(frame, StreamFrame) else frame
            for frame in self._recent_frames
        ]
        self._recent_frames.extend(lumas)
        first, second, *others = lumas
        minimum = cv2.min(first, second)
        for luma in others:  # in place: allocating takes longer than comparing
            cv2.min(minimum, luma, minimum)
        return LumaFrame(cv2.max(result_luma, minimum, minimum))

    def _build_inputs(self, frame: StreamFrame, next_frame: StreamFrame | None) -> Tensors:
        if not self._is_temporal:
            return {FRAME: frame.image}
        history = None
        if self._history:
            previous_luma = self._history.frame.luma_frame
            history = self._history.result or previous_luma, previous_luma
        next_luma = next_frame.luma_frame if next_frame else None
        if self._aligner:
            neighbours = self._aligner.align_neighbours(frame.luma_frame, history, next_luma)
        else:
            frames = (*(history or (None, None)), next_luma)
            neighbours = Neighbours(*(other.luma if other else None for other in frames))
        return {
            FRAME: frame.image,
            CHANGES: compute_frame_differences(frame.luma_frame.luma, neighbours),
        }

    def _make_pass_through_result(self, frame: StreamFrame) -> Derained:
        assert self._last_result is not None
        codes, tables = self._last_result.codes, self._last_result.tables
        result = Derained(frame.copy_image, codes, tables, rain=0.0)
        result.is_pass_through = True
        return result

    def _derain_repeat(self, frame: StreamFrame) -> Derained:
        """Apply the residual of the original frame to its duplicate."""
        history, last_result = self._history, self._last_result
        assert history is not None and last_result is not None
        if history.derained is None:
            return self._make_pass_through_result(frame)
        residual = cv2.subtract(history.derained, history.frame.image, dtype=cv2.CV_16S)
        image = cv2.add(frame.image, residual, dtype=cv2.CV_8U)
        return Derained(image, last_result.codes, last_result.tables, last_result.rain)


def _make_median_codes(codes: np.ndarray) -> np.ndarray:
    """Fill a map with the median codes, which must also be valid for later skipped frames."""
    scale, shape = np.median(codes[::16, ::16], axis=(0, 1)).astype(np.uint16)
    uniform = np.full((*codes.shape[:2], 1), scale | shape << 8, "<u2").view(np.uint8)
    uniform.flags.writeable = False  # several results share it
    return uniform
