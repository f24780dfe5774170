"""ONNX with int8 Q/DQ pairs and float weights, which vendors' compilers import."""

import numpy as np

from edge_derain.formats.onnx_writer import OnnxWriter
from edge_derain.quantization.graph import Node


class QdqWriter(OnnxWriter):
    """Quantizes the weights, and the output of each layer for which `is_quantized` is true."""

    zero_point = 0

    def is_quantized(self, node: Node) -> bool:
        return True

    def add_layer(self, node: Node, inputs: list[str]) -> str:
        result = super().add_layer(node, inputs)
        return self._add_qdq_pair(result, node.scale) if self.is_quantized(node) else result

    def add_filter_and_bias(self, conv: Node) -> tuple[str, str]:
        weight, bias = super().add_filter_and_bias(conv)
        return self._add_qdq_pair(weight, conv.weight_scale, axis=0), bias

    def _add_qdq_pair(
        self, tensor: str, scale: np.ndarray | float | None, **attributes: int
    ) -> str:
        assert scale is not None
        zero_points = np.full(np.shape(scale), self.zero_point)
        constants = self.add_float_constant(scale), self.add_constant(zero_points, np.int8)
        codes = self.add_operator("QuantizeLinear", tensor, *constants, **attributes)
        return self.add_operator("DequantizeLinear", codes, *constants, **attributes)
