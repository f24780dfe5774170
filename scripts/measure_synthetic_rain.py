"""Print what an image model gains on synthetic streaks, drops and both, as a Markdown table.

    python scripts/measure_synthetic_rain.py run/model.safetensors --clean Rain100L/test/clean
    python scripts/measure_synthetic_rain.py bundles/x86 bundles/arm --clean Rain100L/test/clean

Give photographs that the model was not trained on. PSNR is on Y, and its mean is over frames. A
dry frame has no finite PSNR to improve on, so only frames with rain count. The rank correlation is
between sigma and the error, over all pixels. Brackets hold 95% confidence intervals.
"""

import argparse
from pathlib import Path

import numpy as np

from edge_derain.api.default_bundle import is_model_reference
from edge_derain.checkpoints.checkpoint import Checkpoint, load_model
from edge_derain.data.synthetic.rain_types import MIXED_RAIN_PROBABILITIES, add_rain_of_type
from edge_derain.evaluation.comparison import (
    EvaluationAccumulator,
    compare_networks,
    load_bundled_checkpoint,
    open_int8_derainers,
)
from edge_derain.runtime.checks.image_metrics import compute_psnr_y
from edge_derain.runtime.checks.metrics import compute_calibration_metrics
from edge_derain.runtime.checks.probe import NamedPair
from edge_derain.runtime.checks.verdicts import Estimate
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import IMAGE, Bundle, choose_model
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.media.image_reader import list_images_recursively, read_rgb
from edge_derain.uncertainty.tabulation import FLOAT

HEADER = "model", "rain", "frames", "input, dB", "output, dB", "gain, dB", "rank correlation"
RESAMPLE_COUNT = 1000


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", metavar="MODEL|BUNDLE")
    parser.add_argument("--clean", required=True, type=Path, metavar="DIR", help="rain-free photos")
    parser.add_argument(
        "--rain", nargs="+", choices=MIXED_RAIN_PROBABILITIES, default=[*MIXED_RAIN_PROBABILITIES]
    )
    options = parser.parse_args()
    if not (photos := [*map(read_rgb, list_images_recursively(options.clean))]):
        raise DerainError(f"{options.clean} has no images.")
    photos.sort(key=np.shape)  # runtimes recompile whenever the size changes

    print("", *HEADER, "", sep=" | ")
    print("", *["---"] * len(HEADER), "", sep=" | ")
    for checkpoint, derainers in map(_load_networks, options.models):
        for rain in options.rain:
            clips = _synthesize_clips(photos, rain)
            input_scores = [compute_psnr_y(pair.rainy, pair.clean) for (pair,) in clips]
            comparison = compare_networks(checkpoint, derainers, clips)
            for name, accumulator in {FLOAT: comparison.in_float, **comparison.artifacts}.items():
                cells = _format_cells(input_scores, accumulator)
                print("", f"{checkpoint.architecture}, {name}", rain, *cells, "", sep=" | ")


def _load_networks(model: str) -> tuple[Checkpoint, list[Derainer]]:
    if Path(model).is_dir() and not is_model_reference(model):
        bundle = Bundle.open(model)
        image_model = choose_model(bundle.models, IMAGE)
        return load_bundled_checkpoint(bundle, image_model), open_int8_derainers(
            bundle, image_model
        )
    return load_model(model), []


def _synthesize_clips(photos: list[np.ndarray], rain: str) -> list[list[NamedPair]]:
    """Return clips of one frame each."""
    # A two-element seed, so that this rain differs from that of validation.
    pairs = (add_rain_of_type(p, rain, np.random.default_rng([n, 2])) for n, p in enumerate(photos))
    if not (clips := [[NamedPair("", *pair)] for pair in pairs if not np.array_equal(*pair)]):
        raise DerainError("No synthesized frame has rain. Add photographs to --clean.")
    return clips


def _format_cells(input_scores: list[float], accumulator: EvaluationAccumulator) -> list[str]:
    before, after = np.array(input_scores), np.array(accumulator.scores)
    gains = after - before
    resampled = np.random.default_rng(0).choice(gains, (RESAMPLE_COUNT, len(gains))).mean(axis=1)
    return [
        str(len(gains)),
        f"{before.mean():.2f}",
        f"{after.mean():.2f}",
        Estimate.from_samples([gains.mean(), *resampled]).format_with_interval(".2f"),
        Estimate.from_samples(
            compute_calibration_metrics(accumulator.counts, accumulator.tables).samples[
                "rank_correlation"
            ]
        ).format_with_interval(".2f"),
    ]


if __name__ == "__main__":
    try:
        main()
    except (DerainError, OSError) as error:
        raise SystemExit(f"error: {error}") from error
