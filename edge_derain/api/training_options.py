"""Converting the options of `train`, `quantize` and `export` into a training job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import cv2
import torch

from edge_derain.api.defaults import DEVICES, RAIN_TYPES
from edge_derain.checkpoints.checkpoint import Checkpoint, load_model
from edge_derain.data.sources import get_rain_type, open_sources
from edge_derain.evaluation.predictors import (
    make_float_stream_factory,
    make_simulated_stream_factory,
)
from edge_derain.models.architectures import get_architecture
from edge_derain.runtime.checks.preservation.metrics import Preservation, measure_preservation
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.validation import (
    AnyPath,
    require_choice,
    require_positive,
    require_positive_integers,
)
from edge_derain.training.distributed import distributed_context
from edge_derain.training.loop import Budget, TrainingJob
from edge_derain.training.perceptual import PerceptualLoss
from edge_derain.training.recipes import Recipe
from edge_derain.uncertainty.tabulation import INT8


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train` or `quantize`. It is path-like, and refers to the checkpoint."""

    path: Path
    """The checkpoint that was written."""
    steps: int = 0
    minutes: float = 0.0
    initial_validation_psnr_y: float | None = None
    """In dB, before the first step. None if there were too few images for a validation split."""
    validation_psnr_y: float | None = None
    """In dB, after the last step."""
    is_main_process: bool = True
    """Under torchrun, only the main process writes the checkpoint and has the metrics."""
    initial_preservation: Preservation | None = None
    """On the built-in scenes, of the float model that the run started from, if there was one."""
    preservation: Preservation | None = None
    """The same for the result: in float after `train`, and in INT8 after `quantize`."""

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint | None, path: Path, initial: Checkpoint | None
    ) -> Self:
        """Describe `checkpoint`, which is None outside the main process, beside `initial`."""
        if checkpoint is None:
            return cls(path, is_main_process=False)
        record = checkpoint.provenance[-1]
        scores = record["initial_validation_psnr_y"], record["validation_psnr_y"]
        return cls(
            path,
            record["steps"],
            record["minutes"],
            *scores,
            initial_preservation=_measure_preservation(replace(initial, quantized=None))
            if initial
            else None,
            preservation=_measure_preservation(checkpoint),
        )

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The options that `train` and `quantize` have in common. `train` describes them."""

    data: Sequence[Path]
    clean: Sequence[Path]
    rain: str | None
    teacher: AnyPath | None
    vgg: AnyPath | None
    learning_rate: float | None
    crop: int | None
    batch: int | None
    no_mirror: bool
    seed: int
    device: str | None
    threads: int | None

    def __post_init__(self) -> None:
        require_positive(learning_rate=self.learning_rate)
        require_positive_integers(crop=self.crop, batch=self.batch, threads=self.threads)
        require_choice("rain", self.rain, RAIN_TYPES)
        require_choice("device", self.device, DEVICES)
        if self.rain and not self.clean:
            raise DerainError(
                "`rain` selects the synthetic rain for `clean`. Pass `clean`, or omit `rain`."
            )

    @contextmanager
    def open_job(
        self, recipe: Recipe, budget: Budget, model: Checkpoint | None
    ) -> Iterator[TrainingJob]:
        """Yield the job. Unset options default to `recipe` and to the rain type of `model`."""
        if self.vgg and not recipe.losses.perceptual:
            raise DerainError(
                "This recipe has no perceptual loss. Omit `vgg`, or set `recipe` to fast."
            )
        rain = self.rain or get_rain_type(model.float_provenance if model else ())
        sources = open_sources(self.data, self.clean, rain)
        teacher = load_model(os.fspath(self.teacher)) if self.teacher else None
        perceptual = PerceptualLoss(Path(self.vgg)) if self.vgg else None
        seed = abs(self.seed) % 2**64
        with limit_threads(self.threads), distributed_context(self.device) as process:
            recipe = self._override_recipe(recipe.with_device_defaults(process.device.type))
            yield TrainingJob(sources, recipe, budget, process, seed, teacher, perceptual)

    def _override_recipe(self, recipe: Recipe) -> Recipe:
        sampling = replace(
            recipe.sampling,
            crop=self.crop or recipe.sampling.crop,
            batch=self.batch or recipe.sampling.batch,
            mirror=not self.no_mirror,
        )
        learning_rate = self.learning_rate or recipe.learning_rate
        return replace(recipe, sampling=sampling, learning_rate=learning_rate)


def _measure_preservation(checkpoint: Checkpoint) -> Preservation:
    """Measure the INT8 graph if `checkpoint` has one, or else the float network."""
    if checkpoint.quantized is None:
        open_stream = make_float_stream_factory(checkpoint)
    else:
        open_stream = make_simulated_stream_factory(checkpoint, INT8, rounded=True)
    return measure_preservation(open_stream, get_architecture(checkpoint.architecture).kind)


def make_budget(steps: int | None, minutes: float | None, default_minutes: float) -> Budget:
    """Return the budget, which is `default_minutes` if `steps` and `minutes` are both None."""
    require_positive_integers(steps=steps)
    require_positive(minutes=minutes)
    return Budget(steps, minutes) if steps or minutes else Budget(minutes=default_minutes)


@contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """Set the thread counts of OpenCV and PyTorch, and restore them on exit."""
    opencv_thread_count, torch_thread_count = cv2.getNumThreads(), torch.get_num_threads()
    cv2.setNumThreads(1)  # crops are too small to benefit from threads
    torch.set_num_threads(thread_count or torch_thread_count)
    try:
        yield
    finally:
        cv2.setNumThreads(opencv_thread_count)
        torch.set_num_threads(torch_thread_count)
