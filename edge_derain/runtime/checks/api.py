"""`edge_derain.check`, which a bundle's run.pyz offers too."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterable

from edge_derain.runtime.checks.dataset.clips import select_evaluation_clips
from edge_derain.runtime.checks.dataset.discovery import find_evaluation_pairs
from edge_derain.runtime.checks.footage.reader import require_readable
from edge_derain.runtime.checks.frame_sizes import Size
from edge_derain.runtime.checks.limits import apply_limit_overrides, read_bundle_limits
from edge_derain.runtime.checks.model_check import ModelCheck
from edge_derain.runtime.checks.result import CheckedModel, CheckResult
from edge_derain.runtime.checks.standalone import check_standalone
from edge_derain.runtime.checks.verdicts import FAIL, NOT_JUDGED, PASS, Verdict
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import VIDEO, Bundle, choose_model
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.site_calibration import SiteCalibration, get_checkpoint_sha256
from edge_derain.runtime.media.opencv_settings import MAX_PIXELS, PIXEL_LIMIT_DESCRIPTION
from edge_derain.runtime.validation import (
    AnyPath,
    require_positive,
    require_positive_integers,
    to_list,
    translate_os_errors,
)

log = logging.getLogger(__name__)


@translate_os_errors()
def check(
    bundle: AnyPath,
    *,
    model: str | None = None,
    data: AnyPath | None = None,
    footage: AnyPath | None = None,
    seconds: float | None = None,
    size: Size | Iterable[Size] | None = None,
    calibration: AnyPath | None = None,
    strict: bool = False,
    limit: str | Iterable[str] = (),
    backend: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
) -> CheckResult:
    """Check on this machine that a bundle is intact, removes only rain and is calibrated.

    A failed check does not raise: read the result's `passed` and `verdicts`.

    Args:
        bundle: A directory that `export` wrote.
        model: The name or the kind of the one model to check. The default is all of them.
        data: A directory of rainy/clean pairs to evaluate on. The default is the bundle's probe.
        footage: Instead of `data`, a video of rain from a fixed camera, or that camera. Only the
            model that derains video is then checked.
        seconds: How much of the footage to read.
        size: One or more frame sizes that will run, each as (width, height).
        strict: Also fail if the removal, calibration or preservation verdict is "not judged".
        limit: Overrides of the bundle's limits, such as "ence=:0.2".

    The other arguments are those of `Derainer`.

    Raises:
        DerainError: The bundle, the pairs or the footage cannot be read.
    """
    require_positive(seconds=seconds)
    require_positive_integers(threads=threads)
    sizes = None if size is None else _parse_sizes(size)
    opened = Bundle.open(os.fspath(bundle))
    models = opened.find_models(model)
    if data is not None and footage is not None:
        raise DerainError("Give `data` or `footage`, not both.")
    if footage is not None:
        require_readable(os.fspath(footage))
        models = [choose_model(models, VIDEO)]
    elif seconds is not None:
        raise DerainError("`seconds` limits the footage, so it needs `footage`.")
    pairs = [] if data is None else find_evaluation_pairs(Path(data))
    site = None if calibration is None else SiteCalibration.load(Path(calibration))

    verdicts = [_check_files(opened)]
    if verdicts[0].status == FAIL:
        names = "outputs", "drift", "removal", "calibration", "preservation"
        verdicts += [Verdict(name, NOT_JUDGED, "Corrupt files are not run.") for name in names]
        not_run = [CheckedModel(m.name, m.kind, get_checkpoint_sha256(opened, m)) for m in models]
        return CheckResult.from_verdicts(opened.target, not_run, verdicts, strict=strict)

    limits = apply_limit_overrides(read_bundle_limits(opened), to_list(limit))
    model_checks = []
    for selected in models:
        derain = Derainer(
            opened, backend, threads, model=selected, precision=precision, device=device
        )
        log.info("%s", derain.video_model.describe())
        model_checks.append(ModelCheck(derain, limits, site))
    if site and not any(model_check.site for model_check in model_checks):
        raise site.make_mismatch_error(opened)

    checked_models, footage_summary = [], None
    for model_check in model_checks:
        with model_check.derain:
            outputs, drift, errors = model_check.run_probe()
            if footage is not None:
                errors, footage_summary = model_check.run_footage(os.fspath(footage), seconds)
            elif clips := select_evaluation_clips(models, model_check.model, pairs):
                errors = model_check.run_clips(clips)
            size_verdicts = model_check.check_sizes(
                sizes or model_check.get_default_sizes(footage_summary)
            )
            model_verdicts = [
                outputs,
                *size_verdicts,
                *check_standalone(model_check.loaded),
                drift,
                *model_check.check_quality(errors),
                model_check.check_preservation(errors),
            ]
        verdicts += [replace(verdict, model=model_check.model.name) for verdict in model_verdicts]
        checked_models.append(model_check.describe(errors))
    return CheckResult.from_verdicts(
        opened.target, checked_models, verdicts, footage_summary, strict
    )


def _check_files(bundle: Bundle) -> Verdict:
    problems = []
    for name in bundle.hashes:
        try:
            bundle.read(name)
        except DerainError as error:
            problems.append(str(error))
    if not problems:
        return Verdict("files", PASS, f"All {len(bundle.hashes)} are as export wrote them.")
    others = f" {len(problems) - 1} more are corrupt or missing." if problems[1:] else ""
    return Verdict("files", FAIL, problems[0] + others)


def _parse_sizes(size: Iterable[Any]) -> list[Size]:
    items = [*size]
    sizes = items if all(isinstance(item, (tuple, list)) for item in items) else [items]
    for dimensions in sizes:
        if len(dimensions) != 2:
            raise DerainError(f"size must be a width and a height, like (1280, 720), not {size!r}.")
        require_positive_integers(width=dimensions[0], height=dimensions[1])
        if dimensions[0] * dimensions[1] > MAX_PIXELS:
            raise DerainError(f"size must be within {PIXEL_LIMIT_DESCRIPTION}, not {size!r}.")
    return [(width, height) for width, height in sizes]
