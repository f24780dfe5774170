"""A minimal ctypes binding of the CUDA driver API, for running a TensorRT engine.

The driver API is the same on every JetPack, so users need no matching cuda-python or PyCUDA build.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.backends.base import UnavailableError
from edge_derain.runtime.inference.backends.imports import load_cuda_driver

_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76  # CUdevice_attribute
_NON_BLOCKING = 1  # CUstream_flags


class Gpu:
    """The first GPU in CUDA_VISIBLE_DEVICES, which is the one that TensorRT uses."""

    def __init__(self) -> None:
        self._device, self._context = c_int(), c_void_p()
        try:
            self._driver = load_cuda_driver()
            self.call_driver("cuInit", 0)
            self.call_driver("cuDeviceGet", byref(self._device), 0)
        except (OSError, DerainError) as error:
            raise UnavailableError(
                f"no NVIDIA GPU is usable ({str(error).rstrip('.')})",
                "Install NVIDIA's driver. On a Jetson, join the `video` and `render` groups, and "
                "start containers with `--runtime nvidia`.",
            ) from error
        name = ctypes.create_string_buffer(256)
        self.call_driver("cuDeviceGetName", name, len(name), self._device)
        self.name = name.value.decode()
        # Different Orin modules can all be named "Orin", but their engines are incompatible.
        attribute_ids = _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSORS
        self.identity = (self.name, *map(self._get_attribute, attribute_ids))

    def call_driver(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            message = c_char_p()
            self._driver.cuGetErrorString(status, byref(message))
            raise DerainError(
                f"CUDA's {function} failed: {(message.value or b'unknown').decode()}."
            )

    def activate_context(self) -> None:
        """Make the primary context, which TensorRT uses, current. Each thread must call this."""
        if not self._context:
            self.call_driver("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self.call_driver("cuCtxSetCurrent", self._context)

    def register_finalizer(self, owner: object, function: str, handle: Any) -> None:
        def release_handle() -> None:
            self.activate_context()
            self.call_driver(function, handle)

        weakref.finalize(
            owner, release_handle
        ).atexit = False  # the driver frees it at process exit

    def _get_attribute(self, attribute: int) -> int:
        value = c_int()
        self.call_driver("cuDeviceGetAttribute", byref(value), attribute, self._device)
        return value.value


class Buffer:
    """A device buffer and a pinned host buffer of the same size, for direct transfers."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.device, self.host = c_uint64(), c_void_p()
        gpu.call_driver("cuMemAlloc_v2", byref(self.device), c_size_t(size))
        gpu.register_finalizer(self, "cuMemFree_v2", self.device)
        gpu.call_driver("cuMemAllocHost_v2", byref(self.host), c_size_t(size))
        self._pinned = (ctypes.c_uint8 * size).from_address(self.host.value or 0)
        # after the last view is collected
        gpu.register_finalizer(self._pinned, "cuMemFreeHost", self.host)

    def get_host_view(self, *shape: int) -> np.ndarray:
        return np.asarray(self._pinned)[: math.prod(shape)].reshape(shape)


class CudaStream:
    """An ordered queue of asynchronous GPU operations."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.handle = gpu, c_void_p()
        gpu.call_driver("cuStreamCreate", byref(self.handle), _NON_BLOCKING)
        gpu.register_finalizer(self, "cuStreamDestroy_v2", self.handle)

    def upload(self, buffer: Buffer, size: int) -> None:
        self._gpu.call_driver(
            "cuMemcpyHtoDAsync_v2", buffer.device, buffer.host, c_size_t(size), self.handle
        )

    def download(self, buffer: Buffer, size: int) -> None:
        self._gpu.call_driver(
            "cuMemcpyDtoHAsync_v2", buffer.host, buffer.device, c_size_t(size), self.handle
        )

    def synchronize(self) -> None:
        self._gpu.call_driver("cuStreamSynchronize", self.handle)
