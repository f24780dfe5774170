"""Full-integer TFLite, written directly: converters would recalibrate the trained scales.

The inputs and outputs are int8, each byte minus 128: XNNPACK cannot convert from uint8.
"""

from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge_derain.formats.blocking import (
    compute_downsampling_factors,
    flatten_kernel,
    pack_output_convolutions,
)
from edge_derain.formats.options import DEFAULT_OPTIONS, WriteOptions
from edge_derain.quantization.graph import Graph, Node, Op

_Code, _Options, _Type = schema.BuiltinOperator, schema.BuiltinOptions, schema.TensorType
# The lowest operator versions that take INT8, so that tflite-runtime 2.13 loads the file.
_VERSIONS = {
    _Code.ADD: 2,
    _Code.CONV_2D: 3,
    _Code.DEPTH_TO_SPACE: 2,
    _Code.MEAN: 2,
    _Code.MUL: 3,
    _Code.SPACE_TO_DEPTH: 2,
}
_TYPES = {np.int8: _Type.INT8, np.int32: _Type.INT32}
_DEFAULT_SIZE = 64, 64  # the runner resizes the inputs, and every other shape follows
SIGNATURE_KEY = "serving_default"
_BUFFER_ALIGNMENT = 16


def write_tflite(graph: Graph, options: WriteOptions = DEFAULT_OPTIONS) -> list[bytes]:
    return [_Writer(pack_output_convolutions(graph), options).write()]


class _AlignedBuffer(schema.BufferT):
    """The schema requires aligned data, which the generated Python code does not provide."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        assert self.data is not None
        builder.Prep(_BUFFER_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class _Writer:
    def __init__(self, graph: Graph, options: WriteOptions) -> None:
        self._graph, self._options = graph, options
        self._downsampling = compute_downsampling_factors(graph)
        self._tensors: list[schema.TensorT] = []
        self._operators: list[schema.OperatorT] = []
        self._buffers = [schema.BufferT()]  # buffer 0 means "no data"
        self._indices: dict[str, int] = {}

    def write(self) -> bytes:
        for name, node in self._graph.inputs.items():
            self._indices[name] = self._add_activation(name, node)
        inputs = [*self._indices.values()]
        for node in self._graph.layers:
            self._add_layer(node)
        outputs = []
        for name, node in self._graph.outputs.items():
            outputs.append(self._indices[node.name])
            self._tensors[outputs[-1]].name = name

        subgraph = schema.SubGraphT(self._tensors, inputs, outputs, self._operators, "derain")
        codes = [
            schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=version)
            for code, version in _VERSIONS.items()
        ]
        metadata = [
            schema.MetadataT(key, self._add_buffer(value.encode()))
            for key, value in self._options.metadata.items()
        ]
        input_maps, output_maps = (
            [schema.TensorMapT(self._tensors[index].name, index) for index in indices]
            for indices in (inputs, outputs)
        )
        model = schema.ModelT(3, codes, [subgraph], "edge-derain", self._buffers, metadata=metadata)
        model.signatureDefs = [schema.SignatureDefT(input_maps, output_maps, SIGNATURE_KEY)]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _add_layer(self, node: Node) -> None:
        inputs = [self._indices[name] for name in node.inputs]
        activations = schema.ActivationFunctionType
        fused = {"fusedActivationFunction": activations.RELU if node.relu else activations.NONE}
        options: Any
        match node.op:
            case Op.CONV:
                if self._should_flatten_kernel(node):
                    inputs = [self._add_space_to_depth(self._graph[node.inputs[0]], node.stride)]
                    node = flatten_kernel(node)
                inputs += self._add_filter_and_bias(node)
                strides = {"strideW": node.stride, "strideH": node.stride}
                code = _Code.CONV_2D
                options = schema.Conv2DOptionsT(padding=schema.Padding.SAME, **strides, **fused)
            case Op.ADD:
                code, options = _Code.ADD, schema.AddOptionsT(**fused)
            case Op.MUL:
                code, options = _Code.MUL, schema.MulOptionsT(**fused)
            case Op.MEAN:
                inputs.append(self._add_constant(f"{node.name}/axes", np.array([1, 2], np.int32)))
                code, options = _Code.MEAN, schema.ReducerOptionsT(keepDims=True)
            case Op.DEPTH_TO_SPACE:
                code, options = _Code.DEPTH_TO_SPACE, schema.DepthToSpaceOptionsT(node.stride)
        self._indices[node.name] = self._add_activation(f"{node.name}/output", node)
        self._add_operator(code, inputs, self._indices[node.name], options)

    def _should_flatten_kernel(self, conv: Node) -> bool:
        """XNNPACK pads the channels of each tap to up to 8, and an input has only 3 or 4."""
        return conv.inputs[0] in self._graph.inputs and conv.kernel == conv.stride > 1

    def _add_space_to_depth(self, source: Node, block_size: int) -> int:
        name = f"{source.name}/blocks_{block_size}"
        if name not in self._indices:
            self._downsampling[name] = block_size
            blocks = replace(source, name=name, channels=source.channels * block_size**2)
            self._indices[name] = self._add_activation(name, blocks)
            inputs, options = [self._indices[source.name]], schema.SpaceToDepthOptionsT(block_size)
            self._add_operator(_Code.SPACE_TO_DEPTH, inputs, self._indices[name], options)
        return self._indices[name]

    def _add_filter_and_bias(self, conv: Node) -> list[int]:
        assert conv.weight is not None
        graph = self._graph
        weight = conv.weight.transpose(0, 2, 3, 1)
        return [
            self._add_constant(f"{conv.name}/filter", weight, conv.weight_scale),
            self._add_constant(
                f"{conv.name}/bias", graph.quantize_bias(conv), graph.compute_bias_scale(conv)
            ),
        ]

    def _add_activation(self, name: str, node: Node) -> int:
        factor = self._downsampling[node.name]
        size = self._options.size or _DEFAULT_SIZE
        width, height = (side // factor if factor else 1 for side in size)
        return self._add_tensor(
            name=name,
            type=_Type.INT8,
            shape=[1, height, width, node.channels],
            shapeSignature=[1, -1, -1, node.channels],
            quantization=schema.QuantizationParametersT(scale=[node.scale], zeroPoint=[0]),
        )

    def _add_constant(self, name: str, values: np.ndarray, scales: np.ndarray | None = None) -> int:
        quantization = None
        if scales is not None:
            quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[0] * len(scales))
        return self._add_tensor(
            name=name,
            type=_TYPES[values.dtype.type],
            shape=list(values.shape),
            buffer=self._add_buffer(values.tobytes()),
            quantization=quantization,
        )

    def _add_buffer(self, content: bytes) -> int:
        self._buffers.append(_AlignedBuffer(np.frombuffer(content, np.uint8)))
        return len(self._buffers) - 1

    def _add_tensor(self, **fields: Any) -> int:
        self._tensors.append(schema.TensorT(**fields))
        return len(self._tensors) - 1

    def _add_operator(self, code: int, inputs: list[int], output: int, options: Any) -> None:
        options_type = getattr(_Options, type(options).__name__.removesuffix("T"))
        index = list(_VERSIONS).index(code)
        self._operators.append(schema.OperatorT(index, inputs, [output], options_type, options))
