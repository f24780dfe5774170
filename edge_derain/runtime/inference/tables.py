"""The lookup tables that decode a pixel's two uncertainty codes."""

from __future__ import annotations

import io
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

SHAPE_BINS = 8
TABLE_ROW_COUNT = 256 * SHAPE_BINS
DEVIATION_RANGE = (1 / 32, 128.0)  # intensity levels, at scale codes 0 and 256
NOMINAL_SIGMA = np.geomspace(*DEVIATION_RANGE, 256, endpoint=False)
"""The sigma that each scale code stands for in training, before calibration."""
_BAND_ROWS = 16


def get_table_rows(codes: np.ndarray) -> np.ndarray:
    """Return the table row of each pixel, uint16 H x W, from its codes, uint8 H x W x 2."""
    packed_codes = codes.view("<u2")[..., 0]  # the scale code is the low byte
    return (packed_codes & 0xFF) | ((packed_codes >> 5) & 0x700)


def lookup_codes(column: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return `column` at each pixel's table row, in one pass through a 16-bit lookup table."""
    table = column.reshape(SHAPE_BINS, 256).repeat(256 // SHAPE_BINS, axis=0).ravel()
    packed_codes = codes.view("<u2")[..., 0]
    with suppress(cv2.error):  # older OpenCV has only tables of 8 bits
        return cv2.LUT(packed_codes, table)
    # `take` widens its indices to 8 bytes each, so process a few rows at a time.
    values = np.empty(packed_codes.shape, table.dtype)
    for top in range(0, len(values), _BAND_ROWS):
        table.take(
            packed_codes[top : top + _BAND_ROWS], out=values[top : top + _BAND_ROWS], mode="wrap"
        )
    return values


@dataclass(frozen=True)
class Tables:
    """Row `256 * (shape code // 32) + scale code` describes the error of a pixel's RGB values."""

    alpha: np.ndarray
    beta: np.ndarray
    sigma: np.ndarray
    tail: np.ndarray
    """256 columns: the probability that the absolute error is above 0, 1, ... 255 levels."""

    def compute_half_widths(self, probability: float) -> np.ndarray:
        """Return each row's smallest integer half-width that covers `probability`."""
        too_narrow = self.tail[:, :255] > 1 - probability
        return too_narrow.sum(axis=1).astype(np.float32)

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **{k: v.astype(np.float32) for k, v in vars(self).items()})
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Tables:
        with np.load(io.BytesIO(content)) as arrays:
            return cls(**arrays)
