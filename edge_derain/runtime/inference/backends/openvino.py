"""OpenVINO, on the CPU or on one of Intel's GPUs or NPUs."""

from __future__ import annotations

import io
import os
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Iterator

from edge_derain.runtime import system_info
from edge_derain.runtime.inference.backends.base import (
    Backend,
    CompiledNetwork,
    Kernels,
    UnavailableError,
)
from edge_derain.runtime.inference.backends.compiled_cache import load_or_build
from edge_derain.runtime.inference.backends.imports import import_openvino, parse_version
from edge_derain.runtime.inference.tiling import Tensors

MIN_VERSION = 2023, 1
_CPU = "CPU"
_PRECISIONS = {"u8": "int8", "i8": "int8", "f16": "fp16", "f32": "fp32"}
_KERNEL_CACHE_VARIABLE = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"


def get_compile_options(threads: int, device: str = _CPU) -> dict[str, object]:
    """Return the compile properties for `device`, which rejects those of other devices."""
    # The default is FP16 on a GPU, and bfloat16 on newer CPUs, whose step is one intensity level.
    fp32_options = {"INFERENCE_PRECISION_HINT": "f32"}
    # With pinning, all processes would contend for the first cores.
    cpu_options = {**fp32_options, "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    by_family: dict[str, Any] = {_CPU: cpu_options, "GPU": fp32_options}
    return {"PERFORMANCE_HINT": "LATENCY", **by_family.get(device.partition(".")[0], {})}


class OpenVinoBackend(Backend):
    name = manifest_name = package = "openvino"
    takes_device = True
    survives_fork = False  # compiling waits for a thread pool that the whole process shares
    _device = _CPU

    @classmethod
    def get_runtime_description(cls) -> str:
        version = import_openvino().__version__.split("-")[0]
        if parse_version(version) < MIN_VERSION:
            raise UnavailableError(
                f"OpenVINO {version} is older than {'.'.join(map(str, MIN_VERSION))}",
                "Run `pip install --upgrade openvino`.",
            )
        return f"OpenVINO {version} on the {_CPU}"

    @classmethod
    def list_devices(cls) -> dict[str, str]:
        core = import_openvino().Core()
        return {
            name: core.get_property(name, "FULL_DEVICE_NAME").strip()
            for name in core.available_devices
        }

    def select_device(self, device: str) -> None:
        name, available = device.upper(), self.list_devices()
        # Multiple devices of one family are numbered, and the bare name means device 0.
        device_name = next(
            (candidate for candidate in (name, f"{name}.0") if candidate in available), None
        )
        if device_name is None:
            raise UnavailableError(
                f"OpenVINO finds no device {device} here, only {' and '.join(available)}",
                "For a GPU or an NPU, install Intel's driver for it and join the `render` group. "
                "Give a container `--device /dev/dri` for a GPU, or `--device /dev/accel`.",
            )
        self._device = device_name
        self._description = self._description.replace(
            _CPU, f"{device_name} ({available[device_name]})"
        )

    @cached_property
    def _core(self) -> Any:
        return import_openvino().Core()

    @property
    def uses_accelerator(self) -> bool:
        return self._device != _CPU

    @property
    def bytes_per_pixel(self) -> float:
        return 18 + 1.75 * self.artifact.activations  # fitted to the shipped models' peaks

    def load_or_compile_model(self, height: int, width: int) -> Any:
        """Compile the model for one size, or fetch it from the cache."""
        core, options = self._core, get_compile_options(self.threads, self._device)

        def load_model(content: bytes) -> Any:
            try:
                # Not a stream: OpenVINO 2024.4 copies that to a file in the working directory.
                return core.import_model(content, self._device, options)
            except RuntimeError:
                return None

        def build_model() -> tuple[Any, bytes]:
            model = core.read_model(*self.contents)
            # Static shapes get faster kernels.
            model.reshape(
                {name: [1, height, width, channels] for name, channels in self.model.inputs.items()}
            )
            compiled, content = core.compile_model(model, self._device, options), io.BytesIO()
            compiled.export_model(content)
            return compiled, content.getvalue()

        runtime = import_openvino().__version__, self.describe(), options
        processor = system_info.get_processor_features(), os.environ.get("ONEDNN_MAX_CPU_ISA")
        key = self.fingerprint, height, width, runtime, processor
        with _disable_kernel_cache():
            return load_or_build(self.name, key, load_model, build_model)

    def compile_network(self, height: int, width: int) -> CompiledNetwork:
        request = self.load_or_compile_model(height, width).create_infer_request()
        return _OpenVinoNetwork(request, [*self.model.outputs])

    def inspect_kernels(self, height: int, width: int) -> Kernels:
        if self._device.startswith("NPU"):
            return Kernels({}, "the NPU does not report its layers")
        convolutions = {}
        for layer in (
            self.load_or_compile_model(height, width).get_runtime_model().get_ordered_ops()
        ):
            attributes = layer.get_rt_info()
            if attributes["layerType"].astype(str) == "Convolution":
                precision = attributes["runtimePrecision"].astype(str).lower()
                convolutions[layer.get_friendly_name()] = _PRECISIONS.get(precision, precision)
        return Kernels(convolutions)


class _OpenVinoNetwork(CompiledNetwork):
    def __init__(self, request: Any, output_names: list[str]) -> None:
        self._request, self._output_names = request, output_names

    def run(self, inputs: Tensors) -> Tensors:
        batch = {name: tensor[None] for name, tensor in inputs.items()}
        outputs = self._request.infer(batch, share_inputs=True, share_outputs=True)
        return {name: outputs[name][0] for name in self._output_names}


@contextmanager
def _disable_kernel_cache() -> Iterator[None]:
    """Disable oneDNN's primitive cache, which would retain the kernels of every past frame size.

    oneDNN reads the variable once, at the first compilation. It is unset afterwards so that it does
    not affect PyTorch's copy of oneDNN.
    """
    if _KERNEL_CACHE_VARIABLE in os.environ:
        yield
        return
    os.environ[_KERNEL_CACHE_VARIABLE] = "0"
    try:
        yield
    finally:
        os.environ.pop(_KERNEL_CACHE_VARIABLE, None)
