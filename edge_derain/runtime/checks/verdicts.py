"""Comparison of metrics with their limits, shared by `check` and the drift report."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Iterable, Mapping, NamedTuple

import numpy as np

from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.limits import Limit, Limits
from edge_derain.runtime.checks.metrics import CalibrationMetrics, compute_removal_metrics
from edge_derain.runtime.inference.bundle import IMAGE, VIDEO

if TYPE_CHECKING:  # JetPack 5's NumPy has no numpy.typing
    from numpy.typing import ArrayLike

PASS, FAIL, NOT_JUDGED = "pass", "fail", "not judged"


class MetricFormat(NamedTuple):
    label: str
    format_spec: str


# The limits and findings of these have the model's kind as a prefix.
_PRESERVATION_FORMATS = {
    "figure_contrast": MetricFormat("contrast of the worst figure", ".2f"),
    "vehicle_contrast": MetricFormat("contrast of the worst vehicle", ".2f"),
    "lamp_contrast": MetricFormat("contrast of the worst lamp", ".2f"),
    "marking_contrast": MetricFormat("contrast of the worst lane marking", ".2f"),
    "mean_contrast": MetricFormat("mean contrast of the worst group", ".2f"),
    "dry_psnr": MetricFormat("PSNR of a rain-free scene in dB", ".1f"),
    "damaged_pixels": MetricFormat("count of damaged pixels per million", ".0f"),
}
METRIC_FORMATS = {
    "reference_image": MetricFormat("RMS difference of the image", ".2f"),
    "reference_codes": MetricFormat("RMS difference of the codes", ".2f"),
    "reference_coverage_shift": MetricFormat("90% coverage, device minus export", "+.1%"),
    "reference_sigma_ratio": MetricFormat("mean sigma, device over export", ".2f"),
    "reference_width_ratio": MetricFormat("90% interval, device over export", ".2f"),
    "psnr_loss": MetricFormat("pooled PSNR lost in dB", ".2f"),
    "coverage_shift": MetricFormat("90% coverage, artifact minus float", "+.1%"),
    "area_increase": MetricFormat("miscalibration area, minus float", "+.3f"),
    "sigma_ratio": MetricFormat("mean sigma, artifact over float", ".2f"),
    "ause_ratio": MetricFormat("AUSE, artifact over float", ".2f"),
    "psnr_gain": MetricFormat("PSNR gained in dB", ".2f"),
    "rain_removed": MetricFormat("fraction of the rain removed", ".0%"),
    "miscalibration_area": MetricFormat("miscalibration area", ".3f"),
    "coverage_90": MetricFormat("90% coverage", ".1%"),
    "rain_coverage_90": MetricFormat("90% coverage on rain pixels", ".1%"),
    "ence": MetricFormat("ENCE", ".3f"),
    "rank_correlation": MetricFormat("rank correlation of sigma and error", ".2f"),
    "confident_errors": MetricFormat("fraction of confident errors", ".1%"),
    **{
        f"{kind}_{name}": metric_format
        for kind in (IMAGE, VIDEO)
        for name, metric_format in _PRESERVATION_FORMATS.items()
    },
    "standalone_window": MetricFormat("RMS difference of the worst window", ".1f"),
    "standalone_sigma_ratio": MetricFormat("mean sigma, standalone over runner", ".2f"),
    "standalone_sigma_error": MetricFormat("mean difference of sigma, over its mean", ".0%"),
    "baseline_psnr_change": MetricFormat("PSNR in dB, new minus baseline", "+.2f"),
    "baseline_removal_change": MetricFormat("rain removed, new minus baseline", "+.1%"),
    "baseline_area_change": MetricFormat("miscalibration area, new minus baseline", "+.3f"),
    "baseline_contrast_change": MetricFormat("contrast retained, new minus baseline", "+.2f"),
}
REMOVAL_METRICS = "psnr_gain", "rain_removed"
CALIBRATION_METRICS = (
    "miscalibration_area",
    "coverage_90",
    "rain_coverage_90",
    "ence",
    "rank_correlation",
    "confident_errors",
)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval. None means that it is undefined."""

    value: float | None
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_samples(cls, samples: ArrayLike) -> Estimate:
        """Estimate from one value, or from a value followed by its resamples."""
        samples = np.atleast_1d(samples).astype(float)
        if not np.isfinite(samples[0]):
            return cls(None)
        resampled = samples[1:][np.isfinite(samples[1:])]
        if not resampled.size or np.ptp(resampled) < 1e-9:
            return cls(float(samples[0]))
        return cls(float(samples[0]), *np.percentile(resampled, [2.5, 97.5]).tolist())

    def format_with_interval(self, format_spec: str) -> str:
        if self.value is None:
            return "n/a"
        interval = (
            "" if self.low is None else f" ({self.low:{format_spec}} to {self.high:{format_spec}})"
        )
        return f"{self.value:{format_spec}}{interval}"


@dataclass(frozen=True)
class Finding:
    name: str
    estimate: Estimate
    limit: Limit
    status: str

    def format_columns(self) -> tuple[str, str, str]:
        """Return the metric's label, value and limit as strings."""
        label, format_spec = METRIC_FORMATS[self.name]
        return (
            label,
            self.estimate.format_with_interval(format_spec),
            self.limit.format_range(format_spec),
        )


@dataclass(frozen=True)
class Verdict:
    name: str
    status: str
    reason: str
    findings: list[Finding] = field(default_factory=list)
    model: str | None = None
    """The name of the evaluated model, or None if the verdict is not specific to a model."""


def get_worst_status(statuses: Iterable[str]) -> str:
    """Return the most severe status: FAIL, then NOT_JUDGED, then PASS."""
    return max(statuses, key=[PASS, NOT_JUDGED, FAIL].index, default=NOT_JUDGED)


def compute_metric_ratio(
    first: Mapping[str, ArrayLike], second: Mapping[str, ArrayLike], name: str
) -> np.ndarray:
    """Return `first[name] / second[name]`, where 0 / 0 is 1."""
    return np.add(first[name], 1e-9) / np.add(second[name], 1e-9)


def check_comparison(
    name: str, samples: Mapping[str, ArrayLike], limits: Limits, pass_reason: str
) -> Verdict:
    """Check the differences between two runs on the same images, using point estimates only."""
    findings = []
    for metric_name, values in samples.items():
        estimate, limit = Estimate.from_samples(values), limits[metric_name]
        is_within_limit = estimate.value is not None and limit.overlaps(
            estimate.value, estimate.value
        )
        findings.append(Finding(metric_name, estimate, limit, PASS if is_within_limit else FAIL))
    status = get_worst_status(finding.status for finding in findings)
    return Verdict(name, status, _describe_findings(findings, FAIL) or pass_reason, findings)


def check_drift(
    artifact_metrics: Mapping[str, ArrayLike],
    float_metrics: Mapping[str, ArrayLike],
    limits: Limits,
) -> Verdict:
    """Compare an artifact's metrics with those of its float model on the same images."""

    def compute_difference(name: str) -> np.ndarray:
        return np.subtract(artifact_metrics[name], float_metrics[name])

    samples = {
        "psnr_loss": 20 * np.log10(compute_metric_ratio(artifact_metrics, float_metrics, "rmse")),
        "coverage_shift": compute_difference("coverage_90"),
        "area_increase": compute_difference("miscalibration_area"),
        "sigma_ratio": compute_metric_ratio(artifact_metrics, float_metrics, "mean_sigma"),
        "ause_ratio": compute_metric_ratio(artifact_metrics, float_metrics, "ause"),
    }
    return check_comparison("drift", samples, limits, "It stays close to the float model.")


def check_removal(
    histogram: ErrorHistogram, limits: Limits, dataset_description: str, skip_reason: str | None
) -> Verdict:
    """Check that the model removes rain. The arguments are as for `check_calibration`."""
    samples = compute_removal_metrics(histogram)
    if not skip_reason and np.isnan(samples["rain_removed"][0]):
        skip_reason = f"There is no visible rain in {dataset_description}."
    findings = _build_sampled_findings(
        samples, REMOVAL_METRICS, limits, is_evaluated=not skip_reason
    )
    verdict = _build_sampled_verdict(
        "removal",
        findings,
        f"Rain is removed on {dataset_description}.",
        dataset_description,
        skip_reason,
    )
    psnr_summary = "The PSNR is {:.1f} dB for the input and {:.1f} dB for the result.".format(
        samples["input_psnr"][0], samples["result_psnr"][0]
    )
    return replace(verdict, reason=f"{verdict.reason} {psnr_summary}")


def check_calibration(
    overall: CalibrationMetrics,
    rain: CalibrationMetrics,
    image_count: int,
    limits: Limits,
    dataset_description: str,
    skip_reason: str | None,
) -> Verdict:
    """Check that the predicted uncertainty matches the errors.

    `dataset_description` names the images in messages. `skip_reason`, if given, states why they
    cannot evaluate this model.
    """
    if not skip_reason and not limits["pictures"].overlaps(image_count, image_count):
        skip_reason = (
            f"Too little data: {image_count} of the {limits['pictures'].min or 0:g} images needed. "
            "Pass more pairs as `data`."
        )
    samples = {**overall.samples, "rain_coverage_90": rain.samples["coverage_90"]}
    # Bundles from release 0.6.0 and earlier have no limit on `confident_errors`.
    names = [name for name in CALIBRATION_METRICS if name in limits]
    findings = _build_sampled_findings(samples, names, limits, is_evaluated=not skip_reason)
    pass_reason = f"The uncertainty is within its limits on {dataset_description}."
    return _build_sampled_verdict(
        "calibration", findings, pass_reason, dataset_description, skip_reason
    )


def _build_sampled_findings(
    samples: Mapping[str, ArrayLike], names: Iterable[str], limits: Limits, is_evaluated: bool
) -> list[Finding]:
    findings = []
    for name in names:
        estimate = Estimate.from_samples(samples[name])
        status = _classify_estimate(estimate, limits[name]) if is_evaluated else NOT_JUDGED
        findings.append(Finding(name, estimate, limits[name], status))
    return findings


def _build_sampled_verdict(
    name: str,
    findings: list[Finding],
    pass_reason: str,
    dataset_description: str,
    skip_reason: str | None,
) -> Verdict:
    status = get_worst_status(finding.status for finding in findings)
    reason = {
        PASS: pass_reason,
        FAIL: f"{_describe_findings(findings, FAIL)} That is on {dataset_description}.",
        NOT_JUDGED: skip_reason
        or f"Too little data to tell on {dataset_description}. "
        f"{_describe_findings(findings, NOT_JUDGED)} Evaluate it on more pairs or longer footage.",
    }
    return Verdict(name, status, reason[status], findings)


def _classify_estimate(estimate: Estimate, limit: Limit) -> str:
    """Fail only if the whole confidence interval is outside `limit`: images are a sample."""
    if estimate.value is None:
        return NOT_JUDGED
    if limit.overlaps(estimate.value, estimate.value):
        return PASS
    bounds = [bound for bound in (estimate.low, estimate.high) if bound is not None] or [
        estimate.value
    ]
    return NOT_JUDGED if limit.overlaps(min(bounds), max(bounds)) else FAIL


def _describe_findings(findings: list[Finding], status: str) -> str:
    descriptions = [
        "{} is {}, and should be {}".format(*finding.format_columns())
        for finding in findings
        if finding.status == status
    ]
    return f"The {'; the '.join(descriptions)}." if descriptions else ""
