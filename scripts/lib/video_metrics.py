"""Metrics of rain removal in video, all on luma. docs/video.md defines them."""

from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np

from edge_derain.runtime.checks.image_metrics import compute_psnr, compute_studio_luma
from edge_derain.runtime.checks.preservation.metrics import DAMAGE_THRESHOLD
from edge_derain.runtime.inference.temporal.changes import rgb_to_luma

Frames = np.ndarray
"""uint8 RGB, T x H x W x 3."""
DerainFunction = Callable[[Frames], Frames]

WARM_UP_FRAME_COUNT = 3  # frames that are run but not scored
MAX_PSNR = 60.0
STREAK_THRESHOLD, FALSE_MOTION_THRESHOLD, MOTION_THRESHOLD = 10, 15, 10
OBJECT_CONTRAST, OBJECT_SPACING, OBJECT_FIRST_FRAME, OBJECT_WARM_UP_FRAME_COUNT = 70, 56, 4, 2


def stack_luma(frames: Iterable[np.ndarray]) -> np.ndarray:
    return np.stack([compute_studio_luma(frame) for frame in frames])


def compute_capped_psnr(result: np.ndarray, reference: np.ndarray) -> float:
    return min(compute_psnr(result.ravel(), reference.ravel()), MAX_PSNR)


def compute_rain_removal(rainy: Frames, result: Frames) -> float:
    """For a fixed camera: the removed fraction of the streaks' excess over the temporal median."""
    before, after = stack_luma(rainy), stack_luma(result)
    median = np.median(before, axis=0)
    excess, residual = (
        (before - median)[WARM_UP_FRAME_COUNT:],
        (after - median)[WARM_UP_FRAME_COUNT:],
    )
    streaks = excess > STREAK_THRESHOLD
    return float(1 - np.abs(residual[streaks]).sum() / excess[streaks].sum())


def compute_false_motion_reduction(rainy: Frames, result: Frames) -> float:
    """For a fixed camera: the relative reduction in the pixels that change between frames."""
    before, after = (
        np.sum(
            np.abs(np.diff(stack_luma(clip[WARM_UP_FRAME_COUNT:]), axis=0)) > FALSE_MOTION_THRESHOLD
        )
        for clip in (rainy, result)
    )
    return float(1 - after / before)


def composite_real_rain(fixed_camera_frames: Frames, dry: Frames) -> Frames:
    """Add the streaks of `fixed_camera_frames` to `dry`, tiling them in space and time."""
    levels = np.stack([rgb_to_luma(frame) for frame in fixed_camera_frames]).astype(np.float32)
    excess = (levels - np.median(levels, axis=0)).clip(min=0)
    frame_count, height, width, _ = dry.shape
    layers = np.stack([e * (cv2.GaussianBlur(e, (0, 0), 1) / 2 - 1).clip(0, 1) for e in excess])
    padding = np.subtract(dry.shape[:3], layers.shape).clip(min=0)
    tiled = np.pad(layers, [(0, length) for length in padding], "wrap")
    tiled = tiled[:frame_count, :height, :width]
    return np.rint(dry + tiled[..., None]).clip(0, 255).astype(np.uint8)


def find_moving_pixels(dry: Frames) -> np.ndarray:
    """Return a boolean motion mask for each frame after the warm-up."""
    changed = np.abs(np.diff(stack_luma(dry[WARM_UP_FRAME_COUNT - 1 :]), axis=0)) > MOTION_THRESHOLD
    return (
        np.stack([cv2.dilate(mask.astype(np.uint8), np.ones((5, 5), np.uint8)) for mask in changed])
        > 0
    )


def compute_psnr_gains(rainy: Frames, result: Frames, dry: Frames) -> tuple[float, float]:
    """Return the gain in pooled PSNR over all pixels, and over the moving pixels."""
    before, after, reference = (
        stack_luma(clip[WARM_UP_FRAME_COUNT:]) for clip in (rainy, result, dry)
    )
    overall, moving = (
        compute_capped_psnr(after[selection], reference[selection])
        - compute_capped_psnr(before[selection], reference[selection])
        for selection in (np.s_[:], find_moving_pixels(dry))
    )
    return overall, moving


def compute_dry_moving_psnr(dry: Frames, result: Frames) -> float:
    moving = find_moving_pixels(dry)
    return compute_capped_psnr(
        stack_luma(result[WARM_UP_FRAME_COUNT:])[moving],
        stack_luma(dry[WARM_UP_FRAME_COUNT:])[moving],
    )


def compute_damaged_pixels(dry: Frames, result: Frames) -> float:
    """Return the pixels per million of a rain-free clip that change by over DAMAGE_THRESHOLD."""
    before, after = (stack_luma(clip[WARM_UP_FRAME_COUNT:]) for clip in (dry, result))
    return 1e6 * float(np.mean(np.abs(after - before) > DAMAGE_THRESHOLD))


def compute_mean_psnr(result: Frames, clean: Frames) -> float:
    pairs = zip(
        stack_luma(result[WARM_UP_FRAME_COUNT:]),
        stack_luma(clean[WARM_UP_FRAME_COUNT:]),
        strict=True,
    )
    return float(np.mean([compute_capped_psnr(*pair) for pair in pairs]))


def compute_small_object_retention(
    derain: DerainFunction,
    rainy: Frames,
    result: Frames,
    size: Sequence[int],
    velocity: Sequence[int],
) -> float:
    """Return the fraction of contrast that small bright rectangles retain after `derain`.

    `size` and `velocity` are (x, y), in pixels and pixels per frame.
    """
    rows, columns = np.indices(rainy.shape[1:3])
    object_masks = np.zeros(rainy.shape[:3], bool)
    for age, mask in enumerate(object_masks[OBJECT_FIRST_FRAME:]):
        x, y = (
            coordinate - 20 - age * speed
            for coordinate, speed in zip((columns, rows), velocity, strict=True)
        )
        mask[:] = (x % OBJECT_SPACING < size[0]) & (y % OBJECT_SPACING < size[1])
    with_objects = (rainy + OBJECT_CONTRAST * object_masks[..., None]).clip(0, 255).astype(np.uint8)
    object_masks[: OBJECT_FIRST_FRAME + OBJECT_WARM_UP_FRAME_COUNT] = False
    retained_contrast = (stack_luma(derain(with_objects)) - stack_luma(result))[object_masks].sum()
    return float(
        retained_contrast / (stack_luma(with_objects) - stack_luma(rainy))[object_masks].sum()
    )
