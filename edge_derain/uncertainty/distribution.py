"""The generalised Gaussian distribution that a pixel's two uncertainty codes encode.

The scale code is the logarithm of the standard deviation, not of alpha. At a fixed standard
deviation, alpha varies by a factor of 500 over BETA_RANGE, so noise in the shape code would
otherwise change the width of every interval.

Trained weights depend on these ranges: changing them requires a new checkpoint format.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from edge_derain.runtime.inference.tables import DEVIATION_RANGE

BETA_RANGE = (0.3, 2.4)


def _decode_log_scale(code: ArrayLike, value_range: tuple[float, float]) -> np.ndarray:
    low, high = value_range
    return low * (high / low) ** (np.asarray(code) / 256)


def decode_standard_deviation(scale_code: ArrayLike) -> np.ndarray:
    return _decode_log_scale(scale_code, DEVIATION_RANGE)


def decode_beta(shape_code: ArrayLike) -> np.ndarray:
    return _decode_log_scale(shape_code, BETA_RANGE)


def compute_alpha(deviation: np.ndarray, beta: np.ndarray) -> np.ndarray:
    return deviation * np.exp((special.gammaln(1 / beta) - special.gammaln(3 / beta)) / 2)


def compute_error_tail(alpha: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """Return P(|rounded error| > k) for k = 0 to 255, along a new last axis."""
    alpha, beta = alpha[..., None], beta[..., None]
    return special.gammaincc(1 / beta, ((np.arange(256) + 0.5) / alpha) ** beta)
