"""INT8 ONNX for ONNX Runtime's CPU provider.

It selects an integer kernel only for DQ -> operator -> Q, so every layer has that form.
"""

import numpy as np

from edge_derain.formats.blocking import (
    VECTOR_LANE_COUNT,
    compute_downsampling_factors,
    find_row_upsampled_outputs,
    pack_output_convolutions,
    pack_pixel_groups,
    pad_channels,
    split_by_rows,
)
from edge_derain.formats.onnx_builder import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    Shape,
    serialize_model,
)
from edge_derain.formats.onnx_writer import OnnxWriter
from edge_derain.formats.options import DEFAULT_OPTIONS, WriteOptions
from edge_derain.formats.unsigned import (
    DEPTH_TO_SPACE_ORDER,
    get_depth_to_space_shapes,
    get_zero_point,
)
from edge_derain.quantization.graph import Graph, Node, Op

GROUP_SIZE = 4  # the fast kernel takes input channels in multiples of 4, but RGB has 3


def write_onnxruntime_int8(graph: Graph, options: WriteOptions = DEFAULT_OPTIONS) -> list[bytes]:
    return [serialize_model(CpuWriter(graph).write(), options.metadata)]


class CpuWriter(OnnxWriter):
    """Level tensors and the tensors between layers are uint8.

    ONNX Runtime is channels-last, so the transposes cancel.

    Args:
        portable: Whether OpenVINO must also run the model in INT8, for which it needs a Q directly
            before each convolution. This adds one to each input, and replaces the rewrites for
            ONNX Runtime with those for OpenVINO. No value changes.
    """

    def __init__(self, graph: Graph, portable: bool = False) -> None:
        graph = pad_channels(graph, GROUP_SIZE)
        super().__init__(pack_output_convolutions(graph, min_channel_count=VECTOR_LANE_COUNT))
        self._downsampling = compute_downsampling_factors(self.graph)
        self._portable = portable
        row_upsampled = find_row_upsampled_outputs(self.graph) if portable else []
        self._row_upsampled = {node.inputs[0]: node for node in row_upsampled}  # by convolution
        self._grouped: dict[str, str] = {}  # by tensor, so that its consumers share one reshape

    def add_uint8_input(self, name: str, shape: Shape) -> str:
        return self.add_input(name, np.uint8, shape)

    def mark_uint8_output(self, name: str, levels: str, shape: Shape) -> None:
        self.mark_output(name, levels, np.uint8, shape)

    def add_truncation(self, tensor: str) -> str:
        return self.add_cast(tensor, np.uint8)

    def add_float_conversion(self, levels: str) -> str:
        return self.add_cast(levels, self.float_type)

    def add_layer(self, node: Node, inputs: list[str]) -> str:
        if node.op is Op.INPUT:
            codes = self.add_transpose(inputs[0], TO_CHANNELS_FIRST)
            if not self._portable:
                return codes
            values = self._add_conversion("DequantizeLinear", node, codes)
            return self._add_conversion("QuantizeLinear", node, values)
        if node.name in self._row_upsampled:
            return self._add_row_upsampling(node, self._row_upsampled[node.name], inputs)
        if node.op is Op.DEPTH_TO_SPACE and node.inputs[0] in self._row_upsampled:
            return inputs[0]
        if node.op is Op.DEPTH_TO_SPACE:
            return self._add_depth_to_space(node, *inputs)
        if node.op is Op.CONV and not self._portable and self._can_group_pixels(node):
            return self._convolve_groups(node, *inputs)
        if node.op is Op.MUL and not self._downsampling[node.inputs[1]] and not self._portable:
            inputs = [inputs[0], self._expand_gate(inputs[1], feature_map=inputs[0])]
        return self._add_quantized_layer(node, inputs)

    def add_filter_and_bias(self, conv: Node) -> tuple[str, str]:
        assert conv.weight is not None and conv.weight_scale is not None
        bias, bias_scale = self.graph.quantize_bias(conv), self.graph.compute_bias_scale(conv)
        return (
            self._dequantize_per_filter(conv.weight, conv.weight_scale),
            self._dequantize_per_filter(bias, bias_scale),
        )

    def add_output_conversion(self, tensor: str) -> str:
        return self.add_transpose(tensor, TO_CHANNELS_LAST)

    def _add_quantized_layer(self, node: Node, inputs: list[str]) -> str:
        float_inputs = [
            self._add_conversion("DequantizeLinear", self.graph[name], codes)
            for name, codes in zip(node.inputs, inputs, strict=True)
        ]
        if self._portable and node.op is Op.MUL and self._downsampling[node.inputs[1]]:
            # A reshape moves no data, but keeps OpenVINO from storing a factor as float.
            rows = super().add_layer(node, [*map(self._add_row_view, float_inputs)])
            result = self._add_pixel_view(rows, node.channels)
        else:
            result = super().add_layer(node, float_inputs)
        return self._add_conversion("QuantizeLinear", node, result)

    def _add_conversion(self, op_type: str, node: Node, tensor: str) -> str:
        zero = self.add_constant(get_zero_point(self.graph, node), np.uint8)
        return self.add_operator(op_type, tensor, self.add_float_constant(node.scale), zero)

    def _dequantize_per_filter(self, codes: np.ndarray, scale: np.ndarray) -> str:
        stored = self.add_constant(codes, codes.dtype.type)
        zeros = self.add_constant(np.zeros(len(codes)), codes.dtype.type)
        return self.add_operator(
            "DequantizeLinear", stored, self.add_float_constant(scale), zeros, axis=0
        )

    def _add_depth_to_space(self, node: Node, codes: str) -> str:
        split, join_rows, join_columns = get_depth_to_space_shapes(node)
        cells = self.add_reshape(self.add_transpose(codes, TO_CHANNELS_LAST), split)
        rows = self.add_reshape(self.add_transpose(cells, DEPTH_TO_SPACE_ORDER), join_rows)
        return self.add_transpose(self.add_reshape(rows, join_columns), TO_CHANNELS_FIRST)

    def _add_row_upsampling(self, conv: Node, depth_to_space: Node, inputs: list[str]) -> str:
        parts = split_by_rows(conv, depth_to_space.stride)
        rows = [self._add_row_view(self._add_quantized_layer(part, inputs)) for part in parts]
        joined = self.add_reshape(self.add_operator("Concat", *rows, axis=2), (1, -1, 1, 0))
        return self._add_pixel_view(joined, depth_to_space.channels)

    def _add_row_view(self, tensor: str) -> str:
        """Reshape an NCHW `tensor` to 1 x H x 1 x (W x C), which is its layout in memory."""
        return self.add_reshape(self.add_transpose(tensor, TO_CHANNELS_LAST), (1, 0, 1, -1))

    def _add_pixel_view(self, rows: str, channels: int) -> str:
        return self.add_transpose(self.add_reshape(rows, (1, 0, -1, channels)), TO_CHANNELS_FIRST)

    def _expand_gate(self, gate: str, feature_map: str) -> str:
        """Repeat a 1 x 1 tensor at every pixel: broadcasting is single-threaded and per pixel."""
        shape = self.add_operator("Shape", feature_map)
        shape = self.add_operator("Gather", shape, self.add_int_constant(TO_CHANNELS_LAST))
        repeated = self.add_operator("Expand", self.add_transpose(gate, TO_CHANNELS_LAST), shape)
        return self.add_transpose(repeated, TO_CHANNELS_FIRST)

    def _can_group_pixels(self, conv: Node) -> bool:
        """Grouping enables the fast kernel or, at a stride of a whole group, has fewer taps."""
        source = self.graph[conv.inputs[0]]
        downsampling, size_multiple = (
            self._downsampling[source.name],
            max(self._downsampling.values()),
        )
        return bool(
            (source.channels % GROUP_SIZE or conv.stride == GROUP_SIZE)
            and conv.channels >= VECTOR_LANE_COUNT
            and downsampling
            and GROUP_SIZE % conv.stride == 0
            and size_multiple % (downsampling * GROUP_SIZE) == 0  # rows consist of whole groups
        )

    def _convolve_groups(self, conv: Node, codes: str) -> str:
        source = self.graph[conv.inputs[0]]
        grouped = pack_pixel_groups(conv, GROUP_SIZE)
        if codes not in self._grouped:
            self._grouped[codes] = self._with_channels(codes, GROUP_SIZE * source.channels)
        result = self.add_operator(
            "Conv",
            self._add_conversion("DequantizeLinear", source, self._grouped[codes]),
            *self.add_filter_and_bias(grouped),
            strides=[conv.stride, 1],
            pads=[conv.padding, grouped.kernel // 2] * 2,
        )
        # No ReLU is needed: quantizing with a zero point of 0 clamps negative values.
        codes = self._add_conversion("QuantizeLinear", conv, result)
        return self._with_channels(codes, conv.channels)

    def _with_channels(self, codes: str, channels: int) -> str:
        """Reshape each row to `channels` channels per pixel, without moving data."""
        return self._add_pixel_view(self.add_transpose(codes, TO_CHANNELS_LAST), channels)
