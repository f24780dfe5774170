"""What TensorRT 8.5 to 11 require of a model, checked here since their parsers need a GPU.

The reasons and sources are in docs/targets.md.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSETS = range(13, 18)  # per-axis Q/DQ needs 13, and the 8.5 parser stops at 17
MAX_IR_VERSION = 8  # for the ONNX Runtime builds of JetPack 5
QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
OPERATORS = {QUANTIZE, DEQUANTIZE, "Conv", "Add", "Mul", "Sub", "Relu", "Clip"}
OPERATORS |= {"Cast", "Transpose", "DepthToSpace", "GlobalAveragePool"}
# The standalone models' padding, table look-up and state.
OPERATORS |= {"Concat", "Floor", "Gather", "Reshape", "Slice", "Split", "Sqrt"}
OPERATORS |= {"Abs", "And", "Neg", "Pad", "Greater", "Less", "LessOrEqual", "Max", "Min", "Where"}
OPERATORS |= {"AveragePool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin", "Resize"}
FLOAT_OPERATORS = OPERATORS - {QUANTIZE, DEQUANTIZE}
FLOAT_OPERATORS |= {"Constant", "ConvTranspose", "GreaterOrEqual", "GridSample", "MatMul", "TopK"}
FLOAT_OPERATORS |= {"Div", "Elu", "Erf", "LeakyRelu", "Pow", "ReduceSum", "Sigmoid", "Softmax"}
MAX_TOP_K = 3840


def find_tensorrt_violations(model: onnx.ModelProto) -> list[str]:
    return list(_RuleChecker(model).iter_violations(quantized=True))


def find_tensorrt_float_violations(model: onnx.ModelProto) -> list[str]:
    return list(_RuleChecker(model).iter_violations(quantized=False))


class _RuleChecker:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._constants = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._consumers[name].append(node)

    def iter_violations(self, quantized: bool) -> Iterator[str]:
        model = self._model
        if any(o.domain or o.version not in OPSETS for o in model.opset_import):
            yield f"only the standard opsets {OPSETS[0]} to {OPSETS[-1]} import everywhere"
        if model.ir_version > MAX_IR_VERSION:
            yield f"the IR version is above {MAX_IR_VERSION}"
        yield from self._check_uint8_interface()
        rules = {
            QUANTIZE: self._check_qdq_node,
            DEQUANTIZE: self._check_qdq_node,
            "Conv": self._check_conv,
            "Add": self._check_add,
        }
        if not quantized:
            rules = {"TopK": self._check_top_k}
        for node in model.graph.node:
            if node.op_type not in (OPERATORS if quantized else FLOAT_OPERATORS):
                yield f"{node.name}: {node.op_type} is not known to import on every version"
            elif node.op_type in rules:
                yield from (f"{node.name}: {violation}" for violation in rules[node.op_type](node))

    def _check_uint8_interface(self) -> Iterator[str]:
        def get_uint8_names(values: list[onnx.ValueInfoProto]) -> list[str]:
            return [v.name for v in values if v.type.tensor_type.elem_type == TensorProto.UINT8]

        for name in get_uint8_names(list(self._model.graph.input)):
            if any(node.op_type != "Cast" for node in self._consumers[name]):
                yield f"the uint8 input {name} may only be cast"
        for name in get_uint8_names(list(self._model.graph.output)):
            if self._get_producer_type(name) != "Cast":
                yield f"the uint8 output {name} must come from a cast"
        for node in self._model.graph.node:
            casts_to_uint8 = node.op_type == "Cast" and node.attribute[0].i == TensorProto.UINT8
            if casts_to_uint8 and self._consumers[node.output[0]]:
                yield f"{node.name}: only an output of the model may be cast to uint8"

    def _check_qdq_node(self, node: onnx.NodeProto) -> Iterator[str]:
        if len(node.input) < 3 or any(name not in self._constants for name in node.input[1:]):
            yield "the scale and the zero point must both be given as constants"
            return
        scale, zero = (self._constants[name] for name in node.input[1:])
        if zero.dtype != np.int8 or zero.any() or zero.shape != scale.shape:
            yield "the zero point must be int8 zeros in the shape of the scale"
        if not np.all(np.isfinite(scale) & (scale > 0)):
            yield "scales must be positive and finite"

        if node.op_type == DEQUANTIZE:
            if self._get_producer_type(node.input[0]) != QUANTIZE:
                yield "DQ must follow Q: 8.x restricts integer constants"
                return
            source = self._producers[node.input[0]].input[0]
        else:
            source = node.input[0]
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if scale.size > 1 and source not in self._constants:
            yield "activations must have one scale for the whole tensor"
        elif scale.size > 1 and attributes.get("axis") != 0:
            yield "per-channel weights must state axis 0"

    def _check_conv(self, node: onnx.NodeProto) -> Iterator[str]:
        if any(self._get_producer_type(name) != DEQUANTIZE for name in node.input[:2]):
            yield "a convolution runs in INT8 only with Q/DQ on its input and its weights"
        for bias in node.input[2:]:
            if bias not in self._constants or self._constants[bias].dtype != np.float32:
                yield "the bias must be a float constant"

    def _check_add(self, node: onnx.NodeProto) -> Iterator[str]:
        producer_types = {self._get_producer_type(name) for name in node.input}
        if any(name in self._constants for name in node.input):
            return
        if "Conv" in producer_types and DEQUANTIZE not in producer_types:
            yield "a residual sum needs Q/DQ on its skip input"
        elif producer_types == {DEQUANTIZE} and any(
            self._is_single_use_quantized_conv(name) for name in node.input
        ):
            yield "Q/DQ between a convolution and its residual sum prevents their fusion"

    def _check_top_k(self, node: onnx.NodeProto) -> Iterator[str]:
        if node.input[1] not in self._constants or self._constants[node.input[1]] > MAX_TOP_K:
            yield f"k must be a constant of at most {MAX_TOP_K}"

    def _is_single_use_quantized_conv(self, dequantized: str) -> bool:
        codes = self._producers[dequantized].input[0]
        return (
            len(self._consumers[dequantized]) == 1
            and self._get_producer_type(codes) == QUANTIZE
            and self._get_producer_type(self._producers[codes].input[0]) == "Conv"
        )

    def _get_producer_type(self, tensor: str) -> str | None:
        return self._producers[tensor].op_type if tensor in self._producers else None
