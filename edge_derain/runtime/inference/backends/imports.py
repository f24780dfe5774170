"""Imports of the inference runtimes, with their telemetry disabled first."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
import sys
from importlib.util import find_spec
from typing import Any


def import_openvino() -> Any:
    # Older releases ignore the variable. Without its telemetry package OpenVINO uses a stub.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the API call would miss the first event
    return importlib.import_module("onnxruntime")


def import_litert() -> Any:
    """Import the interpreter module of LiteRT or, where that is missing, of tflite-runtime."""
    use_tflite_runtime = not find_spec("ai_edge_litert") and find_spec("tflite_runtime")
    return importlib.import_module(
        f"{'tflite_runtime' if use_tflite_runtime else 'ai_edge_litert'}.interpreter"
    )


def import_tensorrt() -> Any:
    return importlib.import_module("tensorrt")


def load_cuda_driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def parse_version(version: str) -> tuple[int, ...]:
    """Return the major and minor components of `version`."""
    return tuple(int(component) for component in re.findall(r"\d+", version)[:2])
