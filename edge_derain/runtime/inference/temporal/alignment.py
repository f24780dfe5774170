"""Warping a frame's neighbours on to it, wherever the camera or an object has moved."""

from __future__ import annotations

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Iterator, Sequence

import cv2
import numpy as np

from edge_derain.runtime.inference.temporal.changes import Neighbours
from edge_derain.runtime.inference.temporal.optical_flow import (
    MIN_SIDE,
    FlowEstimate,
    FlowEstimator,
    LumaFrame,
    Motion,
    get_pixel_grid,
    is_scene_cut,
    sample_bilinear,
)
from edge_derain.runtime.inference.temporal.pan_search import compute_mean_difference

FLOW_SKIP_FRAME_COUNT = 5  # after a frame without motion
# Motion may have started if the mean difference to the next frame exceeds the last one times the
# ratio, plus the margin in intensity levels. The flow is then not skipped.
ONSET_RATIO, ONSET_MARGIN = 1.2, 0.5
BAND_ROW_COUNT = 24  # downscaled rows; the full-size coordinates of one band stay in the CPU cache
# The flow is too coarse for thin static structures in front of motion, such as a branch, a railing
# or an on-screen clock. A pixel is left unwarped if, summed over STATIC_WINDOW, the warped
# difference exceeds STATIC_RATIO times the unwarped one by STATIC_MARGIN intensity levels a pixel.
STATIC_WINDOW, STATIC_RATIO, STATIC_MARGIN = (3, 3), 1.5, 6


class Aligner:
    """Aligns the frames of one stream. While nothing moves, most frames skip the optical flow."""

    def __init__(self) -> None:
        self._backward_estimator, self._forward_estimator = FlowEstimator(), FlowEstimator()
        self._skip_count = 0
        self._was_moving = self._is_onset = False
        self._forward_difference = math.inf

    def estimate_motions(
        self, current: LumaFrame, previous_result: LumaFrame | None, next_frame: LumaFrame | None
    ) -> tuple[Motion | None, Motion | None]:
        """Return the backward and the forward motion. None means that no warp is needed."""
        self._detect_onset(current, next_frame)
        backward = self._estimate_backward_motion(current, previous_result)
        return backward, self._estimate_forward_motion(
            current, next_frame, backward, has_history=previous_result is not None
        )

    def align_neighbours(
        self,
        current: LumaFrame,
        history: tuple[LumaFrame, LumaFrame] | None,
        next_frame: LumaFrame | None,
    ) -> Neighbours:
        """Warp the previous result and frame (`history`) and the next frame on to `current`.

        A neighbour on the other side of a scene cut is omitted.
        """
        self._detect_onset(current, next_frame)
        # While something moves, the two directions run in parallel. OpenCV's own threads gain
        # little on these small images.
        is_parallel = self._was_moving and bool(history) and cv2.getNumThreads() > 1
        with ThreadPoolExecutor(1) as worker:
            pending_flow = None
            if is_parallel and next_frame:
                pending_flow = worker.submit(
                    self._forward_estimator.estimate_flow, current, next_frame
                )
            backward = self._estimate_backward_motion(current, history and history[0])
            self._was_moving = backward is not None
            arguments = history or (), backward, current
            pending_warp = worker.submit(_warp_frames, *arguments) if is_parallel else None
            forward = self._estimate_forward_motion(
                current, next_frame, backward, bool(history), pending_flow
            )
            warped_next = _warp_frames([next_frame] if next_frame else (), forward, current)
            warped_history = pending_warp.result() if pending_warp else _warp_frames(*arguments)
        previous_result, previous_luma = warped_history or (None, None)
        return Neighbours(previous_result, previous_luma, *warped_next)

    def _detect_onset(self, current: LumaFrame, next_frame: LumaFrame | None) -> None:
        if self._is_onset:  # the motion that began after the last frame is now behind this one
            self._skip_count = 0
        self._is_onset = False
        if next_frame and not _is_too_small(current):
            difference = compute_mean_difference(current.downscaled, next_frame.downscaled)
            self._is_onset = difference > ONSET_RATIO * self._forward_difference + ONSET_MARGIN
            self._forward_difference = difference

    def _estimate_backward_motion(
        self, current: LumaFrame, previous_result: LumaFrame | None
    ) -> Motion | None:
        self._skip_count -= 1
        if previous_result is None or _is_too_small(current):
            return None
        is_skipping = self._skip_count >= 0 and not self._is_onset
        if is_skipping and not is_scene_cut(current.downscaled, previous_result.downscaled):
            return None
        backward = self._backward_estimator.estimate_flow(current, previous_result).to_motion()
        self._skip_count = 0 if backward else FLOW_SKIP_FRAME_COUNT
        return backward

    def _estimate_forward_motion(
        self,
        current: LumaFrame,
        next_frame: LumaFrame | None,
        backward: Motion | None,
        has_history: bool,
        pending_flow: Future[FlowEstimate] | None = None,
    ) -> Motion | None:
        if next_frame is None or _is_too_small(current):
            return None
        is_static = has_history and not (backward or self._is_onset)
        if is_static and not is_scene_cut(current.downscaled, next_frame.downscaled):
            return None
        # The previous result has no rain, so its motion shows where the flow is reliable.
        prior = backward if backward and not backward.is_cut else None
        if pending_flow:
            return pending_flow.result().to_motion(prior)
        return self._forward_estimator.estimate_flow(current, next_frame).to_motion(prior)


def _is_too_small(frame: LumaFrame) -> bool:
    return min(frame.luma.shape) < MIN_SIDE * frame.downscale_factor


def _warp_frames(
    frames: Sequence[LumaFrame], motion: Motion | None, current: LumaFrame
) -> list[np.ndarray]:
    """Warp `frames` on to `current`. The last one, an input frame, shows which pixels move.

    Across a scene cut, no frames are returned.
    """
    if motion and motion.is_cut:
        return []
    if motion is None or not frames:
        return [frame.luma for frame in frames]
    lumas = [frame.luma for frame in frames]
    images = [luma.copy() for luma in lumas]
    # `cv2.remap` samples four channels almost as fast as one, but has no fast kernel for two.
    packed = cv2.merge(lumas * 2) if len(lumas) == 2 else None
    for box, (x, y) in _iter_band_coordinates(motion, current):
        bands = [image[box] for image in images]
        if packed is None:
            sample_bilinear(lumas[0], x, y, out=bands[0])
        else:
            cv2.split(sample_bilinear(packed, x, y), bands * 2)
        is_static = _find_static_pixels(current.luma[box], lumas[-1][box], bands[-1])
        for luma, band in zip(lumas, bands):
            cv2.copyTo(luma[box], is_static, band)
    return images


def _find_static_pixels(image: np.ndarray, unwarped: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """Return a mask of the pixels where `unwarped` matches `image` far better than `warped`."""
    warped_error, unwarped_error = cv2.absdiff(image, warped), cv2.absdiff(image, unwarped)
    excess = cv2.addWeighted(warped_error, 1, unwarped_error, -STATIC_RATIO, 128)
    return (cv2.blur(excess, STATIC_WINDOW) > 128 + STATIC_MARGIN).view(np.uint8)


def _iter_band_coordinates(
    motion: Motion, frame: LumaFrame
) -> Iterator[tuple[tuple[slice, slice], list[np.ndarray]]]:
    """For each band of rows, yield the full-size box that moves and its source x and y."""
    factor, (height, width) = frame.downscale_factor, frame.luma.shape
    # A border of one cell lets the interpolation reach the edge of a box and of the frame.
    flow = cv2.copyMakeBorder(motion.flow, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    grid = get_pixel_grid(*flow.shape[:2])
    # `cv2.resize` is three times faster on two planes than on two channels.
    planes = cv2.split(cv2.addWeighted(flow, factor, grid, factor, -(factor + 1) / 2))
    moving = np.ones_like(motion.confidence) if motion.is_global else motion.confidence
    for start in range(0, len(moving), BAND_ROW_COUNT):
        x, y, column_count, row_count = cv2.boundingRect(moving[start : start + BAND_ROW_COUNT])
        if not row_count:
            continue
        y += start
        top, bottom = y * factor, min((y + row_count) * factor, height)
        left, right = x * factor, min((x + column_count) * factor, width)
        bands = (plane[y : y + row_count + 2, x : x + column_count + 2] for plane in planes)
        upscaled = (
            cv2.resize(band, None, fx=factor, fy=factor)[factor:, factor:] for band in bands
        )
        coordinates = [plane[: bottom - top, : right - left] for plane in upscaled]
        yield np.s_[top:bottom, left:right], coordinates
