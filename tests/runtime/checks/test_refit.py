import numpy as np
import pytest
from helpers.error_samples import build_histogram, sample_images

from edge_derain.runtime.checks.calibrate import _group_into_blocks
from edge_derain.runtime.checks.metrics import compute_calibration_metrics
from edge_derain.runtime.checks.refit import refit_tables
from edge_derain.uncertainty.tabulation import build_nominal_tables

NOMINAL = build_nominal_tables()


@pytest.mark.parametrize("factor", [0.5, 2])
def test_refit_calibrates_held_out_errors(factor):
    fitting_histogram, validation_histogram = (
        build_histogram(sample_images(NOMINAL.alpha * factor, NOMINAL.beta, seed=seed))
        for seed in (0, 1)
    )
    tables = refit_tables(NOMINAL, fitting_histogram)
    before, after = (
        compute_calibration_metrics(validation_histogram, candidate).get_point_estimates()
        for candidate in (NOMINAL, tables)
    )
    assert before["miscalibration_area"] > 0.1 and before["ence"] > 0.4
    assert after["miscalibration_area"] < 0.005 and after["ence"] < 0.04
    assert after["coverage_90"] == pytest.approx(0.9, abs=0.005)
    assert (np.diff(tables.sigma[np.argsort(NOMINAL.sigma, kind="stable")]) >= 0).all()
    np.testing.assert_array_equal(tables.tail[:50], NOMINAL.tail[:50])  # unobserved codes


def test_refit_keeps_sigma_positive_for_zero_errors():
    tables = refit_tables(
        NOMINAL, build_histogram(sample_images(NOMINAL.alpha * 1e-6, NOMINAL.beta, image_count=1))
    )
    assert tables.sigma.min() > 0 and tables.compute_half_widths(0.9)[3 * 256 + 140] == 0


def test_group_into_blocks_preserves_order_and_bounds_block_count():
    window = build_histogram(sample_images(NOMINAL.alpha, NOMINAL.beta, image_count=1, side=4))
    blocks = _group_into_blocks((index, window) for index in range(300))
    assert 16 < len(blocks) <= 32
    assert [index for block in blocks for index in block.fingerprints] == [*range(300)]
    assert sum(block.histogram.count_by_error().sum() for block in blocks) == 300 * 4 * 4 * 3
