"""TensorRT through ONNX Runtime's provider, for machines that lack TensorRT's Python API."""

from __future__ import annotations

import io
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.backends.base import CompiledNetwork, Kernels, UnavailableError
from edge_derain.runtime.inference.backends.cuda import Gpu
from edge_derain.runtime.inference.backends.imports import import_onnxruntime, parse_version
from edge_derain.runtime.inference.backends.onnxruntime import (
    SessionNetwork,
    create_session_options,
)
from edge_derain.runtime.inference.backends.tensorrt_engines import (
    BuildProgress,
    EngineBackend,
    OptimizationProfile,
)

_PROVIDER = "TensorrtExecutionProvider"


class OnnxRuntimeTensorRtBackend(EngineBackend):
    """The provider writes engines non-atomically, so we cache its temporary directory."""

    name = "onnxruntime-tensorrt"
    package = "onnxruntime-gpu"

    @classmethod
    def get_runtime_description(cls) -> str:
        onnxruntime = import_onnxruntime()
        version = onnxruntime.__version__
        # Version 1.16 added shape profiles and the option to disable the CPU fallback.
        if _PROVIDER not in onnxruntime.get_available_providers() or parse_version(version) < (
            1,
            16,
        ):
            raise UnavailableError(
                f"ONNX Runtime {version} has no usable TensorRT provider", cls.get_install_hint()
            )
        return f"ONNX Runtime {version} with TensorRT on {Gpu().name}"

    @classmethod
    def get_install_hint(cls) -> str:
        return "Install an onnxruntime-gpu, 1.16 or later, that was built for your TensorRT."

    def build_engine(
        self, profile: OptimizationProfile, progress: BuildProgress
    ) -> tuple[Any, bytes]:
        content = io.BytesIO()
        with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(content, "w") as archive:
            session = self._create_session(profile, directory)
            for path in Path(directory).iterdir():
                archive.write(path, path.name)
        return session, content.getvalue()

    def load_engine(self, profile: OptimizationProfile, content: bytes) -> Any:
        with tempfile.TemporaryDirectory() as directory:
            zipfile.ZipFile(io.BytesIO(content)).extractall(directory)
            try:
                return self._create_session(profile, directory)
            except DerainError:
                return None

    def compile_network(self, height: int, width: int) -> CompiledNetwork:
        return SessionNetwork(self.get_engine(height, width), self.model)

    def inspect_kernels(self, height: int, width: int) -> Kernels:
        return Kernels({}, "all in TensorRT, whose precisions ONNX Runtime does not reveal")

    def _create_session(self, profile: OptimizationProfile, directory: str) -> Any:
        min_shapes, max_shapes = (
            ",".join(
                f"{name}:1x{height}x{width}x{channels}"
                for name, channels in self.model.inputs.items()
            )
            for height, width in profile
        )
        settings = {
            "trt_int8_enable": self.artifact.precision == "int8",
            "trt_fp16_enable": self.artifact.precision == "fp16",
            "trt_max_workspace_size": profile.workspace_bytes,
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": directory,
            # With these the engine is built or loaded now, not at the first frame.
            "trt_profile_min_shapes": min_shapes,
            "trt_profile_opt_shapes": max_shapes,
            "trt_profile_max_shapes": max_shapes,
        }
        onnxruntime, options = import_onnxruntime(), create_session_options(self.threads)
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        # Its rewrites of Q/DQ can break the build: microsoft/onnxruntime#17312.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(
                self.contents[0], options, [(_PROVIDER, settings)], enable_fallback=0
            )
        except Exception as error:  # its exceptions share no narrower base
            # Older releases ignore `enable_fallback`, retry on the CPU, and raise that error
            # instead.
            reason = str(error.__cause__ or error).strip().rstrip(".")
            raise DerainError(
                f"ONNX Runtime could not start TensorRT: {reason}. If its provider did not load: "
                f"{self.get_install_hint()}"
            ) from error
        session.disable_fallback()
        return session
