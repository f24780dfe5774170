"""The Jetson formats: INT8 with TensorRT's Q/DQ placement, and FP16 as a baseline."""

import numpy as np
import onnx
import onnxsim

from edge_derain.formats.onnx_builder import IR_VERSION, serialize_model
from edge_derain.formats.onnx_qdq import QdqWriter
from edge_derain.formats.onnx_writer import OnnxWriter
from edge_derain.formats.options import DEFAULT_OPTIONS, WriteOptions
from edge_derain.formats.tensorrt_rules import find_tensorrt_violations
from edge_derain.quantization.graph import Graph, Node, Op
from edge_derain.runtime.errors import CheckFailedError


def write_tensorrt_int8(graph: Graph, options: WriteOptions = DEFAULT_OPTIONS) -> list[bytes]:
    # Never simplified: folding the weights' Q into a constant breaks TensorRT 8.
    return [serialize_model(TensorRtWriter(graph).write(), options.metadata)]


def write_onnx_fp16(graph: Graph, options: WriteOptions = DEFAULT_OPTIONS) -> list[bytes]:
    model, _ = onnxsim.simplify(OnnxWriter(graph, np.float16).write())
    model.ir_version = IR_VERSION  # onnxsim may increase it
    return [serialize_model(model, options.metadata)]


class TensorRtWriter(QdqWriter):
    def build_model(self) -> onnx.ModelProto:
        model = super().build_model()
        if violations := find_tensorrt_violations(model):
            raise CheckFailedError(
                f"TensorRT would not run this model in INT8: {'; '.join(violations)}"
            )
        return model

    def is_quantized(self, node: Node) -> bool:
        return not self._is_output(node) and not self._is_fused_into_sum(node)

    def _is_output(self, node: Node) -> bool:
        """The last convolutions have INT8 inputs and float outputs, which are rounded to levels."""
        source = self.graph.get_scale_source(node)
        return any(source is self.graph.get_scale_source(n) for n in self.graph.outputs.values())

    def _is_fused_into_sum(self, node: Node) -> bool:
        """TensorRT adds the skip input inside the convolution's kernel, before it rounds."""
        graph = self.graph

        def can_fuse(addend: Node) -> bool:
            consumers = [consumer.op for consumer in graph.get_consumers(addend)]
            return addend.op is Op.CONV and consumers == [Op.ADD]

        if not can_fuse(node):
            return False
        addends = (graph[name] for name in graph.get_consumers(node)[0].inputs)
        return node is [*filter(can_fuse, addends)][-1]
