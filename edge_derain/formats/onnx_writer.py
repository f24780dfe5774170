"""The base class of the ONNX writers: the graph's operators, and its uint8 inputs and outputs."""

from collections.abc import Mapping

import numpy as np
import onnx

from edge_derain.formats.onnx_builder import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, OnnxBuilder, Shape
from edge_derain.models.prediction import LEVELS_PER_UNIT
from edge_derain.quantization.graph import Graph, Node, Op


class OnnxWriter(OnnxBuilder):
    """Writes the graph in float. Subclasses add quantization through the public methods.

    A *level tensor* holds integers from 0 to 255. Here its type is float, because TensorRT allows
    uint8 only for a cast at an input or an output of the model.
    """

    def __init__(self, graph: Graph, float_type: type[np.floating] = np.float32) -> None:
        super().__init__(float_type)
        self.graph = graph

    def write(self) -> onnx.ModelProto:
        """Return the artifact, with uint8 NHWC inputs and outputs of a dynamic size."""
        inputs = {
            name: self.add_uint8_input(name, (1, "height", "width", node.channels))
            for name, node in self.graph.inputs.items()
        }
        for name, tensor in self.add_network(inputs).items():
            channels = self.graph.outputs[name].channels
            self.mark_uint8_output(name, tensor, (1, "height", "width", channels))
        return self.build_model()

    def add_network(self, inputs: Mapping[str, str]) -> dict[str, str]:
        """Add the graph, and return its outputs by name.

        `inputs` are NHWC level tensors. The outputs become such through `add_truncation`.
        """
        tensors: dict[str, str] = {}
        for node in self.graph.nodes:
            self.name_prefix = node.name
            operands = [tensors[name] for name in node.inputs] or [inputs[node.name]]
            tensors[node.name] = self.add_layer(node, operands)
        outputs = {}
        for name, node in self.graph.outputs.items():
            self.name_prefix = name
            outputs[name] = self.add_output_conversion(tensors[node.name])
        return outputs

    def add_uint8_input(self, name: str, shape: Shape) -> str:
        """Add an input of the model, and return it as a level tensor."""
        self.name_prefix = name
        return self.add_cast(self.add_input(name, np.uint8, shape), self.float_type)

    def mark_uint8_output(self, name: str, levels: str, shape: Shape) -> None:
        self.mark_output(name, self.add_cast(levels, np.uint8), np.uint8, shape)

    def add_truncation(self, tensor: str) -> str:
        """Convert values from 0 to below 256 to a level tensor, rounding down."""
        return self.add_operator("Floor", tensor)

    def add_float_conversion(self, levels: str) -> str:
        """Convert a level tensor to float, for arithmetic."""
        return levels

    def add_layer(self, node: Node, inputs: list[str]) -> str:
        """Write one node and return the name of its output."""
        match node.op:
            case Op.INPUT:
                return self.add_input_conversion(*inputs)
            case Op.CONV:
                result = self.add_operator(
                    "Conv",
                    *inputs,
                    *self.add_filter_and_bias(node),
                    kernel_shape=[node.kernel] * 2,
                    strides=[node.stride] * 2,
                    pads=[node.padding] * 4,
                )
            case Op.ADD:
                result = self.add_operator("Add", *inputs)
            case Op.MUL:
                result = self.add_operator("Mul", *inputs)
            case Op.MEAN:
                result = self._add_mean(*inputs)
            case Op.DEPTH_TO_SPACE:
                result = self.add_operator(
                    "DepthToSpace", *inputs, blocksize=node.stride, mode="DCR"
                )
        return self.add_operator("Relu", result) if node.relu else result

    def add_filter_and_bias(self, conv: Node) -> tuple[str, str]:
        return self.add_float_constant(conv.dequantize_weight()), self.add_float_constant(conv.bias)

    def add_input_conversion(self, levels: str) -> str:
        levels = self.add_transpose(levels, TO_CHANNELS_FIRST)
        return self.add_operator("Sub", self.add_operator("Mul", levels, 1 / LEVELS_PER_UNIT), 1)

    def add_output_conversion(self, tensor: str) -> str:
        # A cast truncates and is undefined outside a byte's range: add a half and clip first.
        levels = self.add_operator("Mul", tensor, LEVELS_PER_UNIT)
        levels = self.add_operator("Add", levels, LEVELS_PER_UNIT + 0.5)
        return self.add_transpose(self.add_operator("Clip", levels, 0, 255), TO_CHANNELS_LAST)

    def _add_mean(self, tensor: str) -> str:
        if self.float_type is np.float32:
            return self.add_operator("GlobalAveragePool", tensor)
        # The sum over a frame would overflow FP16.
        mean = self.add_operator("GlobalAveragePool", self.add_cast(tensor, np.float32))
        return self.add_cast(mean, self.float_type)
