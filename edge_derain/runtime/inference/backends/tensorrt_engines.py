"""Shared by both TensorRT backends: optimization profiles, engine caching and build progress."""

from __future__ import annotations

import logging
import time
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from edge_derain.runtime.inference.backends.base import Backend
from edge_derain.runtime.inference.backends.compiled_cache import load_or_build
from edge_derain.runtime.inference.backends.cuda import Gpu
from edge_derain.runtime.inference.backends.network_cache import Shape
from edge_derain.runtime.inference.bundle import Artifact, Model
from edge_derain.runtime.inference.tiling import round_up
from edge_derain.runtime.version import VERSION

log = logging.getLogger(__name__)

PROGRESS_INTERVAL_SECONDS = 15.0
_VIDEO_SIZES = (720, 1280), (1280, 720), (1088, 1920), (1920, 1088)
_SIZE_STEP = 512


class OptimizationProfile(NamedTuple):
    """The frame shapes that one engine accepts. It is tuned and allocated for `max_shape`."""

    min_shape: Shape
    max_shape: Shape

    @classmethod
    def from_frame_size(cls, height: int, width: int, model: Model) -> OptimizationProfile:
        """Return the profile for this size. Profiles are coarse, because a build takes minutes."""
        if model.fixed_side:
            return cls((height, width), (height, width))
        step = model.size_multiple
        max_shapes = [(round_up(h, step), round_up(w, step)) for h, w in _VIDEO_SIZES]
        max_shapes.append((round_up(height, _SIZE_STEP), round_up(width, _SIZE_STEP)))
        return cls((step, step), next((h, w) for h, w in max_shapes if height <= h and width <= w))

    @property
    def workspace_bytes(self) -> int:
        """The workspace limit. The default is all GPU memory, which on a Jetson is system memory.

        Tensors inside a fused subgraph count against it, and the build fails if they do not fit. It
        therefore allows for the whole of the widest network, about 1 KiB per pixel.
        """
        height, width = self.max_shape
        return max(1 << 30, 1024 * height * width)


@dataclass
class BuildProgress:
    """State shared between the build thread and the thread that waits for it."""

    step: str = "working"
    cancelled: bool = False


class EngineBackend(Backend):
    manifest_name = "tensorrt"
    needs_gpu = True
    survives_fork = False  # a CUDA context belongs to the process that made it

    def __init__(
        self, model: Model, artifact: Artifact, contents: list[bytes], threads: int
    ) -> None:
        super().__init__(model, artifact, contents, threads)
        self.gpu = Gpu()
        self._mark_runtime_used()  # CUDA has started
        # An engine stays loaded while a compiled network references it, or while it is the most
        # recent.
        self._engines: WeakValueDictionary[OptimizationProfile, Any] = WeakValueDictionary()
        self._last_engine: Any = None

    @abstractmethod
    def build_engine(
        self, profile: OptimizationProfile, progress: BuildProgress
    ) -> tuple[Any, bytes]:
        """Build an engine, in a worker thread. Return it and the bytes for `load_engine`."""

    @abstractmethod
    def load_engine(self, profile: OptimizationProfile, content: bytes) -> Any:
        """Deserialize an engine, or return None if this TensorRT version or GPU rejects it."""

    def estimate_memory_bytes(self, height: int, width: int) -> float:
        return super().estimate_memory_bytes(
            *OptimizationProfile.from_frame_size(height, width, self.model).max_shape
        )

    def get_engine(self, height: int, width: int) -> Any:
        """Return the engine for this size: one that is loaded, a cached one or a new one."""
        profile = OptimizationProfile.from_frame_size(height, width, self.model)
        self._last_engine = self._engines.get(profile)  # frees an unused one: two may not fit
        if self._last_engine is None:
            key = self.fingerprint, self.gpu.identity, self.describe(), profile, VERSION
            self._last_engine = self._engines[profile] = load_or_build(
                self.name,
                key,
                partial(self.load_engine, profile),
                partial(self._build_with_progress, profile),
            )
        return self._last_engine

    def close(self) -> None:
        super().close()
        self._last_engine = None

    def _build_with_progress(self, profile: OptimizationProfile) -> tuple[Any, bytes]:
        height, width = profile.max_shape
        log.info(
            "Building the %s engine of %s for frames up to %dx%d. This takes minutes, once.",
            *(self.artifact.precision.upper(), self.model.name, width, height),
        )
        progress, start = BuildProgress(), time.monotonic()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self.build_engine, profile, progress)
            try:
                while wait([future], PROGRESS_INTERVAL_SECONDS).not_done:
                    log.info("  %.0f s: %s", time.monotonic() - start, progress.step)
            finally:
                progress.cancelled = True  # after Ctrl-C
        return future.result()
