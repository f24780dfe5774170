"""Compositing objects into a clip, with a record of where each one is in each frame."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence, Tuple

import cv2
import numpy as np

from edge_derain.runtime.checks.preservation.objects import SceneObject

Box = Tuple[slice, slice]

_MIN_CELL_SIDE = 40
_MAX_ROW_COUNT = 6
_MIN_VISIBLE_CONTRAST = 30  # levels; a pale figure in front of a white wall has less


class Instance(NamedTuple):
    """One object in one frame."""

    object_index: int
    box: Box
    contrast: np.ndarray
    """float32 RGB, of the size of `box`: the frame with the object minus the frame without it."""


class CompositeFrame(NamedTuple):
    image: np.ndarray
    instances: list[Instance]
    """The objects that are clearly visible."""


def composite_objects(
    frames: Sequence[np.ndarray], objects: Sequence[SceneObject]
) -> list[CompositeFrame]:
    """Draw opaque objects on copies of `frames`. They are on a grid in the middle frame."""
    composites = [CompositeFrame(frame.copy(), []) for frame in frames]
    middle_index, (height, width) = len(frames) // 2, frames[0].shape[:2]
    centres = _compute_grid_centres(len(objects), width, height)
    for object_index, (scene_object, centre) in enumerate(zip(objects, centres)):
        alpha = scene_object.alpha
        surround = cv2.getRectSubPix(frames[middle_index], alpha.shape[::-1], centre.tolist())
        colour = np.add(cv2.mean(surround)[:3], scene_object.contrast).clip(0, 255)
        for index in range(scene_object.first_index, len(frames)):
            x, y = centre + np.multiply(scene_object.velocity, index - middle_index)
            top, left = int(y - alpha.shape[0] / 2), int(x - alpha.shape[1] / 2)
            bottom, right = top + alpha.shape[0], left + alpha.shape[1]
            if min(top, left, height - bottom, width - right) < 0:
                continue
            box = np.s_[top:bottom, left:right]
            contrast = _blend_colour(composites[index].image[box], colour, alpha)
            if np.abs(contrast).max(axis=2).sum() >= _MIN_VISIBLE_CONTRAST * alpha.sum():
                composites[index].instances.append(Instance(object_index, box, contrast))
    return composites


def get_grid_capacity(width: int, height: int) -> int:
    """Return the number of figures that fit in a frame without touching."""
    return (width // _MIN_CELL_SIDE) * (height // _MIN_CELL_SIDE)


def _compute_grid_centres(count: int, width: int, height: int) -> np.ndarray:
    row_count = min(max(height // _MIN_CELL_SIDE, 1), _MAX_ROW_COUNT, count)
    column_count = math.ceil(count / row_count)
    rows, columns = np.divmod(np.arange(count), column_count)
    return np.stack(
        [(columns + 1) / (column_count + 1) * width, (rows + 0.5) / row_count * height], 1
    )


def _blend_colour(region: np.ndarray, colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Blend `colour` into `region` in place, and return the change."""
    background = region.astype(np.float32)
    region[:] = np.rint(background + alpha[..., None] * (colour - background))
    return region - background
