"""The result of deraining one frame."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.tables import Tables, lookup_codes


class Derained:
    """A derained frame and its uncertainty.

    The uncertainty maps are float32 H x W, and are computed lazily. They describe the error of
    each RGB value of a pixel, in 8-bit intensity levels except for `beta`.
    """

    def __init__(
        self,
        image: np.ndarray | Callable[[], np.ndarray],
        codes: np.ndarray,
        tables: Tables,
        rain: float = math.nan,
    ) -> None:
        self._image = image
        self.codes = codes
        """The network's scale and shape codes, uint8 H x W x 2."""
        self.tables = tables
        """The tables that decode `codes`."""
        self.rain = rain
        """The fraction of the frame with rain, from 0 to 1. 0 if it passed through.

        NaN for a single image with `always_on`, which is not measured.
        """
        self.payload: Any = None
        """The `payload` that was passed to `Stream.push` with this frame."""
        self.is_pass_through = False
        """Whether a stream returned the frame unchanged, because it detected no rain."""
        self._maps: dict[str, np.ndarray] = {}

    @property
    def image(self) -> np.ndarray:
        """uint8, with the shape and the channel order of the input."""
        if not isinstance(self._image, np.ndarray):
            self._image = self._image()
        return self._image

    @image.setter
    def image(self, image: np.ndarray) -> None:
        self._image = image

    @property
    def sigma(self) -> np.ndarray:
        """The expected root mean square of the error."""
        return self._get_map("sigma")

    @property
    def alpha(self) -> np.ndarray:
        """The scale of the generalised Gaussian centred on `image`."""
        return self._get_map("alpha")

    @property
    def beta(self) -> np.ndarray:
        """The shape parameter: 2 is Gaussian, 1 is Laplace, and lower has heavier tails."""
        return self._get_map("beta")

    def interval(self, probability: float) -> np.ndarray:
        """Return the smallest integer half-width that covers the error with `probability`."""
        if not 0 < probability < 1:
            raise DerainError(f"`probability` must be between 0 and 1, not {probability}.")
        return lookup_codes(self.tables.compute_half_widths(probability), self.codes)

    def _get_map(self, column: str) -> np.ndarray:
        # Not `cached_property`: before Python 3.12, all results would share one lock.
        if column not in self._maps:
            self._maps[column] = lookup_codes(getattr(self.tables, column), self.codes)
        return self._maps[column]
