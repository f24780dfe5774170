"""`edge_derain.drift`."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from edge_derain.bundling.limit_files import apply_limit_file, load_default_limits
from edge_derain.evaluation.comparison import (
    compare_networks,
    load_bundled_checkpoint,
)
from edge_derain.evaluation.directory_clips import ClipsWithProgress
from edge_derain.formats.artifacts import open_workstation_derainer
from edge_derain.report.devices import read_device_file
from edge_derain.report.drift_report import DriftReport
from edge_derain.report.model_report import EvaluatedModel, evaluate_model
from edge_derain.report.output import prepare_report_directory, render_report_files
from edge_derain.report.regression import REGRESSION_LIMITS, compare_with_baseline
from edge_derain.runtime.checks.dataset.clips import are_from_footage, select_evaluation_clips
from edge_derain.runtime.checks.dataset.discovery import find_evaluation_pairs
from edge_derain.runtime.checks.dataset.reading import Pair
from edge_derain.runtime.checks.limits import Limits, read_bundle_limits
from edge_derain.runtime.checks.probe import HeldOutClips, Probe
from edge_derain.runtime.checks.scoring import Clips
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import write_atomically
from edge_derain.runtime.inference.bundle import Bundle, Model
from edge_derain.runtime.validation import (
    AnyPath,
    to_list,
    to_optional_path,
    to_paths,
    translate_os_errors,
)

log = logging.getLogger(__name__)


@translate_os_errors()
def drift(
    bundles: AnyPath | Iterable[AnyPath],
    *,
    out: AnyPath | None = None,
    data: AnyPath | None = None,
    baseline: AnyPath | None = None,
    device: AnyPath | Iterable[AnyPath] = (),
    strict: bool = False,
    limits: AnyPath | None = None,
    limit: str | Iterable[str] = (),
) -> DriftReport:
    """Compare every model in some bundles with its float original, and return a report.

    Drift is what quantization changed in the image and in the uncertainty. A failed report does
    not raise: read its `passed`.

    Args:
        bundles: One or more directories that `export` wrote.
        out: The directory for report.html and report.json. By default no file is written.
        data: A directory of rainy/clean pairs. The default is each model's probe, which is stored
            in its bundle. A bundle's second model, for video, takes only consecutive frames.
        baseline: An earlier bundle. It is evaluated on the same pairs, and each artifact gets a
            regression verdict.
        device: Files with the output of `check --json` or `bench --json` from devices.
        strict: Also fail if any verdict is "not judged".
        limits: A TOML file that overrides the bundles' limits.
        limit: Further overrides, such as "ence=:0.2".

    Raises:
        DerainError: An input cannot be read, or `out` holds other files of these names.
    """
    # Validate every input before the evaluation, which takes minutes.
    if not (opened := [*map(Bundle.open, to_paths(bundles))]):
        raise DerainError("Give at least one bundle. `edge-derain export` makes one.")
    baseline_bundle = None if baseline is None else Bundle.open(Path(baseline))
    default_limits = load_default_limits()
    regression_limits = {name: default_limits[name] for name in REGRESSION_LIMITS}
    overrides = to_optional_path(limits), to_list(limit)
    limits_by_bundle = [
        apply_limit_file(regression_limits | read_bundle_limits(bundle), *overrides)
        for bundle in opened
    ]
    devices = [read_device_file(path) for path in to_paths(device)]
    pairs = [] if data is None else find_evaluation_pairs(Path(data))
    if baseline_bundle:
        baseline_bundle.verify()
    if out is not None:
        prepare_report_directory(Path(out))

    evaluated = [
        _evaluate_with_baseline(bundle, model, baseline_bundle, pairs, bundle_limits)
        for bundle, bundle_limits in zip(opened, limits_by_bundle, strict=True)
        for model in bundle.models
    ]
    report = DriftReport.from_models([model.report for model in evaluated], devices, strict)
    if out is not None:
        for name, content in render_report_files(report, evaluated).items():
            write_atomically(Path(out) / name, content)
    return report


class _Dataset(NamedTuple):
    """The pairs of one evaluation, which can be read once for each model that it compares."""

    read_clips: Callable[[], Clips]
    describe: Callable[[], str]
    """Valid after the clips have been read."""
    skip_reason: str | None
    real_rain: bool


def _evaluate_with_baseline(
    bundle: Bundle, model: Model, baseline: Bundle | None, pairs: Sequence[Pair], limits: Limits
) -> EvaluatedModel:
    if baseline is None:
        return _evaluate(bundle, model, _select_dataset(bundle, model, pairs), limits)
    baseline_models = {other.kind: other for other in baseline.models}
    counterpart = baseline_models.get(model.kind)
    fitted_hashes = Probe.from_bundle(baseline, counterpart).fitted_pictures if counterpart else []
    dataset = _select_dataset(bundle, model, pairs, fitted_hashes)
    evaluated = _evaluate(bundle, model, dataset, limits)
    report = compare_with_baseline(
        evaluated.report,
        _evaluate(baseline, counterpart, dataset, limits).report if counterpart else None,
        limits,
        dataset.skip_reason,
        dropped_kinds=sorted(baseline_models.keys() - {other.kind for other in bundle.models}),
    )
    return evaluated._replace(report=report)


def _select_dataset(
    bundle: Bundle, model: Model, pairs: Sequence[Pair], excluded_hashes: Iterable[str] = ()
) -> _Dataset:
    """Return the held-out `pairs` if they suit `model`, or else its probe."""
    probe = Probe.from_bundle(bundle, model)
    if not (clips := select_evaluation_clips(bundle.models, model, pairs)):
        read_clips = partial(probe.read_clips, bundle, model)
        return _Dataset(read_clips, lambda: probe.description, probe.unfit, probe.real_rain)
    held_out = HeldOutClips(ClipsWithProgress(clips), [*probe.fitted_pictures, *excluded_hashes])
    return _Dataset(lambda: held_out, held_out.describe, None, are_from_footage(pairs))


def _evaluate(bundle: Bundle, model: Model, dataset: _Dataset, limits: Limits) -> EvaluatedModel:
    log.info("Comparing %s in %s with its float model.", model.name, bundle.directory)
    derainers = (open_workstation_derainer(bundle, model, a) for a in model.artifacts)
    checkpoint = load_bundled_checkpoint(bundle, model)
    comparison = compare_networks(checkpoint, derainers, dataset.read_clips())
    return evaluate_model(
        bundle,
        model,
        comparison,
        limits,
        dataset.describe(),
        dataset.skip_reason,
        dataset.real_rain,
    )
