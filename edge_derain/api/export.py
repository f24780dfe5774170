"""`edge_derain.export`."""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypedDict, Unpack, overload

from edge_derain.api.defaults import DEFAULT_MODELS, DEFAULT_QUANTIZATION_MINUTES
from edge_derain.api.export_plan import plan_export, prepare_model
from edge_derain.api.training_options import limit_threads, make_budget
from edge_derain.bundling.data_terms import DataTerms
from edge_derain.bundling.limit_files import apply_limit_file, load_default_limits
from edge_derain.bundling.profiles import Profile, load_profile
from edge_derain.bundling.staging import staging_directory
from edge_derain.bundling.writer import BundledModel, write_bundle
from edge_derain.report.drift_report import DriftReport
from edge_derain.report.output import HTML_FILE, require_outside_bundles
from edge_derain.runtime.errors import CheckFailedError, DerainError
from edge_derain.runtime.inference.bundle import MANIFEST
from edge_derain.runtime.validation import (
    AnyPath,
    require_positive_integers,
    to_list,
    to_optional_path,
    translate_os_errors,
)

log = logging.getLogger(__name__)


@dataclass
class _StagedBundle:
    staging_path: Path
    directory: Path
    """The final location."""
    report: DriftReport | None = None
    kept_directory: Path | None = None
    """The existing bundle that this one did not replace, if any."""

    @property
    def passed(self) -> bool:
        return self.report is None or self.report.passed

    def describe_failure(self) -> str:
        assert self.report is not None
        sentences = [
            f"The bundle in {self.directory} fails its report, so do not deploy it:",
            f"{self.report.describe_blocking_verdicts()}.",
            f"{self.directory / HTML_FILE} shows why.",
            *self.report.failures,
        ]
        if self.kept_directory:
            sentences.append(f"{self.kept_directory} is unchanged.")
        return " ".join(sentences)


class FailedBundleError(CheckFailedError):
    """The report of a bundle failed. The bundle was written, so that the report can be read."""

    directories: list[Path]
    """The bundle of each target, whether it passed or failed."""

    @classmethod
    def from_bundles(cls, bundles: Sequence[_StagedBundle]) -> Self:
        error = cls("\n".join(bundle.describe_failure() for bundle in bundles if not bundle.passed))
        error.directories = [bundle.directory for bundle in bundles]
        return error


class _ExportOptions(TypedDict, total=False):
    """The keyword parameters of `export`, for its overloads."""

    model: AnyPath | Iterable[AnyPath]
    out: AnyPath | None
    data: AnyPath | None
    clean: AnyPath | None
    size: tuple[int, int] | None
    strict: bool
    limits: AnyPath | None
    limit: str | Iterable[str]
    minutes: float | None
    steps: int | None
    threads: int | None
    report: bool


@overload
def export(target: AnyPath, **options: Unpack[_ExportOptions]) -> Path: ...
@overload
def export(
    target: list[AnyPath] | tuple[AnyPath, ...], **options: Unpack[_ExportOptions]
) -> list[Path]: ...
@translate_os_errors()
def export(
    target: AnyPath | Iterable[AnyPath],
    *,
    model: AnyPath | Iterable[AnyPath] = (),
    out: AnyPath | None = None,
    data: AnyPath | None = None,
    clean: AnyPath | None = None,
    size: tuple[int, int] | None = None,
    strict: bool = False,
    limits: AnyPath | None = None,
    limit: str | Iterable[str] = (),
    minutes: float | None = None,
    steps: int | None = None,
    threads: int | None = None,
    report: bool = True,
) -> Path | list[Path]:
    """Write a bundle, the directory to deploy to a device, and return its path.

    Every artifact (a model in one runtime's file format) is run and verified as it is written.

    Args:
        target: "jetson", "x86", "arm" or a profile's TOML file. A list of them gives a list of
            bundles, which share one quantization and one calibration run.
        model: A checkpoint or a shipped model's name, or two: one for images and one for video.
            The default is umffnet-t and video.
        out: The bundle directory, by default bundles/TARGET. With several targets, the bundles
            are OUT/TARGET. An existing bundle is replaced, unless the new one fails its report
            and gets the suffix .failed instead.
        data: A directory of rainy/clean pairs for calibrating and evaluating the uncertainty.
            A float checkpoint is first quantized on them.
        clean: Instead of `data`, a directory of rain-free images to add synthetic rain to.
        size: A frame's (width, height). Adds standalone/image.onnx and standalone/video.onnx for
            that size, and makes it the default shape of a TFLite file.
        strict: Also fail if any verdict is "not judged".
        limits: A TOML file that overrides the pass thresholds of the bundle's checks.
        limit: Further overrides, such as "ence=:0.2".
        minutes: The budget for quantizing each float checkpoint. The default is 5.
        steps: That budget in optimizer steps.
        threads: The thread count of PyTorch and of each runtime. The default is all cores.
        report: Whether to evaluate the bundle and include the report in it.

    Raises:
        CheckFailedError: An artifact gives wrong results, and nothing was written. Or a report
            fails, and the bundles were written so that it can be read.
        DerainError: An argument or the data is invalid.
    """
    if data and clean:
        raise DerainError("Pass `data` or `clean`, not both: calibration uses one source.")
    if strict and not report:
        raise DerainError("`strict` applies to the report's verdicts, so `report` must be true.")
    require_positive_integers(threads=threads)
    profiles = [load_profile(os.fspath(name)) for name in to_list(target)]
    directories = _get_output_directories(profiles, to_optional_path(out))
    budget = make_budget(steps, minutes, DEFAULT_QUANTIZATION_MINUTES)
    effective_limits = apply_limit_file(
        load_default_limits(), to_optional_path(limits), to_list(limit)
    )
    model_names = [os.fspath(name) for name in to_list(model)] or DEFAULT_MODELS
    plans = plan_export(
        model_names, profiles, to_optional_path(data), to_optional_path(clean), size
    )
    if (steps or minutes) and not any(plan.must_quantize for plan in plans):
        log.warning("No model needs quantizing, so `minutes` and `steps` have no effect.")

    with limit_threads(threads), _stage_bundles(directories) as bundles:
        models = [prepare_model(plan, budget) for plan in plans]
        for profile, bundle in zip(profiles, bundles, strict=True):
            log.info("Writing and evaluating the bundle for %s.", profile.name)
            bundle.report = write_bundle(
                models,
                profile,
                bundle.staging_path,
                effective_limits,
                with_report=report,
                strict=strict,
                size=size,
            )
        _warn_about_data_terms(models)
    if not all(bundle.passed for bundle in bundles):
        raise FailedBundleError.from_bundles(bundles)
    return directories[0] if isinstance(target, (str, os.PathLike)) else directories


def _get_output_directories(profiles: Sequence[Profile], out: Path | None) -> list[Path]:
    if not profiles:
        raise DerainError("Pass at least one `target`.")
    if out and len(profiles) == 1:
        return [out]
    parent, names = out or Path("bundles"), [profile.name for profile in profiles]
    for name in names:
        if names.count(name) > 1:
            raise DerainError(
                f"Two targets are named {name}, so both would be written to {parent / name}. "
                "Pass each `target` once, and give each profile its own name."
            )
    require_outside_bundles(parent)
    return [parent / name for name in names]


class _DiscardStagingError(Exception):
    """Leaves `staging_directory` without replacing the existing bundle."""


@contextmanager
def _stage_bundles(directories: Sequence[Path]) -> Iterator[list[_StagedBundle]]:
    """Yield a bundle for each directory. If the block raises, all of them are discarded.

    Otherwise each is installed separately, so an error in one directory loses no other bundle.
    """
    with ExitStack() as all_stacks:
        # Sorted, so that concurrent exports acquire their locks in the same order.
        stacks = {path: all_stacks.enter_context(ExitStack()) for path in sorted(directories)}
        staged = {path: stack.enter_context(_stage_bundle(path)) for path, stack in stacks.items()}
        yield [staged[directory] for directory in directories]
        for stack in stacks.values():
            all_stacks.callback(stack.close)  # unlike `__exit__`, it receives no exception


@contextmanager
def _stage_bundle(directory: Path) -> Iterator[_StagedBundle]:
    """Yield a bundle to fill. If it fails its report, it does not replace an existing bundle."""
    with suppress(_DiscardStagingError), staging_directory(directory) as staging_path:
        bundle = _StagedBundle(staging_path, directory)
        yield bundle
        if not bundle.passed and (directory / MANIFEST).exists():
            bundle.directory = directory.with_name(f"{directory.name}.failed")
            bundle.kept_directory = directory
            with staging_directory(bundle.directory) as failed_staging_path:
                shutil.copytree(staging_path, failed_staging_path, dirs_exist_ok=True)
            raise _DiscardStagingError


def _warn_about_data_terms(models: Sequence[BundledModel]) -> None:
    for model in models:
        for terms in DataTerms.from_checkpoint(model.name, model.checkpoint).non_commercial:
            log.warning(
                "%s is for non-commercial use only. Its data's terms: %s", model.name, terms
            )
