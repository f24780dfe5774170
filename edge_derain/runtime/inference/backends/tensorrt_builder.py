"""Building of a TensorRT engine from an ONNX model, for TensorRT 8.5 to 11."""

from __future__ import annotations

import logging
from functools import lru_cache
from typing import Any

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.backends.tensorrt_engines import (
    BuildProgress,
    OptimizationProfile,
)

log = logging.getLogger(__name__)

# Before TensorRT 11 the builder uses only the enabled precisions, even with Q/DQ nodes in the
# model. The INT8 model's few unquantized layers stay in FP32.
_WEAK_TYPING_FLAGS = {
    "int8": ["INT8"],
    "fp16": ["FP16", "PREFER_PRECISION_CONSTRAINTS"],
    "fp32": [],
}


def build_plan(
    tensorrt: Any,
    model: bytes,
    inputs: dict[str, int],
    precision: str,
    profile: OptimizationProfile,
    progress: BuildProgress,
) -> bytes:
    """Build and serialize an engine. `inputs` has the channels of each input, by name."""
    logger = get_logger(tensorrt)
    builder = tensorrt.Builder(logger)
    is_weakly_typed = hasattr(tensorrt.BuilderFlag, "INT8")
    flags = tensorrt.NetworkDefinitionCreationFlag
    mode = flags.EXPLICIT_BATCH if is_weakly_typed else flags.STRONGLY_TYPED
    network = builder.create_network(1 << int(mode))
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse(model):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise DerainError(
            f"TensorRT cannot read the {precision} model: {errors}. Please report it."
        )

    config = builder.create_builder_config()
    config.set_memory_pool_limit(tensorrt.MemoryPoolType.WORKSPACE, profile.workspace_bytes)
    config.profiling_verbosity = tensorrt.ProfilingVerbosity.DETAILED  # for the inspector
    for flag in _WEAK_TYPING_FLAGS[precision] if is_weakly_typed else ():
        config.set_flag(getattr(tensorrt.BuilderFlag, flag))
    if is_weakly_typed and precision == "fp16":
        # A weakly typed builder ignores the model's casts, and a sum over a frame can overflow
        # FP16.
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.type == tensorrt.LayerType.REDUCE:
                layer.precision = tensorrt.float32
    trt_profile = builder.create_optimization_profile()
    for name, channels in inputs.items():
        min_shape, max_shape = ((1, *size, channels) for size in profile)
        trt_profile.set_shape(name, min_shape, max_shape, max_shape)
    config.add_optimization_profile(trt_profile)
    if hasattr(tensorrt, "IProgressMonitor"):
        config.progress_monitor = _create_progress_monitor(tensorrt, progress)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise DerainError(
            f"TensorRT could not build the {precision} engine; see its log messages above. If "
            "memory ran out, close other programs. On a GPU without INT8, set `precision` to fp16."
        )
    return bytes(memoryview(plan))


@lru_cache(maxsize=None)
def get_logger(tensorrt: Any) -> Any:
    """Return the logger singleton that TensorRT retains. Its default logger writes to stdout."""

    class Logger(tensorrt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            is_error = int(severity) <= int(tensorrt.ILogger.Severity.ERROR)
            log.log(logging.ERROR if is_error else logging.DEBUG, "TensorRT: %s", message)

    return Logger()


def _create_progress_monitor(tensorrt: Any, progress: BuildProgress) -> Any:
    step_counts: dict[str, int] = {}

    class Monitor(tensorrt.IProgressMonitor):
        def phase_start(self, phase: str, parent: str | None, step_count: int) -> None:
            step_counts[phase] = step_count

        def step_complete(self, phase: str, step: int) -> bool:
            progress.step = f"{phase}, step {step + 1} of {step_counts[phase]}"
            return not progress.cancelled

        def phase_finish(self, phase: str) -> None:
            pass

    return Monitor()
