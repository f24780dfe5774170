"""Measure bundles on real footage, through `Derainer.stream`, and print Markdown tables.

    python scripts/measure_video.py CLIPS bundles/x86 bundles/arm [--model NAME] [--only quality]

CLIPS holds, at any depth, the footage that docs/video.md lists. ffmpeg's temporal filters are
measured beside the bundles. An image model runs on every frame, rain or not.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

import cv2
import numpy as np
from lib import video_metrics
from lib.footage import (
    DENSE_RAIN_CLIPS,
    DRY_CLIPS,
    FILTERS,
    FIXED_CAMERA_CLIPS,
    FIXED_CAMERA_FRAME_COUNT,
    RAINY_CLIPS,
    TRAFFIC_CLIPS,
    Clip,
    FilterMethod,
    Footage,
    Method,
    ModelMethod,
)
from lib.video_metrics import WARM_UP_FRAME_COUNT, Frames

from edge_derain.data.synthetic.rain import render_rainy_clip
from edge_derain.data.synthetic.rain_presets import MIDDLE, NEAR, RainPreset
from edge_derain.formats.artifacts import open_workstation_derainer
from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.metrics import compute_calibration_metrics
from edge_derain.runtime.inference.bundle import VIDEO, Bundle

LONG_FRAME_COUNT, DRIFT_FRAME_COUNT = 150, 3000
MAX_STRIDE = 10
OBJECT_SIZES_AND_VELOCITIES = [
    *product([(4, 12)], [(0, 0), (1, 0), (5, 0), (10, 0), (0, 2), (0, 4), (0, 8)]),
    *product([(3, 8), (8, 24)], [(0, 0), (1, 0), (5, 0), (10, 0)]),
]
DETECTOR_WARM_UP_FRAME_COUNT = 50  # while MOG2 learns the background

Row = dict[str, str]


def format_mean_and_values(values: list[float], number_format: str) -> str:
    formatted = ", ".join(format(value, number_format) for value in values)
    return f"{np.mean(values):{number_format}} ({formatted})"


def measure_quality(method: Method, footage: Footage) -> Row:
    fixed = [(clip.frames, method(clip)) for clip in footage.read_fixed_camera_clips()]
    pairs = [*footage.iter_composited_clips()]
    gains = [
        video_metrics.compute_psnr_gains(rainy.frames, method(rainy), dry.frames)
        for rainy, dry in pairs
    ]
    dry_psnr = [video_metrics.compute_dry_moving_psnr(dry.frames, method(dry)) for _, dry in pairs]
    nturain = [
        video_metrics.compute_mean_psnr(
            method(footage.read_nturain(name, "rain")), footage.read_nturain(name, "clean").frames
        )
        for name in ("a1", "b1")
    ]
    return {
        "Rain removed": format_mean_and_values(
            [video_metrics.compute_rain_removal(*f) for f in fixed], ".3f"
        ),
        "False motion gone": format_mean_and_values(
            [video_metrics.compute_false_motion_reduction(*f) for f in fixed], ".3f"
        ),
        "Gain, dB": format_mean_and_values([overall for overall, _ in gains], ".2f"),
        "On moving pixels": format_mean_and_values([moving for _, moving in gains], ".2f"),
        "Dry, moving, dB": format_mean_and_values(dry_psnr, ".1f"),
        "NTURain a1, b1, dB": ", ".join(f"{psnr:.2f}" for psnr in nturain),
    }


def measure_hard_cases(method: Method, footage: Footage) -> Row:
    row = {}
    for name in DENSE_RAIN_CLIPS:
        clip = footage.read_clip(name, FIXED_CAMERA_FRAME_COUNT)
        removal = video_metrics.compute_rain_removal(clip.frames, method(clip))
        row[f"Rain removed, {name}"] = f"{removal:.3f}"
    rainy, dry = footage.make_infrared_clips()
    gain, _ = video_metrics.compute_psnr_gains(rainy.frames, method(rainy), dry.frames)
    row["Infrared gain, dB"] = f"{gain:.2f}"
    forced = replace(method, always_on=True) if isinstance(method, ModelMethod) else method
    for name in TRAFFIC_CLIPS:
        clip = footage.read_whole_clip(name)
        damage = video_metrics.compute_damaged_pixels(clip.frames, forced(clip))
        row[f"Damaged pixels per million, {name}"] = f"{damage:.0f}"
    return row


def measure_rain_detection(model: ModelMethod, footage: Footage) -> Row:
    """Return the derained fraction of each whole clip: for a dry one, at its worst stride."""

    def compute_derained_fraction(clip: Clip, stride: int = 1) -> float:
        results = model.derain.stream(clip.frames[::stride], clip.frame_rate / stride)
        return float(np.mean([result.rain > 0 for result in results]))

    row = {
        name: f"{compute_derained_fraction(footage.read_whole_clip(name)):.1%}"
        for name in RAINY_CLIPS
    }
    for name in DRY_CLIPS | TRAFFIC_CLIPS:
        clip = footage.read_whole_clip(name)
        fractions = [compute_derained_fraction(clip, s) for s in range(1, MAX_STRIDE + 1)]
        row[name] = f"{max(fractions):.1%}"
    return row


def measure_small_objects(method: Method, footage: Footage) -> Row:
    row = {}
    clips = [(clip, method(clip)) for clip in footage.read_fixed_camera_clips()]
    for size, velocity in OBJECT_SIZES_AND_VELOCITIES:
        retentions = [
            video_metrics.compute_small_object_retention(
                lambda frames, frame_rate=clip.frame_rate: method(Clip(frames, frame_rate)),  # type: ignore[misc]
                clip.frames,
                result,
                size,
                velocity,
            )
            for clip, result in clips
        ]
        row["{}x{} at {}, {}".format(*size, *velocity)] = format_mean_and_values(retentions, ".2f")
    return row


def measure_motion_detection(method: Method, footage: Footage) -> Row:
    """Compare MOG2's masks with those of the dry clip, before and after morphological opening."""

    def detect_foreground(frames: Frames) -> np.ndarray:
        detector = cv2.createBackgroundSubtractorMOG2(detectShadows=False)
        return np.stack([detector.apply(frame) for frame in frames])[DETECTOR_WARM_UP_FRAME_COUNT:]

    def apply_opening(masks: np.ndarray, side: int) -> np.ndarray:
        square = np.ones((side, side), np.uint8)
        return np.stack([cv2.morphologyEx(mask, cv2.MORPH_OPEN, square) for mask in masks]) > 0

    metrics = defaultdict(list)
    for rainy, dry in footage.iter_composited_clips(LONG_FRAME_COUNT, clip_count=2):
        masks = [*map(detect_foreground, (dry.frames, rainy.frames, method(rainy)))]
        for name, side in ("raw", 1), ("opened", 3):
            reference, before, after = (apply_opening(mask, side) for mask in masks)
            reduction = 1 - (after & ~reference).sum() / (before & ~reference).sum()
            metrics[f"False foreground gone, {name}"].append(reduction)
            metrics[f"True foreground kept, {name}"].append(
                (after & reference).sum() / reference.sum()
            )
    return {name: format_mean_and_values(values, ".0%") for name, values in metrics.items()}


def measure_calibration(model: ModelMethod, footage: Footage) -> Row:
    values = []
    for rainy, dry in footage.iter_composited_clips():
        counts = ErrorHistogram()
        frames = zip(rainy.frames, dry.frames, model.iter_results(rainy), strict=True)
        for before, clean, result in islice(frames, WARM_UP_FRAME_COUNT, None):
            counts.add(before, clean, result.image, result.codes)
        values.append(compute_calibration_metrics(counts, result.tables).get_point_estimates())
    number_formats = {"coverage_90": ".1%", "miscalibration_area": ".3f", "ence": ".2f"}
    number_formats["confident_errors"] = ".1%"
    return {
        name: format_mean_and_values([v[name] for v in values], number_format)
        for name, number_format in number_formats.items()
    }


def measure_inference_fraction(model: ModelMethod, footage: Footage) -> Row:
    """Return the fraction of distinct frames on which the network runs."""
    row = {}
    for name in FIXED_CAMERA_CLIPS | DRY_CLIPS:
        clip, stream = footage.read_clip(name, LONG_FRAME_COUNT), model.derain.open_stream()
        for frame_index, frame in enumerate(clip.frames):
            stream.push(frame, frame_index / clip.frame_rate)
        stream.flush()
        row[name] = f"{stream.network_runs / stream.frame_count:.0%}"
    return row


def measure_brightness_drift(model: ModelMethod, footage: Footage) -> Row:
    """Measure on a static scene with independent noise and one second of looped synthetic rain."""
    scene, rng = (
        footage.read_clip("pedestrians.avi", 1).frames[:, :160, :320],
        np.random.default_rng(1),
    )
    rain = render_rainy_clip(
        scene.repeat(30, axis=0), RainPreset((MIDDLE, NEAR), edited=True), rng
    )[0]
    noisy = (rain[n % 30] + rng.normal(0, 2, (160, 320, 1)) for n in range(DRIFT_FRAME_COUNT))
    frames = (np.rint(frame).clip(0, 255).astype(np.uint8) for frame in noisy)
    levels = np.array([result.image.mean() for result in model.derain.stream(frames, 30)])
    return {
        "Last 30 frames less frames 30 to 60": f"{levels[-30:].mean() - levels[30:60].mean():+.3f}",
        "Less the dry scene": f"{levels[-30:].mean() - scene.mean():+.3f}",
    }


METHOD_MEASUREMENTS = {
    "quality": measure_quality,
    "hard": measure_hard_cases,
    "objects": measure_small_objects,
    "motion": measure_motion_detection,
}
MODEL_MEASUREMENTS = {
    "calibration": measure_calibration,
    "detection": measure_rain_detection,
    "idling": measure_inference_fraction,
    "drift": measure_brightness_drift,
}


def load_models(directories: list[Path], name: str) -> dict[str, ModelMethod]:
    return {
        f"`{model.name}`, {artifact.format}": ModelMethod(
            open_workstation_derainer(bundle, model, artifact)
        )
        for bundle in map(Bundle.open, directories)
        for model in bundle.find_models(name)
        for artifact in model.artifacts
    }


def print_table(title: str, rows: dict[str, Row]) -> None:
    columns = [*next(iter(rows.values()))]
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row.values())} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clips", type=Path, metavar="CLIPS")
    parser.add_argument("bundles", nargs="*", type=Path, metavar="BUNDLE")
    parser.add_argument("--model", default=VIDEO, help=f"the model to select (default: {VIDEO})")
    parser.add_argument("--only", nargs="+", choices=[*METHOD_MEASUREMENTS, *MODEL_MEASUREMENTS])
    parser.add_argument("--no-filters", action="store_true", help="skip ffmpeg's filters")
    options = parser.parse_args()

    footage, models = Footage(options.clips), load_models(options.bundles, options.model)
    filters = {} if options.no_filters else {name: FilterMethod(g) for name, g in FILTERS.items()}
    for title in options.only or [*METHOD_MEASUREMENTS, *MODEL_MEASUREMENTS]:
        if title in METHOD_MEASUREMENTS:
            methods: dict[str, Method] = {**models, **filters}
            rows = {
                name: METHOD_MEASUREMENTS[title](method, footage)
                for name, method in methods.items()
            }
        else:
            rows = {
                name: MODEL_MEASUREMENTS[title](model, footage) for name, model in models.items()
            }
        print_table(title.capitalize(), rows)


if __name__ == "__main__":
    main()
