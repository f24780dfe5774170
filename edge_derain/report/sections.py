"""Dividing the page into sections, so that artifacts that agree are shown once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edge_derain.report import figures
from edge_derain.report.model_report import EvaluatedModel, ModelReport, NetworkReport
from edge_derain.runtime.checks.preservation.verdict import PRESERVATION
from edge_derain.runtime.checks.verdicts import FAIL

PSNR_TOLERANCE = 0.1  # dB
COVERAGE_TOLERANCE = 0.01


class Member(NamedTuple):
    target: str
    artifact: NetworkReport


@dataclass(frozen=True)
class Section:
    model: ModelReport
    members: list[Member]
    """The tables and figures are those of the first."""
    before_and_after: dict[str, str]
    worst_case: figures.ImageRow
    plots: dict[str, str]
    worst_images: list[figures.ImageRow]

    @property
    def artifact(self) -> NetworkReport:
        return self.members[0].artifact

    @property
    def title(self) -> str:
        targets = ", ".join(dict.fromkeys(member.target for member in self.members))
        formats = ", ".join(dict.fromkeys(member.artifact.name for member in self.members))
        return f"{self.model.model} for {targets}: {formats}"

    def matches_artifact(self, model: ModelReport, artifact: NetworkReport) -> bool:
        """Return whether `artifact` has this section's model and data, and equivalent results."""
        return (
            _get_evaluation_key(model) == _get_evaluation_key(self.model)
            and _list_statuses(artifact) == _list_statuses(self.artifact)
            and abs(artifact.pooled_psnr_y - self.artifact.pooled_psnr_y) <= PSNR_TOLERANCE
            and abs(_get_coverage(artifact) - _get_coverage(self.artifact)) <= COVERAGE_TOLERANCE
        )


def build_sections(evaluated_models: Sequence[EvaluatedModel]) -> list[Section]:
    """Group the artifacts, and draw the figures of each group."""
    sections: list[Section] = []
    for evaluated in evaluated_models:
        model = evaluated.report
        for artifact in model.artifacts:
            section = next((s for s in sections if s.matches_artifact(model, artifact)), None)
            if section is None:
                sections.append(section := _build_empty_section(evaluated, artifact))
            section.members.append(Member(model.target, artifact))
    return sections


def select_featured_sections(sections: Sequence[Section]) -> list[Section]:
    """Return one section for each model: the first that fails preservation, or else the first."""
    by_model = defaultdict(list)
    for section in sections:
        by_model[section.model.model, section.model.checkpoint_sha256].append(section)
    return [max(group, key=_fails_preservation) for group in by_model.values()]


def _build_empty_section(evaluated: EvaluatedModel, artifact: NetworkReport) -> Section:
    accumulator = evaluated.comparison.artifacts[artifact.name]
    assert accumulator.rainiest is not None
    return Section(
        evaluated.report,
        [],
        figures.render_before_and_after(accumulator.rainiest),
        figures.render_worst_case(evaluated.worst_cases[artifact.name]),
        figures.draw_plots(artifact, evaluated.report.in_float, accumulator),
        [*map(figures.render_example_row, accumulator.worst)],
    )


def _fails_preservation(section: Section) -> bool:
    return any(v.name == PRESERVATION and v.status == FAIL for v in section.artifact.verdicts)


def _get_evaluation_key(model: ModelReport) -> tuple[object, ...]:
    return model.model, model.checkpoint_sha256, model.data, model.input_pooled_psnr_y


def _list_statuses(artifact: NetworkReport) -> list[object]:
    return [
        (verdict.status, [(f.name, f.limit, f.status) for f in verdict.findings])
        for verdict in artifact.verdicts
    ]


def _get_coverage(artifact: NetworkReport) -> float:
    return artifact.after.measures["all"]["coverage_90"].value or 0.0
