"""The interface of a backend."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from abc import ABC, abstractmethod
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Iterator
from weakref import WeakSet

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.inference.backends.network_cache import CompiledNetworkCache
from edge_derain.runtime.inference.bundle import FRAME, Artifact, Bundle, Model
from edge_derain.runtime.inference.tiling import Tensors


class UnavailableError(DerainError):
    """A backend's runtime or device is not available on this machine."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(reason, hint)
        self.reason, self.install_hint = reason, hint

    def __str__(self) -> str:
        return f"{self.reason}. {self.install_hint}"


@dataclass(frozen=True)
class Kernels:
    """The kernels that a runtime reports, which may differ from the requested precision."""

    convolutions: dict[str, str]
    """The precision of each convolution, such as "int8" or "fp32", by the runtime's name for it."""
    note: str | None = None
    reformats: int | None = None
    """How many layers only convert a tensor's layout or type, if the runtime reports it."""
    float_layers: list[str] | None = None
    """The names of the other layers that compute in floating point, if the runtime reports it."""


class CompiledNetwork(ABC):
    """A network that is compiled for one input size."""

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """Run contiguous inputs. The next call may overwrite the returned arrays."""


class Backend(ABC):
    """One artifact in one runtime. Threads that share it must call `run` within `acquire`."""

    name: ClassVar[str]
    manifest_name: ClassVar[str]
    """The backend name under which manifests list the compatible artifacts."""
    package: ClassVar[str]
    """The package to install if the runtime cannot be imported."""
    needs_gpu: ClassVar[bool] = False
    takes_device: ClassVar[bool] = False
    """Whether the user can choose among `list_devices()`."""
    survives_fork: ClassVar[bool] = True
    """Whether the runtime can be reinitialized in a child of a process that has used it."""

    def __init__(
        self, model: Model, artifact: Artifact, contents: list[bytes], threads: int
    ) -> None:
        self._require_usable_process()
        self._description = self.check_availability()
        self.model, self.artifact, self.contents = model, artifact, contents
        self.threads = threads
        self.fingerprint = [compute_sha256(content) for content in contents]
        self.busy_seconds = 0.0
        """The cumulative inference time."""
        self._size = 0, 0
        self._networks: CompiledNetworkCache | None = CompiledNetworkCache()
        self.lock = threading.Lock()
        self._caller: object = None
        _open_backends.add(self)

    @classmethod
    def open(
        cls,
        bundle: Bundle,
        model: Model,
        artifact: Artifact,
        threads: int,
        device: str | None = None,
    ) -> Backend:
        """Read and verify the files of `artifact`, which belongs to `model`."""
        backend = cls(model, artifact, [*map(bundle.read, artifact.files)], threads)
        if device is not None:
            backend.select_device(device)
        return backend

    @classmethod
    def check_availability(cls) -> str:
        """Return the runtime's description, or raise `UnavailableError`."""
        try:
            return cls.get_runtime_description()
        except ImportError as error:
            raise UnavailableError(
                f"{cls.package} does not load ({error})", cls.get_install_hint()
            ) from error

    @classmethod
    @abstractmethod
    def get_runtime_description(cls) -> str:
        """Import the runtime, and return its name, version and default device."""

    @classmethod
    def list_devices(cls) -> dict[str, str]:
        """Return the description of each device that the user can choose, by its name."""
        return {}

    @classmethod
    def get_install_hint(cls) -> str:
        """Return instructions for installing the runtime."""
        return f"Run `pip install {cls.package}`."

    def select_device(self, device: str) -> None:
        """Run on one of `list_devices()`, or raise `UnavailableError`. Only if `takes_device`."""
        raise NotImplementedError

    def describe(self) -> str:
        """Return a human-readable description of the runtime, its version and the device."""
        return self._description

    @property
    def uses_accelerator(self) -> bool:
        """Whether the network runs on a device other than the CPU."""
        return self.needs_gpu

    @property
    def bytes_per_pixel(self) -> float:
        """The network's approximate memory use per pixel, which determines the tile size.

        The default, for unmeasured runtimes, lets UMFFNet run 1080p without tiling.
        """
        return 4.2 * self.artifact.activations

    def estimate_memory_bytes(self, height: int, width: int) -> float:
        """Estimate the memory use of the network when compiled for this size."""
        return height * width * self.bytes_per_pixel

    @abstractmethod
    def compile_network(self, height: int, width: int) -> CompiledNetwork:
        """Compile the network for inputs of one size."""

    @abstractmethod
    def inspect_kernels(self, height: int, width: int) -> Kernels:
        """Return the kernels that the runtime selects for this input size."""

    def inspect_last_kernels(self) -> Kernels:
        """Return the kernels for the size of the last input."""
        assert all(self._size), "kernels are chosen for a frame size"
        return self.inspect_kernels(*self._size)

    @contextmanager
    def acquire(self, caller: object) -> Iterator[None]:
        """Hold `lock` for `caller`, from `run` until its outputs have been copied.

        The compiled network for the caller's last size stays cached while `caller` is alive.
        """
        with self.lock:
            self._caller = caller
            try:
                yield
            finally:
                self._caller = None

    def run(self, inputs: Tensors) -> Tensors:
        """Run the network, compiling it first if the size of `inputs` is not cached."""
        self._require_usable_process()
        if self._networks is None:
            raise DerainError("This Derainer has been closed. Make a new one.")
        self._mark_runtime_used()
        self._size = len(inputs[FRAME]), inputs[FRAME].shape[1]
        with self._translate_errors("compile"):
            network = self._networks.get_or_compile(self, self._size, self._caller or self)
        start = time.perf_counter()
        with self._translate_errors("run"):  # ONNX Runtime allocates lazily
            outputs = network.run(inputs)
        self.busy_seconds += time.perf_counter() - start
        return outputs

    def close(self) -> None:
        """Free the compiled networks, once the frame in progress is done."""
        with self.lock:
            self._networks = None

    def _mark_runtime_used(self) -> None:
        _used_runtimes.add(type(self))

    def _require_usable_process(self) -> None:
        if type(self) in _broken_by_fork:
            raise DerainError(
                f"{self.name} cannot run in a process that was forked after it had started. Start "
                'workers with `multiprocessing.get_context("spawn")`, and make a Derainer in each.'
            )

    def _reset_after_fork(self) -> None:
        self.lock = threading.Lock()  # a thread that the child lacks may have held it
        # Never free the parent's runtime objects: their destructors would deadlock.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([*vars(self).values()]))
        if self._networks is not None:
            self._networks = CompiledNetworkCache()

    @contextmanager
    def _translate_errors(self, operation: str) -> Iterator[None]:
        height, width = self._size
        try:
            yield
        except DerainError:
            raise
        except Exception as error:  # the runtimes' exceptions share no narrower base
            reason = " ".join(str(error).split()).rstrip(".")
            raise DerainError(
                f"{self.describe()} cannot {operation} {self.artifact.files[0]} for "
                f"{width}x{height}: {reason}. If memory is sufficient, upgrade the runtime."
            ) from error


_open_backends: WeakSet[Backend] = WeakSet()
_used_runtimes: set[type[Backend]] = set()
_broken_by_fork: set[type[Backend]] = set()


def _handle_fork_in_child() -> None:
    """A forked child has the runtimes' state but none of their threads."""
    _broken_by_fork.update(
        backend_class for backend_class in _used_runtimes if not backend_class.survives_fork
    )
    for backend in _open_backends:
        backend._reset_after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_handle_fork_in_child)
