"""Writing a model's probe: its pairs, and the outputs of each artifact and the float model."""

import io
import json
import zipfile
from collections.abc import Iterable
from dataclasses import asdict
from itertools import count, islice

import cv2
import numpy as np

from edge_derain.bundling.probe_pairs import ProbeClips
from edge_derain.bundling.verification import BYTE_ROUNDING_TOLERANCE, NOISE_TOLERANCE_FACTOR
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.data.sources import ImagePair
from edge_derain.evaluation.comparison import Comparison, EvaluationAccumulator, compare_networks
from edge_derain.evaluation.predictors import make_simulated_stream_factory
from edge_derain.evaluation.recalibration import get_calibration_image_hashes
from edge_derain.formats.artifacts import add_file, open_workstation_derainer
from edge_derain.runtime.checks import probe as layout
from edge_derain.runtime.checks.metrics import compute_calibration_metrics
from edge_derain.runtime.checks.probe import NamedPair, Probe
from edge_derain.runtime.checks.scoring import derain_clips
from edge_derain.runtime.inference.bundle import PROBE, PROBE_IMAGES, Bundle, Model
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.temporal.stream import STREAM_VERSION


def add_probe(
    bundle: Bundle, model: Model, checkpoint: Checkpoint, probe_clips: ProbeClips
) -> Comparison:
    """Write the probe of `model`, and return each network's results on it."""
    indices, archive_content = count(), io.BytesIO()
    with zipfile.ZipFile(archive_content, "w") as archive:
        clips = [
            [_add_pair(archive, next(indices), pair) for pair in clip] for clip in probe_clips.clips
        ]
    add_file(bundle, model.get_file_path(PROBE_IMAGES), archive_content.getvalue())
    derainers = (open_workstation_derainer(bundle, model, artifact) for artifact in model.artifacts)
    comparison = compare_networks(checkpoint, derainers, clips)

    unrounded = {}
    for precision in {artifact.precision for artifact in model.artifacts}:
        results = derain_clips(
            make_simulated_stream_factory(checkpoint, precision, rounded=False), clips
        )
        unrounded[precision] = _flatten_results(
            result for *_, result in islice(results, layout.REFERENCE_PAIR_COUNT)
        )
    references = {}
    for artifact in model.artifacts:
        accumulator = comparison.artifacts[artifact.format]
        outputs, content = _flatten_results(accumulator.first), io.BytesIO()
        np.save(content, outputs)
        file = model.get_file_path(layout.get_reference_path(artifact.format))
        add_file(bundle, file, content.getvalue())
        # Allow another runtime the same deviation that verification allows this one.
        noise = layout.compute_output_differences(outputs, unrounded[artifact.precision])
        tolerances = {
            key: NOISE_TOLERANCE_FACTOR * rms + BYTE_ROUNDING_TOLERANCE
            for key, rms in noise.items()
        }
        references[artifact.format] = _compute_metrics(accumulator) | {"tolerances": tolerances}

    lengths = [*map(len, clips)]
    probe = Probe(
        probe_clips.description,
        probe_clips.skip_reason,
        sum(lengths),
        get_calibration_image_hashes(checkpoint),
        _compute_metrics(comparison.in_float),
        references,
        probe_clips.credits,
        lengths,
        probe_clips.real_rain,
        stream_version=STREAM_VERSION,
    )
    add_file(bundle, model.get_file_path(PROBE), json.dumps(asdict(probe), indent=2).encode())
    return comparison


def _add_pair(archive: zipfile.ZipFile, index: int, pair: ImagePair) -> NamedPair:
    names = layout.get_pair_names(index)
    for name, rgb in zip(names, pair, strict=True):
        encoded = cv2.imencode(".png", rgb[..., ::-1], [cv2.IMWRITE_PNG_COMPRESSION, 3])[1]
        archive.writestr(zipfile.ZipInfo(name), encoded.tobytes())  # without the current time
    return NamedPair(names[0], *pair)


def _flatten_results(results: Iterable[Derained]) -> np.ndarray:
    return layout.flatten_outputs((result.image, result.codes) for result in results)


def _compute_metrics(accumulator: EvaluationAccumulator) -> dict[str, float]:
    return compute_calibration_metrics(accumulator.counts, accumulator.tables).get_point_estimates()
