"""Leaving pixels unchanged, with a sigma that describes the pixels that are actually returned."""

from __future__ import annotations

import cv2
import numpy as np

from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.tables import NOMINAL_SIGMA, lookup_codes


def _tabulate_widened_codes() -> np.ndarray:
    """Return the scale code of hypot(sigma, change), indexed by the scale code and the change."""
    sigma = np.hypot(NOMINAL_SIGMA[:, None], np.arange(256))
    return np.searchsorted(NOMINAL_SIGMA, sigma * (1 - 1e-6)).clip(max=255).astype(np.uint8)


_WIDENED_CODES = _tabulate_widened_codes()


def withhold_residual(result: Derained, frame: np.ndarray, mask: np.ndarray) -> None:
    """Restore the RGB `frame` in `result` wherever the uint8 H x W `mask` is not zero.

    The rain that the network found there is still in the image, so it is added to the sigma.
    """
    x, y, width, height = cv2.boundingRect(mask)
    if not width:
        return
    box = np.s_[y : y + height, x : x + width]
    change = cv2.cvtColor(cv2.absdiff(frame[box], result.image[box]), cv2.COLOR_RGB2GRAY)
    is_changed = np.logical_and(mask[box], change)
    scale_codes = result.codes[box][..., 0]
    scale_codes[is_changed] = _WIDENED_CODES[scale_codes[is_changed], change[is_changed]]
    cv2.copyTo(frame[box], mask[box], result.image[box])


def apply_max_sigma(result: Derained, frame: np.ndarray, max_sigma: float | None) -> None:
    """Restore `frame` in `result` wherever the calibrated sigma is above `max_sigma`."""
    if max_sigma is not None:
        sigma = lookup_codes(result.tables.sigma, result.codes)
        withhold_residual(result, frame, (sigma > max_sigma).view(np.uint8))
