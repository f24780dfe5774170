"""Apply an 8-bit network's output to 16-bit pixels."""

from __future__ import annotations

import cv2
import numpy as np

_UINT8_TO_UINT16_SCALE = 257  # one 8-bit level in 16 bits


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Round uint16 pixels to uint8. uint8 pixels are returned as they are."""
    return (
        pixels
        if pixels.dtype == np.uint8
        else cv2.convertScaleAbs(pixels, alpha=1 / _UINT8_TO_UINT16_SCALE)
    )


def apply_residual(pixels: np.ndarray, derained: np.ndarray) -> np.ndarray:
    """Add the network's residual to `pixels`, which preserves the low byte of 16-bit input.

    `derained` is the uint8 output for `to_8_bits(pixels)`. The result has the dtype of `pixels`.
    """
    if pixels.dtype == np.uint8:
        return derained
    return add_residual(pixels, cv2.subtract(derained, to_8_bits(pixels), dtype=cv2.CV_16S), 0)


def add_residual(pixels: np.ndarray, residual: np.ndarray, zero_point: int) -> np.ndarray:
    """Add `residual` minus `zero_point`, in 8-bit levels, to uint8 or uint16 `pixels`."""
    is_8_bit = pixels.dtype == np.uint8
    scale, dtype = (1, cv2.CV_8U) if is_8_bit else (_UINT8_TO_UINT16_SCALE, cv2.CV_16U)
    return cv2.addWeighted(pixels, 1, residual, scale, -zero_point * scale, dtype=dtype)
