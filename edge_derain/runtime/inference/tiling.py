"""Running frames of any size through a network, in overlapping tiles when they are large."""

from __future__ import annotations

import math
from typing import Callable, Dict, Iterator

import cv2
import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import FRAME, Model

Tensors = Dict[str, np.ndarray]
"""A network's inputs or outputs by name: uint8 H x W x C, all of one height and width."""
Network = Callable[[Tensors], Tensors]

# Memory budgets of the network, in bytes. Video gets large tiles, since overlaps reduce the frame
# rate. Frames above MAX_VIDEO_PIXELS are photographs, whose buffers need most of a small board's
# memory.
MAX_VIDEO_PIXELS, VIDEO_MEMORY, PHOTO_MEMORY = 4096 * 2160, 1_300_000_000, 300_000_000
MIN_TILE_PIXELS = 300_000  # smaller tiles are mostly overlap
# Attention sees each tile's own mean, so neighbours differ slightly even far from their edges.
BLEND_WIDTH = 16
# Running a frame as two halves repeats one overlap. This is the maximum fraction of the height for
# which that is worth its cost.
_MAX_OVERLAP_FRACTION = 0.05
_ROWS, _COLUMNS = 1, 2  # axes of a stack


def compute_max_tile_pixels(frame_pixels: int, bytes_per_pixel: float) -> int:
    """Return the maximum tile area for a network that needs `bytes_per_pixel`."""
    memory = VIDEO_MEMORY if frame_pixels <= MAX_VIDEO_PIXELS else PHOTO_MEMORY
    return max(int(memory / bytes_per_pixel), MIN_TILE_PIXELS)


def run_tiled(network: Network, inputs: Tensors, model: Model, max_pixels: int) -> Tensors:
    """Run inputs of any size, padded or cut into tiles of at most `max_pixels`.

    The outputs may be views of the network's buffers, which are valid until its next call.
    """
    height, width = inputs[FRAME].shape[:2]
    shape = choose_tile_shape(height, width, model, max_pixels)
    # More than two columns already repeat so much that halving them too would cost frame rate.
    in_two_columns = shape[1] < width <= 2 * shape[1]
    in_tall_columns = in_two_columns and _get_overlap(model) <= _MAX_OVERLAP_FRACTION * height
    if (shape[0] < height or in_tall_columns) and not model.fixed_side:
        return _run_halves(network, inputs, model, max_pixels)
    return _index_tensors(_run_stack(network, _index_tensors(inputs, None), model, shape), 0)


def pad_tensors(tensors: Tensors, height: int, width: int) -> Tensors:
    """Return contiguous tensors of this size, reflection-padded at the bottom and the right."""
    return {name: _pad_tensor(tensor, height, width) for name, tensor in tensors.items()}


def crop_tensors(tensors: Tensors, height: int, width: int) -> Tensors:
    """Return views of the top left `height` x `width` pixels."""
    return {name: tensor[:height, :width] for name, tensor in tensors.items()}


def _run_halves(network: Network, inputs: Tensors, model: Model, max_pixels: int) -> Tensors:
    """Run each tile of the upper half stacked on the horizontally opposite tile of the lower half.

    Attention takes the mean of its input, and such a pair (sky and ground, left and right) has a
    mean close to the whole frame's. The seam between the two tiles lies in the margin of both.
    """
    height, width = inputs[FRAME].shape[:2]
    padded, columns = (round_up(length, model.size_multiple) for length in (height, width))
    rows = round_up((padded + _get_overlap(model) + 1) // 2, model.size_multiple)
    start, shape = (
        padded - rows,
        choose_tile_shape(rows, width, model, max_pixels // 2, is_half=True),
    )
    halves = {
        name: np.stack(
            [_pad_tensor(half, rows, columns) for half in (tensor[:rows], tensor[start:])]
        )
        for name, tensor in inputs.items()
    }
    results = _run_stack(network, halves, model, shape)
    del halves  # as large as the frame
    outputs = _allocate_like(results, (height, width))
    for name, result in results.items():
        upper, lower = result[:, :, :width]
        outputs[name][:rows] = upper
        _blend_tile(outputs[name][start:], lower[: height - start], rows - start)
    return outputs


def choose_tile_shape(
    height: int, width: int, model: Model, max_pixels: int, is_half: bool = False
) -> tuple[int, int]:
    """Return the tile size that covers the frame with the least repeated work.

    All tiles share it, because backends compile the network anew for each size.
    """
    overlap, multiple = _get_overlap(model), model.size_multiple
    if model.fixed_side:
        if model.fixed_side <= overlap and model.fixed_side < max(height, width):
            raise DerainError(
                f"This model takes only {model.fixed_side} pixels a side, too few for tiles that "
                f"overlap by {overlap}. Export it with a larger size."
            )
        return model.fixed_side, model.fixed_side
    whole = round_up(height, multiple), round_up(width, multiple)
    if whole[0] * whole[1] <= max_pixels:
        return whole
    # Below twice the overlap, halving a tile multiplies the work and saves little memory.
    budget = max(max_pixels, (2 * overlap) ** 2)

    def count_processed_pixels(length: int, side: int) -> int:
        return side * len(_get_tile_offsets(length, side, model))

    def compute_min_side(length: int, max_side: int) -> int:
        count = len(_get_tile_offsets(length, max_side, model))
        return round_up(math.ceil((length + (count - 1) * overlap) / count), multiple)

    # Shorter tiles run in pairs, at half the area each. Up to this height, columns overlap less.
    max_columns = budget // whole[0] // multiple * multiple
    if not is_half and height**2 < 8 * budget and max_columns >= 2 * overlap:
        return whole[0], compute_min_side(width, max_columns)

    shapes = set()
    for rows in range(min(whole[0], overlap + multiple), min(whole[0], budget) + 1, multiple):
        columns = budget // rows // multiple * multiple
        if columns <= overlap and columns < width:
            break
        shapes.add((compute_min_side(height, rows), compute_min_side(width, columns)))
    return min(
        sorted(shapes),
        key=lambda shape: (
            count_processed_pixels(height, shape[0]) * count_processed_pixels(width, shape[1])
        ),
    )


def round_up(length: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `length`."""
    return -(-length // multiple) * multiple


def _get_overlap(model: Model) -> int:
    return round_up(2 * model.tile_margin + BLEND_WIDTH, model.size_multiple)


def _get_tile_offsets(length: int, side: int, model: Model) -> range:
    """Return the tile offsets, before the last one is clamped to the frame."""
    overlap = _get_overlap(model)
    return range(1) if length <= side else range(0, length - overlap, side - overlap)


def _iter_tile_spans(length: int, side: int, model: Model) -> Iterator[tuple[int, int]]:
    """Yield each tile's offset, and the length of its overlap with earlier tiles.

    Offsets are multiples of the network's stride, since it is not invariant to other shifts.
    """
    covered, last = 0, round_up(length - side, model.size_multiple)
    for start in _get_tile_offsets(length, side, model):
        start = min(start, last)
        yield start, covered - start
        covered = start + side


def _run_stack(
    network: Network, stacks: Tensors, model: Model, shape: tuple[int, int], axis: int = _ROWS
) -> Tensors:
    """Split N x H x W x C tensors into tiles of `shape`, run them, and blend the outputs.

    It recurses over `axis`: rows, then columns. The N tiles at each position run as one image.
    The second image of a stack, which is a frame's lower half, is traversed from right to left.
    """
    if axis > _COLUMNS:
        return _run_tiles(network, shape, stacks)
    size, side = stacks[FRAME].shape[:-1], shape[axis - 1]
    if size[axis] <= side:
        return _run_stack(network, stacks, model, shape, axis + 1)
    outputs: Tensors = {}
    for start, covered in _iter_tile_spans(size[axis], side, model):
        span = slice(start, start + side)
        tiles = _allocate_like(
            stacks, (*size[:axis], min(side, size[axis] - start), *size[axis + 1 :])
        )
        for name, stack in stacks.items():
            for target, image in zip(_get_views(tiles[name], axis), _get_views(stack, axis)):
                target[...] = image[span]
        results = _run_stack(network, tiles, model, shape, axis + 1)
        outputs = outputs or _allocate_like(results, size)
        for name, result in results.items():
            for whole, tile in zip(_get_views(outputs[name], axis), _get_views(result, axis)):
                _blend_tile(whole[span], tile, covered)
    return outputs


def _get_views(stack: np.ndarray, axis: int) -> list[np.ndarray]:
    """Return a view of each image of `stack`, with `axis` first and in traversal order."""
    steps = (1, -1) if axis == _COLUMNS else (1, 1)
    return [image.swapaxes(0, axis - 1)[::step] for image, step in zip(stack, steps)]


def _index_tensors(tensors: Tensors, index: int | None) -> Tensors:
    return {name: tensor[index] for name, tensor in tensors.items()}


def _allocate_like(tensors: Tensors, size: tuple[int, ...]) -> Tensors:
    return {name: np.empty((*size, tensor.shape[-1]), np.uint8) for name, tensor in tensors.items()}


def _blend_tile(target: np.ndarray, tile: np.ndarray, overlap: int) -> None:
    """Copy `tile` to `target` along axis 0, blending linearly in the middle of the `overlap`."""
    start = max(overlap - BLEND_WIDTH, 0) // 2
    end = start + BLEND_WIDTH if overlap else 0
    weights = (np.arange(end - start, dtype=np.float32) + 0.5) / BLEND_WIDTH
    old = target[start:end].astype(np.float32)
    target[start:end] = old + (weights * (tile[start:end] - old).T).T + 0.5
    target[end:] = tile[end:]


def _run_tiles(network: Network, shape: tuple[int, int], tiles: Tensors) -> Tensors:
    count, rows, columns, _ = tiles[FRAME].shape
    inputs = {
        name: _pad_tensor(stack.reshape(count * rows, columns, -1), count * shape[0], shape[1])
        for name, stack in tiles.items()
    }
    return {
        name: output.reshape(count, *shape, -1)[:, :rows, :columns]
        for name, output in network(inputs).items()
    }


def _pad_tensor(tensor: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return a contiguous tensor of this size, mirrored at the bottom and the right."""
    rows, columns, channels = tensor.shape
    if (rows, columns) == (height, width):
        return np.ascontiguousarray(tensor)
    padded = cv2.copyMakeBorder(tensor, 0, height - rows, 0, width - columns, cv2.BORDER_REFLECT)
    return padded.reshape(height, width, channels)  # OpenCV drops an axis of one channel
