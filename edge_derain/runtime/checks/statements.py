"""The sentences that say what verdicts have shown and not shown, for `check` and the report."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable, Iterator, NamedTuple

from edge_derain.runtime.checks.verdicts import FAIL, NOT_JUDGED, PASS

DATA_DEPENDENT_VERDICTS = "removal", "calibration"
"""The verdicts that are valid only for the type of rain that they were evaluated on."""
STRICT_VERDICTS = *DATA_DEPENDENT_VERDICTS, "preservation"
"""The verdicts for which `strict` counts "not judged" as a failure."""
BUILT_IN_SCENES = "the built-in scenes"
REAL_RAIN_UNTESTED = (
    "Real rain on your camera is untested: run `python3 run.pyz check --footage VIDEO|CAMERA`."
)
FINE_TUNING_ADVICE = (
    "Fine-tune the model on this footage with `edge-derain pairs` and `edge-derain train`."
)
REMEDIES = {
    "drift": "Quantize the model for longer.",
    "removal": "Fine-tune the model on your rain with `edge-derain pairs` and `edge-derain train`.",
    "calibration": "This concerns sigma, not the image. `export --data` refits it on pairs, and "
    "`check --footage` says whether `calibrate` can correct it.",
    "preservation": "Do not deploy the model until it has been trained or quantized again.",
    "regression": "Keep the baseline, or train or quantize the new model for longer.",
}
"""What to do after a failed verdict, by its name."""
HEADINGS = {FAIL: "Failed", PASS: "Shown", NOT_JUDGED: "Not shown"}

_PASS_AND_FAIL_PHRASES = {
    "drift": ("{precision} matches the float model", "an artifact does not match the float model"),
    "removal": ("rain is removed", "too little rain is removed"),
    "calibration": ("the uncertainty is calibrated", "the uncertainty is not calibrated"),
    "preservation": ("the scene is preserved", "part of the scene is erased or damaged"),
}
PHRASES = {
    name: {PASS: passed, NOT_JUDGED: f"it is not known whether {passed}", FAIL: failed}
    for name, (passed, failed) in _PASS_AND_FAIL_PHRASES.items()
}
"""By verdict name, then by status."""


class Claim(NamedTuple):
    status: str
    text: str


class Evidence(NamedTuple):
    """One model's verdicts on one data set."""

    model: str
    data: str
    precision: str
    statuses: dict[str, str]
    """Keyed by verdict name."""


def build_claims(evidence: Iterable[Evidence]) -> list[Claim]:
    """Return a sentence for each status and data set. Models with equal claims share a sentence."""
    models_by_claim: defaultdict[Claim, list[str]] = defaultdict(list)
    for entry in evidence:
        for claim in _iter_claims(entry):
            models_by_claim[claim].append(entry.model)
    return [
        Claim(claim.status, f"{_join_with_and(dict.fromkeys(names))}: {claim.text}")
        for claim, names in models_by_claim.items()
    ]


def _iter_claims(evidence: Evidence) -> Iterator[Claim]:
    for status in HEADINGS:
        names = [name for name in evidence.statuses if evidence.statuses[name] == status]
        if parts := [PHRASES[name][status].format(precision=evidence.precision) for name in names]:
            yield Claim(status, f"{_join_with_and(parts)}, on {evidence.data}.")


def _join_with_and(parts: Iterable[str]) -> str:
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last
