"""Verification of a network at deployment frame sizes, which are larger than the probe.

TensorRT builds a separate engine for each optimization profile, and may choose different kernels in
each. A bundle stores no reference output of that size, so one probe frame is tiled into a mosaic.
Every tile then has the same context, so its output must match that of a small mosaic.
"""

from __future__ import annotations

from itertools import product
from typing import Sequence, Tuple

import numpy as np

from edge_derain.runtime.checks.probe import NamedPair, compute_output_differences
from edge_derain.runtime.inference.bundle import FRAME
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import FunctionModel, LoadedModel
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.runtime.inference.tiling import Tensors, round_up

Size = Tuple[int, int]
"""A width and a height."""

DEFAULT_FRAME_SIZES = (1280, 720), (1920, 1080)


def compute_size_differences(
    loaded: LoadedModel, clip: Sequence[NamedPair], sizes: Sequence[Size]
) -> list[dict[str, float]]:
    """Return, for each size, the maximum per-tile RMS differences from the small mosaic."""
    inputs = _capture_network_inputs(loaded, clip)
    period = inputs[FRAME].shape[:2]
    # Run all small mosaics first, because switching engines takes seconds.
    small = [
        _run_mosaic(loaded, inputs, [*map(_compute_small_length, size[::-1], period)])
        for size in sizes
    ]
    return [
        _compute_max_differences(_run_mosaic(loaded, inputs, size[::-1]), expected, period)
        for size, expected in zip(sizes, small)
    ]


def _capture_network_inputs(loaded: LoadedModel, clip: Sequence[NamedPair]) -> Tensors:
    """Return the network inputs for the clip's middle frame, padded to `size_multiple`."""
    recorded_inputs: list[Tensors] = []

    def record_and_run(inputs: Tensors) -> Derained:
        recorded_inputs.append({name: tensor.copy() for name, tensor in inputs.items()})
        return loaded.run(inputs)

    stream = Stream(FunctionModel(record_and_run, loaded.kind), always_on=True)
    for pair in clip:
        stream.push(pair.rainy)
    stream.flush()
    inputs = recorded_inputs[len(recorded_inputs) // 2]
    period = [round_up(side, loaded.model.size_multiple) for side in inputs[FRAME].shape[:2]]
    return {name: tile_to_shape(tensor, period) for name, tensor in inputs.items()}


def _compute_small_length(length: int, period: int) -> int:
    """Return the length of three tiles plus the partial tile that `length` ends with."""
    return min(length, 3 * period + length % period)


def tile_to_shape(tensor: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    repeat_counts = [-(-length // side) for length, side in zip(shape, tensor.shape)]
    return np.ascontiguousarray(np.tile(tensor, (*repeat_counts, 1))[: shape[0], : shape[1]])


def _run_mosaic(loaded: LoadedModel, inputs: Tensors, shape: Sequence[int]) -> np.ndarray:
    """Return the image and the codes as one uint8 array with five channels."""
    result = loaded.run({name: tile_to_shape(tensor, shape) for name, tensor in inputs.items()})
    return np.dstack([result.image, result.codes])


def _compute_max_differences(
    large: np.ndarray, small: np.ndarray, period: Sequence[int]
) -> dict[str, float]:
    slice_pairs = (
        _pair_tile_slices(large.shape[axis], small.shape[axis], period[axis]) for axis in (0, 1)
    )
    tile_differences = [
        compute_output_differences(large[rows, columns], small[small_rows, small_columns])
        for (rows, small_rows), (columns, small_columns) in product(*slice_pairs)
    ]
    return {
        name: max(differences[name] for differences in tile_differences)
        for name in tile_differences[0]
    }


def _pair_tile_slices(length: int, small_length: int, period: int) -> list[tuple[slice, slice]]:
    """Pair each tile along one axis with the small mosaic's first, inner or last tile."""
    if length == small_length:
        return [(slice(None), slice(None))]
    first, inner = slice(period), slice(period, 2 * period)
    last = slice(-period - length % period, None)
    starts = range(period, length + last.start, period)
    return [
        (first, first),
        *((slice(start, start + period), inner) for start in starts),
        (last, last),
    ]
