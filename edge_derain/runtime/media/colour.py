"""Conversion between YUV planes and RGB, and a video's colour tags.

It uses `cv2.transform`, which rounds to the nearest level, unlike FFmpeg's fast conversion, and is
independent of the PyAV version. Chroma is upsampled by nearest neighbour and downsampled by area
averaging, so a round trip does not blur it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Sequence

import cv2
import numpy as np

# The numbers are those of ITU-T H.273, which FFmpeg and H.264 share.
RGB, BT709, UNSPECIFIED, BT470BG, BT601, BT2020 = 0, 1, 2, 5, 6, 9
_UNTAGGED = (0, UNSPECIFIED, 3)
_RED_AND_BLUE_LUMA_WEIGHTS = {
    BT709: (0.2126, 0.0722),
    4: (0.30, 0.11),
    BT470BG: (0.299, 0.114),
    BT601: (0.299, 0.114),
    7: (0.212, 0.087),
    BT2020: (0.2627, 0.0593),
    10: (0.2627, 0.0593),
}
_LIMITED_LUMA_RANGE = 16, 235
_MIN_STREAK_LEVELS = 8  # of darkening, in 8 bits
_PRIMARIES_BY_HEIGHT = {576: BT470BG, 480: BT601, 486: BT601}


@dataclass(frozen=True)
class Colour:
    """A video's colour tags."""

    matrix: int = UNSPECIFIED
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED
    is_full_range: bool = False

    def with_default_tags(self, width: int, height: int) -> Colour:
        """Return a copy with unspecified tags set to players' defaults for this frame size."""
        is_hd = width >= 1280 or height > 576
        matrix, primaries = self.matrix, self.primaries
        if matrix in _UNTAGGED:
            matrix = BT2020 if primaries == BT2020 else BT709 if is_hd else BT601
        if primaries in _UNTAGGED:
            by_height = BT709 if is_hd or matrix == BT709 else _PRIMARIES_BY_HEIGHT.get(height)
            primaries = BT2020 if matrix == BT2020 else by_height or BT709
        transfer = BT709 if self.transfer in _UNTAGGED else self.transfer
        return Colour(matrix, primaries, transfer, self.is_full_range)


def yuv_to_rgb(planes: Sequence[np.ndarray], colour: Colour, bits: int) -> np.ndarray:
    """Convert Y, U and V to RGB, H x W x 3: uint8 for 8 bits, and else uint16 up to 65535."""
    luma, *chroma = planes
    height, width = luma.shape
    # Upsample by integer factors and crop: the last sample of an odd side covers one pixel.
    scale_y, scale_x = (
        -(-luma_length // chroma_length)
        for luma_length, chroma_length in zip(luma.shape, chroma[0].shape)
    )
    # Merging a plane with itself repeats its columns, ten times faster than `cv2.resize`.
    widened = [cv2.merge([plane] * scale_x).reshape(len(plane), -1)[:, :width] for plane in chroma]
    yuv = np.empty((height, width, 3), luma.dtype)
    for first_row in range(scale_y):
        rows = luma[first_row::scale_y]
        cv2.merge([rows, *(plane[: len(rows)] for plane in widened)], yuv[first_row::scale_y])
    return cv2.transform(yuv, _build_matrices(colour, bits)[1])


def rgb_to_yuv420(rgb: np.ndarray, colour: Colour, bits: int) -> list[np.ndarray]:
    """Convert RGB with even sides to Y, U and V. It is uint8 for 8 bits, and else uint16."""
    planes = _transform_to_yuv420(rgb, _build_matrices(colour, bits)[0])
    # In full range, pure red and blue round to 2**bits, which overflows 10 bits.
    return planes if bits == 8 else [np.minimum(plane, 2**bits - 1) for plane in planes]


def add_residual_to_yuv(
    planes: Sequence[np.ndarray], residual: np.ndarray, zero_point: int, colour: Colour, bits: int
) -> list[np.ndarray]:
    """Add a uint8 RGB `residual`, minus its `zero_point`, to 4:2:0 planes with even sides.

    A sample whose residual is zero keeps its exact value, even outside the legal range.
    """
    step = 2 ** (bits - 8)
    weights = _build_matrices(colour, bits)[0][:, :3] * (1 if bits == 8 else 257)
    # The offsets keep each plane's residual within the range of its unsigned type.
    offsets = [zero_point, 128, 128] if bits == 8 else [2**bits] * 3
    matrix = np.column_stack([weights, offsets - zero_point * weights.sum(axis=1)])
    deltas = _transform_to_yuv420(residual.astype(planes[0].dtype, copy=False), matrix)
    luma, *chroma = (
        cv2.addWeighted(plane, 1, delta, 1, -offset)
        for plane, delta, offset in zip(planes, deltas, offsets)
    )
    if not colour.is_full_range:
        black, white = np.multiply(_LIMITED_LUMA_RANGE, step).tolist()
        source_luma: Any = planes[0]
        # The model saw luma clipped to white. Under a streak, the excess is rain too.
        is_streak = deltas[0] < offsets[0] - _MIN_STREAK_LEVELS * step
        cv2.subtract(luma, cv2.subtract(source_luma, white), luma, is_streak.view(np.uint8))
        cv2.max(luma, cv2.min(source_luma, black), luma)
    results = [luma, *chroma]
    return results if bits == 8 else [np.minimum(plane, 2**bits - 1) for plane in results]


def _transform_to_yuv420(rgb: np.ndarray, matrix: np.ndarray) -> list[np.ndarray]:
    luma, *chroma = cv2.split(cv2.transform(rgb, matrix))
    chroma_size = rgb.shape[1] // 2, rgb.shape[0] // 2
    return [
        luma,
        *(cv2.resize(plane, chroma_size, interpolation=cv2.INTER_AREA) for plane in chroma),
    ]


@lru_cache(maxsize=16)
def _build_matrices(colour: Colour, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the 3 x 4 affine matrices from RGB to YUV and from YUV to RGB."""
    red, blue = _RED_AND_BLUE_LUMA_WEIGHTS.get(colour.matrix, _RED_AND_BLUE_LUMA_WEIGHTS[BT709])
    luma = np.array([red, 1 - red - blue, blue])
    rows = np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
    step = 2 ** (bits - 8)
    ranges = np.full(3, 2**bits - 1) if colour.is_full_range else step * np.array([219, 224, 224])
    forward = np.eye(4)
    forward[:3, :3] = rows * ranges[:, None] / (255 if bits == 8 else 65535)
    forward[:3, 3] = step * np.array([0 if colour.is_full_range else 16, 128, 128])
    return forward[:3], np.linalg.inv(forward)[:3]
