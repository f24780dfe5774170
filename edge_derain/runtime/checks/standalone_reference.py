"""The runner's results that a standalone video model must match, pixel by pixel.

Two independent streams cannot be compared that closely. The motion guard has a threshold, so one
rounding can restore a whole region in only one of them, and their histories then diverge. Here
the runner's history is the standalone model's own output (teacher forcing), and either decision
of the guard is accepted where its inputs are within rounding of the threshold.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from edge_derain.runtime.inference.bundle import FRAME, VIDEO
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import FunctionModel, LoadedModel
from edge_derain.runtime.inference.temporal.changes import CHANGES
from edge_derain.runtime.inference.temporal.motion_guard import (
    find_protected_mask,
    measure_unexplained,
)
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.runtime.inference.temporal.withholding import withhold_residual
from edge_derain.runtime.inference.tiling import Tensors, pad_tensors, round_up

# In intensity levels, and in steps of the scale code, each of which is 3% of sigma.
_UNEXPLAINED_TOLERANCE, _SCALE_CODE_TOLERANCE = 1, 8


def compute_video_reference(
    loaded: LoadedModel, frames: Sequence[np.ndarray], images: Sequence[np.ndarray]
) -> list[Derained]:
    """Return the runner's result for each of `frames`, given the standalone model's `images`.

    `frames` must have no duplicates, because the stream does not run the network on those.
    """
    height, width = frames[0].shape[:2]
    padded_shape = [round_up(side, loaded.model.size_multiple) for side in (height, width)]
    references: list[Derained] = []

    def pad_image(image: np.ndarray) -> np.ndarray:
        return pad_tensors({FRAME: image}, *padded_shape)[FRAME]

    def record_reference(inputs: Tensors) -> Derained:
        result, image = loaded.run(inputs), pad_image(images[len(references)])
        withhold_residual(result, inputs[FRAME], _resolve_guard_mask(inputs, result.codes, image))
        crop = np.s_[:height, :width]
        references.append(Derained(result.image[crop], result.codes[crop].copy(), result.tables))
        # With the lowest sigma, the stream's own guard leaves `image` unchanged.
        return Derained(image, np.zeros_like(result.codes), result.tables)

    stream = Stream(FunctionModel(record_reference, VIDEO), always_on=True, align=False)
    stream.run_clip(map(pad_image, frames))
    return references


def _resolve_guard_mask(inputs: Tensors, codes: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return the guard's uint8 mask. Near the thresholds, it is set where `image` is unchanged."""
    unexplained = measure_unexplained(inputs[CHANGES]).astype(np.int16)

    def find_mask(sign: int) -> np.ndarray:
        shifted_codes = (codes.astype(np.int16) + sign * _SCALE_CODE_TOLERANCE).clip(0, 255)
        mask = find_protected_mask(
            unexplained + sign * _UNEXPLAINED_TOLERANCE, shifted_codes.astype(np.uint8)
        )
        return np.zeros(codes.shape[:2], np.uint8) if mask is None else mask

    is_unchanged = (image == inputs[FRAME]).all(axis=2)
    return np.where(is_unchanged, find_mask(+1), find_mask(-1))
