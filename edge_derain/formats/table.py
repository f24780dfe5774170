"""The table of artifact formats that a target profile can request."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from edge_derain.formats.metadata import INT8_ENCODING, UINT8_ENCODING

Writer = Callable[..., list[bytes]]


@dataclass(frozen=True)
class Format:
    precision: str
    files: tuple[str, ...]
    backends: tuple[str, ...]
    """The backends that can run it, starting with the primary one."""
    write: Writer
    """Returns the content of each of `files`, from a `Graph` (for FP32 a `TracedNetwork`) and
    optional `WriteOptions`."""
    verification_backend: str | None = None
    """The backend that runs it on a workstation, if its own needs the device's hardware."""
    encoding: str = UINT8_ENCODING

    @property
    def workstation_backend(self) -> str:
        """The backend in which export verifies it."""
        return self.verification_backend or self.backends[0]


def _make_lazy_writer(name: str) -> Writer:
    """Refer to a writer without importing it, so that only its users need its vendor's SDK."""
    return lambda *arguments: pkgutil.resolve_name(f"{__package__}.{name}")(*arguments)


def _make_jetson_format(precision: str, file: str, writer: str) -> Format:
    return Format(
        precision, (file,), ("tensorrt", "onnxruntime"), _make_lazy_writer(writer), "onnxruntime"
    )


def _make_cpu_format(precision: str, files: tuple[str, ...], backend: str, writer: str) -> Format:
    return Format(precision, files, (backend,), _make_lazy_writer(writer))


FORMATS = {
    "tensorrt-int8": _make_jetson_format(
        "int8", "model-tensorrt-int8.onnx", "onnx_tensorrt:write_tensorrt_int8"
    ),
    "onnx-fp16": _make_jetson_format("fp16", "model-fp16.onnx", "onnx_tensorrt:write_onnx_fp16"),
    "openvino-int8": _make_cpu_format(
        "int8", ("model-int8.xml", "model-int8.bin"), "openvino", "openvino_ir:write_openvino"
    ),
    "onnxruntime-int8": _make_cpu_format(
        "int8", ("model-int8.onnx",), "onnxruntime", "onnx_cpu:write_onnxruntime_int8"
    ),
    "tflite-int8": Format(
        "int8",
        ("model-int8.tflite",),
        ("litert",),
        _make_lazy_writer("tflite:write_tflite"),
        encoding=INT8_ENCODING,
    ),
}

# For networks that the graph cannot express. OpenVINO reads ONNX, so a bundle holds the file once.
_FP32_FILE = "model-fp32.onnx"
FLOAT_FORMATS = {
    "tensorrt-fp32": _make_jetson_format("fp32", _FP32_FILE, "onnx_traced:write_tensorrt_fp32"),
    "openvino-fp32": _make_cpu_format(
        "fp32", (_FP32_FILE,), "openvino", "onnx_traced:write_onnx_fp32"
    ),
    "onnxruntime-fp32": _make_cpu_format(
        "fp32", (_FP32_FILE,), "onnxruntime", "onnx_traced:write_onnx_fp32"
    ),
}

# For a vendor's compiler. It has a static shape and no backend, so it is not among `FORMATS`.
NPU_FORMAT = "npu-int8"


def get_format(name: str) -> Format:
    return FORMATS[name] if name in FORMATS else FLOAT_FORMATS[name]
