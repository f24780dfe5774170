"""A cache of compiled networks, by frame size.

Compiling a size can take longer than a frame, and each compiled size holds its working memory.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Tuple
from weakref import WeakKeyDictionary

from edge_derain.runtime.inference.tiling import PHOTO_MEMORY, VIDEO_MEMORY

if TYPE_CHECKING:
    from edge_derain.runtime.inference.backends.base import Backend, CompiledNetwork

Shape = Tuple[int, int]
"""A height and a width."""


class CompiledNetworkCache:
    """One network for each frame size that a stream or a thread is still using."""

    def __init__(self) -> None:
        self._networks: dict[Shape, CompiledNetwork] = {}  # the most recently used last
        self._size_by_caller: WeakKeyDictionary[object, Shape] = WeakKeyDictionary()

    def get_or_compile(self, backend: Backend, size: Shape, caller: object) -> CompiledNetwork:
        """Return the network for `size`. On a miss, unused networks are evicted first."""
        previous_size, self._size_by_caller[caller] = self._size_by_caller.get(caller), size
        if size not in self._networks:
            self._evict_unused(backend, size, previous_size)
            self._networks[size] = backend.compile_network(*size)
        network = self._networks[size] = self._networks.pop(size)
        return network

    def _evict_unused(self, backend: Backend, new_size: Shape, previous_size: Shape | None) -> None:
        def estimate_total_bytes(*sizes: Shape) -> float:
            return sum(backend.estimate_memory_bytes(*size) for size in sizes)

        sizes_in_use = set(self._size_by_caller.values())
        # One caller may alternate between two sizes, such as portrait and landscape.
        if previous_size and estimate_total_bytes(previous_size, new_size) <= PHOTO_MEMORY:
            sizes_in_use.add(previous_size)
        for size in self._networks.keys() - sizes_in_use:
            del self._networks[size]
        while len(self._networks) > 1 and estimate_total_bytes(*self._networks) > VIDEO_MEMORY:
            del self._networks[next(iter(self._networks))]
