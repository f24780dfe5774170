import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_derain.bundling.limit_files import apply_limit_file, load_default_limits
from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.limits import Limit, apply_limit_overrides
from edge_derain.runtime.checks.metrics import CalibrationMetrics
from edge_derain.runtime.checks.verdicts import (
    FAIL,
    NOT_JUDGED,
    PASS,
    check_calibration,
    check_removal,
)
from edge_derain.runtime.errors import DerainError

LIMITS = load_default_limits()


def make_calibration_verdict(
    coverage=0.9,
    spread=0.001,
    image_count=50,
    skip_reason=None,
    rain_coverage=0.9,
    confident_errors=0.05,
):
    def make_metrics(coverage):
        values = {"miscalibration_area": 0.01, "ence": 0.05, "rank_correlation": 0.6}
        values["confident_errors"] = confident_errors
        noise = np.append(0, np.linspace(-spread, spread, 100))
        samples = {name: v + noise for name, v in (values | {"coverage_90": coverage}).items()}
        return CalibrationMetrics(samples, *[np.empty(0)] * 3)

    overall, rain = make_metrics(coverage), make_metrics(rain_coverage)
    return check_calibration(overall, rain, image_count, LIMITS, "these pairs", skip_reason)


@pytest.mark.parametrize(
    ("case", "status", "expected_text"),
    [
        ({}, PASS, "on these pairs"),
        ({"confident_errors": 0.36}, FAIL, "confident errors is 36.0%"),
        ({"coverage": 0.8}, FAIL, "90% coverage is 80.0%"),
        ({"coverage": 0.99}, FAIL, "should be 86.0% to 94.0%"),
        ({"rain_coverage": 0.5}, FAIL, "on rain pixels is 50.0%"),
        ({"coverage": 0.85, "spread": 0.03}, NOT_JUDGED, "Too little data to tell"),
        ({"rain_coverage": np.nan}, NOT_JUDGED, "on rain pixels is n/a"),
        ({"image_count": 19}, NOT_JUDGED, "19 of the 20 images"),
        ({"skip_reason": "Other rain."}, NOT_JUDGED, "Other rain."),
    ],
)
def test_calibration_verdict_status_and_reason(case, status, expected_text):
    verdict = make_calibration_verdict(**case)
    assert verdict.status == status and expected_text in verdict.reason


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2))
def test_limit_override_changes_one_limit(bounds):
    low, high = sorted(bounds)
    assert apply_limit_overrides(LIMITS, [f"ence={low}:{high}"]) == LIMITS | {
        "ence": Limit(low, high)
    }


@pytest.mark.parametrize(
    "text", ["ence", "ence=0.2", "ence=2:1", "ence=:nan", "ence=a:", "enc=:1", "ence=1:2:3"]
)
def test_limit_override_rejects_invalid_syntax(text):
    with pytest.raises(DerainError, match=r"NAME=MIN:MAX|Choose from"):
        apply_limit_overrides(LIMITS, [text])


@pytest.mark.parametrize("text", ["coverage_90=:95", "coverage_90=85:95", "coverage_shift=-3:"])
def test_limits_reject_percentage_for_fraction(text, tmp_path):
    with pytest.raises(DerainError, match=r"fraction of 1\. For -?\d+%, write -?0\.\d+"):
        apply_limit_overrides(LIMITS, [text])
    (tmp_path / "limits.toml").write_text("rain_coverage_90 = { max = 95 }")
    with pytest.raises(DerainError, match=r"write 0\.95"):
        apply_limit_file(LIMITS, tmp_path / "limits.toml", [])


@pytest.mark.parametrize(
    ("streak", "residual", "status", "expected_text"),
    [
        (40, 10, PASS, "27.4 dB for the input and 39.5 dB for the result"),
        (40, 40, FAIL, "rain removed is 0%"),
        (40, -80, FAIL, "gained in dB is -6.02"),
        (0, 0, NOT_JUDGED, "no visible rain"),
    ],
)
def test_removal_verdict_status_and_reason(streak, residual, status, expected_text):
    clean, rainy, image = np.full((3, 10, 10, 3), 100, np.uint8)
    rainy[0], image[0] = 100 + streak, 100 + residual
    histogram = ErrorHistogram()
    histogram.add(rainy, clean, image, np.zeros((10, 10, 2), np.uint8))
    verdict = check_removal(histogram, LIMITS, "these pairs", None)
    assert verdict.status == status and expected_text in verdict.reason


def test_limit_overrides_take_precedence_over_file(tmp_path):
    file = tmp_path / "limits.toml"
    file.write_text("ence = { max = 0.1 }\npsnr_loss = { max = 0.2 }")
    changed = {"ence": Limit(max=0.1), "psnr_loss": Limit(max=0.3)}
    assert apply_limit_file(LIMITS, file, ["psnr_loss=:0.3"]) == LIMITS | changed


@pytest.mark.parametrize(
    "line", ["enc = { max = 1 }", "ence = { most = 1 }", "ence = 1", "ence = { min = 2, max = 1 }"]
)
def test_limit_file_rejects_invalid_entries(tmp_path, line):
    (tmp_path / "limits.toml").write_text(line)
    with pytest.raises(DerainError, match=r"limits\.toml: enc"):
        apply_limit_file(LIMITS, tmp_path / "limits.toml", [])
