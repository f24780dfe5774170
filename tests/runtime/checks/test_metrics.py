"""Histogram metrics compared with SciPy and direct sorting, on errors of known distributions."""

import numpy as np
import pytest
from helpers.error_samples import build_histogram, sample_images
from scipy import stats

from edge_derain.runtime.checks.error_histogram import MAX_GROUP_COUNT
from edge_derain.runtime.checks.metrics import (
    NOMINAL_COVERAGES,
    RETAINED_FRACTIONS,
    compute_calibration_metrics,
    fit_constant_tables,
)
from edge_derain.runtime.checks.verdicts import Estimate
from edge_derain.runtime.inference.tables import get_table_rows
from edge_derain.uncertainty.tabulation import build_nominal_tables, build_tables

TRUE_TABLES = build_nominal_tables()
NARROW_TABLES = build_tables(TRUE_TABLES.alpha * 0.6, TRUE_TABLES.beta)


def flatten_images(images, tables):
    """For every RGB value: the image, the clean value, its distribution and its sigma."""
    _, clean, image, codes = map(np.concatenate, zip(*images, strict=True))
    table_rows = get_table_rows(codes).repeat(3)
    image, clean = image.ravel().astype(float), clean.ravel().astype(float)
    beta, alpha = tables.beta[table_rows].astype(float), tables.alpha[table_rows].astype(float)
    return image, clean, stats.gennorm(beta, image, alpha), tables.sigma[table_rows].astype(float)


@pytest.mark.parametrize("grey", [0, 2, 128, 255])
def test_metrics_show_true_tables_are_calibrated_with_saturation(grey):
    values = compute_calibration_metrics(
        build_histogram(sample_images(TRUE_TABLES.alpha, TRUE_TABLES.beta, grey=grey)), TRUE_TABLES
    ).get_point_estimates()
    assert values["miscalibration_area"] < 0.003
    assert values["coverage_90"] == pytest.approx(0.9, abs=0.003)
    assert values["interval_coverage_90"] >= 0.9


@pytest.mark.parametrize("grey", [1, 128, 255])
def test_metrics_coverage_and_likelihood_match_scipy(grey):
    images = [
        *sample_images(TRUE_TABLES.alpha, TRUE_TABLES.beta, image_count=2, side=40, grey=grey)
    ]
    _, clean, distribution, _ = flatten_images(images, NARROW_TABLES)
    low = np.where(clean == 0, 0, distribution.cdf(clean - 0.5))
    high = np.where(clean == 255, 1, distribution.cdf(clean + 0.5))
    inside = np.minimum(high, 0.5 + NOMINAL_COVERAGES[:, None] / 2) - np.maximum(
        low, 0.5 - NOMINAL_COVERAGES[:, None] / 2
    )
    probability = (high - low).clip(min=1e-12)
    coverage = (inside.clip(min=0) / probability).mean(axis=1)

    measured = compute_calibration_metrics(build_histogram(images), NARROW_TABLES)
    np.testing.assert_allclose(measured.reliability[0], coverage, atol=1e-4)
    assert measured.get_point_estimates()["nll"] == pytest.approx(
        -np.log(probability).mean(), rel=1e-4
    )
    area = np.abs(coverage - NOMINAL_COVERAGES).mean()
    assert measured.get_point_estimates()["miscalibration_area"] == pytest.approx(area, abs=1e-4)


def test_metrics_for_ranking_match_direct_sorting():
    images = [*sample_images(TRUE_TABLES.alpha, TRUE_TABLES.beta)]
    image, clean, distribution, sigma = flatten_images(images, NARROW_TABLES)
    error = np.abs(image - clean)
    order = np.lexsort([np.random.default_rng(0).random(len(sigma)), sigma])

    def compute_rms(values):
        return np.sqrt(np.mean(values**2))

    def compute_sparsification(ordered):
        return np.array(
            [compute_rms(ordered[: round(k * len(error))]) for k in RETAINED_FRACTIONS]
        ) / compute_rms(error)

    ence = np.mean(
        [abs(compute_rms(error[b]) / compute_rms(sigma[b]) - 1) for b in np.array_split(order, 10)]
    )
    half_width = np.ceil(distribution.ppf(0.95) - image - 0.5)
    expected = {
        "ence": ence,
        "ause": np.mean(
            compute_sparsification(error[order]) - compute_sparsification(np.sort(error))
        ),
        "rank_correlation": stats.spearmanr(sigma, error).statistic,
        "half_width_90": half_width.mean(),
        "interval_coverage_90": np.mean(error <= half_width),
        "rmse": compute_rms(error),
        "mean_sigma": sigma.mean(),
        "confident_errors": np.mean(sigma[error > 20] < 3),
    }
    values = compute_calibration_metrics(
        build_histogram(images), NARROW_TABLES
    ).get_point_estimates()
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=2e-3)


def test_constant_tables_are_calibrated_but_have_no_rank_correlation():
    histogram = build_histogram(sample_images(TRUE_TABLES.alpha, TRUE_TABLES.beta))
    constant, true = (
        compute_calibration_metrics(histogram, t).get_point_estimates()
        for t in (fit_constant_tables(histogram), TRUE_TABLES)
    )
    assert constant["miscalibration_area"] < 1e-3 and constant["ence"] < 1e-6
    assert constant["rank_correlation"] == pytest.approx(0, abs=1e-6)
    assert constant["ause"] > 2 * true["ause"] and constant["nll"] > true["nll"] + 0.1


def test_histogram_separates_rain_and_dry_pixels():
    ((rainy, clean, image, codes),) = sample_images(
        TRUE_TABLES.alpha, TRUE_TABLES.beta, image_count=1
    )
    clean[:16], clean[16:] = 128 + 7, 128 - 2
    rainy[16:, :, 1] = 128 + 10  # not more than 10 levels
    histogram = build_histogram([(rainy, clean, image, codes)])
    rmse = [
        compute_calibration_metrics(histogram, TRUE_TABLES, pixels).get_point_estimates()["rmse"]
        for pixels in ("rain", "dry", "all")
    ]
    assert rmse == pytest.approx([7, 2, np.sqrt(49 / 4 + 4 * 3 / 4)])


def test_metrics_are_undefined_for_empty_selection():
    ((_, clean, image, codes),) = sample_images(TRUE_TABLES.alpha, TRUE_TABLES.beta, image_count=1)
    samples = compute_calibration_metrics(
        build_histogram([(image, clean, image, codes)]), TRUE_TABLES, "rain"
    ).samples
    assert {Estimate.from_samples(metric_samples) for metric_samples in samples.values()} == {
        Estimate(None)
    }


def test_bootstrap_resamples_images_not_pixels():
    images = [
        next(sample_images(TRUE_TABLES.alpha * factor, TRUE_TABLES.beta, seed=seed, side=32))
        for seed, factor in enumerate(np.geomspace(0.5, 2, 30))
    ]
    coverages = [
        compute_calibration_metrics(build_histogram([image]), TRUE_TABLES).get_point_estimates()[
            "coverage_90"
        ]
        for image in images
    ]
    expected = stats.bootstrap([coverages], np.mean, method="percentile", random_state=0)
    estimate = Estimate.from_samples(
        compute_calibration_metrics(build_histogram(images), TRUE_TABLES).samples["coverage_90"]
    )
    assert estimate.high - estimate.low > 0.03  # resampling pixels would give 0.004
    assert (estimate.low, estimate.high) == pytest.approx(expected.confidence_interval, abs=0.005)


def test_histogram_bounds_group_count():
    images = [
        *sample_images(TRUE_TABLES.alpha, TRUE_TABLES.beta, image_count=3 * MAX_GROUP_COUNT, side=4)
    ]
    histogram = build_histogram(images)
    single_group = build_histogram([map(np.concatenate, zip(*images, strict=True))])
    assert len([*histogram.iter_groups()]) == MAX_GROUP_COUNT
    assert compute_calibration_metrics(
        histogram, TRUE_TABLES
    ).get_point_estimates() == pytest.approx(
        compute_calibration_metrics(single_group, TRUE_TABLES).get_point_estimates()
    )
