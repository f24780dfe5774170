"""Estimating the motion between two frames without following the rain.

Dense optical flow locks on to falling drops wherever the background is plain, and the aligned drops
would then look like part of the scene. The flow is therefore accepted only where it also aligns
the morphologically opened frames, in which no drops are left. Elsewhere the camera's global motion
is used, which is measured over the whole frame and so resolves a fraction of a pixel.

The opened frames also lack thin structures, such as a fence or the pillars of a tram. Rain falls,
so a sideways warp that significantly reduces the difference is accepted without them.

All lengths are in pixels of the downscaled frames.
"""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from edge_derain.runtime.inference.temporal.pan_search import (
    SIGNIFICANT_RESIDUAL_RATIO,
    search_pan,
)

DOWNSCALED_SIDE = 320  # approximate length of the longer side
MIN_SIDE = 24  # DIS needs room for its patches
PATCH_STRIDE, ITERATION_COUNT = 6, 6
OPENING_KERNEL = np.ones((9, 9), np.uint8)

# A warp is accepted if it leaves at most this fraction of the mean absolute difference...
MAX_RESIDUAL_RATIO = 0.85
# ...with a margin of MIN_GAIN intensity levels in LOCAL_WINDOW, and with none on the opened frames
# in OPENED_WINDOW, which is larger because the opening also removes most of the texture.
MIN_GAIN = 0.2
LOCAL_WINDOW, OPENED_WINDOW = (19, 15), (79, 63)
MIN_MOVING_FRACTION = 0.005
BLUR_KERNEL = np.ones((3, 3), np.uint8)  # softens the edge of the accepted flow

GLOBAL_SAMPLE_STRIDE = 16
# Interpolation alone lowers the difference between two noisy frames by a few percent.
MAX_GLOBAL_RESIDUAL_RATIO = 0.97
MIN_GLOBAL_DISPLACEMENT = 0.03

# The window and the margin with which a warp must meet SIGNIFICANT_RESIDUAL_RATIO.
SIGNIFICANT_WINDOW, MIN_SIGNIFICANT_GAIN = (39, 31), 1.0
FIGURE_WINDOW = 7, 7  # small enough to notice a figure beside a vehicle
# The mean absolute difference, in intensity levels, above which a pan is searched for. The search
# takes 2 ms, so the threshold is higher for a camera whose motion has been found.
MIN_UNWARPED_DIFFERENCE, MIN_WARPED_DIFFERENCE = 3, 8

CUT_LEVELS, CUT_FRACTION = 24, 0.5


class LumaFrame:
    """The luma of a frame, uint8 H x W, with lazily computed copies for motion estimation."""

    def __init__(self, luma: np.ndarray, downscale_factor: int | None = None) -> None:
        self.luma = luma
        self.downscale_factor = downscale_factor or max(round(max(luma.shape) / DOWNSCALED_SIDE), 1)

    @cached_property
    def downscaled(self) -> np.ndarray:
        image, factor = self.luma, self.downscale_factor
        while factor > 1:  # halving has by far the fastest kernel
            step = factor if factor % 2 else 2
            image = cv2.resize(image, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
            factor //= step
        return image

    @cached_property
    def opened(self) -> np.ndarray:
        """`downscaled` without the bright details that are smaller than OPENING_KERNEL."""
        return cv2.morphologyEx(self.downscaled, cv2.MORPH_OPEN, OPENING_KERNEL)


class Motion(NamedTuple):
    """The displacement from each downscaled pixel of one frame to its position in another."""

    flow: np.ndarray
    """float32 (x, y)."""
    confidence: np.ndarray
    """uint8: 255 where the dense flow was accepted, and 0 where it was rejected."""
    is_global: bool
    """Whether the camera moved. If not, `flow` is zero wherever `confidence` is."""
    is_cut: bool


class FlowEstimate(NamedTuple):
    """The dense and the global flow between two frames, before they are combined."""

    dense_flow: np.ndarray
    confidence: np.ndarray
    global_flow: np.ndarray | None
    is_cut: bool
    has_pan: bool = False
    """Whether `dense_flow` includes a shift from `search_pan`, which is not that of rain."""

    def to_flow(self) -> np.ndarray:
        """Return the combined flow, which is zero if almost nothing moves."""
        motion = self.to_motion()
        return motion.flow if motion else np.zeros_like(self.dense_flow)

    def to_motion(self, prior: Motion | None = None) -> Motion | None:
        """Return the motion, or None if almost nothing moves.

        With a `prior`, the dense flow is accepted only near pixels where that one was, unless
        it has a pan.
        """
        flow, confidence, global_flow, is_cut, has_pan = self
        if prior and not has_pan:
            near_prior = cv2.dilate(prior.confidence, np.ones(LOCAL_WINDOW, np.uint8))
            confidence = cv2.min(confidence, near_prior)
        is_moving = cv2.countNonZero(confidence) >= MIN_MOVING_FRACTION * confidence.size
        if global_flow is None and not is_moving and not is_cut:
            return None

        confidence = cv2.blur(confidence, BLUR_KERNEL.shape)
        weights = cv2.merge([confidence, confidence])
        local_flow = flow if global_flow is None else cv2.subtract(flow, global_flow)
        flow = cv2.multiply(local_flow, weights, scale=1 / 255, dtype=cv2.CV_32F)
        if global_flow is not None:
            flow = cv2.add(flow, global_flow)
        return Motion(flow, confidence, global_flow is not None, is_cut)


class FlowEstimator:
    """Not thread-safe, because DIS reuses its buffers."""

    def __init__(self) -> None:
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._dis.setFinestScale(0)
        self._dis.setPatchStride(PATCH_STRIDE)
        self._dis.setGradientDescentIterations(ITERATION_COUNT)

    def estimate_flow(self, current: LumaFrame, other: LumaFrame) -> FlowEstimate:
        """Estimate the flow from `current` to `other`."""
        estimate, global_error = self._estimate_with_dis(current, other)
        is_fixed = estimate.global_flow is None
        min_difference = MIN_UNWARPED_DIFFERENCE if is_fixed else MIN_WARPED_DIFFERENCE
        shift = search_pan(current.downscaled, other.downscaled, global_error, min_difference)
        return estimate if shift is None else self._merge_pan(current, other, estimate, shift)

    def _merge_pan(
        self, current: LumaFrame, other: LumaFrame, estimate: FlowEstimate, shift: np.ndarray
    ) -> FlowEstimate:
        """Refine `shift`, and use it where it is significantly better than `estimate`.

        It never becomes the global flow, because it may be that of a vehicle in the centre.
        """
        grid = get_pixel_grid(*current.downscaled.shape)
        shifted = LumaFrame(sample_bilinear(other.downscaled, grid + shift), downscale_factor=1)
        refined, _ = self._estimate_with_dis(current, shifted)
        flow, pan_flow = estimate.to_flow(), refined.to_flow() + shift
        error, pan_error = (
            cv2.absdiff(current.downscaled, sample_bilinear(other.downscaled, grid + each))
            for each in (flow, pan_flow)
        )
        mask = _find_significantly_improved(error, pan_error) & ~_find_improved(
            pan_error, error, SIGNIFICANT_RESIDUAL_RATIO, FIGURE_WINDOW, MIN_SIGNIFICANT_GAIN
        )
        # The flow also replaces the dense one just outside the mask, where confidence is blurred.
        dense_flow = cv2.copyTo(pan_flow, cv2.dilate(mask, BLUR_KERNEL), estimate.dense_flow)
        is_cut = estimate.is_cut and refined.is_cut
        confidence = estimate.confidence | mask
        return FlowEstimate(dense_flow, confidence, estimate.global_flow, is_cut, has_pan=True)

    def _estimate_with_dis(
        self, current: LumaFrame, other: LumaFrame
    ) -> tuple[FlowEstimate, np.ndarray]:
        """Also return each pixel's absolute difference after the global warp, if there is one."""
        image, other_image = current.downscaled, other.downscaled
        flow = self._dis.calc(image, other_image, None)  # type: ignore[call-overload]
        coordinates = cv2.add(flow, get_pixel_grid(*image.shape))
        warped = sample_bilinear(other_image, coordinates)
        is_cut = is_scene_cut(image, other_image) and is_scene_cut(image, warped)

        unwarped_error, warped_error = cv2.absdiff(image, other_image), cv2.absdiff(image, warped)
        confidence = _find_reliable_flow(current, other, coordinates, unwarped_error, warped_error)

        global_warp = _estimate_global_warp(current, other, coordinates)
        if global_warp is None:
            return FlowEstimate(flow, confidence, None, is_cut), unwarped_error
        global_flow, global_error = global_warp
        # On a repeating structure, the dense flow can match the wrong repetition.
        confidence = cv2.subtract(
            confidence, _find_significantly_improved(warped_error, global_error)
        )
        return FlowEstimate(flow, confidence, global_flow, is_cut), global_error


def _find_reliable_flow(
    current: LumaFrame,
    other: LumaFrame,
    coordinates: np.ndarray,
    unwarped_error: np.ndarray,
    warped_error: np.ndarray,
) -> np.ndarray:
    """Return a mask of the pixels where `coordinates` follow the scene and not the rain.

    The errors are the absolute differences of the frames without and with the warp.
    """
    opened_before = cv2.absdiff(current.opened, other.opened)
    opened_after = cv2.absdiff(current.opened, sample_bilinear(other.opened, coordinates))
    improved = _find_improved(
        unwarped_error, warped_error, MAX_RESIDUAL_RATIO, LOCAL_WINDOW, MIN_GAIN
    )
    confirmed = improved & _find_improved(
        opened_before, opened_after, MAX_RESIDUAL_RATIO, OPENED_WINDOW, 0
    )
    unconfirmed = improved & ~confirmed & _find_significantly_improved(unwarped_error, warped_error)
    if cv2.countNonZero(unconfirmed) < MIN_MOVING_FRACTION * unconfirmed.size:
        return confirmed
    # Along a vertical line the flow's y is arbitrary, so it is sideways if x alone does as well.
    sideways = cv2.merge([coordinates[..., 0], get_pixel_grid(*unwarped_error.shape)[..., 1]])
    sideways_error = cv2.absdiff(current.downscaled, sample_bilinear(other.downscaled, sideways))
    return confirmed | (unconfirmed & ~_find_significantly_improved(sideways_error, warped_error))


def _find_significantly_improved(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return _find_improved(
        before, after, SIGNIFICANT_RESIDUAL_RATIO, SIGNIFICANT_WINDOW, MIN_SIGNIFICANT_GAIN
    )


def _find_improved(
    before: np.ndarray, after: np.ndarray, ratio: float, window: tuple[int, int], margin: float
) -> np.ndarray:
    """Return a mask of the pixels around which the error `after` is below `ratio` * `before`."""
    gain = cv2.addWeighted(before, ratio, after, -1, 0, dtype=cv2.CV_32F)
    # The epsilon absorbs the rounding error that the box filter's running sum leaves.
    return cv2.compare(cv2.blur(gain, window), margin + 1e-3, cv2.CMP_GT)  # type: ignore[call-overload]


def _estimate_global_warp(
    current: LumaFrame, other: LumaFrame, coordinates: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Fit an affine transform to the dense `coordinates`.

    Return its flow and the absolute difference that it leaves, or None if the camera is fixed.
    """
    grid = get_pixel_grid(*coordinates.shape[:2])
    stride = min(GLOBAL_SAMPLE_STRIDE, min(grid.shape[:2]) // 6)
    sources, targets = (
        points[stride // 2 :: stride, stride // 2 :: stride].reshape(-1, 1, 2)
        for points in (grid, coordinates)
    )
    matrix, _ = cv2.estimateAffine2D(sources, targets, method=cv2.LMEDS, refineIters=1)
    if matrix is None:
        return None
    if np.abs(cv2.transform(sources, matrix) - sources).max() < MIN_GLOBAL_DISPLACEMENT:
        return None
    coordinates = cv2.transform(grid, matrix)
    interior = (slice(stride // 2, -stride // 2),) * 2
    error = cv2.absdiff(current.downscaled, sample_bilinear(other.downscaled, coordinates))
    before = cv2.norm(current.downscaled[interior], other.downscaled[interior], cv2.NORM_L1)
    after = cv2.norm(error[interior], cv2.NORM_L1)
    if after >= MAX_GLOBAL_RESIDUAL_RATIO * before:
        return None
    opened_before, opened_after = (
        cv2.norm(current.opened[interior], candidate[interior], cv2.NORM_L1)
        for candidate in (other.opened, sample_bilinear(other.opened, coordinates))
    )
    if opened_after >= opened_before:
        return None
    return cv2.subtract(coordinates, grid), error


def is_scene_cut(first: np.ndarray, second: np.ndarray) -> bool:
    changed_count = int(np.count_nonzero(cv2.absdiff(first, second) > CUT_LEVELS))
    return changed_count > CUT_FRACTION * first.size


def sample_bilinear(
    image: np.ndarray,
    coordinates: np.ndarray,
    y_coordinates: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Sample `image` at (x, y) `coordinates`, or at x `coordinates` and `y_coordinates`."""
    return cv2.remap(image, coordinates, y_coordinates, cv2.INTER_LINEAR, out, cv2.BORDER_REPLICATE)


@lru_cache(maxsize=8)
def get_pixel_grid(height: int, width: int) -> np.ndarray:
    """Return the (x, y) of each pixel, float32 H x W x 2."""
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
