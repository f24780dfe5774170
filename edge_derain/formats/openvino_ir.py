"""INT8 OpenVINO IR, built directly. Read from ONNX, the first convolution would stay in float."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from edge_derain.formats.blocking import (
    compute_downsampling_factors,
    find_row_upsampled_outputs,
    pack_output_convolutions,
    split_by_rows,
)
from edge_derain.formats.onnx_builder import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from edge_derain.formats.options import DEFAULT_OPTIONS, WriteOptions
from edge_derain.formats.unsigned import (
    DEPTH_TO_SPACE_ORDER,
    get_depth_to_space_shapes,
    get_zero_point,
)
from edge_derain.quantization.graph import Graph, Node, Op
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.backends.imports import import_openvino

openvino = import_openvino()
ops = openvino.opset13

# Where OpenVINO also puts the metadata of an ONNX file that it reads.
RT_INFO_SECTION = "framework"


def write_openvino(graph: Graph, options: WriteOptions = DEFAULT_OPTIONS) -> list[bytes]:
    """Return the contents of the XML topology file and of the weights file."""
    graph = pack_output_convolutions(graph)
    parameters, tensors = [], {}
    for name, node in graph.inputs.items():
        parameters.append(ops.parameter([1, -1, -1, node.channels], np.uint8, name=name))
        levels = _add_transpose(ops.convert(parameters[-1], np.float32), TO_CHANNELS_FIRST)
        tensors[name] = _add_fake_quantize(levels, (0, 255), _get_quantization_range(graph, node))

    byte_sources = {graph.get_scale_source(node).name for node in graph.outputs.values()}
    float_input_nodes = _find_float_input_nodes(graph)
    row_upsampled = {node.name for node in find_row_upsampled_outputs(graph)}
    absorbed = {graph[name].inputs[0] for name in row_upsampled}
    for node in graph.layers:
        inputs, quantization_range = (
            [tensors[name] for name in node.inputs],
            _get_quantization_range(graph, node),
        )
        if node.name in absorbed:
            (result,) = inputs
        elif node.name in row_upsampled:
            result = _add_row_upsampling(graph[node.inputs[0]], node, inputs, quantization_range)
        elif node.name in byte_sources:
            result = _as_bytes(_add_layer(node, inputs), quantization_range)
        elif node.op is Op.DEPTH_TO_SPACE:
            result = _add_layer(node, inputs)
        elif node.name in float_input_nodes:
            result = _add_fake_quantize(
                _add_layer(node, [*map(_as_rows, inputs)]), quantization_range, quantization_range
            )
            result = _as_pixels(result, node.channels)
        else:
            result = _add_fake_quantize(
                _add_layer(node, inputs), quantization_range, quantization_range
            )
        tensors[node.name] = result

    outputs = [
        _add_transpose(tensors[node.name], TO_CHANNELS_LAST) for node in graph.outputs.values()
    ]
    model = openvino.Model(outputs, parameters, "derain")
    for name, output in zip(graph.outputs, model.outputs, strict=True):
        output.set_names({name})
    for key, value in options.metadata.items():
        model.set_rt_info(value, [RT_INFO_SECTION, key])
    with tempfile.TemporaryDirectory() as directory:
        topology = Path(directory) / "model.xml"
        try:
            openvino.save_model(model, topology, compress_to_fp16=False)
        except RuntimeError as error:  # a full disk is reported only as "iostream error"
            raise DerainError(
                f"OpenVINO cannot write to {tempfile.gettempdir()} ({error}). "
                "Free some space there, or set TMPDIR to another directory."
            ) from error
        return [topology.read_bytes(), topology.with_suffix(".bin").read_bytes()]


def _add_layer(node: Node, inputs: list[Any]) -> Any:
    match node.op:
        case Op.CONV:
            codes = ops.convert(ops.constant(node.weight), np.float32)
            weight = ops.multiply(
                codes, _make_float_constant(node.weight_scale, shape=(-1, 1, 1, 1))
            )
            strides, pads = [node.stride] * 2, [node.padding] * 2
            result = ops.convolution(*inputs, weight, strides, pads, pads, [1, 1], name=node.name)
            result = ops.add(result, _make_float_constant(node.bias, shape=(1, -1, 1, 1)))
        case Op.ADD:
            result = ops.add(*inputs)
        case Op.MUL:
            result = ops.multiply(*inputs)
        case Op.MEAN:
            result = ops.reduce_mean(*inputs, _make_int_constant((2, 3)), keep_dims=True)
        case Op.DEPTH_TO_SPACE:
            split, join_rows, join_columns = map(
                _make_int_constant, get_depth_to_space_shapes(node)
            )
            cells = ops.reshape(
                _add_transpose(inputs[0], TO_CHANNELS_LAST), split, special_zero=True
            )
            rows = ops.reshape(_add_transpose(cells, DEPTH_TO_SPACE_ORDER), join_rows, True)
            result = _add_transpose(ops.reshape(rows, join_columns, True), TO_CHANNELS_FIRST)
    return ops.relu(result) if node.relu else result


def _add_row_upsampling(
    conv: Node, depth_to_space: Node, inputs: list[Any], quantization_range: tuple[float, float]
) -> Any:
    rows = [
        _as_rows(_as_bytes(_add_layer(part, inputs), quantization_range))
        for part in split_by_rows(conv, depth_to_space.stride)
    ]
    joined = ops.reshape(ops.concat(rows, 2), _make_int_constant((1, -1, 1, 0)), True)
    return _as_pixels(joined, depth_to_space.channels)


def _as_bytes(tensor: Any, quantization_range: tuple[float, float]) -> Any:
    return ops.convert(_add_fake_quantize(tensor, quantization_range, (0, 255)), np.uint8)


def _find_float_input_nodes(graph: Graph) -> set[str]:
    """Return the Mul and Add nodes with an input that OpenVINO would store as float32, not uint8.

    They are the product of two convolutions, and both steps of `a + b + upsampled`.
    """
    names, downsampling = set(), compute_downsampling_factors(graph)
    for node in graph.nodes:
        inputs = {graph[name].op: graph[name] for name in node.inputs}
        if (
            node.op is Op.MUL
            and set(inputs) == {Op.CONV}
            and all(map(downsampling.get, node.inputs))
        ):
            names.add(node.name)
        elif (
            set(inputs) == {Op.ADD, Op.DEPTH_TO_SPACE}
            and len(graph.get_consumers(inputs[Op.ADD])) == 1
        ):
            names |= {inputs[Op.ADD].name, node.name}
    return names


def _as_rows(tensor: Any) -> Any:
    """A reshape moves no data, but prevents the preceding layer from writing float output."""
    return ops.reshape(
        _add_transpose(tensor, TO_CHANNELS_LAST), _make_int_constant((1, 0, 1, -1)), True
    )


def _as_pixels(rows: Any, channels: int) -> Any:
    return _add_transpose(
        ops.reshape(rows, _make_int_constant((1, 0, -1, channels)), True), TO_CHANNELS_FIRST
    )


def _get_quantization_range(graph: Graph, node: Node) -> tuple[float, float]:
    assert node.scale is not None
    zero = get_zero_point(graph, node)
    return -zero * node.scale, (255 - zero) * node.scale


def _add_fake_quantize(
    tensor: Any, input_range: tuple[float, float], output_range: tuple[float, float]
) -> Any:
    return ops.fake_quantize(
        tensor, *map(_make_float_constant, input_range + output_range), levels=256
    )


def _add_transpose(tensor: Any, order: tuple[int, ...]) -> Any:
    return ops.transpose(tensor, _make_int_constant(order))


def _make_float_constant(values: Any, shape: tuple[int, ...] = ()) -> Any:
    return ops.constant(np.asarray(values, np.float32).reshape(shape))


def _make_int_constant(values: tuple[int, ...]) -> Any:
    return ops.constant(np.array(values, np.int64))
