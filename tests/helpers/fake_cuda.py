"""A strict fake of the CUDA driver, called through ctypes exactly as the real one is.

Device addresses need 64 bits, each thread needs its own current context, new memory is
uninitialized, and queued operations run only when their stream is synchronized.
"""

import ctypes
import itertools
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

_OUT_OF_MEMORY, _NO_DEVICE, _INVALID_VALUE = 2, 100, 1
_MESSAGES = {_OUT_OF_MEMORY: b"out of memory", _NO_DEVICE: b"no CUDA-capable device is detected"}
_CONTEXT = 1 << 45

# From cuda.h.
_PROTOTYPES = {
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuInit": (c_uint,),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemAllocHost_v2": (POINTER(c_void_p), c_size_t),
    "cuMemFreeHost": (c_void_p,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
}


class _Export(ctypes._CFuncPtr):
    """A function pointer without `argtypes`, like the functions of `ctypes.CDLL`."""

    _flags_, _restype_ = ctypes._FUNCFLAG_CDECL, c_int


class FakeCuda:
    def __init__(self):
        self.name, self.multiprocessor_count, self.has_device, self.is_out_of_memory = (
            "Orin",
            16,
            True,
            False,
        )
        self.device, self.pinned, self.streams = {}, {}, {}
        self.allocation_count, self.api_violations = 0, []
        self._addresses, self._thread = itertools.count(1 << 40, 1 << 32), threading.local()
        self._callbacks = {
            name: ctypes.CFUNCTYPE(c_int, *types)(self._wrap_with_checks(name))
            for name, types in _PROTOTYPES.items()
        }
        exports = {n: _Export(ctypes.cast(f, c_void_p).value) for n, f in self._callbacks.items()}
        self.library = type("libcuda", (), exports)

    def require_context(self):
        assert getattr(self._thread, "context", None) == _CONTEXT, "no context in this thread"

    def _wrap_with_checks(self, name):
        def call_checked(*arguments):
            try:
                if name.startswith(("cuMem", "cuStream")):
                    self.require_context()
                return getattr(self, name)(*arguments) or 0
            except (AssertionError, KeyError) as error:  # ctypes would discard the exception
                self.api_violations.append(f"{name}: {error!r}")
                return _INVALID_VALUE

        return call_checked

    def cuGetErrorString(self, status, message):
        message[0] = _MESSAGES.get(status)

    def cuInit(self, flags):
        return 0 if self.has_device else _NO_DEVICE

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, self.name.encode() + b"\0", min(length, len(self.name) + 1))

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {16: self.multiprocessor_count, 75: 8, 76: 7}[attribute]

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = _CONTEXT

    def cuCtxSetCurrent(self, context):
        self._thread.context = context

    def cuMemAlloc_v2(self, address, size):
        if self.is_out_of_memory:
            return _OUT_OF_MEMORY
        self.allocation_count += 1
        address[0] = next(self._addresses)
        self.device[address[0]] = np.full(size, 0xAB, np.uint8)
        return 0

    def cuMemFree_v2(self, address):
        del self.device[address]

    def cuMemAllocHost_v2(self, address, size):
        memory = np.full(size, 0xCD, np.uint8)
        address[0] = memory.ctypes.data
        self.pinned[address[0]] = memory

    def cuMemFreeHost(self, address):
        self.pinned.pop(address).fill(0xEF)

    def cuMemcpyHtoDAsync_v2(self, device, host, size, stream):
        self._enqueue_copy(self.device[device], self.pinned[host], size, stream)

    def cuMemcpyDtoHAsync_v2(self, host, device, size, stream):
        self._enqueue_copy(self.pinned[host], self.device[device], size, stream)

    def _enqueue_copy(self, target, source, size, stream):
        assert size <= min(target.size, source.size)
        self.streams[stream].append(lambda: np.copyto(target[:size], source[:size]))

    def cuStreamCreate(self, stream, flags):
        stream[0] = next(self._addresses)
        self.streams[stream[0]] = []

    def cuStreamDestroy_v2(self, stream):
        del self.streams[stream]

    def cuStreamSynchronize(self, stream):
        while self.streams[stream]:
            self.streams[stream].pop(0)()
