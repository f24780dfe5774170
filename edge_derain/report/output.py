"""The report's two files: JSON for programs, and one self-contained page for people."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import jinja2
import pydantic

from edge_derain.report.drift_report import DriftReport
from edge_derain.report.glossary import CALIBRATION_ROWS, EXPLANATIONS, VERDICT_QUESTIONS
from edge_derain.report.model_report import EvaluatedModel
from edge_derain.runtime.checks.statements import REMEDIES
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import require_writable
from edge_derain.runtime.inference.bundle import MANIFEST, RUNNER

HTML_FILE, JSON_FILE = "report.html", "report.json"


def render_report_files(
    report: DriftReport, evaluated_models: Sequence[EvaluatedModel]
) -> dict[str, bytes]:
    """Return the content of each file, by name."""
    # Imported here, since Matplotlib takes seconds the first time and not every bundle needs it.
    from edge_derain.report import figures
    from edge_derain.report.sections import build_sections, select_featured_sections

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    sections = build_sections(evaluated_models)
    page = templates.get_template("report.html.jinja").render(
        report=report,
        sections=sections,
        featured_sections=select_featured_sections(sections),
        verdict_questions=VERDICT_QUESTIONS,
        remedies=REMEDIES,
        rows=CALIBRATION_ROWS,
        explanations=EXPLANATIONS,
        colour_scale=figures.render_colour_scale(),
        colour_scale_max=figures.COLOUR_SCALE_MAX,
    )
    data = json.dumps(asdict(report), indent=1, allow_nan=False)
    # The JSON file is first, because it identifies a report directory. File names in the page may
    # contain surrogates, which UTF-8 cannot encode.
    return {JSON_FILE: data.encode(), HTML_FILE: page.encode(errors="replace")}


def read_report(directory: Path) -> DriftReport:
    """Read back the report that this release wrote into `directory`."""
    stored = json.loads(
        (directory / JSON_FILE).read_bytes()
    )  # pydantic's parser rejects surrogates
    return pydantic.TypeAdapter(DriftReport).validate_python(stored)


def prepare_report_directory(output_directory: Path) -> None:
    """Create `output_directory`. Raise `DerainError` if a report would overwrite other files."""
    require_outside_bundles(output_directory)
    if any(
        (output_directory / name).exists() for name in (HTML_FILE, JSON_FILE)
    ) and not _contains_report(output_directory):
        raise DerainError(
            f"{output_directory} has a {HTML_FILE} or {JSON_FILE} that drift did not write. "
            "Choose another `out`."
        )
    require_writable(output_directory)


def require_outside_bundles(output_directory: Path) -> None:
    """Raise `DerainError` if `output_directory` is a bundle or is inside one."""
    ancestors = output_directory.resolve(), *output_directory.resolve().parents
    if any(
        (directory / MANIFEST).exists() and (directory / RUNNER).exists() for directory in ancestors
    ):
        raise DerainError(
            f"{output_directory} is in a bundle, which must not be modified. Choose another `out`."
        )


def _contains_report(directory: Path) -> bool:
    try:
        return {"edge_derain", "bundles"} <= json.loads((directory / JSON_FILE).read_bytes()).keys()
    except OSError, ValueError, AttributeError:
        return False
