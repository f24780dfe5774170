"""Running the float model and a bundle's artifacts side by side, in constant memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.evaluation.predictors import make_float_stream_factory
from edge_derain.evaluation.streams import make_artifact_stream_factory
from edge_derain.formats.artifacts import open_workstation_derainer
from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.image_metrics import compute_psnr_y
from edge_derain.runtime.checks.probe import REFERENCE_PAIR_COUNT, NamedPair
from edge_derain.runtime.checks.scoring import Clips, derain_side_by_side
from edge_derain.runtime.inference.bundle import CHECKPOINT, Bundle, Model
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.tables import Tables, get_table_rows
from edge_derain.uncertainty.tabulation import FLOAT, INT8, get_tables

WORST_IMAGE_COUNT = 3
SIGMA_EDGES = np.geomspace(0.05, 100, 61)
_SIGMA_BINS = len(SIGMA_EDGES) - 1


class Example(NamedTuple):
    psnr_y: float
    input_psnr_y: float
    scene_index: int
    pair: NamedPair
    result: Derained


@dataclass
class EvaluationAccumulator:
    """Accumulates one network's errors, scores and examples."""

    tables: Tables
    runtime: str
    counts: ErrorHistogram = field(default_factory=ErrorHistogram)
    scores: list[float] = field(default_factory=list)
    """Each image's PSNR on Y."""
    first: list[Derained] = field(default_factory=list)
    """The results that a probe keeps for reference."""
    worst: list[Example] = field(default_factory=list)
    """Each from another scene, since the frames of one clip would all look the same."""
    rainiest: Example | None = None
    """The pair whose input has the lowest PSNR."""
    against_float: np.ndarray = field(default_factory=lambda: np.zeros([_SIGMA_BINS] * 2))
    """Pixels counted by this network's sigma (rows) and the float model's (columns)."""

    def add(self, scene_index: int, pair: NamedPair, result: Derained) -> None:
        self.counts.add(pair.rainy, pair.clean, result.image, result.codes, scene_index)
        self.scores.append(compute_psnr_y(result.image, pair.clean))
        self.first = [*self.first, result][:REFERENCE_PAIR_COUNT]
        input_psnr_y = compute_psnr_y(pair.rainy, pair.clean)
        latest = Example(self.scores[-1], input_psnr_y, scene_index, pair, result)
        if self.rainiest is None or input_psnr_y < self.rainiest.input_psnr_y:
            self.rainiest = latest
        examples = *self.worst, latest
        worst_of_scene: dict[int, Example] = {}
        for example in sorted(examples, key=lambda example: example.psnr_y):
            worst_of_scene.setdefault(example.scene_index, example)
        self.worst = [*worst_of_scene.values()][:WORST_IMAGE_COUNT]

    def compute_sigma_bins(self, result: Derained) -> np.ndarray:
        """Return each pixel's bin among SIGMA_EDGES."""
        bins = np.digitize(self.tables.sigma, SIGMA_EDGES[1:-1]).astype(np.uint8)
        return bins[get_table_rows(result.codes)]


@dataclass(frozen=True)
class Comparison:
    """One model's float network and artifacts, on the same pairs."""

    checkpoint: Checkpoint
    in_float: EvaluationAccumulator
    artifacts: dict[str, EvaluationAccumulator]
    """By format."""


def compare_networks(
    checkpoint: Checkpoint, derainers: Iterable[Derainer], clips: Clips
) -> Comparison:
    """Run the clips through the float network, and through the artifact of each derainer."""
    in_float = EvaluationAccumulator(get_tables(checkpoint, FLOAT), "PyTorch on the CPU")
    stream_factories, accumulators = [make_float_stream_factory(checkpoint)], {}
    by_format = {derain.backend.artifact.format: derain for derain in derainers}
    for name, derain in by_format.items():
        stream_factories.append(make_artifact_stream_factory(derain))
        accumulators[name] = EvaluationAccumulator(derain.tables, derain.backend.describe())

    for scene_index, pair, (float_result, *results) in derain_side_by_side(stream_factories, clips):
        in_float.add(scene_index, pair, float_result)
        float_bins = in_float.compute_sigma_bins(float_result)
        for accumulator, result in zip(accumulators.values(), results, strict=True):
            accumulator.add(scene_index, pair, result)
            bins, ranges = (
                [accumulator.compute_sigma_bins(result), float_bins],
                [0, _SIGMA_BINS] * 2,
            )
            accumulator.against_float += cv2.calcHist(bins, [0, 1], None, [_SIGMA_BINS] * 2, ranges)
    return Comparison(checkpoint, in_float, accumulators)


def load_bundled_checkpoint(bundle: Bundle, model: Model) -> Checkpoint:
    """Load the checkpoint that `model` was exported from."""
    file = model.get_file_path(CHECKPOINT)
    bundle.read(file)  # verifies its hash
    return Checkpoint.load(bundle.directory / file)


def open_int8_derainers(bundle: Bundle, model: Model) -> list[Derainer]:
    """Load each INT8 artifact of `model`, or each artifact if none is INT8."""
    int8 = [artifact for artifact in model.artifacts if artifact.precision == INT8]
    return [
        open_workstation_derainer(bundle, model, artifact) for artifact in int8 or model.artifacts
    ]
