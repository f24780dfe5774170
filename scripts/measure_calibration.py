"""Print the PSNR and calibration of every INT8 artifact of some bundles, as a Markdown table.

    python scripts/measure_calibration.py bundles/x86 bundles/arm --data Rain100L/test
    python scripts/measure_calibration.py bundles/x86 bundles/arm --clean Rain100L/test/clean

Brackets hold 95% confidence intervals. A value that misses its goal is in bold, and makes the
exit status 1. The goals are stricter than calibration/limits.toml: they assume a hundred images.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edge_derain.data.sources import get_rain_type
from edge_derain.data.synthetic.clips import synthesize_clip
from edge_derain.data.synthetic.rain_types import add_synthetic_rain
from edge_derain.evaluation.comparison import (
    EvaluationAccumulator,
    compare_networks,
    load_bundled_checkpoint,
    open_int8_derainers,
)
from edge_derain.runtime.checks.dataset.clips import group_pairs_for_model
from edge_derain.runtime.checks.dataset.discovery import find_pairs
from edge_derain.runtime.checks.limits import Limit
from edge_derain.runtime.checks.metrics import compute_calibration_metrics
from edge_derain.runtime.checks.probe import HeldOutClips, NamedPair, Probe
from edge_derain.runtime.checks.verdicts import METRIC_FORMATS, Estimate, MetricFormat
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import CHECKPOINT, VIDEO, Bundle, Model
from edge_derain.runtime.media.image_reader import list_images_recursively, read_rgb
from edge_derain.uncertainty.tabulation import FLOAT, build_nominal_tables

GOALS = {
    "miscalibration_area": Limit(max=0.015),
    "coverage_90": Limit(0.89, 0.91),
    "rain_coverage_90": Limit(0.86, 0.94),
    "ence": Limit(max=0.10),
    "ause_ratio": Limit(max=1.05),
}
COLUMNS = {name: METRIC_FORMATS[name] for name in GOALS} | {
    "miscalibration_area": MetricFormat("miscalibration area", ".4f"),
    "ause_ratio": MetricFormat("AUSE over float's", ".3f"),
    "interval_coverage_90": MetricFormat("coverage of interval(0.9)", ".1%"),
    "coverage_before": MetricFormat("90% coverage before recalibration", ".1%"),
}

CLIP_FRAME_COUNT = 6

Clip = list[NamedPair]
Samples = dict[str, np.ndarray]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundles", nargs="+", type=Path, metavar="BUNDLE")
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--data", type=Path, metavar="DIR", help="rainy/clean pairs")
    data.add_argument("--clean", type=Path, metavar="DIR", help="photos that were not trained on")
    parser.add_argument(
        "--draws", type=int, default=2, help="rain samples for each photo (default: 2)"
    )
    options = parser.parse_args()

    _print_row(
        ["model", "artifact", "pairs", "PSNR Y, dB", *(style.label for style in COLUMNS.values())]
    )
    _print_row(["---"] * (len(COLUMNS) + 4))
    any_missed = False
    for model, artifact, samples in _iter_rows(options):
        cells = [str(len(samples["psnr_y"])), f"{samples['psnr_y'].mean():.3f}"]
        for name, style in COLUMNS.items():
            value, text = (
                samples[name][0],
                Estimate.from_samples(samples[name]).format_with_interval(style.format_spec),
            )
            missed = artifact != FLOAT and not GOALS.get(name, Limit()).overlaps(value, value)
            cells.append(f"**{text}**" if missed else text)
            any_missed |= missed
        _print_row([model, artifact, *cells])
    return int(any_missed)


def _iter_rows(options: argparse.Namespace) -> Iterator[tuple[str, str, Samples]]:
    by_checkpoint = defaultdict(list)  # so that the slow float network runs only once
    for directory in options.bundles:
        bundle = Bundle.open(directory)
        for model in bundle.models:
            by_checkpoint[bundle.hashes[model.get_file_path(CHECKPOINT)]].append((bundle, model))
    for bundled_models in by_checkpoint.values():
        bundle, model = bundled_models[0]
        clips = (
            _load_paired_clips(options.data, bundle, model)
            if options.data
            else _synthesize_clips(options, model)
        )
        clips.sort(key=lambda clip: clip[0].rainy.shape)  # runtimes recompile per size
        derainers = [derain for entry in bundled_models for derain in open_int8_derainers(*entry)]
        comparison = compare_networks(load_bundled_checkpoint(bundle, model), derainers, clips)
        float_samples = _compute_samples(comparison.in_float)
        yield model.name, FLOAT, float_samples | {"ause_ratio": np.ones(1)}
        for name, accumulator in comparison.artifacts.items():
            samples = _compute_samples(accumulator)
            yield (
                model.name,
                name,
                samples | {"ause_ratio": samples["ause"] / float_samples["ause"]},
            )


def _load_paired_clips(directory: Path, bundle: Bundle, model: Model) -> list[Clip]:
    clips = group_pairs_for_model(model.kind, find_pairs(directory))
    fitted_hashes = Probe.from_bundle(bundle, model).fitted_pictures
    return [*filter(None, map(list, HeldOutClips(clips, fitted_hashes)))]


def _synthesize_clips(options: argparse.Namespace, model: Model) -> list[Clip]:
    if not (paths := list_images_recursively(options.clean)):
        raise DerainError(f"{options.clean} has no images.")
    clips, rain = [], get_rain_type(model.provenance)
    for photo_index, path in enumerate(paths):
        photo = read_rgb(path)
        # A three-element seed, so that this rain differs from that of validation.
        rngs = [
            np.random.default_rng([photo_index, sample_index, 1])
            for sample_index in range(options.draws)
        ]
        if model.kind == VIDEO:
            photo_clips = [
                [*zip(*synthesize_clip(photo, r, CLIP_FRAME_COUNT), strict=True)] for r in rngs
            ]
        else:  # in one clip, a photograph's samples are resampled together
            photo_clips = [[add_synthetic_rain(photo, rain, rng) for rng in rngs]]
        clips += [[NamedPair(path.name, *pair) for pair in clip] for clip in photo_clips]
    return clips


def _compute_samples(accumulator: EvaluationAccumulator) -> Samples:
    counts, tables = accumulator.counts, accumulator.tables
    return compute_calibration_metrics(counts, tables).samples | {
        "psnr_y": np.array(accumulator.scores),
        "rain_coverage_90": compute_calibration_metrics(counts, tables, "rain").samples[
            "coverage_90"
        ],
        "coverage_before": compute_calibration_metrics(counts, build_nominal_tables()).samples[
            "coverage_90"
        ],
    }


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except DerainError as error:
        raise SystemExit(f"error: {error}") from error
