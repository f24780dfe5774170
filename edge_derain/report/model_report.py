"""Evaluating one model's artifacts against its float network and the ground truth."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, Self, get_args

from edge_derain.evaluation.comparison import Comparison, EvaluationAccumulator
from edge_derain.evaluation.preservation import check_artifact_preservation
from edge_derain.evaluation.sensitivity import LayerSensitivity, rank_layers_by_error
from edge_derain.report.changes import BaselineComparison
from edge_derain.runtime.checks.error_histogram import PixelClass
from edge_derain.runtime.checks.limits import Limits
from edge_derain.runtime.checks.metrics import (
    CalibrationMetrics,
    compute_calibration_metrics,
    compute_removal_metrics,
    fit_constant_tables,
)
from edge_derain.runtime.checks.preservation.metrics import WorstCase
from edge_derain.runtime.checks.verdicts import (
    FAIL,
    Estimate,
    Verdict,
    check_calibration,
    check_drift,
    check_removal,
)
from edge_derain.runtime.inference.bundle import CHECKPOINT, Bundle, Model
from edge_derain.runtime.inference.tables import Tables
from edge_derain.uncertainty.tabulation import INT8, build_nominal_tables


@dataclass(frozen=True)
class Calibration:
    """How well one set of tables describes one network's errors."""

    measures: dict[str, dict[str, Estimate]]
    """By pixel class, then by name."""
    reliability: list[float]
    sparsification: list[float]
    oracle: list[float]

    @classmethod
    def from_metrics(cls, measured: dict[str, CalibrationMetrics]) -> Self:
        estimates = {
            pixel_class: {
                name: Estimate.from_samples(samples) for name, samples in metrics.samples.items()
            }
            for pixel_class, metrics in measured.items()
        }
        overall = measured["all"]
        curves = overall.reliability, overall.sparsification, overall.oracle
        return cls(estimates, *(curve[0].round(4).tolist() for curve in curves))


@dataclass(frozen=True)
class NetworkReport:
    """The results of the float network or of one artifact."""

    name: str
    precision: str
    runtime: str
    psnr_y: float
    """The mean over images, as papers report it."""
    pooled_psnr_y: float
    """From all pixels together, so that a dry image, which scores very high, cannot dominate."""
    before: Calibration
    """With the uncertainty codes read as in training, without the fitted tables."""
    after: Calibration
    constant: Calibration
    """With one interval for every pixel: the baseline that a useful map must beat."""
    verdicts: list[Verdict]
    """Drift, removal, calibration, preservation and any regression. The float network has none."""
    size_bytes: int | None = None
    """The total size of an artifact's files."""
    baseline: BaselineComparison | None = None


@dataclass(frozen=True)
class ModelReport:
    """The results of one model in one bundle."""

    model: str
    kind: str
    target: str
    checkpoint_sha256: str
    data: str
    """A description of the evaluation pairs."""
    pictures: int
    input_pooled_psnr_y: float
    in_float: NetworkReport
    artifacts: list[NetworkReport]
    lossiest_layers: list[LayerSensitivity]
    """Empty unless an INT8 artifact fails."""
    real_rain: bool = False
    """Whether the evaluation pairs come from real footage."""


class EvaluatedModel(NamedTuple):
    report: ModelReport
    comparison: Comparison
    """Has the pixels that the report's figures show."""
    worst_cases: dict[str, WorstCase]
    """Each artifact's worst case of preservation, by format."""


def evaluate_model(
    bundle: Bundle,
    model: Model,
    comparison: Comparison,
    limits: Limits,
    data: str,
    skip_reason: str | None,
    real_rain: bool = False,
) -> EvaluatedModel:
    """Evaluate each artifact of `model` on the pairs of `comparison` and on the built-in scenes.

    `data` describes the pairs. `skip_reason`, if set, says why they can evaluate only the drift.
    `real_rain` says whether they come from real footage.
    """
    in_float, nominal = comparison.in_float, build_nominal_tables()
    image_count = in_float.counts.image_count

    def build_network_report(
        name: str,
        precision: str,
        accumulator: EvaluationAccumulator,
        after: dict[str, CalibrationMetrics],
        verdicts: list[Verdict],
    ) -> NetworkReport:
        stages = (
            _compute_metrics(accumulator, nominal),
            after,
            _compute_metrics(accumulator, fit_constant_tables(accumulator.counts)),
        )
        before, fitted, constant = map(Calibration.from_metrics, stages)
        scores = fmean(accumulator.scores), _compute_pooled_psnr(accumulator, "result_psnr")
        return NetworkReport(
            name, precision, accumulator.runtime, *scores, before, fitted, constant, verdicts
        )

    baseline = _compute_metrics(in_float, in_float.tables)
    preservation = check_artifact_preservation(bundle, model, comparison.checkpoint, limits)
    artifacts, failed_pairs = [], []
    for artifact in model.artifacts:
        accumulator = comparison.artifacts[artifact.format]
        after = _compute_metrics(accumulator, accumulator.tables)
        verdicts = [
            check_drift(after["all"].samples, baseline["all"].samples, limits),
            check_removal(accumulator.counts, limits, data, skip_reason),
            check_calibration(after["all"], after["rain"], image_count, limits, data, skip_reason),
            preservation[artifact.format].verdict,
        ]
        network_report = build_network_report(
            artifact.format, artifact.precision, accumulator, after, verdicts
        )
        size_bytes = sum((bundle.directory / file).stat().st_size for file in artifact.files)
        artifacts.append(replace(network_report, size_bytes=size_bytes))
        if artifact.precision == INT8 and any(verdict.status == FAIL for verdict in verdicts):
            failed_pairs = [example.pair for example in accumulator.worst]
    report = ModelReport(
        model.name,
        model.kind,
        bundle.target,
        bundle.hashes[model.get_file_path(CHECKPOINT)],
        data,
        image_count,
        _compute_pooled_psnr(in_float, "input_psnr"),
        build_network_report("float", "fp32", in_float, baseline, []),
        artifacts,
        rank_layers_by_error(comparison.checkpoint, failed_pairs) if failed_pairs else [],
        real_rain,
    )
    worst_cases = {name: result.worst_case for name, result in preservation.items()}
    return EvaluatedModel(report, comparison, worst_cases)


def _compute_metrics(
    accumulator: EvaluationAccumulator, tables: Tables
) -> dict[str, CalibrationMetrics]:
    return {
        pixel_class: compute_calibration_metrics(accumulator.counts, tables, pixel_class)
        for pixel_class in get_args(PixelClass)
    }


def _compute_pooled_psnr(accumulator: EvaluationAccumulator, name: str) -> float:
    return float(compute_removal_metrics(accumulator.counts)[name][0])
