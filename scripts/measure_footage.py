"""Measure `check --footage` and `calibrate`: ground-truth error, fit and run time.

    python scripts/measure_footage.py BUNDLE --rain rain.mp4 --dry dry.mp4 [--python PYTHON]

Both videos come from fixed cameras. Each model of the bundle is measured. docs/uncertainty.md has
the results.
"""

import argparse
import json
import shutil
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from lib.processes import run_program
from lib.video_files import write_video
from lib.video_metrics import WARM_UP_FRAME_COUNT, composite_real_rain

from edge_derain.runtime.checks.api import check
from edge_derain.runtime.checks.calibrate import calibrate_on_footage
from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.footage.ground_truth import GROUND_TRUTH_INDICES
from edge_derain.runtime.checks.footage.window_filter import WindowFilter
from edge_derain.runtime.checks.footage.windows import WINDOW_LENGTH, iter_windows
from edge_derain.runtime.checks.metrics import compute_calibration_metrics, compute_removal_metrics
from edge_derain.runtime.checks.result import CheckResult
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.inference.bundle import MANIFEST, RUNNER, Bundle, Model
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.tables import Tables
from edge_derain.runtime.media.video_reader import read_video
from edge_derain.uncertainty.tabulation import build_tables

PARTS = "truth", "fit", "cost"
FIRST_DRY_FRAME, FRAME_COUNT = 60, 5 * WINDOW_LENGTH
FRAME_RATE = 25


def read_frames(path: Path, start: int, frame_count: int) -> np.ndarray:
    """Read up to `count` frames, as one array."""
    with read_video(path) as video:
        return np.array([*islice(video, start, start + frame_count)])


def get_metric_values(result: CheckResult) -> dict[str, float]:
    """Return the value of each metric, by name."""
    return {
        finding.name: finding.estimate.value
        for verdict in result.verdicts
        for finding in verdict.findings
        if finding.estimate.value is not None
    }


def find_evaluated_pixels(rainy: list[np.ndarray]) -> dict[int, np.ndarray]:
    """Return the mask of the pixels that `check` evaluates, by frame index."""
    window_filter, masks = WindowFilter(""), {}
    for window in iter_windows((frame, frame_index) for frame_index, frame in enumerate(rainy)):
        for index, truth in zip(
            GROUND_TRUTH_INDICES, window_filter.estimate_if_usable(window), strict=False
        ):
            masks[int(window.timestamps[index])] = ~truth.moving
    return masks


def compute_exact_metrics(
    derain: Derainer,
    clean: np.ndarray,
    rainy: list[np.ndarray],
    evaluated_masks: dict[int, np.ndarray],
) -> list[dict[str, float]]:
    """Measure against the dry frames: on all pixels, and on those that `check` evaluates."""
    all_pixels, same_pixels = ErrorHistogram(), ErrorHistogram()
    for frame_index, result in islice(
        enumerate(derain.stream(rainy, FRAME_RATE)), WARM_UP_FRAME_COUNT, None
    ):
        maps = rainy[frame_index], clean[frame_index], result.image, result.codes
        all_pixels.add(*maps)
        if frame_index in evaluated_masks:
            before, truth, after, codes = (
                array[evaluated_masks[frame_index]][None] for array in maps
            )
            same_pixels.add(before, truth, after, codes)
    return [
        compute_calibration_metrics(counts, derain.tables).get_point_estimates()
        | {name: samples[0] for name, samples in compute_removal_metrics(counts).items()}
        for counts in (all_pixels, same_pixels)
    ]


def measure_ground_truth_error(
    bundle: Bundle, models: list[Model], rain: Path, dry: Path, work_directory: Path
) -> None:
    """Add the real rain to dry footage, and compare `check` with the exact ground truth."""
    clean, layers = (
        read_frames(dry, FIRST_DRY_FRAME, FRAME_COUNT),
        read_frames(rain, 0, FRAME_COUNT),
    )
    parts = zip(np.array_split(layers, 3), np.array_split(clean, 3), strict=True)
    rainy = [frame for part in parts for frame in composite_real_rain(*part)]
    write_video(work_directory / "rainy.mkv", rainy, FRAME_RATE)
    evaluated_masks = find_evaluated_pixels(rainy)
    for model in models:
        result = check(bundle.directory, model=model.name, footage=work_directory / "rainy.mkv")
        if "psnr_gain" not in (values := get_metric_values(result)):
            print(f"{model.name}, {dry.name}: {result.verdicts[-1].reason}")
            continue
        with Derainer(bundle, model=model) as derain:
            all_pixels, same_pixels = compute_exact_metrics(derain, clean, rainy, evaluated_masks)
        print(f"{model.name}, {dry.name}: check, exact on the same pixels, exact on all pixels")
        for name in "coverage_90", "psnr_gain", "rain_removed", "ence":
            print(
                f"  {name:<14}",
                *(f"{row[name]:8.3f}" for row in (values, same_pixels, all_pixels)),
                sep="",
            )


def scale_table_widths(bundle: Bundle, directory: Path) -> Bundle:
    """Return a copy of the bundle whose intervals and sigmas are half as wide."""
    shutil.copytree(bundle.directory, directory)
    hashes = dict(bundle.hashes)
    for name in {artifact.tables for model in bundle.models for artifact in model.artifacts}:
        tables = Tables.from_bytes(bundle.read(name))
        content = build_tables(tables.alpha / 2, tables.beta, tables.sigma / 2).to_bytes()
        (directory / name).write_bytes(content)
        hashes[name] = compute_sha256(content)
    scaled_bundle = replace(bundle, directory=directory, hashes=hashes)
    (directory / MANIFEST).write_bytes(scaled_bundle.to_manifest())
    return scaled_bundle


def measure_fit(bundle: Bundle, models: list[Model], rain: Path, work_directory: Path) -> None:
    """Check real rain with tables of half the calibrated width, and calibrate them."""
    bundle = scale_table_widths(bundle, work_directory / "narrow")
    for model in models:
        result = check(bundle.directory, model=model.name, footage=rain)
        print(f"{model.name}, {rain.name}, with tables of half the width:")
        for verdict in result.verdicts[-2:]:
            print(f"  {verdict.name}: {verdict.status}. {verdict.reason}")
        with Derainer(bundle, model=model) as derain:
            fit = calibrate_on_footage(derain, rain, work_directory / "site.npz")
        print(f"  on the later {fit.later_frames} frames, before and after calibrate:")
        for name in "coverage_90", "miscalibration_area", "ence", "confident_errors":
            print(f"  {name:<20}{fit.before[name]:8.3f}{fit.after[name]:8.3f}")


def measure_cost(bundle: Bundle, rain: Path, work_directory: Path, python: str) -> None:
    """Time the bundle's own runner, and compare its memory on half of the footage and on all."""
    with read_video(rain) as video:
        half = "--seconds", video.frame_count / video.fps / 2
    check_command = "check", "--footage", rain, "--json"
    refit = "calibrate", "--footage", rain, "--out", work_directory / "cost.npz"
    commands = {
        "run": ("run", rain, "--out", work_directory / "derained.mp4"),
        "check": check_command,
        "calibrate": refit,
        "check, half": (*check_command, *half),
        "calibrate, half": (*refit, *half),
    }
    run_program(
        bundle.directory / RUNNER, *check_command, "--seconds", 1, python=python
    )  # fills the cache
    runs = {
        name: run_program(bundle.directory / RUNNER, *arguments, python=python)
        for name, arguments in commands.items()
    }
    print(f"{json.loads(runs['check'].stdout)['models'][0]['name']}, {rain.name}, with {python}:")
    for name, run in runs.items():
        print(
            f"  {name:<16}{run.seconds:6.1f} s ({run.seconds / runs['run'].seconds:.2f} of run), "
            f"{run.cpu_seconds:5.1f} CPU s ({run.cpu_seconds / runs['run'].cpu_seconds:.2f}), "
            f"{run.peak_mb:.0f} MB"
        )


def main() -> None:
    """Measure the parts that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Bundle.open)
    parser.add_argument("--rain", required=True, type=Path, help="real rain, 12 seconds or more")
    parser.add_argument("--dry", nargs="*", default=[], type=Path, help="rain-free footage")
    parser.add_argument("--model", help="measure only this model")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--python", default=sys.executable, help="the interpreter for the part `cost`"
    )
    options = parser.parse_args()
    bundle, models = options.bundle, options.bundle.find_models(options.model)
    with TemporaryDirectory() as directory:
        for dry in options.dry if "truth" in options.only else []:
            measure_ground_truth_error(bundle, models, options.rain, dry, Path(directory))
        if "fit" in options.only:
            measure_fit(bundle, models, options.rain, Path(directory))
        if "cost" in options.only:
            measure_cost(bundle, options.rain, Path(directory), options.python)


if __name__ == "__main__":
    main()
