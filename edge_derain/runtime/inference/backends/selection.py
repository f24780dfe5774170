"""The registry of backends, and the selection of one for a model."""

from __future__ import annotations

import logging
from typing import NamedTuple

from edge_derain.runtime import system_info
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.backends.base import Backend, UnavailableError
from edge_derain.runtime.inference.backends.litert import LiteRtBackend
from edge_derain.runtime.inference.backends.onnxruntime import OnnxRuntimeBackend
from edge_derain.runtime.inference.backends.onnxruntime_tensorrt import OnnxRuntimeTensorRtBackend
from edge_derain.runtime.inference.backends.openvino import OpenVinoBackend
from edge_derain.runtime.inference.backends.tensorrt import TensorRtBackend
from edge_derain.runtime.inference.bundle import Artifact, Bundle, Model

log = logging.getLogger(__name__)

BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend
    for backend in (
        TensorRtBackend,
        OnnxRuntimeTensorRtBackend,
        OpenVinoBackend,
        OnnxRuntimeBackend,
        LiteRtBackend,
    )
}


class BackendCandidate(NamedTuple):
    backend_class: type[Backend]
    artifact: Artifact


def open_backend(
    bundle: Bundle,
    model: Model,
    name: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    device: str | None = None,
    artifact: Artifact | None = None,
) -> Backend:
    """Open `model` in the backend `name`, or else in the first available one."""
    candidates = list_backend_candidates(bundle, model, name, precision, device, artifact)
    # A Jetson is deployed for its GPU, so a CPU backend is used there only if `name` selects it.
    if candidates[0].backend_class.needs_gpu and system_info.is_jetson():
        candidates = [candidate for candidate in candidates if candidate.backend_class.needs_gpu]
    threads = threads or system_info.count_usable_cores()
    failures: dict[str, UnavailableError] = {}
    for backend_class, candidate_artifact in candidates:
        if backend_class.name in failures:
            continue
        try:
            backend = backend_class.open(bundle, model, candidate_artifact, threads, device)
        except UnavailableError as error:
            failures[backend_class.name] = error
            continue
        if failures:
            log.warning("Using %s, because %s.", backend.name, next(iter(failures.values())).reason)
        return backend
    raise next(iter(failures.values()))


def list_backend_candidates(
    bundle: Bundle,
    model: Model,
    name: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    artifact: Artifact | None = None,
) -> list[BackendCandidate]:
    """List the backends and artifacts that can run `model` with these options, preferred first.

    `artifact` excludes the model's other artifacts. Together with `name` it may select any
    compatible backend, even one that the bundle's target does not list.
    """
    candidates = [
        BackendCandidate(backend_class, candidate_artifact)
        for manifest_name in (artifact.backends if artifact and name else bundle.backends)
        for backend_class in BACKENDS.values()
        for candidate_artifact in ([artifact] if artifact else model.artifacts)
        if backend_class.manifest_name == manifest_name
        and manifest_name in candidate_artifact.backends
    ]
    by_name = [c for c in candidates if name in (None, c.backend_class.name)]
    if not by_name:
        names = " or ".join({c.backend_class.name: None for c in candidates}) or "no known backend"
        raise DerainError(f"The {bundle.target} bundle runs on {names}, not on {name or 'these'}.")
    by_device = [c for c in by_name if device is None or c.backend_class.takes_device]
    if not by_device:
        names = " or ".join(key for key, backend in BACKENDS.items() if backend.takes_device)
        raise DerainError(
            f"Only the backend {names} can run on a chosen device, such as {device}, and this "
            f"would run on {by_name[0].backend_class.name}. Use an x86 bundle with {names}, or "
            "omit `device`."
        )
    by_precision = [c for c in by_device if precision in (None, c.artifact.precision)]
    if not by_precision:
        precisions = " and ".join({c.artifact.precision: None for c in by_device})
        raise DerainError(
            f"For {model.name}, the {bundle.target} bundle holds {precisions}, not {precision}."
        )
    return by_precision
