"""`edge_derain.evaluate`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from edge_derain.api.default_bundle import is_model_reference
from edge_derain.checkpoints.shipped import get_model_name
from edge_derain.evaluation.directory_clips import ClipsWithProgress
from edge_derain.evaluation.scores import RAINY_INPUT, compute_mean_metrics
from edge_derain.evaluation.streams import make_artifact_stream_factory
from edge_derain.runtime.checks.dataset.clips import group_pairs_for_model
from edge_derain.runtime.checks.dataset.discovery import find_evaluation_pairs
from edge_derain.runtime.checks.image_metrics import ImageMetrics
from edge_derain.runtime.checks.probe import NamedPair
from edge_derain.runtime.checks.scoring import StreamFactory
from edge_derain.runtime.inference.bundle import Bundle
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.validation import AnyPath, translate_os_errors


@dataclass(frozen=True)
class Evaluation:
    """Mean scores over a directory's pairs. `evaluate --json` prints these fields."""

    pairs: int
    results: dict[str, ImageMetrics]
    """Of "rainy input" and of each network. In a bundle of two models, the names of the second
    one's artifacts start with its name."""
    models: dict[str, str]
    """For each network in `results`, the name of its model."""


class _Networks(NamedTuple):
    model: str
    kind: str
    streams: dict[str, StreamFactory]


@translate_os_errors()
def evaluate(model: AnyPath, *, data: AnyPath) -> Evaluation:
    """Measure PSNR and SSIM on rainy/clean pairs.

    Args:
        model: A bundle, whose every artifact is run. Or a checkpoint or a shipped model's name,
            which is run in float and, if it is quantized, in simulated INT8.
        data: A directory of pairs. A video model takes consecutive frames as clips.

    Raises:
        DerainError: The model or the pairs cannot be read.
    """
    name, pairs = os.fspath(model), find_evaluation_pairs(Path(data))
    is_bundle = Path(name).is_dir() and not is_model_reference(name)
    results: dict[str, ImageMetrics] = {}
    models: dict[str, str] = {}
    for networks in _iter_bundle_networks(name) if is_bundle else [_load_checkpoint_networks(name)]:
        clips = (
            (NamedPair(pair.rainy.name, *pair.read()) for pair in clip)
            for clip in ClipsWithProgress(group_pairs_for_model(networks.kind, pairs))
        )
        results |= compute_mean_metrics(
            networks.streams, clips, with_input=RAINY_INPUT not in results
        )
        models |= dict.fromkeys(networks.streams, networks.model)
    return Evaluation(len(pairs), results, models)


def _iter_bundle_networks(directory: str) -> Iterator[_Networks]:
    bundle = Bundle.open(directory)
    for index, model in enumerate(bundle.models):
        prefix, streams = f"{model.name}: " if index else "", {}
        for artifact in model.artifacts:
            derain = Derainer(bundle, model=model, artifact=artifact)
            name = f"{prefix}{artifact.format} on {derain.backend.name}"
            streams[name] = make_artifact_stream_factory(derain)
        yield _Networks(model.name, model.kind, streams)


def _load_checkpoint_networks(model: str) -> _Networks:
    # Imported here, so that evaluating a bundle does not import PyTorch.
    from edge_derain.checkpoints.checkpoint import load_model
    from edge_derain.evaluation.predictors import (
        make_float_stream_factory,
        make_simulated_stream_factory,
    )
    from edge_derain.models.architectures import get_architecture

    checkpoint = load_model(model)
    streams = {"float": make_float_stream_factory(checkpoint)}
    if checkpoint.quantized:
        streams["INT8, simulated"] = make_simulated_stream_factory(checkpoint, "int8", rounded=True)
    return _Networks(get_model_name(model), get_architecture(checkpoint.architecture).kind, streams)
