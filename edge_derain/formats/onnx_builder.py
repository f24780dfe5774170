"""Building an ONNX model node by node."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edge_derain.runtime.version import VERSION

# The first opset with per-channel Q/DQ, and old enough for every JetPack 5 parser and runtime.
OPSET = 13
IR_VERSION = 7
TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)

Shape = Sequence[int | str]


def serialize_model(model: onnx.ModelProto, metadata: Mapping[str, str]) -> bytes:
    """Replace the `metadata_props` of `model`, and return the content of its file."""
    helper.set_model_props(model, {**metadata})
    return model.SerializeToString()


class OnnxBuilder:
    """Tensors are referred to by name. Each `add_` method returns the name of its result."""

    def __init__(self, float_type: type[np.floating] = np.float32) -> None:
        self.float_type = float_type
        self.name_prefix = ""
        """The prefix of the names of the next nodes, by which profilers identify them."""
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def build_model(self) -> onnx.ModelProto:
        graph = helper.make_graph(
            self._nodes, "derain", self._inputs, self._outputs, self._constants
        )
        return helper.make_model(
            graph,
            producer_name="edge-derain",
            producer_version=VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
        )

    def add_input(self, name: str, dtype: type[np.generic], shape: Shape) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, _to_onnx_type(dtype), shape))
        return name

    def mark_output(self, name: str, tensor: str, dtype: type[np.generic], shape: Shape) -> None:
        """Rename `tensor`, which must have no consumer, and make it an output of the model."""
        (producer,) = (node for node in self._nodes if node.output == [tensor])
        producer.output[0] = name
        self._outputs.append(helper.make_tensor_value_info(name, _to_onnx_type(dtype), shape))

    def add_operator(self, op_type: str, *inputs: str | float, **attributes: Any) -> str:
        """Add a node with one output. A number among `inputs` becomes a float constant."""
        names = [
            each if isinstance(each, str) else self.add_float_constant(each) for each in inputs
        ]
        name = self._make_node_name(op_type)
        self._nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def add_split(self, tensor: str, lengths: Sequence[int], axis: int) -> list[str]:
        name, inputs = self._make_node_name("Split"), [tensor, self.add_int_constant(lengths)]
        outputs = [f"{name}_{index}" for index in range(len(lengths))]
        self._nodes.append(helper.make_node("Split", inputs, outputs, name, axis=axis))
        return outputs

    def add_planes(self, tensor: str, shape: Sequence[int], channels: int) -> list[str]:
        """Split an NHWC tensor into its channels, each 1 x `shape`."""
        planes = self.add_split(self.add_transpose(tensor, TO_CHANNELS_FIRST), [1] * channels, 1)
        # Dropping an axis keeps ONNX Runtime from moving the transpose behind the consumers, whose
        # kernels are 30 times slower with an innermost axis of length 1.
        return [self.add_reshape(plane, (1, *shape)) for plane in planes]

    def add_constant(self, value: Any, dtype: type[np.generic]) -> str:
        name = f"{self.name_prefix}/constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_float_constant(self, value: Any) -> str:
        return self.add_constant(value, self.float_type)

    def add_int_constant(self, value: Any) -> str:
        return self.add_constant(value, np.int64)

    def add_cast(self, tensor: str, dtype: type[np.generic]) -> str:
        return self.add_operator("Cast", tensor, to=_to_onnx_type(dtype))

    def add_transpose(self, tensor: str, order: Sequence[int]) -> str:
        return self.add_operator("Transpose", tensor, perm=order)

    def add_reshape(self, tensor: str, shape: Sequence[int]) -> str:
        return self.add_operator("Reshape", tensor, self.add_int_constant(shape))

    def add_slice(self, tensor: str, ends: Sequence[int], steps: Sequence[int]) -> str:
        """Add `tensor[:end:step]` on each of its leading axes."""
        arguments = [0] * len(ends), ends, range(len(ends)), steps
        return self.add_operator("Slice", tensor, *map(self.add_int_constant, arguments))

    def _make_node_name(self, op_type: str) -> str:
        return f"{self.name_prefix}/{op_type}_{len(self._nodes)}"


def _to_onnx_type(dtype: type[np.generic]) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
