"""The evidence behind the sentences at the top of a report."""

from collections.abc import Iterator, Sequence

from edge_derain.report.devices import DeviceFile
from edge_derain.report.model_report import ModelReport
from edge_derain.report.regression import REGRESSION
from edge_derain.runtime.checks.preservation.verdict import PRESERVATION
from edge_derain.runtime.checks.statements import (
    BUILT_IN_SCENES,
    DATA_DEPENDENT_VERDICTS,
    REAL_RAIN_UNTESTED,
    STRICT_VERDICTS,
    Claim,
    Evidence,
    build_claims,
)
from edge_derain.runtime.checks.verdicts import FAIL, NOT_JUDGED, PASS, get_worst_status

_REGRESSION_PHRASES = {
    PASS: "no metric regressed from the baseline beyond its limit",
    NOT_JUDGED: "it is not known whether it regressed from the baseline",
    FAIL: "a metric regressed from the baseline beyond its limit",
}


def summarize_verdicts(models: Sequence[ModelReport], devices: Sequence[DeviceFile]) -> list[Claim]:
    """Summarize the verdicts. Models with identical claims are listed in one sentence."""
    footage_evidence = [*_iter_footage_evidence(models, devices)]
    claims = build_claims([*_iter_workstation_evidence(models), *footage_evidence])
    claims += dict.fromkeys(_iter_regression_claims(models))
    claims += [Claim(FAIL, f"{d.name} reports a failure on a device.") for d in devices if d.failed]
    real_rain_statuses = [
        *(
            status
            for evidence in footage_evidence
            for name, status in evidence.statuses.items()
            if name in DATA_DEPENDENT_VERDICTS
        ),
        *(_get_status(model, "removal") for model in models if model.real_rain),
    ]
    if all(status == NOT_JUDGED for status in real_rain_statuses):
        claims.append(Claim(NOT_JUDGED, REAL_RAIN_UNTESTED))
    return claims


def _iter_workstation_evidence(models: Sequence[ModelReport]) -> Iterator[Evidence]:
    for model in models:
        precisions = dict.fromkeys(artifact.precision.upper() for artifact in model.artifacts)
        for data, names in (
            (model.data, ("drift", *DATA_DEPENDENT_VERDICTS)),
            (BUILT_IN_SCENES, (PRESERVATION,)),
        ):
            statuses = {name: _get_status(model, name) for name in names}
            yield Evidence(model.model, data, "/".join(precisions), statuses)


def _iter_regression_claims(models: Sequence[ModelReport]) -> Iterator[Claim]:
    for model in models:
        if any(verdict.name == REGRESSION for verdict in model.artifacts[0].verdicts):
            status = _get_status(model, REGRESSION)
            yield Claim(status, f"{model.model}: {_REGRESSION_PHRASES[status]}.")


def _get_status(model: ModelReport, verdict_name: str) -> str:
    """Return the worst status of a verdict among the model's artifacts."""
    verdicts = (verdict for artifact in model.artifacts for verdict in artifact.verdicts)
    return get_worst_status(verdict.status for verdict in verdicts if verdict.name == verdict_name)


def _iter_footage_evidence(
    models: Sequence[ModelReport], devices: Sequence[DeviceFile]
) -> Iterator[Evidence]:
    """Yield the devices' verdicts on footage, skipping results for other weights or tables."""
    checkpoints = {model.checkpoint_sha256 for model in models}
    for device in devices:
        if (check := device.check) and check.footage and device.checkpoints <= checkpoints:
            statuses = {v.name: v.status for v in check.verdicts if v.name in STRICT_VERDICTS}
            site = ", with a site calibration" if check.footage.site_calibration else ""
            yield Evidence(
                check.models[0].name, f"the footage of {device.name}{site}", "", statuses
            )
