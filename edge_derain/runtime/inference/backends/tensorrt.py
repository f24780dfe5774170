"""TensorRT 8.5 to 11 through its Python API."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from edge_derain.runtime import system_info
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.backends.base import CompiledNetwork, Kernels, UnavailableError
from edge_derain.runtime.inference.backends.cuda import Buffer, CudaStream, Gpu
from edge_derain.runtime.inference.backends.imports import import_tensorrt, parse_version
from edge_derain.runtime.inference.backends.network_cache import Shape
from edge_derain.runtime.inference.backends.tensorrt_builder import build_plan, get_logger
from edge_derain.runtime.inference.backends.tensorrt_engines import (
    BuildProgress,
    EngineBackend,
    OptimizationProfile,
)
from edge_derain.runtime.inference.bundle import FRAME, Model
from edge_derain.runtime.inference.tiling import Tensors

_NON_COMPUTE_LAYER_TYPES = "Reformat", "NoOp", "Constant"
_PRECISIONS = {"Int8": "int8", "Half|FP16": "fp16", "Float|FP32": "fp32"}


class TensorRtBackend(EngineBackend):
    name = "tensorrt"
    package = "TensorRT"

    @classmethod
    def get_runtime_description(cls) -> str:
        version = import_tensorrt().__version__
        if parse_version(version) < (8, 5):  # 8.5 added uint8 tensors
            raise UnavailableError(
                f"TensorRT {version} is older than 8.5",
                "Install JetPack 5.1 or later. On the first Nano or a TX2, use the arm target.",
            )
        return f"TensorRT {version} on {Gpu().name}"

    @classmethod
    def get_install_hint(cls) -> str:
        if not system_info.is_jetson():
            return "With an NVIDIA GPU, run `pip install tensorrt`; else `pip install onnxruntime`."
        return (
            "Run `sudo apt install nvidia-jetpack`, and use the system's python3 or an environment "
            "made with `--system-site-packages`. To use the CPU, add `--backend onnxruntime`."
        )

    def build_engine(
        self, profile: OptimizationProfile, progress: BuildProgress
    ) -> tuple[_Engine, bytes]:
        self.gpu.activate_context()
        inputs, precision = self.model.inputs, self.artifact.precision
        plan = build_plan(import_tensorrt(), self.contents[0], inputs, precision, profile, progress)
        return _check_result(self.load_engine(profile, plan), "load the engine that it built"), plan

    def load_engine(self, profile: OptimizationProfile, content: bytes) -> _Engine | None:
        self.gpu.activate_context()
        tensorrt = import_tensorrt()
        runtime = tensorrt.Runtime(get_logger(tensorrt))
        engine = runtime.deserialize_cuda_engine(content)
        return None if engine is None else _Engine(self.gpu, runtime, engine, self.model, profile)

    def compile_network(self, height: int, width: int) -> CompiledNetwork:
        return self.get_engine(height, width).create_network(height, width)

    def inspect_kernels(self, height: int, width: int) -> Kernels:
        inspector = self.get_engine(height, width).engine.create_engine_inspector()
        report = inspector.get_engine_information(import_tensorrt().LayerInformationFormat.JSON)
        layers = json.loads(report)["Layers"]
        convolutions = {
            layer["Name"]: _get_layer_precision(layer)
            for layer in layers
            # TensorRT's graph compiler calls its convolutions correlations.
            if "conv" in layer["LayerType"].lower() or layer["LayerType"] == "correlation"
        }
        reformat_count = sum(layer["LayerType"] == "Reformat" for layer in layers)
        other_layers = {
            layer["Name"]: _get_layer_precision(layer)
            for layer in layers
            if layer["Name"] not in convolutions
            and layer["LayerType"] not in _NON_COMPUTE_LAYER_TYPES
        }
        float_layers = [
            name for name, precision in other_layers.items() if precision in ("fp16", "fp32")
        ]
        note = f"{len(layers)} layers in the engine"
        if unknown_count := [*other_layers.values()].count("unknown"):
            note += f", of which {unknown_count} do not state their precision"
        return Kernels(convolutions, note, reformat_count, float_layers)


class _Engine:
    """A loaded engine and its buffers, shared by all frame sizes in its optimization profile."""

    def __init__(
        self, gpu: Gpu, runtime: Any, engine: Any, model: Model, profile: OptimizationProfile
    ) -> None:
        # Attributes are released in this order, and each object must be released before its
        # creator.
        self._context = _check_result(
            engine.create_execution_context(), "allocate its working memory"
        )
        self.engine, self._runtime = engine, runtime
        self._gpu, self._stream = gpu, CudaStream(gpu)
        self._model, self._channels = model, {**model.inputs, **model.outputs}
        self._size: Shape | None = None
        pixel_count = profile.max_shape[0] * profile.max_shape[1]
        self._buffers = {
            name: Buffer(gpu, pixel_count * count) for name, count in self._channels.items()
        }
        for name, buffer in self._buffers.items():
            _check_result(
                self._context.set_tensor_address(name, buffer.device.value), f"bind {name}"
            )

    def create_network(self, height: int, width: int) -> CompiledNetwork:
        views = {
            name: self._buffers[name].get_host_view(height, width, count)
            for name, count in self._channels.items()
        }
        return _TensorRtNetwork(self, views)

    def run(self, inputs: Tensors, views: Tensors) -> Tensors:
        """Run `inputs` through `views`, which are the host buffers in the shape of the frame."""
        self._gpu.activate_context()
        self._set_size(*views[FRAME].shape[:2])
        for name in self._model.inputs:
            np.copyto(views[name], inputs[name])
            self._stream.upload(self._buffers[name], views[name].size)
        _check_result(self._context.execute_async_v3(self._stream.handle.value), "run the engine")
        for name in self._model.outputs:
            self._stream.download(self._buffers[name], views[name].size)
        self._stream.synchronize()
        return {name: views[name] for name in self._model.outputs}

    def _set_size(self, height: int, width: int) -> None:
        if self._size != (height, width):
            self._size = None  # in case only some inputs are accepted
            for name, channels in self._model.inputs.items():
                accepted = self._context.set_input_shape(name, (1, height, width, channels))
                _check_result(accepted, f"accept a frame of {width}x{height}")
            self._size = height, width


class _TensorRtNetwork(CompiledNetwork):
    def __init__(self, engine: _Engine, views: Tensors) -> None:
        self._engine, self._views = engine, views

    def run(self, inputs: Tensors) -> Tensors:
        return self._engine.run(inputs, self._views)


def _check_result(result: Any, action: str) -> Any:
    """Raise `DerainError` if `result` is None or False, which TensorRT returns after logging."""
    if result is None or result is False:
        raise DerainError(f"TensorRT could not {action}; see its log messages above.")
    return result


def _get_layer_precision(layer: dict[str, Any]) -> str:
    """Prefer the weight type: with dynamic shapes, the tensor types may be "N/A"."""
    first_input = (layer.get("Inputs") or [{}])[0]
    data_type = layer.get("Weights", {}).get("Type")
    data_type = (
        data_type or first_input.get("Datatype") or first_input.get("Format/Datatype")
    )  # from 11, before 11
    return next(
        (name for pattern, name in _PRECISIONS.items() if re.search(pattern, f"{data_type}")),
        "unknown",
    )
