"""On-device refitting of uncertainty tables to an error histogram, with NumPy only.

Evaluating a generalised Gaussian requires SciPy's incomplete gamma function. The tables already
hold 2048 such distributions, from very narrow to very wide, so each row selects the best of those.
"""

from __future__ import annotations

import numpy as np

from edge_derain.runtime.checks.error_histogram import ErrorHistogram, PixelClass
from edge_derain.runtime.checks.metrics import MIN_PROBABILITY
from edge_derain.runtime.inference.tables import SHAPE_BINS, TABLE_ROW_COUNT, Tables

# Bins widen with the error, so that a few outliers cannot distort the body of the distribution.
BIN_STARTS = np.array([0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 17, 22, 30, 40, 60, 90])
# Steps of 5%, with extra weight on the most commonly requested intervals.
COVERAGE_LEVELS = np.append(np.arange(1, 20) / 20, [0.9] * 5 + [0.98, 0.99])

_MIN_SAMPLE_COUNT = 3000
_POOLING_RADII = 1, 2, 4, 8, 16  # in scale codes, each of which is 3% wider than the last
_COVERAGE_WEIGHT = 20.0
_COVERAGE_TOLERANCE, _COVERAGE_MULTIPLIERS = 0.01, np.geomspace(0.25, 32, 22)
# Rain pixels are rare and their intervals matter most, so they are upweighted, as at export.
_RAIN_FRACTION, _MAX_RAIN_WEIGHT = 0.1, 10.0
# One pseudo-observation of this error is added to each pool, so that sigma is never 0.
_PRIOR_ERROR = 5
_MIN_SIGMA = 1e-3


def refit_tables(tables: Tables, error_histogram: ErrorHistogram) -> Tables:
    """Fit tables to `error_histogram`. Rows with too few samples keep their distribution."""
    histogram, rain_histogram = (
        _to_dense_histogram(error_histogram, "all"),
        _to_dense_histogram(error_histogram, "rain"),
    )
    rain_weight = min(
        _RAIN_FRACTION * histogram.sum() / max(rain_histogram.sum(), 1), _MAX_RAIN_WEIGHT
    )
    binned, weighted = (
        np.add.reduceat(array, BIN_STARTS, axis=1)
        for array in (histogram, histogram + rain_weight * rain_histogram)
    )
    pooled = _pool_neighbouring_rows(weighted)
    rows, has_samples = np.arange(TABLE_ROW_COUNT), pooled.any(axis=1)
    if has_samples.any():
        rows[has_samples] = _select_best_rows(tables.tail, pooled[has_samples], binned[has_samples])
    sigma = _fit_sigma(tables.sigma.astype(float), histogram)
    return Tables(
        tables.alpha[rows], tables.beta[rows], sigma.astype(np.float32), tables.tail[rows]
    )


def _to_dense_histogram(error_histogram: ErrorHistogram, pixel_class: PixelClass) -> np.ndarray:
    """Count the values by table row and by error."""
    total = np.zeros(TABLE_ROW_COUNT * 256)
    for group in error_histogram.iter_groups(pixel_class):
        total += np.bincount(group.table_row * 256 + group.error, group.counts, len(total))
    return total.reshape(TABLE_ROW_COUNT, 256)


def _pool_neighbouring_rows(histogram: np.ndarray) -> np.ndarray:
    """Pool each row with its neighbours until it has _MIN_SAMPLE_COUNT samples, or else zero it.

    Rows with the same shape code are tried first, then rows of all shape codes.
    """
    by_shape = histogram.reshape(SHAPE_BINS, 256, -1)
    pooled, codes = np.zeros_like(by_shape), np.arange(256)
    for source in by_shape, by_shape.sum(axis=0, keepdims=True):
        cumulative = np.pad(source, ((0, 0), (1, 0), (0, 0))).cumsum(axis=1)
        for radius in _POOLING_RADII:
            neighbourhood = (
                cumulative[:, (codes + radius + 1).clip(max=256)]
                - cumulative[:, (codes - radius).clip(0)]
            )
            is_first_sufficient = ~pooled.any(axis=2) & (
                neighbourhood.sum(axis=2) >= _MIN_SAMPLE_COUNT
            )
            pooled += neighbourhood * is_first_sufficient[..., None]
    return pooled.reshape(TABLE_ROW_COUNT, -1)


def _select_best_rows(tail: np.ndarray, pooled: np.ndarray, unpooled: np.ndarray) -> np.ndarray:
    """Choose a row of `tail` for each `pooled` histogram, by the loss that export minimises.

    The loss is the negative log likelihood plus the squared difference between observed and nominal
    coverage. A Lagrange multiplier then adjusts the choice until the 90% intervals cover about 90%
    of the `unpooled` errors.
    """
    frequencies = pooled / pooled.sum(axis=1, keepdims=True)
    survival_inclusive = np.pad(
        tail[:, BIN_STARTS[1:] - 1].astype(float), ((0, 0), (1, 0)), constant_values=1
    )
    probability = (-np.diff(survival_inclusive, append=0)).clip(min=MIN_PROBABILITY)
    covered = ((COVERAGE_LEVELS - 1 + survival_inclusive[..., None]) / probability[..., None]).clip(
        0, 1
    )
    # As in the Anderson-Darling statistic, deviations near 0 and 1 get more weight.
    weights = _COVERAGE_WEIGHT / (COVERAGE_LEVELS * (1 - COVERAGE_LEVELS) * len(COVERAGE_LEVELS))
    deviations = (covered - COVERAGE_LEVELS) * np.sqrt(weights)
    # The penalty is a quadratic form in the frequencies, so one matrix product scores every
    # candidate row against every histogram.
    forms = (deviations @ deviations.swapaxes(1, 2)).reshape(len(tail), -1)
    products = (frequencies[:, :, None] * frequencies[:, None, :]).reshape(
        len(frequencies), forms.shape[1]
    )
    loss = products @ forms.T - frequencies @ np.log(probability).T

    covered_90 = covered[..., np.abs(COVERAGE_LEVELS - 0.9).argmin()]
    coverage = frequencies @ covered_90.T

    def select_rows(multiplier: float) -> tuple[np.ndarray, float]:
        rows = (loss + multiplier * coverage).argmin(axis=1)
        return rows, (unpooled * covered_90[rows]).sum() / max(unpooled.sum(), 1) - 0.9

    # The multiplier reduces accuracy at other coverages, so use the smallest sufficient one.
    rows, coverage_error = select_rows(0)
    direction = np.sign(coverage_error)
    for multiplier in _COVERAGE_MULTIPLIERS:
        if direction * coverage_error <= _COVERAGE_TOLERANCE:
            break
        rows, coverage_error = select_rows(direction * multiplier)
    return rows


def _fit_sigma(sigma: np.ndarray, histogram: np.ndarray) -> np.ndarray:
    """Map the old sigmas to the root mean square of their errors, keeping their order.

    This is isotonic regression, by pooling adjacent violators. Errors are heavy-tailed, so a row
    alone has too few of the large ones that decide its sigma.
    """
    log_sigma = np.log(sigma.clip(min=_MIN_SIGMA))
    sample_counts = histogram.sum(axis=1)
    # Each pool is (sample count, sum of squared errors, sum of log sigmas).
    rows = np.column_stack(
        [sample_counts, histogram @ np.arange(256) ** 2, sample_counts * log_sigma]
    )
    pools: list[np.ndarray] = []
    for row in rows[np.argsort(sigma, kind="stable")]:
        if not row[0]:
            continue
        pools.append(row)
        while pools[1:] and _should_pool_rows(*pools[-2:]):
            pools[-2:] = [pools[-2] + pools[-1]]
    old, new = [pool[2] / pool[0] for pool in pools], np.log([*map(_compute_rms, pools)])
    # Extrapolate the correction factor of the largest observed sigma.
    log_fitted = np.interp(log_sigma, old, new) + (log_sigma - old[-1]).clip(min=0)
    return np.exp(log_fitted).clip(max=255)


def _should_pool_rows(lower: np.ndarray, upper: np.ndarray) -> bool:
    return bool(lower[0] < _MIN_SAMPLE_COUNT or _compute_rms(lower) >= _compute_rms(upper))


def _compute_rms(pool: np.ndarray) -> float:
    return float(np.sqrt((pool[1] + _PRIOR_ERROR**2) / pool[0]))
