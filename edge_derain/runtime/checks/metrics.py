"""Calibration metrics of uncertainty tables on an error histogram. See docs/uncertainty.md."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_derain.runtime.checks.error_histogram import (
    ErrorHistogram,
    HistogramBins,
    LumaSums,
    PixelClass,
)
from edge_derain.runtime.inference.tables import TABLE_ROW_COUNT, Tables

NOMINAL_COVERAGES = np.arange(1, 100) / 100
RETAINED_FRACTIONS = np.arange(100, 0, -1) / 100
RESAMPLE_COUNT = 400
MIN_PROBABILITY = 1e-12
# A confident error exceeds LARGE_ERROR intensity levels while its sigma is below SMALL_SIGMA.
LARGE_ERROR, SMALL_SIGMA = 20, 3


@dataclass(frozen=True)
class CalibrationMetrics:
    """Row 0 of each array is the point estimate, and the other rows are bootstrap resamples.

    Equal group counts give identical resamples, so rows are paired between models.
    """

    samples: dict[str, np.ndarray]
    reliability: np.ndarray
    """The observed coverage at each of `NOMINAL_COVERAGES`."""
    sparsification: np.ndarray
    """The relative RMSE at each of `RETAINED_FRACTIONS` of the values with the lowest sigma."""
    oracle: np.ndarray
    """As `sparsification`, but retaining the values with the lowest error."""

    def get_point_estimates(self) -> dict[str, float]:
        return {name: float(samples[0]) for name, samples in self.samples.items()}


class _SufficientStatistics(NamedTuple):
    """Sufficient statistics for the metrics. They are additive across groups."""

    covered: np.ndarray
    interval_covered: np.ndarray
    half_width: np.ndarray
    nll: np.ndarray
    rank_product: np.ndarray
    confident_errors: np.ndarray
    by_sigma: np.ndarray
    squares_by_sigma: np.ndarray
    by_error: np.ndarray


def compute_calibration_metrics(
    histogram: ErrorHistogram, tables: Tables, pixel_class: PixelClass = "all"
) -> CalibrationMetrics:
    """Compute the metrics on "all", "rain" or "dry" pixels. An empty selection gives NaN."""
    groups = [*histogram.iter_groups(pixel_class)]
    by_row = sum(np.bincount(bins.table_row, bins.counts, TABLE_ROW_COUNT) for bins in groups)
    # Each resample costs time for every distinct sigma, and most table rows are unused.
    used_sigmas = tables.sigma[by_row > 0] if np.any(by_row) else tables.sigma[:1]
    sigmas = np.unique(used_sigmas.astype(float))
    order = np.searchsorted(sigmas, tables.sigma).clip(max=len(sigmas) - 1)
    sigma_rank, error_rank = (
        _compute_mid_ranks(np.bincount(order, by_row, len(sigmas))),
        _compute_mid_ranks(histogram.count_by_error(pixel_class)),
    )
    half_widths = tables.compute_half_widths(0.9)

    def compute_statistics(group: HistogramBins) -> _SufficientStatistics:
        table_row, error, _, counts = group
        covered, probability = _compute_coverage(group, tables.tail)
        return _SufficientStatistics(
            covered,
            counts @ (error <= half_widths[table_row]),
            counts @ half_widths[table_row],
            counts @ -np.log(probability.clip(min=MIN_PROBABILITY)),
            counts @ (sigma_rank[order[table_row]] * error_rank[error]),
            counts @ ((error > LARGE_ERROR) & (tables.sigma[table_row] < SMALL_SIGMA)),
            np.bincount(order[table_row], counts, len(sigmas)),
            np.bincount(order[table_row], counts * error**2, len(sigmas)),
            np.bincount(error, counts, 256),
        )

    weights = _sample_bootstrap_weights(len(groups))
    sums = _SufficientStatistics(
        *(weights @ np.array(statistic) for statistic in zip(*map(compute_statistics, groups)))
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        return _compute_metrics(sums, sigmas, sigma_rank, error_rank)


def compute_removal_metrics(histogram: ErrorHistogram) -> dict[str, np.ndarray]:
    """Compute how much deraining reduces the luma error against the clean images.

    As in `CalibrationMetrics`, each metric's point estimate is followed by its bootstrap resamples.
    """
    groups = histogram.get_luma_sums()
    pixel_count, before, after, streaks, residual_streaks = LumaSums(
        *(_sample_bootstrap_weights(len(groups)) @ groups).T
    )
    input_psnr, result_psnr = (
        10 * np.log10(255**2 * pixel_count / np.maximum(squares, 1)) for squares in (before, after)
    )
    return {
        "input_psnr": input_psnr,
        "result_psnr": result_psnr,
        "psnr_gain": result_psnr - input_psnr,
        "rain_removed": 1 - residual_streaks / np.where(streaks > 0, streaks, np.nan),
    }


def fit_constant_tables(histogram: ErrorHistogram) -> Tables:
    """Fit the baseline: one error distribution for all pixels, fitted on the evaluation data."""
    probabilities = histogram.count_by_error() / histogram.count_by_error().sum()
    tail = np.append(np.cumsum(probabilities[:0:-1])[::-1], 0)
    sigma = np.full(TABLE_ROW_COUNT, np.sqrt(probabilities @ np.arange(256) ** 2))
    undefined = np.full(TABLE_ROW_COUNT, np.nan)
    return Tables(undefined, undefined, sigma, np.broadcast_to(tail, (TABLE_ROW_COUNT, 256)))


def _compute_metrics(
    sums: _SufficientStatistics, sigmas: np.ndarray, sigma_rank: np.ndarray, error_rank: np.ndarray
) -> CalibrationMetrics:
    total, squares = sums.by_error.sum(axis=1), sums.squares_by_sigma.sum(axis=1)
    # The lower bound makes AUSE 0 if all errors are 0.
    normalizer = np.where(total > 0, squares.clip(min=1), np.nan)[:, None]
    reliability = sums.covered / total[:, None]
    observed_squares, expected_squares = _compute_partial_sums(
        sums.by_sigma, sums.squares_by_sigma, sums.by_sigma * sigmas**2
    )
    (oracle_squares,) = _compute_partial_sums(sums.by_error, sums.by_error * np.arange(256) ** 2)
    observed, expected = (  # the sums of each decile
        np.diff(partial_sums[:, ::10]) for partial_sums in (observed_squares, expected_squares)
    )
    sparsification, oracle = (
        np.sqrt(partial_sums[:, :0:-1] / RETAINED_FRACTIONS / normalizer)
        for partial_sums in (observed_squares, oracle_squares)
    )
    (sigma_mean, sigma_variance), (error_mean, error_variance) = (
        (counts @ rank / total, counts @ rank**2 / total - (counts @ rank / total) ** 2)
        for counts, rank in ((sums.by_sigma, sigma_rank), (sums.by_error, error_rank))
    )
    covariance = sums.rank_product / total - sigma_mean * error_mean
    large_errors = sums.by_error[:, LARGE_ERROR + 1 :].sum(axis=1)
    samples = {
        "miscalibration_area": np.abs(reliability - NOMINAL_COVERAGES).mean(axis=1),
        "coverage_90": reliability[:, 89],
        "interval_coverage_90": sums.interval_covered / total,
        "half_width_90": sums.half_width / total,
        "ence": np.abs(np.sqrt(observed / expected) - 1).mean(axis=1),
        "confident_errors": sums.confident_errors / np.where(total > 0, large_errors.clip(1), 0),
        "nll": sums.nll / total,
        "ause": (sparsification - oracle).mean(axis=1),
        # A constant sigma has no variance, and gets a correlation of 0.
        "rank_correlation": covariance / np.sqrt((sigma_variance * error_variance).clip(min=1e-12)),
        "rmse": np.sqrt(squares / total),
        "mean_sigma": sums.by_sigma @ sigmas / total,
    }
    return CalibrationMetrics(samples, reliability, sparsification, oracle)


def _compute_coverage(group: HistogramBins, tail: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected count inside each of `NOMINAL_COVERAGES`, and each bin's probability.

    An integer error spans a range of coverage levels and is distributed uniformly over it. This is
    the expectation of the randomised probability integral transform.
    """
    table_row, error, is_censored, counts = group
    survival_exclusive = tail[table_row, error].astype(float)
    survival_inclusive = np.where(error > 0, tail[table_row, error - 1], 1.0)
    bin_probability = np.where(error > 0, 0.5, 1.0) * (survival_inclusive - survival_exclusive)
    probability = bin_probability + is_censored * survival_exclusive / 2
    censored_fraction = is_censored * survival_exclusive / 2 / probability.clip(min=1e-300)
    covered = _integrate_uniform_masses(
        1 - survival_inclusive, 1 - survival_exclusive, counts * (1 - censored_fraction)
    )
    covered += _integrate_uniform_masses(
        1 - survival_exclusive[is_censored],
        np.ones(is_censored.sum()),
        (counts * censored_fraction)[is_censored],
    )
    return covered, probability


def _integrate_uniform_masses(low: np.ndarray, high: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Return the mass below each nominal coverage, for each `mass` uniform in [`low`, `high`]."""
    high = np.maximum(high, low + 1e-6)
    breakpoints, slopes = np.append(low, high), np.append(mass, -mass) / np.tile(high - low, 2)
    first_level = (breakpoints * 100).astype(np.intp).clip(0, 99)
    slope, offset = (
        np.bincount(first_level, weights, 100).cumsum()
        for weights in (slopes, slopes * breakpoints)
    )
    return slope[:99] * NOMINAL_COVERAGES - offset[:99]


def _compute_partial_sums(counts: np.ndarray, *amounts: np.ndarray) -> np.ndarray:
    """Sum each row of each of `amounts` over the first 0, 1, ... 100% of its values.

    `counts` holds the number of values in each column. Ties are split.
    """
    fractions = np.arange(101) / 100
    # Row by row, the temporary arrays stay in the processor's cache.
    cumulative_counts, cumulative_amounts = np.zeros((2, counts.shape[1] + 1))
    sums = np.empty((len(amounts), len(counts), len(fractions)))
    for row, row_counts in enumerate(counts):
        row_counts.cumsum(out=cumulative_counts[1:])
        positions = fractions * cumulative_counts[-1]
        for index, values in enumerate(amounts):
            values[row].cumsum(out=cumulative_amounts[1:])
            sums[index, row] = np.interp(positions, cumulative_counts, cumulative_amounts)
    return sums


def _compute_mid_ranks(counts: np.ndarray) -> np.ndarray:
    """Return mid-ranks in [-0.5, 0.5]. Bootstrap resamples reuse the ranks of the full set."""
    return (counts.cumsum() - counts / 2) / max(counts.sum(), 1) - 0.5


def _sample_bootstrap_weights(group_count: int) -> np.ndarray:
    # NumPy guarantees that RandomState generates the same sequence in every version.
    resample_counts = np.random.RandomState(0).multinomial(
        group_count, np.ones(group_count) / group_count, RESAMPLE_COUNT
    )
    return np.vstack([np.ones(group_count), resample_counts])
