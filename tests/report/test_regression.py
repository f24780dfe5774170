"""`drift --baseline`."""

import shutil
from dataclasses import replace

import pytest
from helpers.report_page import ParsedPage

import edge_derain
from edge_derain.bundling.limit_files import load_default_limits
from edge_derain.report.output import read_report
from edge_derain.report.regression import compare_with_baseline
from edge_derain.runtime.checks.verdicts import Estimate


@pytest.fixture
def model_report(export_bundle):
    return read_report(export_bundle("arm")).bundles[0]


def shift_metric(model, name, offset):
    (artifact,) = model.artifacts

    def shift_finding(finding):
        if finding.name != name:
            return finding
        return replace(finding, estimate=Estimate(finding.estimate.value + offset))

    verdicts = [replace(v, findings=[*map(shift_finding, v.findings)]) for v in artifact.verdicts]
    return replace(model, artifacts=[replace(artifact, verdicts=verdicts)])


def get_regression_verdict(model, baseline, skip_reason=None, dropped_kinds=()):
    compared = compare_with_baseline(
        model, baseline, load_default_limits(), skip_reason, dropped_kinds
    )
    return compared.artifacts[0].verdicts[-1]


@pytest.mark.slow
def test_drift_fails_on_regression_and_passes_on_improvement(
    cli, export_bundle, pairs_directory, tmp_path
):
    # This model was trained on another type of rain, so it passes but removes less.
    worse, better = export_bundle("arm", "realtime-rain100l", evaluate=False), export_bundle("arm")
    options = "--data", pairs_directory
    result = cli("drift", worse, "--baseline", better, *options, "--out", tmp_path)
    assert result.status == 1 and "regression fails for realtime-rain100l" in result.out
    assert "The baseline is realtime as tflite-int8" in result.out
    assert "Changes from the baseline" in ParsedPage(tmp_path / "report.html").text

    (artifact,) = read_report(tmp_path).bundles[0].artifacts
    (psnr,) = (change for change in artifact.baseline.changes if change.name == "pooled_psnr_y")
    (reverse,) = (
        edge_derain.drift(better, baseline=worse, data=pairs_directory).bundles[0].artifacts
    )
    assert (psnr.new, psnr.baseline) == (artifact.pooled_psnr_y, reverse.pooled_psnr_y)
    assert reverse.verdicts[-1].findings[0].status == "pass"


def test_drift_evaluates_baseline_on_probe_of_new_bundle(export_bundle, pairs_directory, tmp_path):
    bundle = export_bundle("arm")
    baseline = edge_derain.export(
        "arm", model="realtime", data=pairs_directory, out=tmp_path, report=False
    )
    report = edge_derain.drift(bundle, baseline=baseline, strict=True)
    assert report.passed and "no metric regressed" in report.summary
    assert {change.difference for change in report.bundles[0].artifacts[0].baseline.changes} == {0}


@pytest.mark.parametrize(
    ("metric_name", "offset", "limit_name"),
    [
        ("rain_removed", -0.06, "baseline_removal_change"),
        ("miscalibration_area", 0.04, "baseline_area_change"),
        ("image_mean_contrast", -0.06, "baseline_contrast_change"),
    ],
)
def test_each_limit_fails_only_in_direction_of_regression(
    model_report, metric_name, offset, limit_name
):
    worse = shift_metric(model_report, metric_name, offset)
    findings = get_regression_verdict(worse, model_report).findings
    assert [finding.name for finding in findings if finding.status == "fail"] == [limit_name]
    assert get_regression_verdict(model_report, worse).status == "pass"


def test_regression_is_skipped_without_counterpart_or_usable_data(model_report):
    assert get_regression_verdict(model_report, None).status == "not judged"
    dropped = get_regression_verdict(model_report, model_report, dropped_kinds=["video"])
    assert dropped.status == "not judged" and "video model is missing" in dropped.reason
    for metric_name, status in ("rain_removed", "not judged"), ("image_mean_contrast", "fail"):
        worse = shift_metric(model_report, metric_name, -0.2)
        assert get_regression_verdict(worse, model_report, "Other rain.").status == status


def test_drift_rejects_corrupt_baseline_before_writing(cli, export_bundle, tmp_path):
    baseline = shutil.copytree(export_bundle("arm"), tmp_path / "baseline")
    (baseline / "model-int8.tflite").write_bytes(b"")
    result = cli("drift", export_bundle("arm"), "--baseline", baseline, "--out", tmp_path / "out")
    assert result.status == 2 and "model-int8.tflite has changed" in result.err
    assert not (tmp_path / "out").exists()
