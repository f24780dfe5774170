"""Comparison of the preservation metrics with the limits for the model's kind."""

from __future__ import annotations

from dataclasses import replace

from edge_derain.runtime.checks.limits import Limit, Limits
from edge_derain.runtime.checks.preservation.footage import FootagePreservation
from edge_derain.runtime.checks.preservation.metrics import METRIC_NAMES, Preservation, WorstCase
from edge_derain.runtime.checks.preservation.objects import (
    CONTRAST_METRICS,
    FIGURE,
    MIN_FIGURE_HEIGHTS,
)
from edge_derain.runtime.checks.statements import BUILT_IN_SCENES
from edge_derain.runtime.checks.verdicts import (
    FAIL,
    NOT_JUDGED,
    PASS,
    Verdict,
    check_comparison,
    get_worst_status,
)
from edge_derain.runtime.inference.bundle import VIDEO

PRESERVATION = "preservation"
# An object that retains less of its contrast is erased, whatever the limits allow.
_ERASURE_THRESHOLD = 0.5


def check_preservation(preservation: Preservation, limits: Limits) -> Verdict:
    """Check that no object is erased and that rain-free scenes are not damaged.

    If `limits` allow an erased object, or lack a metric, the verdict is at best "not judged".
    """
    kind, metrics = preservation.kind, preservation.metrics
    values = {f"{kind}_{name}": metrics[name] for name in METRIC_NAMES}
    missing_limits = {name: Limit() for name in values if name not in limits}
    erased = {
        f"{kind}_{name}": metrics[name]
        for name in CONTRAST_METRICS
        if metrics[name] < _ERASURE_THRESHOLD
    }
    pass_reason = (
        f"Figures of {MIN_FIGURE_HEIGHTS[kind]} pixels and taller, vehicles, lamps and lane "
        f"markings are preserved in {BUILT_IN_SCENES}."
    )
    compared = check_comparison(PRESERVATION, values, {**limits, **missing_limits}, pass_reason)
    findings = [
        replace(finding, status=NOT_JUDGED)
        if finding.status == PASS and finding.name in {*missing_limits, *erased}
        else finding
        for finding in compared.findings
    ]
    status = get_worst_status(finding.status for finding in findings)
    worst_case = f"The worst case is {get_worst_case(preservation, compared).description}."
    sentences = [] if status == NOT_JUDGED else [compared.reason]
    if status == FAIL:
        sentences.append(worst_case)
    elif erased:
        sentences.append(
            f"An object retains only {min(erased.values()):.2f} of its contrast, but no limit "
            f"rejects that. {worst_case}"
        )
    if missing_limits:
        sentences.append("The bundle predates this verdict's limits. Export it again.")
    return Verdict(PRESERVATION, status, " ".join(sentences), findings)


def check_footage_preservation(
    built_in: Preservation, footage: FootagePreservation, limits: Limits
) -> Verdict:
    """Check the built-in scenes together with the figures that were composited into footage.

    A figure that is erased only behind the densest rain prevents a pass. It does not fail, because
    only the user knows whether people can be at that position.
    """
    verdict = check_preservation(built_in.merge_with(footage.grid_preservation), limits)
    if not footage.grid_preservation.metrics:
        skip_reason = "The footage is too short or its frames too small to composite figures."
        return _withhold_pass(verdict, skip_reason)
    grid_result = (
        f"The worst of {footage.figure_count} figures composited into the footage retains "
        f"{footage.grid_preservation.metrics[FIGURE]:.2f} of its contrast."
    )
    verdict = replace(verdict, reason=f"{verdict.reason} {grid_result}")
    densest_rain = footage.densest_rain_preservation
    if FIGURE not in densest_rain.metrics:
        return verdict
    contrast, limit = densest_rain.metrics[FIGURE], limits.get(f"{VIDEO}_{FIGURE}", Limit())
    if contrast >= max(_ERASURE_THRESHOLD, limit.min or 0):
        reason = f"{verdict.reason} Behind the densest rain, the worst retains {contrast:.2f}."
        return replace(verdict, reason=reason)
    return _withhold_pass(
        verdict,
        f"But behind the densest rain, {densest_rain.worst_cases[FIGURE].description}, retains "
        f"only {contrast:.2f}. If small people can be at that position, change the view.",
    )


def _withhold_pass(verdict: Verdict, reason: str) -> Verdict:
    status = get_worst_status([verdict.status, NOT_JUDGED])
    return replace(verdict, status=status, reason=f"{verdict.reason} {reason}")


def get_worst_case(preservation: Preservation, verdict: Verdict) -> WorstCase:
    """Return the object with the lowest contrast, unless only the damage limits failed."""
    failed = [
        name for name, finding in zip(METRIC_NAMES, verdict.findings) if finding.status == FAIL
    ]
    names = [name for name in failed if name in CONTRAST_METRICS] or failed[:1] or CONTRAST_METRICS
    return preservation.worst_cases[min(names, key=preservation.metrics.__getitem__)]
