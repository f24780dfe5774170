"""Decoded frames that stay in planar YUV, so that only the model's input is converted to RGB."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Callable, Sequence

import cv2
import numpy as np

from edge_derain.runtime.media.bit_depth import add_residual, to_8_bits
from edge_derain.runtime.media.colour import (
    Colour,
    add_residual_to_yuv,
    yuv_to_rgb,
)


@dataclass(frozen=True)
class YuvPlanes:
    """An immutable image. Its `shape` and `dtype` are those of its RGB form."""

    planes: Sequence[np.ndarray]
    """Y, U and V, with any chroma subsampling: uint8 for 8 `bits`, and else uint16."""
    colour: Colour
    bits: int
    residual: tuple[np.ndarray, int] | None = None
    """The model's uint8 RGB residual and its zero point. It is added in the output's colour space,
    because subsampled planes cannot represent it exactly."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.planes[0].shape, 3)

    @property
    def dtype(self) -> np.dtype:
        return self.planes[0].dtype

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes)

    def to_full_depth_rgb(self) -> np.ndarray:
        """Return RGB, H x W x 3: uint8 for 8 bits, and else uint16. The array may be shared."""
        return add_residual(self._rgb, *self.residual) if self.residual else self._rgb

    def to_rgb(self) -> np.ndarray:
        """Return uint8 RGB, H x W x 3. The array may be shared."""
        return to_8_bits(self.to_full_depth_rgb())

    def to_luma(self) -> np.ndarray:
        """Return the Y plane in 8 bits, without the residual."""
        luma = self.planes[0]
        return luma if self.bits == 8 else cv2.convertScaleAbs(luma, alpha=2.0 ** (8 - self.bits))

    def with_result(self, derained: np.ndarray) -> YuvPlanes:
        """Return this image with the residual of `derained`, the model's output for `to_rgb()`."""
        rgb = self.to_rgb()
        # A model's residual spans at most 255 levels, so with this zero point it fits in uint8.
        zero_point = 255 - int(cv2.norm(cv2.subtract(derained, rgb), cv2.NORM_INF))
        residual = cv2.addWeighted(derained, 1, rgb, -1, zero_point)
        return replace(self, residual=(residual, zero_point))

    def to_yuv420(self) -> list[np.ndarray]:
        """Return 4:2:0 planes. Unless there is a residual, 4:2:0 planes are not copied."""
        planes = self.resize(self.shape[1::-1]).planes
        if self.residual:
            return add_residual_to_yuv(planes, *self.residual, self.colour, self.bits)
        return list(planes)

    def resize(self, size: tuple[int, ...]) -> YuvPlanes:
        """Return the planes in 4:2:0, with luma scaled to `size` (width, height)."""
        chroma_size = tuple(-(-length // 2) for length in size)
        sizes = size, chroma_size, chroma_size
        return replace(self, planes=[*map(resize_image, self.planes, sizes)])

    def map_planes(self, transform: Callable[[np.ndarray], np.ndarray]) -> YuvPlanes:
        return replace(self, planes=[*map(transform, self.planes)])

    @cached_property
    def _rgb(self) -> np.ndarray:
        return yuv_to_rgb(self.planes, self.colour, self.bits)


def resize_image(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Scale `image` to `size` (width, height). An image of that size is not copied."""
    if image.shape[1::-1] == size:
        return image
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)
