"""LiteRT, or its predecessor tflite-runtime, on the CPU."""

from __future__ import annotations

import sys
from functools import cached_property
from typing import Any

import numpy as np

from edge_derain.runtime.inference.backends.base import (
    Backend,
    CompiledNetwork,
    Kernels,
    UnavailableError,
)
from edge_derain.runtime.inference.backends.imports import import_litert, parse_version
from edge_derain.runtime.inference.bundle import FRAME
from edge_derain.runtime.inference.tiling import Tensors

_SIGN_BIT = np.uint8(128)  # XOR with it converts between our uint8 and the model's int8
_POINTER_BYTES, _LIVE_TENSOR_COUNT = 8, 5


class LiteRtBackend(Backend):
    name = manifest_name = "litert"
    package = "ai-edge-litert"

    @classmethod
    def get_runtime_description(cls) -> str:
        package = sys.modules[import_litert().__package__]
        if package.__name__ == "ai_edge_litert":
            return f"LiteRT {package.__version__} on the CPU"
        if parse_version(np.__version__) >= (2, 0):  # its package metadata does not declare this
            raise UnavailableError(
                f"tflite-runtime needs NumPy 1, and this is NumPy {np.__version__}",
                f"Run `pip install {cls.package}`, or else `pip install 'numpy<2'`.",
            )
        return f"tflite-runtime {package.__version__} on the CPU"

    @cached_property
    def bytes_per_pixel(self) -> float:
        """Dominated by XNNPACK's indirection buffers: a pointer per kernel tap and output pixel."""
        try:
            interpreter = import_litert().Interpreter(model_content=self.contents[0])
        except ValueError:
            return super().bytes_per_pixel  # compilation reports the error
        shapes = {tensor["name"]: tensor["shape"] for tensor in interpreter.get_tensor_details()}
        pointer_count = 0
        for name, shape in shapes.items():
            if name.endswith("/filter") and shape[1] > 1:
                output = shapes.get(name.replace("/filter", "/output"), shapes[FRAME])
                pointer_count += shape[1:3].prod() * output[1:3].prod()
        max_tensor_size = max(
            shape.prod() for name, shape in shapes.items() if "/filter" not in name
        )
        return (_POINTER_BYTES * pointer_count + _LIVE_TENSOR_COUNT * max_tensor_size) / shapes[
            FRAME
        ][1:3].prod()

    def create_interpreter(self, height: int, width: int) -> Any:
        # Create one per size: older XNNPACK delegates cannot be resized once applied.
        interpreter = import_litert().Interpreter(
            model_content=self.contents[0], num_threads=self.threads
        )
        for tensor in interpreter.get_input_details():
            channels = self.model.inputs[tensor["name"]]
            interpreter.resize_tensor_input(tensor["index"], [1, height, width, channels])
        interpreter.allocate_tensors()
        return interpreter

    def compile_network(self, height: int, width: int) -> CompiledNetwork:
        outputs = {
            name: np.empty((height, width, channels), np.uint8)
            for name, channels in self.model.outputs.items()
        }
        return _LiteRtNetwork(self.create_interpreter(height, width), outputs)

    def inspect_kernels(self, height: int, width: int) -> Kernels:
        interpreter = self.create_interpreter(height, width)
        tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
        # No public API lists the nodes: the model's operators, then one per delegated partition.
        nodes = interpreter._get_ops_details()
        partitions = [node for node in nodes if node["op_name"] == "DELEGATE"]
        operators = [node for node in nodes if node["op_name"] != "DELEGATE"]
        convolutions = {
            tensors[node["outputs"][0]]["name"]: tensors[node["inputs"][0]]["dtype"].__name__
            for node in operators
            if node["op_name"] == "CONV_2D"
        }
        if not partitions:
            return Kernels(convolutions, "no XNNPACK: all on the slow built-in kernels")
        delegated_count = sum(
            _count_partition_operators(partition, operators) for partition in partitions
        )
        return Kernels(
            convolutions,
            f"{delegated_count} of {len(operators)} operators in "
            f"{len(partitions)} XNNPACK partition{'s' if len(partitions) > 1 else ''}",
        )


class _LiteRtNetwork(CompiledNetwork):
    def __init__(self, interpreter: Any, output_buffers: Tensors) -> None:
        self._interpreter, self._outputs = interpreter, output_buffers
        details = interpreter.get_input_details() + interpreter.get_output_details()
        self._indices = {tensor["name"]: tensor["index"] for tensor in details}

    def run(self, inputs: Tensors) -> Tensors:
        for name, tensor in inputs.items():
            np.bitwise_xor(tensor, _SIGN_BIT, out=self._get_tensor_view(name))
        self._interpreter.invoke()
        for name, output in self._outputs.items():
            np.bitwise_xor(self._get_tensor_view(name), _SIGN_BIT, out=output)
        return self._outputs

    def _get_tensor_view(self, name: str) -> np.ndarray:
        """Return a view of the interpreter's buffer. `invoke` fails while a view exists."""
        return self._interpreter.tensor(self._indices[name])()[0].view(np.uint8)


def _count_partition_operators(partition: dict[str, Any], operators: list[dict[str, Any]]) -> int:
    """Count the operators between the partition's inputs and its outputs."""
    required_tensors, count = set(partition["outputs"]), 0
    for operator in reversed(operators):
        if required_tensors.intersection(operator["outputs"]):
            required_tensors |= set(operator["inputs"]).difference(partition["inputs"])
            count += 1
    return count
