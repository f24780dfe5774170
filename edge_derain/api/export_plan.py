"""Validating, quantizing and calibrating the models of an export, once for all its targets."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edge_derain.api.quantize import quantize_and_calibrate
from edge_derain.bundling.fixed_size import validate_fixed_size
from edge_derain.bundling.probe_pairs import (
    build_default_probe,
    build_user_probe,
    select_probe_candidates,
)
from edge_derain.bundling.profiles import Profile
from edge_derain.bundling.writer import BundledModel
from edge_derain.checkpoints.checkpoint import Checkpoint, load_model
from edge_derain.checkpoints.shipped import get_model_name
from edge_derain.data.sources import DataSource, PairedSource, get_rain_type, open_rain_free_sources
from edge_derain.evaluation.recalibration import recalibrate_uncertainty
from edge_derain.formats.table import get_format
from edge_derain.models.architectures import get_architecture
from edge_derain.runtime.checks.dataset.clips import are_consecutive_frames, group_clips
from edge_derain.runtime.checks.dataset.reading import Pair
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import VIDEO
from edge_derain.training.distributed import distributed_context
from edge_derain.training.loop import Budget, TrainingJob
from edge_derain.training.recipes import make_quantization_recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportPlan:
    """The export steps for one model. Creating it validates all inputs, before any slow step."""

    name: str
    checkpoint: Checkpoint
    int8_formats: list[str]
    source: DataSource | None
    probe_candidates: list[Sequence[Pair]]

    @property
    def must_quantize(self) -> bool:
        return bool(self.int8_formats) and self.checkpoint.quantized is None


def plan_export(
    models: Sequence[str],
    profiles: Sequence[Profile],
    data: Path | None,
    clean: Path | None,
    size: tuple[int, int] | None,
) -> list[ExportPlan]:
    """Return a plan for each model, which covers the formats of all `profiles`."""
    checkpoints = _load_models(models)
    for profile in profiles:
        for _, checkpoint in checkpoints:
            validate_fixed_size(size, profile, checkpoint.architecture)
    pairs = PairedSource.open(data) if data else None
    return [
        _plan_model(name, checkpoint, profiles, pairs, clean) for name, checkpoint in checkpoints
    ]


def prepare_model(plan: ExportPlan, budget: Budget) -> BundledModel:
    """Quantize and calibrate the model as `plan` specifies, and build its probe."""
    checkpoint, source = plan.checkpoint, plan.source
    if source and plan.must_quantize:
        log.info("%s is a float checkpoint, so it is quantized first.", plan.name)
        with distributed_context() as process:
            recipe = make_quantization_recipe(checkpoint).with_device_defaults(process.device.type)
            job = TrainingJob([source], recipe, budget, process)
            checkpoint = quantize_and_calibrate(checkpoint, job, formats=plan.int8_formats)
    elif source:
        log.info("Calibrating the uncertainty of %s on %s.", plan.name, source.directory)
        checkpoint = recalibrate_uncertainty(checkpoint, [source], plan.int8_formats)
    if isinstance(source, PairedSource):
        probe = build_user_probe(checkpoint, source, plan.probe_candidates)
    else:
        probe = build_default_probe(checkpoint)
    return BundledModel(plan.name, checkpoint, probe)


def _load_models(models: Sequence[str]) -> list[tuple[str, Checkpoint]]:
    """Load at most one model of each kind, and return the image model first."""
    by_kind: dict[str, tuple[str, Checkpoint]] = {}
    for model in models:
        checkpoint = load_model(model)
        if (kind := get_architecture(checkpoint.architecture).kind) in by_kind:
            raise DerainError(
                f"{by_kind[kind][0]} and {model} are both {kind} models, and a bundle holds only "
                "one of each kind. Export them to separate bundles."
            )
        if get_model_name(model) in (get_model_name(other) for other, _ in by_kind.values()):
            raise DerainError(
                f"Both models would be called {get_model_name(model)} in the bundle, so `model` "
                "could not select one. Rename one of the checkpoints."
            )
        by_kind[kind] = model, checkpoint
    return [by_kind[kind] for kind in sorted(by_kind)]


def _plan_model(
    model: str,
    checkpoint: Checkpoint,
    profiles: Sequence[Profile],
    pairs: PairedSource | None,
    clean: Path | None,
) -> ExportPlan:
    kind = get_architecture(checkpoint.architecture).kind
    formats = dict.fromkeys(
        name for profile in profiles for name in profile.get_formats(checkpoint.architecture)
    )
    if pairs and kind == VIDEO and not are_consecutive_frames(group_clips(pairs.validation)):
        log.warning(
            "The validation pairs in %s are not consecutive frames, so %s is not recalibrated.",
            pairs.directory,
            model,
        )
        pairs = None
    candidates = select_probe_candidates(pairs, kind) if pairs else []
    for clip in candidates:
        for pair in clip:
            pair.read()  # fail on a corrupt image before quantization starts
    # Of a directory with both photographs and videos, the photographs are used.
    synthetic_source = (
        open_rain_free_sources(clean, get_rain_type(checkpoint.provenance))[0] if clean else None
    )
    int8_formats = [name for name in formats if get_format(name).precision == "int8"]
    plan = ExportPlan(
        get_model_name(model), checkpoint, int8_formats, pairs or synthetic_source, candidates
    )
    if plan.must_quantize and plan.source is None:
        raise DerainError(
            f"{model} is a float checkpoint, and INT8 quantization needs training images. "
            f"Run `edge-derain quantize {shlex.quote(model)} --data DIR --out FILE` and use that "
            "file, or pass `export` a directory of pairs as `data` or of photographs as `clean`."
        )
    return plan
