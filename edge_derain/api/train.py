"""`edge_derain.train`."""

import os
from collections.abc import Iterable
from pathlib import Path

from edge_derain.api.defaults import DEFAULT_ARCHITECTURE, DEFAULT_TRAINING_MINUTES, RECIPES
from edge_derain.api.training_options import JobOptions, TrainingResult, make_budget
from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.runtime.validation import (
    AnyPath,
    require_choice,
    require_positive,
    to_paths,
    translate_os_errors,
)
from edge_derain.training import float_training
from edge_derain.training.recipes import get_recipe
from edge_derain.training.state import lock_output


@translate_os_errors()
def train(
    *,
    out: AnyPath,
    model: str | None = None,
    init: AnyPath | None = None,
    recipe: str = "fast",
    boldness: float | None = None,
    data: AnyPath | Iterable[AnyPath] = (),
    clean: AnyPath | Iterable[AnyPath] = (),
    rain: str | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    teacher: AnyPath | None = None,
    vgg: AnyPath | None = None,
    learning_rate: float | None = None,
    crop: int | None = None,
    batch: int | None = None,
    no_mirror: bool = False,
    seed: int = 0,
    device: str | None = None,
    threads: int | None = None,
) -> TrainingResult:
    """Train a float model in the directory `out`, or resume the run in that directory.

    Args:
        out: The run directory. The checkpoint in it is model.safetensors.
        model: The architecture. The default is that of `init`, or else umffnet-t.
        init: A checkpoint or a shipped model's name, to fine-tune.
        recipe: "fast", or "paper" for the hyperparameters of the architecture's paper.
        boldness: The loss weight of missed streaks. Above 1, ambiguous streaks are removed too.
            The default is 1, or that of `init` when there is no `data`.
        data: One or more directories of rainy/clean pairs.
        clean: One or more directories of rain-free images or videos to add synthetic rain to.
        rain: "streaks", "drops" or "both", for `clean`. The default is what `init` was trained
            on, or else streaks.
        minutes: The budget of the whole run. The default is 30, unless `steps` is given.
        steps: The budget in optimizer steps. With `minutes`, the first one reached ends the run.
        teacher: A checkpoint or a shipped model's name, to distil from.
        vgg: A file of VGG-19 weights, which adds a perceptual loss.
        learning_rate: The peak learning rate. This, `crop` and `batch` default to the recipe's.
        crop: The side of a training crop, in pixels.
        batch: The batch size of each process.
        no_mirror: Disable horizontal flips, for benchmarks whose test rain has one direction.
        seed: Seeds the weights, the crops and the synthetic rain.
        device: "cpu" or "cuda". The default is CUDA if available.
        threads: The default is all cores.

    Raises:
        DerainError: An argument or the data is invalid, or the loss became NaN or infinite.
    """
    options = JobOptions(
        data=to_paths(data),
        clean=to_paths(clean),
        rain=rain,
        teacher=teacher,
        vgg=vgg,
        learning_rate=learning_rate,
        crop=crop,
        batch=batch,
        no_mirror=no_mirror,
        seed=seed,
        device=device,
        threads=threads,
    )
    budget = make_budget(steps, minutes, DEFAULT_TRAINING_MINUTES)
    require_choice("recipe", recipe, RECIPES)
    require_positive(boldness=boldness)

    initial_checkpoint = load_model(os.fspath(init)) if init else None
    architecture = model or (
        initial_checkpoint.architecture if initial_checkpoint else DEFAULT_ARCHITECTURE
    )
    # `boldness` compensates for the gap between synthetic and real rain. With `data`, the model
    # trains on real rain, so the value of `init` is not inherited.
    default_boldness = (
        initial_checkpoint.boldness if initial_checkpoint and not options.data else 1.0
    )
    training_recipe = get_recipe(recipe, architecture, fine_tuning=initial_checkpoint is not None)
    training_recipe = training_recipe.with_boldness(boldness or default_boldness)
    checkpoint_path = Path(out) / float_training.MODEL_FILE
    with (
        options.open_job(training_recipe, budget, initial_checkpoint) as job,
        lock_output(checkpoint_path, job.process),
    ):
        trained = float_training.train(architecture, job, Path(out), initial_checkpoint)
        return TrainingResult.from_checkpoint(trained, checkpoint_path, initial_checkpoint)
