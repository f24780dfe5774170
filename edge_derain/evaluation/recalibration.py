"""Fitting a checkpoint's uncertainty tables on images that it was not trained on."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tqdm import tqdm

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.networks import build_float_network
from edge_derain.data.sources import (
    SYNTHESIS_WINDOW_SIZE,
    VALIDATION_FRACTION,
    Clip,
    DataSource,
    ImagePair,
    SyntheticRain,
    sample_clip_window,
)
from edge_derain.formats.artifacts import describe_model, open_workstation_derainer, write_artifact
from edge_derain.formats.table import FORMATS
from edge_derain.models.architectures import get_architecture
from edge_derain.models.inference import make_predictor, open_stream
from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.probe import compute_image_hash
from edge_derain.runtime.inference.bundle import IMAGE, VIDEO, Bundle
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.uncertainty.fitting import fit_parameters
from edge_derain.uncertainty.tabulation import FLOAT, INT8, build_nominal_tables

log = logging.getLogger(__name__)

# The INT8 runtimes round differently but have similar errors, so the fastest represents all.
DEFAULT_FORMAT = "openvino-int8"
# Rare missed streaks determine the smallest sigmas, so each image gets many rain samples.
RAIN_SAMPLES_PER_IMAGE = {IMAGE: 24, VIDEO: 8}
MAX_CROP_SIDE = 512
MIN_RELIABLE_IMAGE_COUNT = 20
MIN_RECALIBRATION_IMAGE_COUNT = 8

_IMAGE_HASHES_KEY, _ONLY_SYNTHETIC_KEY = "fitted_pictures", "only_synthetic_rain"
# Tables that were fitted to one version of the rain generator cannot be evaluated on another.
_GENERATOR_KEY, GENERATOR_VERSIONS = "generator", {IMAGE: 3, VIDEO: 4}


def recalibrate_uncertainty(
    checkpoint: Checkpoint, sources: Sequence[DataSource], formats: Sequence[str] = ()
) -> Checkpoint:
    """Return the checkpoint with new float and INT8 tables, fitted on the validation pairs.

    Each INT8 format among `formats` gets its own tables, fitted on that artifact's outputs.
    """
    kind = get_architecture(checkpoint.architecture).kind
    image_count = sum(len(source.validation) for source in sources)
    if not _has_enough_images(image_count, has_tables=bool(checkpoint.calibration)):
        return checkpoint
    streams = _open_streams(
        checkpoint, [name for name in formats if FORMATS[name].precision == INT8]
    )
    histograms = {name: ErrorHistogram() for name in streams}
    fingerprints: list[str] = []
    clips = _iter_calibration_clips(sources, kind, fingerprints)
    for clip in tqdm(clips, "Calibrating", unit="sample", disable=None, leave=False):
        for name, stream in streams.items():
            results = stream.run_clip(rainy for rainy, _ in clip)
            for (rainy, clean), result in zip(clip, results, strict=True):
                histograms[name].add(rainy, clean, result.image, result.codes)

    calibration = {
        f"{name}/{parameter}": values
        for name in streams
        for parameter, values in fit_parameters(histograms[name]).items()
    }
    calibration[_IMAGE_HASHES_KEY] = np.array(
        [int(digest, 16) for digest in sorted({*fingerprints})], np.uint64
    )
    calibration[_ONLY_SYNTHETIC_KEY] = np.array([not fingerprints])
    calibration[_GENERATOR_KEY] = np.array([GENERATOR_VERSIONS[kind]])
    return replace(checkpoint, calibration=calibration)


def get_calibration_image_hashes(checkpoint: Checkpoint) -> list[str]:
    """Return the fingerprints of the pairs that the tables were fitted on."""
    return [
        f"{image_hash:016x}" for image_hash in checkpoint.calibration.get(_IMAGE_HASHES_KEY, [])
    ]


def is_fitted_on_synthetic_rain(checkpoint: Checkpoint) -> bool:
    """Return whether the tables were fitted only on this release's synthetic rain."""
    calibration = checkpoint.calibration
    version = GENERATOR_VERSIONS[get_architecture(checkpoint.architecture).kind]
    return bool(
        np.any(
            calibration.get(_ONLY_SYNTHETIC_KEY, False)
            & (calibration.get(_GENERATOR_KEY) == version)
        )
    )


def sample_crop(pair: ImagePair, side: int, rng: np.random.Generator) -> ImagePair:
    """Return a random crop of at most `side` x `side`. Padding would bias the error statistics."""
    return sample_clip_window([pair], side, rng)[0]


def _has_enough_images(image_count: int, *, has_tables: bool) -> bool:
    """Return whether `image_count` validation images suffice to recalibrate. Warn if it is low."""
    if not image_count:
        log.warning("No images were left for validation, so the uncertainty is not refitted.")
        return False
    if image_count < MIN_RECALIBRATION_IMAGE_COUNT and has_tables:
        log.warning(
            "%d validation images are too few to improve on the model's own uncertainty tables, "
            "so those are kept. Refitting takes at least %d pairs or photographs in all.",
            image_count,
            MIN_RECALIBRATION_IMAGE_COUNT / VALIDATION_FRACTION,
        )
        return False
    if image_count < MIN_RELIABLE_IMAGE_COUNT:
        log.warning(
            "The uncertainty is fitted on only %d validation images. About 200 pairs or "
            "photographs in all give it the 40 that it needs to be reliable.",
            image_count,
        )
    return True


def _iter_calibration_clips(
    sources: Sequence[DataSource], kind: str, fingerprints: list[str]
) -> Iterator[Clip]:
    """Yield cropped validation clips, and append the hashes of real pairs to `fingerprints`.

    The hashes let later evaluations exclude the pairs that the tables were fitted on.
    """
    rng = np.random.default_rng(0)
    for source in sources:
        if isinstance(source, SyntheticRain):
            repeated = replace(
                source, validation=[*source.validation] * RAIN_SAMPLES_PER_IMAGE[kind]
            )
            for clip in repeated.iter_validation_clips(kind):
                yield sample_clip_window(clip, SYNTHESIS_WINDOW_SIZE, rng)
        else:
            for clip in source.iter_validation_clips(kind):
                fingerprints += [compute_image_hash(clean) for _, clean in clip]
                yield sample_clip_window(clip, MAX_CROP_SIDE, rng)


def _open_streams(checkpoint: Checkpoint, int8_formats: Sequence[str]) -> dict[str, Stream]:
    """Return a stream for each set of tables, keyed by its prefix in `checkpoint.calibration`."""
    architecture = get_architecture(checkpoint.architecture)
    float_predictor = make_predictor(build_float_network(checkpoint), architecture)
    streams = {FLOAT: open_stream(float_predictor, architecture.kind, build_nominal_tables())}
    if checkpoint.quantized is not None:
        first, *others = int8_formats or [DEFAULT_FORMAT]
        streams[INT8] = _open_artifact_stream(checkpoint, first)
        streams |= {name: _open_artifact_stream(checkpoint, name) for name in others}
    return streams


def _open_artifact_stream(checkpoint: Checkpoint, artifact_format: str) -> Stream:
    assert checkpoint.quantized is not None
    with TemporaryDirectory() as directory:  # the backend reads its files on loading
        model = describe_model(checkpoint, checkpoint.architecture)
        bundle = Bundle(Path(directory), "calibration", backends=[], models=[model], hashes={})
        artifact = write_artifact(bundle, model, checkpoint, artifact_format, checkpoint.quantized)
        return open_workstation_derainer(bundle, model, artifact).open_stream(always_on=True)
