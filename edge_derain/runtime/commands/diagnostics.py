"""Diagnosing why this machine cannot run a bundle, with a fix for each problem.

Modules that need NumPy or OpenCV are imported only after those libraries have loaded.
"""

from __future__ import annotations

import importlib
import os
import platform
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Iterator, Literal, NamedTuple

from edge_derain.runtime import system_info
from edge_derain.runtime.disk_cache import CACHE_ERRORS
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.backends.compiled_cache import get_compiled_cache_directory
from edge_derain.runtime.inference.bundle import Bundle


class _Library(NamedTuple):
    module: str
    package: str
    comes_with_jetpack: bool = False
    optional_feature: str | None = None
    """For an optional library, the feature that needs it."""


_LIBRARIES = (
    _Library("numpy", "numpy", comes_with_jetpack=True),
    _Library("cv2", "opencv-python-headless", comes_with_jetpack=True),
    _Library("tqdm", "tqdm"),
    _Library("PIL", "pillow"),
    _Library("av", "av", optional_feature="video files and cameras"),
    _Library("prometheus_client", "prometheus-client", optional_feature="--metrics"),
)
_OPENCV_WHEELS = [f"opencv{a}-python{b}" for a in ("", "-contrib") for b in ("", "-headless")]
# The packages in each group install the same module and overwrite each other's files.
_CONFLICTING_PACKAGES = _OPENCV_WHEELS, ["onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino"]
_JETPACK_HINT = (
    "JetPack has its own, built for NumPy 1: make the environment with `--system-site-packages`, "
    "run `sudo apt install nvidia-jetpack python3-numpy`, and uninstall pip's numpy and opencv."
)


@dataclass(frozen=True)
class Diagnosis:
    """One line of `doctor`."""

    subject: str
    status: Literal["ok", "absent", "warning", "problem"]
    """Only a problem keeps a bundle from running."""
    detail: str
    fix: str | None = None


def run_diagnostics(bundle: Path | None, model: str | None = None) -> list[Diagnosis]:
    """Examine this machine and, if given, a bundle or its one `model`."""
    libraries = [*map(_check_library, _LIBRARIES)]
    findings = [
        Diagnosis("machine", "ok", str(system_info.SystemInfo.detect())),
        Diagnosis("python", "ok", f"{platform.python_version()} at {sys.executable}"),
        *libraries,
        *_find_conflicts(),
        _check_cache(),
    ]
    if all(library.status != "problem" for library in libraries):
        findings += [_check_gpu(), *_check_runtimes(with_hints=bundle is None)]
        if bundle:
            findings.append(_check_bundle(bundle, model))
    return findings


def _check_library(library: _Library) -> Diagnosis:
    try:
        module = importlib.import_module(library.module)
    except Exception as error:  # a library that needs another NumPy can raise anything
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == library.module
        packages = [library.package] if is_missing else sorted({"numpy", library.package})
        fix = f"Run `pip install --upgrade {' '.join(packages)}`."
        if library.optional_feature:
            detail = f"{error}; it is needed only for {library.optional_feature}"
            return Diagnosis(library.module, "warning", detail, fix)
        is_from_jetpack = library.comes_with_jetpack and system_info.is_jetson()
        return Diagnosis(
            library.module, "problem", str(error), _JETPACK_HINT if is_from_jetpack else fix
        )
    return Diagnosis(library.module, "ok", getattr(module, "__version__", "installed"))


def _find_conflicts() -> Iterator[Diagnosis]:
    for group in _CONFLICTING_PACKAGES:
        if len(found := _filter_installed(group)) > 1:
            fix = f"Run `pip uninstall {' '.join(found)}`, then install one of them."
            yield Diagnosis(
                "conflict", "warning", f"{' and '.join(found)} overwrite each other", fix
            )
    if system_info.is_jetson() and (wheels := _filter_installed(_OPENCV_WHEELS)):
        detail = f"{wheels[0]} hides JetPack's OpenCV, which is built for this board"
        yield Diagnosis("conflict", "warning", detail, f"Run `pip uninstall {wheels[0]}`.")
    if _filter_installed(["tflite-runtime"]) and not _filter_installed(["ai-edge-litert"]):
        fix = "On a 64-bit system with Python 3.9 or later, run `pip install ai-edge-litert`."
        yield Diagnosis("speed", "warning", "tflite-runtime runs this model without XNNPACK", fix)


def _filter_installed(packages: list[str]) -> list[str]:
    return [name for name in packages if any(metadata.distributions(name=name))]


def _check_cache() -> Diagnosis:
    fix = "Set EDGE_DERAIN_CACHE to a writable directory, or every start compiles the model again."
    try:
        directory = get_compiled_cache_directory()
        directory.mkdir(parents=True, exist_ok=True)
    except CACHE_ERRORS as error:
        return Diagnosis("cache", "warning", str(error), fix)
    if not os.access(directory, os.W_OK):
        return Diagnosis("cache", "warning", f"{directory} is read-only", fix)
    return Diagnosis("cache", "ok", str(directory))


def _check_gpu() -> Diagnosis:
    from edge_derain.runtime.inference.backends.base import UnavailableError
    from edge_derain.runtime.inference.backends.cuda import Gpu

    try:
        name, major, minor, _ = Gpu().identity
    except UnavailableError as error:
        return Diagnosis(
            "gpu", "absent", error.reason, error.install_hint if system_info.is_jetson() else None
        )
    return Diagnosis("gpu", "ok", f"{name}, compute capability {major}.{minor}")


def _check_runtimes(with_hints: bool) -> list[Diagnosis]:
    """List each runtime. `with_hints` adds install hints, which a bundle's line otherwise gives."""
    from edge_derain.runtime.inference.backends.base import UnavailableError
    from edge_derain.runtime.inference.backends.selection import BACKENDS

    findings = []
    for name, backend_class in BACKENDS.items():
        try:
            findings.append(Diagnosis(name, "ok", backend_class.check_availability()))
            findings += [
                Diagnosis(f"--device {device}", "ok", f"{description}, with {name}")
                for device, description in backend_class.list_devices().items()
            ]
        except UnavailableError as error:
            findings.append(
                Diagnosis(name, "absent", error.reason, error.install_hint if with_hints else None)
            )
    if with_hints and all(finding.status != "ok" for finding in findings):
        findings.append(
            Diagnosis("runtime", "problem", "there is none", "Install one of the above.")
        )
    return findings


def _check_bundle(directory: Path, model: str | None) -> Diagnosis:
    from edge_derain.runtime.inference.derainer import Derainer

    try:
        bundle = Bundle.open(directory)
        bundle.verify()
        models = Derainer(bundle, model=model).models
    except DerainError as error:
        return Diagnosis("bundle", "problem", str(error))
    names = " and ".join(loaded.model.name for loaded in models)
    return Diagnosis(
        "bundle", "ok", f"intact; {names} will run with {models[0].backend.describe()}"
    )
