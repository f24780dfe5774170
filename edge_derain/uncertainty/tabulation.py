"""Construction of the lookup tables that decode uncertainty codes."""

from functools import lru_cache

import numpy as np

from edge_derain.checkpoints.checkpoint import Checkpoint, extract_prefixed_entries
from edge_derain.runtime.checks.metrics import MIN_PROBABILITY
from edge_derain.runtime.inference.tables import SHAPE_BINS, TABLE_ROW_COUNT, Tables
from edge_derain.uncertainty.distribution import (
    compute_alpha,
    compute_error_tail,
    decode_beta,
    decode_standard_deviation,
)

FLOAT, INT8 = "float", "int8"


def compute_nominal_parameters() -> tuple[np.ndarray, np.ndarray]:
    """Return each table row's standard deviation and beta, as the training loss decodes them."""
    shape_bin, scale_code = np.divmod(np.arange(TABLE_ROW_COUNT), 256)
    return decode_standard_deviation(scale_code), decode_beta((shape_bin + 0.5) * 256 / SHAPE_BINS)


def build_nominal_tables() -> Tables:
    """Return uncalibrated tables, which decode the codes as the training loss does."""
    deviation, beta = compute_nominal_parameters()
    return build_tables(compute_alpha(deviation, beta), beta)


def build_tables(alpha: np.ndarray, beta: np.ndarray, sigma: np.ndarray | None = None) -> Tables:
    """Build tables. `sigma` defaults to the root mean square that `alpha` and `beta` imply."""
    tail = _compute_cached_tail(alpha.astype(float).tobytes(), beta.astype(float).tobytes()).copy()
    if sigma is None:
        sigma = np.sqrt(tail[:, :255] @ (2 * np.arange(255) + 1))
    tail[tail < MIN_PROBABILITY] = 0  # zeros compress better
    return Tables(*(values.astype(np.float32) for values in (alpha, beta, sigma, tail)))


def get_tables(checkpoint: Checkpoint, precision: str, artifact_format: str = "") -> Tables:
    """Return the tables fitted to `artifact_format`, else to `precision`, else nominal ones."""
    for name in artifact_format, INT8 if precision == INT8 else FLOAT:
        if fitted := extract_prefixed_entries(f"{name}/", checkpoint.calibration):
            return build_tables(**fitted)
    return build_nominal_tables()


# An export needs the same few tables many times, and each takes 500,000 incomplete gamma functions.
@lru_cache(maxsize=8)
def _compute_cached_tail(alpha: bytes, beta: bytes) -> np.ndarray:
    return compute_error_tail(np.frombuffer(alpha), np.frombuffer(beta))
