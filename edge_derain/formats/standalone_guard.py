"""The stream's motion guard, as ONNX operators. `motion_guard` explains it."""

from collections.abc import Sequence

import numpy as np

from edge_derain.formats.onnx_writer import OnnxWriter
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.tables import NOMINAL_SIGMA, SHAPE_BINS, TABLE_ROW_COUNT, Tables
from edge_derain.runtime.inference.temporal import motion_guard as guard
from edge_derain.runtime.inference.temporal.changes import ZERO_DIFFERENCE
from edge_derain.runtime.inference.temporal.withholding import withhold_residual


def add_samples(writer: OnnxWriter, plane: str, shape: Sequence[int]) -> str:
    """Subsample a level tensor of 1 x `shape` to the guard's grid, as float 1 x 1 x h x w."""
    stride = guard.SAMPLE_STRIDE
    samples = writer.add_slice(plane, (1, *shape), (1, stride, stride))
    return writer.add_float_conversion(writer.add_reshape(samples, (1, 1, shape[0] // stride, -1)))


def add_protected_mask(
    writer: OnnxWriter, changes: Sequence[str], scale_codes: str, shape: Sequence[int]
) -> str:
    """Return `find_protected_mask` as 0 or 1 for each sample. The inputs are planes of `shape`."""
    add = writer.add_operator
    writer.name_prefix = "guard"
    means = []
    for plane in changes[0], changes[2]:
        magnitudes = add("Abs", add("Sub", add_samples(writer, plane, shape), ZERO_DIFFERENCE))
        eroded = add("Neg", _add_dilation(writer, add("Neg", magnitudes), guard.EROSION_WINDOW))
        means.append(_add_blur(writer, eroded, guard.UNEXPLAINED_WINDOW))
    unexplained = add("Min", *means)

    indices = writer.add_cast(add_samples(writer, scale_codes, shape), np.int32)
    sigma = add("Gather", writer.add_float_constant(np.rint(NOMINAL_SIGMA)), indices)
    # OpenCV rounds each mean to an integer.
    is_protected = add(
        "And",
        add("Greater", unexplained, guard.MAX_UNEXPLAINED + 0.5),
        add("Greater", _add_blur(writer, sigma, guard.SIGMA_WINDOW), guard.MAX_MEAN_SIGMA + 0.5),
    )
    return _add_dilation(writer, add("Where", is_protected, 1, 0), guard.MARGIN_WINDOW)


def add_row_groups(writer: OnnxWriter, tensor: str, height: int) -> str:
    """Reshape an image of `height` rows to 1 x h x SAMPLE_STRIDE x N, where masks broadcast."""
    return writer.add_reshape(tensor, (1, height // guard.SAMPLE_STRIDE, guard.SAMPLE_STRIDE, -1))


def add_mask_rows(writer: OnnxWriter, mask: str, height: int, channels: int) -> str:
    """Upsample `mask` so that it broadcasts to the row groups of an image with `channels`."""
    row_count = height // guard.SAMPLE_STRIDE
    scales = writer.add_float_constant((1, 1, guard.SAMPLE_STRIDE * channels))
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    # With four axes, OpenVINO may choose a channels-last kernel that is 50 times slower.
    samples = writer.add_reshape(mask, (1, row_count, -1))
    rows = writer.add_operator("Resize", samples, "", scales, **modes)
    return writer.add_reshape(rows, (1, row_count, 1, -1))


def tabulate_withheld_sigma(tables: Tables) -> np.ndarray:
    """Return the runner's sigma, indexed by the withheld luma change and the row of `tables`."""
    changes, rows = np.indices((256, TABLE_ROW_COUNT))
    codes = np.dstack([rows % 256, rows // 256 * (256 // SHAPE_BINS)]).astype(np.uint8)
    frame = np.dstack([changes.astype(np.uint8)] * 3)
    result = Derained(np.zeros_like(frame), codes, tables)
    withhold_residual(result, frame, np.ones(changes.shape, np.uint8))
    return result.sigma


def _add_dilation(writer: OnnxWriter, tensor: str, window: Sequence[int]) -> str:
    pads = [*(side // 2 for side in window), *((side - 1) // 2 for side in window)]
    return writer.add_operator("MaxPool", tensor, kernel_shape=window, pads=pads)


def _add_blur(writer: OnnxWriter, tensor: str, window: Sequence[int]) -> str:
    pads = writer.add_int_constant([0, 0, *(side // 2 for side in window)] * 2)
    padded = writer.add_operator("Pad", tensor, pads, mode="reflect")
    column_means = writer.add_operator("AveragePool", padded, kernel_shape=(window[0], 1))
    return writer.add_operator("AveragePool", column_means, kernel_shape=(1, window[1]))
