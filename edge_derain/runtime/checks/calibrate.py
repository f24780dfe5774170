"""Site calibration: fit tables on the first part of the footage, and evaluate on the rest."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterable

from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.footage.reader import open_footage
from edge_derain.runtime.checks.footage_errors import (
    MIN_CALIBRATION_WINDOW_COUNT,
    FootageRun,
    FootageSummary,
)
from edge_derain.runtime.checks.metrics import compute_calibration_metrics
from edge_derain.runtime.checks.refit import refit_tables
from edge_derain.runtime.checks.statements import FINE_TUNING_ADVICE
from edge_derain.runtime.errors import CheckFailedError, DerainError
from edge_derain.runtime.files import require_writable
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.site_calibration import SiteCalibration, get_checkpoint_sha256

VALIDATION_FRACTION = 1 / 3
MIN_VALIDATION_WINDOW_COUNT = MIN_CALIBRATION_WINDOW_COUNT // 2
_MAX_BLOCKS = 32
# The ratio of the default limits: an ENCE of 0.35 corresponds to a miscalibration area of 0.05.
_AREA_WEIGHT = 7


@dataclass(frozen=True)
class CalibrationResult:
    """What `calibrate --json` prints."""

    model: str
    footage: FootageSummary
    fitted_frames: int
    later_frames: int
    before: dict[str, float]
    """Metrics of the bundle's tables on the held-out frames."""
    after: dict[str, float]
    """Metrics of the refitted tables on the same frames."""
    file: str | None
    """The output path, or None if the refitted tables were no better."""


@dataclass
class _Block:
    """The merged error histogram of consecutive windows."""

    fingerprints: list[int] = field(default_factory=list)
    histogram: ErrorHistogram = field(default_factory=ErrorHistogram)

    @classmethod
    def from_blocks(cls, blocks: Iterable[_Block], as_one_scene: bool = False) -> _Block:
        merged = cls()
        for scene_index, block in enumerate(blocks):
            merged.fingerprints += block.fingerprints
            merged.histogram.merge(block.histogram, 0 if as_one_scene else scene_index)
        return merged


def calibrate_on_footage(
    derainer: Derainer, source: str | Path, output_path: Path, seconds: float | None = None
) -> CalibrationResult:
    """Refit the video model's tables, and write them to `output_path` if they are better."""
    _require_replaceable(output_path)
    loaded = derainer.video_model
    with open_footage(source, seconds) as footage:
        run = FootageRun(derainer.open_stream(), footage)
        blocks = _group_into_blocks(run.iter_window_errors())
    if error_message := run.window_filter.get_error_message(MIN_CALIBRATION_WINDOW_COUNT):
        raise DerainError(error_message)
    summary = run.build_summary(site_calibration=False)
    if summary.is_rain_missed:
        # Tables fitted to these errors would be far too wide for rain-free frames.
        raise CheckFailedError(
            f"{loaded.model.name} finds no rain in {summary.dry_frames} of {summary.judged_frames} "
            "rainy frames, which calibration cannot correct, so nothing was written. "
            f"{FINE_TUNING_ADVICE}"
        )

    split_index = len(blocks) - max(
        round(len(blocks) * VALIDATION_FRACTION), MIN_VALIDATION_WINDOW_COUNT
    )
    fitting_block = _Block.from_blocks(blocks[:split_index])
    validation_block = _Block.from_blocks(blocks[split_index:])
    tables = refit_tables(loaded.tables, fitting_block.histogram)
    before, after = (
        compute_calibration_metrics(validation_block.histogram, candidate).get_point_estimates()
        for candidate in (loaded.tables, tables)
    )
    is_better = _compute_miscalibration_score(after) < _compute_miscalibration_score(before)
    if is_better:
        checkpoint_sha256 = get_checkpoint_sha256(loaded.bundle, loaded.model)
        identity = checkpoint_sha256, loaded.backend.artifact.precision
        fitted_fingerprints = frozenset(fitting_block.fingerprints)
        SiteCalibration(loaded.model.name, *identity, tables, fitted_fingerprints).save(output_path)
    return CalibrationResult(
        loaded.model.name,
        summary,
        fitting_block.histogram.image_count,
        validation_block.histogram.image_count,
        before,
        after,
        str(output_path) if is_better else None,
    )


def _require_replaceable(output_path: Path) -> None:
    """Raise `DerainError` if `output_path` exists and is not a site calibration."""
    if output_path.exists():
        try:
            SiteCalibration.load(output_path)
        except DerainError as error:
            raise DerainError(
                f"{output_path} exists and is not a site calibration. Choose another --out."
            ) from error
    require_writable(output_path.parent)


def _group_into_blocks(windows: Iterable[tuple[int, ErrorHistogram]]) -> list[_Block]:
    """Group windows into at most _MAX_BLOCKS ordered blocks, doubling the block size as needed."""
    blocks: list[_Block] = []
    block_size = 1
    for fingerprint, histogram in windows:
        if len(blocks) == _MAX_BLOCKS and len(blocks[-1].fingerprints) == block_size:
            block_pairs = zip(blocks[::2], blocks[1::2])
            blocks = [_Block.from_blocks(pair, as_one_scene=True) for pair in block_pairs]
            block_size *= 2
        if not blocks or len(blocks[-1].fingerprints) == block_size:
            blocks.append(_Block())
        blocks[-1].fingerprints.append(fingerprint)
        blocks[-1].histogram.merge(histogram, scene_index=0)
    return blocks


def _compute_miscalibration_score(metrics: dict[str, float]) -> float:
    return _AREA_WEIGHT * metrics["miscalibration_area"] + metrics["ence"]
