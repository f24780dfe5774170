"""A frame inside a stream. It is converted to RGB only if the network needs it."""

from __future__ import annotations

from functools import cached_property
from typing import Protocol

import numpy as np

from edge_derain.runtime.inference.temporal.changes import rgb_to_luma
from edge_derain.runtime.inference.temporal.optical_flow import LumaFrame


class PlanarImage(Protocol):
    """An immutable decoded image whose luma is available without a conversion."""

    def to_rgb(self) -> np.ndarray:
        """Return uint8 RGB, H x W x 3."""

    def to_luma(self) -> np.ndarray:
        """Return the Y plane, uint8 H x W, in limited or full range."""


class StreamFrame:
    """Keeps `source` without copying it. An array is uint8 RGB."""

    def __init__(self, source: np.ndarray | PlanarImage, timestamp: float) -> None:
        self._source, self.timestamp = source, timestamp
        self.is_repeat = False
        self.source_luma = (
            self.luma_frame.luma if isinstance(source, np.ndarray) else source.to_luma()
        )
        """The cheapest luma, for comparisons with other frames of the same source."""

    @cached_property
    def image(self) -> np.ndarray:
        return self._source if isinstance(self._source, np.ndarray) else self._source.to_rgb()

    def copy_image(self) -> np.ndarray:
        """Return a copy that a caller may modify while the stream still reads this frame."""
        return self.image.copy()

    @cached_property
    def luma_frame(self) -> LumaFrame:
        """The luma on which the network was trained, whatever the source's matrix and range."""
        return LumaFrame(rgb_to_luma(self.image))
