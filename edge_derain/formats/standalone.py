"""Standalone models: ONNX files of a fixed size that need no tables, constants or runner."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np

from edge_derain.formats.onnx_builder import TO_CHANNELS_LAST, serialize_model
from edge_derain.formats.onnx_cpu import CpuWriter
from edge_derain.formats.onnx_tensorrt import TensorRtWriter
from edge_derain.formats.onnx_writer import OnnxWriter
from edge_derain.formats.standalone_guard import (
    add_mask_rows,
    add_protected_mask,
    add_row_groups,
    tabulate_withheld_sigma,
)
from edge_derain.formats.standalone_state import VideoState
from edge_derain.quantization.graph import Graph
from edge_derain.runtime.checks.frame_sizes import Size
from edge_derain.runtime.inference.bundle import FRAME, RESIDUAL, UNCERTAINTY, VIDEO, Model
from edge_derain.runtime.inference.standalone import IMAGE_OUTPUT, SIGMA
from edge_derain.runtime.inference.tables import SHAPE_BINS, TABLE_ROW_COUNT, Tables
from edge_derain.runtime.inference.temporal.changes import CHANGES
from edge_derain.runtime.inference.tiling import round_up


def write_standalone(
    graph: Graph,
    model: Model,
    tables: Tables,
    size: Size,
    metadata: Mapping[str, str],
    for_tensorrt: bool = False,
) -> bytes:
    """Wrap the quantized `graph` of `model`. docs/integration.md defines the tensors."""
    writer = TensorRtWriter(graph) if for_tensorrt else CpuWriter(graph, portable=True)
    width, height = size
    frame_shape = 1, height, width, 3
    shape = [round_up(side, model.size_multiple) for side in (height, width)]
    frame = writer.add_uint8_input(FRAME, frame_shape)
    frame = _add_padding(writer, frame, height, shape[0], axis=1)
    frame = _add_padding(writer, frame, width, shape[1], axis=2)

    state = VideoState(writer, frame, shape) if model.kind == VIDEO else None
    if state:
        image, sigma = _add_video_deraining(writer, state, shape, tables)
    else:
        residual, code_planes = _add_network(writer, {FRAME: frame}, shape)
        image = _add_sum(writer, frame, _subtract_residual_zero(writer, residual))
        sigma = _add_lookup(writer, tables.sigma, _add_row_terms(writer, code_planes))

    writer.name_prefix = "crop"
    image = writer.add_slice(image, frame_shape, steps=[1] * 4)
    writer.mark_uint8_output(IMAGE_OUTPUT, image, frame_shape)
    sigma = writer.add_slice(sigma, frame_shape[:3], steps=[1] * 3)
    writer.mark_output(SIGMA, sigma, np.float32, frame_shape[:3])
    if state:
        state.mark_output()
    return serialize_model(writer.build_model(), metadata)


def _add_padding(writer: OnnxWriter, frame: str, length: int, padded_length: int, axis: int) -> str:
    """Mirror the end of `axis` as the runner does. ONNX's Pad would skip the last pixel."""
    if length == padded_length:
        return frame
    writer.name_prefix = "padding"
    indices = np.pad(np.arange(length), (0, padded_length - length), "symmetric")[length:]
    border = writer.add_operator("Gather", frame, writer.add_int_constant(indices), axis=axis)
    return writer.add_operator("Concat", frame, border, axis=axis)


def _add_video_deraining(
    writer: OnnxWriter, state: VideoState, shape: Sequence[int], tables: Tables
) -> tuple[str, str]:
    """Return the image and the sigma of the pending frame, and update `state`."""
    add, height = writer.add_operator, shape[0]
    change_planes = state.add_changes()
    changes = writer.add_reshape(add("Concat", *change_planes, axis=0), (1, -1, *shape))
    inputs = {FRAME: state.frame, CHANGES: writer.add_transpose(changes, TO_CHANNELS_LAST)}
    residual, code_planes = _add_network(writer, inputs, shape)
    mask = add_protected_mask(writer, change_planes, code_planes[0], shape)

    frame_rows = add_row_groups(writer, state.frame, height)
    signed_residual = _subtract_residual_zero(writer, add_row_groups(writer, residual, height))
    unguarded_image = _add_sum(writer, frame_rows, signed_residual)
    unguarded_luma = state.add_luma(writer.add_reshape(unguarded_image, (1, *shape, 3)))
    is_applied = add_mask_rows(writer, add("Sub", 1, mask), height, channels=3)
    image = _add_sum(writer, frame_rows, add("Mul", signed_residual, is_applied))

    # The history and sigma need the luma that the guard withheld.
    luma, unguarded_luma = (
        writer.add_float_conversion(add_row_groups(writer, plane, height))
        for plane in (state.luma, unguarded_luma)
    )
    withheld = add("Sub", luma, unguarded_luma)
    withheld = add("Mul", withheld, add_mask_rows(writer, mask, height, channels=1))
    result_luma = writer.add_truncation(add("Add", unguarded_luma, withheld))
    state.add_update(writer.add_reshape(result_luma, (1, *shape)))

    change = writer.add_reshape(add("Abs", withheld), (1, *shape))
    index_terms = *_add_row_terms(writer, code_planes), add("Mul", change, TABLE_ROW_COUNT)
    sigma = _add_lookup(writer, tabulate_withheld_sigma(tables).ravel(), index_terms)
    return writer.add_reshape(image, (1, *shape, 3)), sigma


def _add_network(
    writer: OnnxWriter, inputs: Mapping[str, str], shape: Sequence[int]
) -> tuple[str, list[str]]:
    """Return the residual and the two planes of codes, as level tensors."""
    outputs = writer.add_network(inputs)
    residual, codes = (writer.add_truncation(outputs[name]) for name in (RESIDUAL, UNCERTAINTY))
    return residual, writer.add_planes(codes, shape, channels=2)


def _subtract_residual_zero(writer: OnnxWriter, residual: str) -> str:
    """Convert a level tensor of the residual to signed levels, in float."""
    levels = writer.add_float_conversion(residual)
    return writer.add_operator("Sub", levels, writer.graph.residual_zero)


def _add_sum(writer: OnnxWriter, frame: str, signed_residual: str) -> str:
    writer.name_prefix = IMAGE_OUTPUT
    image = writer.add_operator("Add", writer.add_float_conversion(frame), signed_residual)
    return writer.add_truncation(writer.add_operator("Clip", image, 0, 255))


def _add_row_terms(writer: OnnxWriter, code_planes: Sequence[str]) -> tuple[str, str]:
    """Return two tensors whose sum is each pixel's row in `Tables`."""
    add, (scale_code, shape_code) = writer.add_operator, code_planes
    writer.name_prefix = SIGMA
    shape_bin = add("Floor", add("Mul", writer.add_float_conversion(shape_code), SHAPE_BINS / 256))
    return scale_code, add("Mul", shape_bin, 256)


def _add_lookup(writer: OnnxWriter, table: np.ndarray, index_terms: Sequence[str]) -> str:
    # OpenVINO may default to bfloat16, which holds each term exactly but not their sum.
    terms = (writer.add_cast(term, np.int32) for term in index_terms)
    indices = reduce(partial(writer.add_operator, "Add"), terms)
    return writer.add_operator("Gather", writer.add_float_constant(table), indices)
