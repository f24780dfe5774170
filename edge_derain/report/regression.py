"""Comparison of a model's artifacts with those of a baseline bundle, on the same images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from edge_derain.report.changes import BaselineComparison, MetricChange
from edge_derain.report.model_report import (
    ModelReport,
    NetworkReport,
)
from edge_derain.runtime.checks.limits import Limits
from edge_derain.runtime.checks.preservation.metrics import MEAN_CONTRAST
from edge_derain.runtime.checks.verdicts import (
    NOT_JUDGED,
    Verdict,
    check_comparison,
    get_worst_status,
)

REGRESSION = "regression"
REGRESSION_LIMITS = (
    "baseline_psnr_change",
    "baseline_removal_change",
    "baseline_area_change",
    "baseline_contrast_change",
)


def compare_with_baseline(
    model: ModelReport,
    baseline: ModelReport | None,
    limits: Limits,
    skip_reason: str | None,
    dropped_kinds: Sequence[str],
) -> ModelReport:
    """Return `model` with a regression verdict and the changed metrics for each artifact.

    Args:
        baseline: The baseline's model of the same kind, evaluated on the same images.
        skip_reason: Why those images cannot evaluate removal and calibration, or None.
        dropped_kinds: The kinds of model that only the baseline bundle has.
    """
    if baseline is None:
        verdict = Verdict(REGRESSION, NOT_JUDGED, f"The baseline has no {model.kind} model.")
        artifacts = [replace(a, verdicts=[*a.verdicts, verdict]) for a in model.artifacts]
        return replace(model, artifacts=artifacts)

    caveats = [skip_reason] if skip_reason else []
    caveats += [
        f"The baseline's {kind} model is missing from this bundle." for kind in dropped_kinds
    ]
    artifacts = []
    for artifact in model.artifacts:
        counterpart = _select_counterpart(artifact, baseline.artifacts)
        changes = [*_iter_changes(artifact, counterpart)]
        verdict = _check_regression(changes, model.kind, limits, is_data_usable=not skip_reason)
        if caveats:
            status = get_worst_status([verdict.status, NOT_JUDGED])
            reasons = caveats if status == NOT_JUDGED else [verdict.reason]
            verdict = replace(verdict, status=status, reason=" ".join(reasons))
        comparison = BaselineComparison(
            baseline.model, counterpart.name, baseline.checkpoint_sha256, changes
        )
        artifacts.append(
            replace(artifact, verdicts=[*artifact.verdicts, verdict], baseline=comparison)
        )
    return replace(model, artifacts=artifacts)


def _select_counterpart(
    artifact: NetworkReport, candidates: Sequence[NetworkReport]
) -> NetworkReport:
    """Return the candidate with the same format, else the same precision, else the first."""
    return max(
        candidates,
        key=lambda other: (other.name == artifact.name, other.precision == artifact.precision),
    )


def _iter_changes(artifact: NetworkReport, baseline: NetworkReport) -> Iterator[MetricChange]:
    baseline_values = _get_metric_values(baseline)
    for name, value in _get_metric_values(artifact).items():
        yield MetricChange(name, baseline_values[name], value)


def _get_metric_values(artifact: NetworkReport) -> dict[str, float | None]:
    assert artifact.size_bytes is not None
    findings = (finding for verdict in artifact.verdicts for finding in verdict.findings)
    return {
        "size_mb": artifact.size_bytes / 1e6,
        "pooled_psnr_y": artifact.pooled_psnr_y,
        **{finding.name: finding.estimate.value for finding in findings},
    }


def _check_regression(
    changes: Sequence[MetricChange], kind: str, limits: Limits, is_data_usable: bool
) -> Verdict:
    differences = {
        change.name: change.difference for change in changes if change.difference is not None
    }
    samples = {
        limit_name: differences[metric_name]
        for limit_name, metric_name in (
            ("baseline_psnr_change", "pooled_psnr_y"),
            ("baseline_removal_change", "rain_removed"),
            ("baseline_area_change", "miscalibration_area"),
        )
        if is_data_usable and metric_name in differences
    }
    # The contrast of the worst single object varies too much between equally good models.
    samples["baseline_contrast_change"] = differences[f"{kind}_{MEAN_CONTRAST}"]
    return check_comparison(REGRESSION, samples, limits, "No metric regressed beyond its limit.")
