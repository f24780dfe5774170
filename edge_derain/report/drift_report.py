"""The drift report as data. report.json, the page and the exit status all come from it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from edge_derain.report.claims import summarize_verdicts
from edge_derain.report.devices import DeviceFile
from edge_derain.report.model_report import ModelReport
from edge_derain.runtime.checks.statements import HEADINGS
from edge_derain.runtime.checks.verdicts import FAIL, NOT_JUDGED, PASS, get_worst_status
from edge_derain.runtime.version import VERSION

FORMAT_VERSION = 2


@dataclass(frozen=True)
class DriftReport:
    """The return value of `drift`, and the content of report.json."""

    status: str
    """The worst verdict: "pass", "not judged" or "fail"."""
    summary: str
    """The sentences of `failures`, `shown` and `not_shown`, in one text."""
    failures: list[str]
    shown: list[str]
    not_shown: list[str]
    """What the report leaves untested, whatever its status."""
    bundles: list[ModelReport]
    """One entry for each model of each bundle."""
    devices: list[DeviceFile]
    strict: bool
    date: str
    """When it was written, in ISO 8601 and UTC."""
    format_version: int = FORMAT_VERSION
    edge_derain: str = VERSION

    @classmethod
    def from_models(
        cls, models: Sequence[ModelReport], devices: Sequence[DeviceFile] = (), strict: bool = False
    ) -> Self:
        claims = summarize_verdicts(models, devices)
        failures, shown, not_shown = (
            [claim.text for claim in claims if claim.status == status]
            for status in (FAIL, PASS, NOT_JUDGED)
        )
        verdicts = [v for model in models for a in model.artifacts for v in a.verdicts]
        status = FAIL if failures else get_worst_status(verdict.status for verdict in verdicts)
        summary = " ".join([*failures, *shown, *not_shown])
        date = datetime.now(UTC).date().isoformat()
        return cls(status, summary, failures, shown, not_shown, [*models], [*devices], strict, date)

    @property
    def passed(self) -> bool:
        """Whether nothing failed and, if the report is strict, no verdict is "not judged"."""
        return self.status == PASS if self.strict else self.status != FAIL

    def describe_blocking_verdicts(self) -> str:
        """Name the verdicts that keep the report from passing, and their artifacts."""
        phrases = {FAIL: "fails", NOT_JUDGED: "is not judged"} if self.strict else {FAIL: "fails"}
        formats: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for model in self.bundles:
            for artifact in model.artifacts:
                for verdict in artifact.verdicts:
                    if phrase := phrases.get(verdict.status):
                        formats[f"{verdict.name} {phrase} for {model.model}"][artifact.name] = None
        return "; ".join(f"{text} ({', '.join(names)})" for text, names in formats.items())

    def group_by_heading(self) -> dict[str, list[str]]:
        """Return the summary's sentences keyed by their display heading."""
        return {
            HEADINGS[FAIL]: self.failures,
            HEADINGS[PASS]: self.shown,
            HEADINGS[NOT_JUDGED]: self.not_shown,
        }
