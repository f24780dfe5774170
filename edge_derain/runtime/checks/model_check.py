"""The steps of checking one model: outputs, rain removal, uncertainty and preservation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Sequence

from tqdm import tqdm

from edge_derain.runtime.checks import probe as probe_files
from edge_derain.runtime.checks import verdicts
from edge_derain.runtime.checks.dataset.clips import are_from_footage
from edge_derain.runtime.checks.dataset.reading import Pair
from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.footage.ground_truth import GROUND_TRUTH_INDICES
from edge_derain.runtime.checks.footage.reader import open_footage
from edge_derain.runtime.checks.footage_errors import FootageRun, FootageSummary
from edge_derain.runtime.checks.frame_sizes import (
    DEFAULT_FRAME_SIZES,
    Size,
    compute_size_differences,
)
from edge_derain.runtime.checks.limits import Limit, Limits
from edge_derain.runtime.checks.metrics import compute_calibration_metrics
from edge_derain.runtime.checks.preservation.artifact import measure_artifact_preservation
from edge_derain.runtime.checks.preservation.footage import FootagePreservation
from edge_derain.runtime.checks.preservation.verdict import (
    check_footage_preservation,
    check_preservation,
)
from edge_derain.runtime.checks.probe import HeldOutClips, Probe
from edge_derain.runtime.checks.result import CheckedModel
from edge_derain.runtime.checks.scoring import count_errors, derain_clips
from edge_derain.runtime.checks.verdicts import NOT_JUDGED, Verdict
from edge_derain.runtime.inference.bundle import RUNNER, VIDEO
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.site_calibration import SiteCalibration, get_checkpoint_sha256
from edge_derain.runtime.inference.temporal.stream import STREAM_VERSION, Stream


@dataclass(frozen=True)
class EvaluationData:
    """The errors on which removal and calibration are evaluated."""

    counts: ErrorHistogram
    description: str
    skip_reason: str | None = None
    """The reason to skip both verdicts, if any."""
    calibration_skip_reason: str | None = None
    """The reason to skip only the calibration verdict, if any."""
    real_rain: bool = False
    footage_preservation: FootagePreservation | None = None


class ModelCheck:
    """Checks the one model of `derain`, which must use the bundle's own tables.

    The probe's outputs are compared with those of export under these tables. The tables of `site`
    are used only for the calibration verdict.
    """

    def __init__(self, derain: Derainer, limits: Limits, site: SiteCalibration | None) -> None:
        self.derain, self.loaded = derain, derain.video_model
        self._bundle, self._artifact = self.loaded.bundle, self.loaded.backend.artifact
        self.model = self.loaded.model
        matches = site and site.matches_model(self._bundle, self.model, self._artifact)
        self.site = site if matches else None
        self._probe = Probe.from_bundle(self._bundle, self.model)
        self._reference = self._probe.references[self._artifact.format]
        tolerances = self._reference["tolerances"]
        self._limits = {**limits, **{name: Limit(max=rms) for name, rms in tolerances.items()}}

    def _open_stream(self) -> Stream:
        return self.derain.open_stream(always_on=True)

    def run_probe(self) -> tuple[Verdict, Verdict, EvaluationData]:
        """Run the probe. Return the verdicts on the outputs and the drift, and the errors."""
        probe, counts, first_outputs = self._probe, ErrorHistogram(), []
        for scene_index, pair, result in derain_clips(
            self._open_stream, probe.read_clips(self._bundle, self.model)
        ):
            if counts.image_count < probe_files.REFERENCE_PAIR_COUNT:
                first_outputs.append((result.image, result.codes))
            counts.add(pair.rainy, pair.clean, result.image, result.codes, scene_index)

        measured, reference = (
            compute_calibration_metrics(counts, self.loaded.tables).get_point_estimates(),
            self._reference,
        )
        recorded = probe_files.read_reference(self._bundle, self.model, self._artifact.format)
        samples = {
            **probe_files.compute_output_differences(
                probe_files.flatten_outputs(first_outputs), recorded
            ),
            "reference_coverage_shift": measured["coverage_90"] - reference["coverage_90"],
            "reference_sigma_ratio": verdicts.compute_metric_ratio(
                measured, reference, "mean_sigma"
            ),
            "reference_width_ratio": verdicts.compute_metric_ratio(
                measured, reference, "half_width_90"
            ),
        }
        passed = "They match those that export recorded."
        outputs = verdicts.check_comparison("outputs", samples, self._limits, passed)
        drift = verdicts.check_drift(measured, probe.float_measures, self._limits)
        if self.model.kind == VIDEO and probe.stream_version != STREAM_VERSION:
            reason = (
                "Another release recorded the probe, and it aligns frames differently. Run the "
                f"bundle's own {RUNNER}, or export it again."
            )
            outputs, drift = (Verdict(old.name, NOT_JUDGED, reason) for old in (outputs, drift))
        site_reason = "The calibration file was fitted on your own rain, so check it on `footage`."
        data = EvaluationData(
            counts,
            probe.description,
            probe.unfit,
            site_reason if self.site else None,
            probe.real_rain,
        )
        return outputs, drift, data

    def run_clips(self, clips: list[list[Pair]]) -> EvaluationData:
        """Run a user's pairs."""
        progress = tqdm(clips, unit="clip", disable=None, leave=False, delay=1)
        held_out = HeldOutClips(progress, self._probe.fitted_pictures)
        counts = count_errors(self._open_stream, held_out)
        real_rain = are_from_footage(pair for clip in clips for pair in clip)
        return EvaluationData(counts, held_out.describe(), real_rain=real_rain)

    def run_footage(
        self, source: str | Path, seconds: float | None
    ) -> tuple[EvaluationData, FootageSummary]:
        """Run a user's footage, without the windows that a calibration file was fitted on."""
        counts, fitted = ErrorHistogram(), self.site.fitted_windows if self.site else ()
        with open_footage(source, seconds) as footage:
            run = FootageRun(self.derain.open_stream(), footage, fitted)
            figures = FootagePreservation(self._open_stream, self.model.kind, footage.name)
            for scene_index, (_, window) in enumerate(run.iter_window_errors(figures.add_window)):
                counts.merge(window, scene_index)
        figures.measure_densest_rain()
        min_window_count = math.ceil(
            (self._limits["pictures"].min or 1) / len(GROUND_TRUTH_INDICES)
        )
        description, problem = (
            footage.name,
            run.window_filter.get_error_message(max(min_window_count, 1)),
        )
        if run.fitted_window_count:
            description += " (without the frames that the calibration was fitted on)"
            problem = problem and f"{problem} Frames that fitted the calibration are not used."
        data = EvaluationData(
            counts, description, problem, real_rain=True, footage_preservation=figures
        )
        return data, run.build_summary(site_calibration=bool(self.site))

    def check_quality(self, data: EvaluationData) -> list[Verdict]:
        """Return the verdicts on removal and on calibration."""
        counts, description, skip_reason = data.counts, data.description, data.skip_reason
        if skip_reason and not counts.image_count:
            return [Verdict(name, NOT_JUDGED, skip_reason) for name in ("removal", "calibration")]
        tables = self.site.tables if self.site else self.loaded.tables
        metrics = (
            compute_calibration_metrics(counts, tables),
            compute_calibration_metrics(counts, tables, "rain"),
        )
        return [
            verdicts.check_removal(counts, self._limits, description, skip_reason),
            verdicts.check_calibration(
                *metrics,
                counts.image_count,
                self._limits,
                description,
                data.calibration_skip_reason or skip_reason,
            ),
        ]

    def check_preservation(self, data: EvaluationData) -> Verdict:
        """Return the verdict on the built-in scenes, and on the footage if `data` is footage."""
        built_in = measure_artifact_preservation(self.derain)
        if data.footage_preservation is None:
            return check_preservation(built_in, self._limits)
        return check_footage_preservation(built_in, data.footage_preservation, self._limits)

    def get_default_sizes(self, footage: FootageSummary | None) -> Sequence[Size]:
        """Return the default sizes to test. Only TensorRT has other kernels for large frames."""
        if not self.loaded.backend.needs_gpu or self.model.fixed_side:
            return ()
        return (
            [(footage.width, footage.height)] if footage and footage.frames else DEFAULT_FRAME_SIZES
        )

    def check_sizes(self, sizes: Sequence[Size]) -> list[Verdict]:
        """Return a verdict for each size, on whether its outputs match those of small frames."""
        if not sizes:
            return []
        if side := self.model.fixed_side:
            reason = (
                f"This model cuts every frame into tiles of {side} pixels, as it did the probe."
            )
            return [Verdict("size", NOT_JUDGED, reason)]
        differences = compute_size_differences(
            self.loaded, next(self._probe.read_clips(self._bundle, self.model)), sizes
        )
        passed = "The outputs match those of small frames."
        size_verdicts = (
            verdicts.check_comparison("size", d, self._limits, passed) for d in differences
        )
        return [
            replace(verdict, reason=f"{width}x{height}: {verdict.reason}")
            for (width, height), verdict in zip(sizes, size_verdicts)
        ]

    def describe(self, data: EvaluationData) -> CheckedModel:
        """Return the model's identity, its runtime and the description of `data`."""
        return CheckedModel(
            self.model.name,
            self.model.kind,
            get_checkpoint_sha256(self._bundle, self.model),
            artifact=self._artifact.format,
            runtime=self.loaded.backend.describe(),
            precision=self._artifact.precision,
            judged_on=data.description,
            real_rain=data.real_rain,
        )
