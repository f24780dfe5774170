"""The result of `check`, and its one-line summary."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from edge_derain.runtime.checks.footage.ground_truth import GROUND_TRUTH_INDICES
from edge_derain.runtime.checks.footage_errors import MIN_CALIBRATION_WINDOW_COUNT, FootageSummary
from edge_derain.runtime.checks.statements import (
    BUILT_IN_SCENES,
    DATA_DEPENDENT_VERDICTS,
    FINE_TUNING_ADVICE,
    HEADINGS,
    REAL_RAIN_UNTESTED,
    REMEDIES,
    STRICT_VERDICTS,
    Evidence,
    build_claims,
)
from edge_derain.runtime.checks.verdicts import FAIL, NOT_JUDGED, PASS, Verdict


@dataclass(frozen=True)
class CheckedModel:
    """One model of a bundle, and how it ran. Nothing runs if the bundle's files are corrupt."""

    name: str
    kind: str
    checkpoint_sha256: str
    artifact: str | None = None
    runtime: str | None = None
    precision: str | None = None
    judged_on: str | None = None
    """A description of the data behind the removal and calibration verdicts."""
    real_rain: bool = False
    """Whether that data is real footage, or pairs made from it."""


@dataclass(frozen=True)
class CheckResult:
    """What `check --json` prints."""

    target: str
    models: list[CheckedModel]
    verdicts: list[Verdict]
    """The files, and then each model's verdicts, from its outputs to its preservation."""
    footage: FootageSummary | None = None
    strict: bool = False
    """Whether a removal, calibration or preservation verdict of "not judged" is a failure."""
    summary: str = ""

    @classmethod
    def from_verdicts(
        cls,
        target: str,
        models: list[CheckedModel],
        verdicts: list[Verdict],
        footage: FootageSummary | None = None,
        strict: bool = False,
    ) -> CheckResult:
        """Build the result and its `summary`."""
        summary = _summarize(models, verdicts, footage, strict)
        return cls(target, models, verdicts, footage, strict, summary)

    @property
    def passed(self) -> bool:
        """Whether `check` exits with status 0."""
        return not _find_failures(self.verdicts, self.strict)


def _find_failures(verdicts: list[Verdict], strict: bool) -> list[Verdict]:
    return [
        verdict
        for verdict in verdicts
        if verdict.status == FAIL
        or (strict and verdict.name in STRICT_VERDICTS and verdict.status != PASS)
    ]


def _summarize(
    models: list[CheckedModel],
    verdicts: list[Verdict],
    footage: FootageSummary | None,
    strict: bool,
) -> str:
    failures = _find_failures(verdicts, strict)
    failed = dict.fromkeys(f"{v.name} of {v.model}" if v.model else v.name for v in failures)
    opening = f"FAIL: {', '.join(failed)}." if failed else "No check failed."
    if not models[0].precision:
        return f"{opening} Nothing was run. Copy the whole bundle again."

    sentences = [opening]
    claims = build_claims(
        entry for model in models for entry in _iter_evidence(model, verdicts, footage)
    )
    for status, heading in HEADINGS.items():
        if texts := [claim.text for claim in claims if claim.status == status]:
            sentences.append(f"{heading}: {' '.join(texts)}")
    if footage:
        sentences += [
            verdict.reason
            for verdict in verdicts
            if verdict.name == "preservation" and verdict.status == NOT_JUDGED
        ]
    if not any(model.real_rain for model in models):
        sentences.append(REAL_RAIN_UNTESTED)
    if footage and (advice := _choose_footage_advice(verdicts, footage)):
        sentences.append(advice)
    return " ".join(sentences)


def _choose_footage_advice(verdicts: list[Verdict], footage: FootageSummary) -> str | None:
    """Recommend `calibrate` only for the failures that it accepts and can correct."""
    failures = {verdict.name: verdict for verdict in verdicts if verdict.status == FAIL}
    if "preservation" in failures:
        return REMEDIES["preservation"]
    if footage.is_rain_missed:
        return f"The model finds no rain in most of the rainy frames. {FINE_TUNING_ADVICE}"
    if "removal" in failures:
        return FINE_TUNING_ADVICE
    if "calibration" not in failures:
        return None
    findings = failures["calibration"].findings
    failed_names = {finding.name for finding in findings if finding.status == FAIL}
    passed_names = {finding.name for finding in findings if finding.status == PASS}
    if failed_names == {"confident_errors"} and "ence" in passed_names:
        return (
            "Sigma is right on average, so calibration cannot remove the confident errors: some "
            "ripples, splashes or streaks stay with a small sigma. If your application does not "
            "need sigma to mark those, pass `--limit confident_errors=:`."
        )
    if "rank_correlation" in failed_names:
        return f"Calibration cannot raise the rank correlation. {FINE_TUNING_ADVICE}"
    if footage.judged_frames < MIN_CALIBRATION_WINDOW_COUNT * len(GROUND_TRUTH_INDICES):
        return (
            "`calibrate --footage` refits the uncertainty, given a longer recording of this rain."
        )
    return "`calibrate --footage` refits the uncertainty to this rain."


def _iter_evidence(
    model: CheckedModel, verdicts: list[Verdict], footage: FootageSummary | None
) -> Iterator[Evidence]:
    statuses = {verdict.name: verdict.status for verdict in verdicts if verdict.model == model.name}
    precision, scenes = str(model.precision).upper(), BUILT_IN_SCENES
    if footage:
        scenes += f" {'and' if statuses['preservation'] == PASS else 'or'} {footage.source}"
    for description, names in (
        ("the probe", ("drift",)),
        (str(model.judged_on), DATA_DEPENDENT_VERDICTS),
        (scenes, ("preservation",)),
    ):
        yield Evidence(model.name, description, precision, {name: statuses[name] for name in names})
