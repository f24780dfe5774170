"""ONNX Runtime's CPU provider."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from edge_derain.runtime.inference.backends.base import Backend, CompiledNetwork, Kernels
from edge_derain.runtime.inference.backends.imports import import_onnxruntime
from edge_derain.runtime.inference.bundle import Model
from edge_derain.runtime.inference.tiling import Tensors

_LOG_SEVERITY_ERROR = 3
_PRECISIONS = {"uint8": "int8", "float16": "fp16", "float": "fp32"}


class OnnxRuntimeBackend(Backend):
    name = manifest_name = package = "onnxruntime"

    @classmethod
    def get_runtime_description(cls) -> str:
        return f"ONNX Runtime {import_onnxruntime().__version__} on the CPU"

    def describe(self) -> str:
        return super().describe() + (", as a fallback for TensorRT" if self._is_fallback else "")

    @property
    def bytes_per_pixel(self) -> float:
        # Measured with UMFFNet. TensorRT's graph runs partly in float here.
        return (7 if self._is_fallback else 2.8) * self.artifact.activations

    @property
    def _is_fallback(self) -> bool:
        return self.artifact.backends[0] != self.manifest_name

    def compile_network(self, height: int, width: int) -> CompiledNetwork:
        session = create_cpu_session(
            self.contents[0], height, width, create_session_options(self.threads)
        )
        return SessionNetwork(session, self.model)

    def inspect_kernels(self, height: int, width: int) -> Kernels:
        # The profile lists the optimized graph's nodes with their input types.
        options = create_session_options(self.threads)
        with tempfile.TemporaryDirectory() as directory:
            options.enable_profiling, options.profile_file_prefix = (
                True,
                str(Path(directory) / "run"),
            )
            session = create_cpu_session(self.contents[0], height, width, options)
            channels = self.model.inputs.items()
            zero_inputs = {
                name: np.zeros((height, width, count), np.uint8) for name, count in channels
            }
            SessionNetwork(session, self.model).run(zero_inputs)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        convolutions = {}
        for event in events:
            attributes = event["args"]
            if attributes.get("op_name", "").endswith("Conv") and "input_type_shape" in attributes:
                (precision,) = attributes["input_type_shape"][0]
                convolutions[event["name"]] = _PRECISIONS.get(precision, precision)
        return Kernels(convolutions)


def create_cpu_session(model: bytes, height: int, width: int, options: Any) -> Any:
    """Create a CPU session for a fixed frame size."""
    # The memory pattern is allocated on the second frame, in addition to the first frame's memory.
    options.enable_mem_pattern = False
    options.add_free_dimension_override_by_name("height", height)
    options.add_free_dimension_override_by_name("width", width)
    return import_onnxruntime().InferenceSession(model, options, ["CPUExecutionProvider"])


def create_session_options(threads: int) -> Any:
    """Return the options that all of our sessions share."""
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_SEVERITY_ERROR
    return options


class SessionNetwork(CompiledNetwork):
    """Runs an ONNX Runtime session, adding and removing the batch axis."""

    def __init__(self, session: Any, model: Model) -> None:
        self._session, self._output_names = session, [*model.outputs]

    def run(self, inputs: Tensors) -> Tensors:
        batch = {name: tensor[None] for name, tensor in inputs.items()}
        outputs = self._session.run(self._output_names, batch)
        return {name: output[0] for name, output in zip(self._output_names, outputs)}
