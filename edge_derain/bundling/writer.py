"""Writing a bundle: one directory with everything that a device needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edge_derain.bundling.data_terms import DataTerms
from edge_derain.bundling.fixed_size import add_fixed_size_files
from edge_derain.bundling.probe_pairs import ProbeClips
from edge_derain.bundling.probe_writer import add_probe
from edge_derain.bundling.profiles import Profile
from edge_derain.bundling.runner import pack_runner
from edge_derain.bundling.setup_files import render_setup_files
from edge_derain.bundling.verification import ReferenceOutput
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.formats.artifacts import (
    add_file,
    build_export_source,
    describe_model,
    write_artifact,
)
from edge_derain.formats.table import get_format
from edge_derain.report.drift_report import DriftReport
from edge_derain.report.model_report import evaluate_model
from edge_derain.report.output import render_report_files
from edge_derain.runtime.checks.frame_sizes import Size
from edge_derain.runtime.checks.limits import Limits, limits_to_bytes
from edge_derain.runtime.inference.bundle import CHECKPOINT, LIMITS, MANIFEST, RUNNER, Bundle, Model


@dataclass(frozen=True)
class BundledModel:
    """A model that is ready to be written, and its evaluation pairs."""

    name: str
    checkpoint: Checkpoint
    probe: ProbeClips


def write_bundle(
    models: Sequence[BundledModel],
    profile: Profile,
    directory: Path,
    limits: Limits,
    with_report: bool,
    strict: bool = False,
    size: Size | None = None,
) -> DriftReport | None:
    """Fill the empty `directory`, verify each artifact, and return the report, if requested.

    `size` must have passed `validate_fixed_size`.
    """
    bundle = Bundle(directory, profile.name, profile.backends, models=[], hashes={})
    comparisons = []
    for bundled in models:
        model = describe_model(bundled.checkpoint, bundled.name)
        bundle.models.append(model)
        _write_artifacts(bundle, model, bundled.checkpoint, profile, size)
        comparisons.append(add_probe(bundle, model, bundled.checkpoint, bundled.probe))
        if size:
            add_fixed_size_files(bundle, model, bundled.checkpoint, profile, size)
    add_file(bundle, LIMITS, limits_to_bytes(limits))
    add_file(bundle, RUNNER, pack_runner())

    report = None
    if with_report:
        evaluated = [
            evaluate_model(
                bundle,
                model,
                comparison,
                limits,
                bundled.probe.description,
                bundled.probe.skip_reason,
                bundled.probe.real_rain,
            )
            for bundled, model, comparison in zip(models, bundle.models, comparisons, strict=True)
        ]
        report = DriftReport.from_models([model.report for model in evaluated], strict=strict)
        for name, content in render_report_files(report, evaluated).items():
            add_file(bundle, name, content)

    terms = [DataTerms.from_checkpoint(bundled.name, bundled.checkpoint) for bundled in models]
    for name, text in render_setup_files(bundle, profile, terms).items():
        add_file(bundle, name, text.encode())
    (directory / MANIFEST).write_bytes(bundle.to_manifest())
    return report


def _write_artifacts(
    bundle: Bundle, model: Model, checkpoint: Checkpoint, profile: Profile, size: Size | None
) -> None:
    """Write the checkpoint and the verified artifacts, and append these to `model.artifacts`."""
    add_file(bundle, model.get_file_path(CHECKPOINT), checkpoint.to_bytes())
    formats = profile.get_formats(checkpoint.architecture)
    precisions = {name: get_format(name).precision for name in formats}
    export_sources = {
        precision: build_export_source(precision, checkpoint)
        for precision in set(precisions.values())
    }
    references = {
        precision: ReferenceOutput.from_source(export_source, checkpoint)
        for precision, export_source in export_sources.items()
    }
    for name, precision in precisions.items():
        artifact = write_artifact(bundle, model, checkpoint, name, export_sources[precision], size)
        verified = references[precision].verify_artifact(bundle, model, artifact)
        model.artifacts.append(replace(artifact, verified=verified))
