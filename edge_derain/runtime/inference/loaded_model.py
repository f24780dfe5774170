"""The models that a stream can run: a bundle's model in a backend, or a plain function."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Callable

import cv2

from edge_derain.runtime.inference.backends.base import Backend
from edge_derain.runtime.inference.bundle import FRAME, RESIDUAL, UNCERTAINTY, Bundle
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.tables import Tables
from edge_derain.runtime.inference.tiling import (
    Tensors,
    choose_tile_shape,
    compute_max_tile_pixels,
    crop_tensors,
    pad_tensors,
    run_tiled,
)


class LoadedModel:
    """A backend and its uncertainty tables. Thread-safe: a lock serializes calls."""

    def __init__(self, bundle: Bundle, backend: Backend, max_tile_pixels: int | None) -> None:
        self.bundle, self.model, self.backend = bundle, backend.model, backend
        self._max_tile_pixels = max_tile_pixels
        # Read eagerly, so that tables from a replaced bundle cannot mix with this model.
        self.tables = Tables.from_bytes(bundle.read(backend.artifact.tables))
        """The tables that decode the network's uncertainty codes."""

    @property
    def kind(self) -> str:
        """`IMAGE` or `VIDEO`."""
        return self.model.kind

    def describe(self) -> str:
        """Return a human-readable description of the model, precision and runtime."""
        precision = self.backend.artifact.precision.upper()
        return f"{self.model.name} in {precision}, with {self.backend.describe()}"

    def run(self, inputs: Tensors, caller: object = None) -> Derained:
        """Derain one frame of any size, given all of the network's inputs as uint8 H x W x C.

        The compiled network for the last size of each `caller` stays cached until the caller is
        garbage-collected. `caller` defaults to the current thread.
        """
        frame, backend = inputs[FRAME], self.backend
        height, width = frame.shape[:2]
        max_pixels = self._max_tile_pixels or compute_max_tile_pixels(
            height * width, backend.bytes_per_pixel
        )
        tile_height, tile_width = choose_tile_shape(height, width, self.model, max_pixels)
        # The outputs are the runtime's buffers, which the next run overwrites.
        with backend.acquire(caller or threading.current_thread()):
            if height <= tile_height and width <= tile_width:
                outputs = backend.run(pad_tensors(inputs, tile_height, tile_width))
                outputs = crop_tensors(outputs, height, width)
            else:
                outputs = run_tiled(backend.run, inputs, self.model, max_pixels)
            zero = backend.artifact.residual_zero
            image = cv2.addWeighted(frame, 1, outputs[RESIDUAL], 1, -zero)
            return Derained(image, outputs[UNCERTAINTY].copy(), self.tables)


@dataclass(frozen=True)
class FunctionModel:
    """Adapts a function, such as a PyTorch predictor, to the interface of `LoadedModel`."""

    function: Callable[[Tensors], Derained]
    kind: str

    def run(self, inputs: Tensors, caller: object = None) -> Derained:
        """Call `function`. `caller` is unused, since nothing is compiled."""
        return self.function(inputs)
