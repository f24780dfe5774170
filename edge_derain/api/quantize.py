"""`edge_derain.quantize`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from edge_derain.api.defaults import DEFAULT_QUANTIZATION_MINUTES
from edge_derain.api.training_options import JobOptions, TrainingResult, make_budget
from edge_derain.checkpoints.checkpoint import Checkpoint, extract_prefixed_entries, load_model
from edge_derain.evaluation.recalibration import recalibrate_uncertainty
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.validation import AnyPath, to_paths, translate_os_errors
from edge_derain.training import qat
from edge_derain.training.loop import TrainingJob
from edge_derain.training.recipes import make_quantization_recipe
from edge_derain.training.state import lock_output
from edge_derain.uncertainty.tabulation import FLOAT, INT8


@translate_os_errors()
def quantize(
    model: AnyPath,
    *,
    out: AnyPath,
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
    """Run quantization-aware training, calibrate the uncertainty, and write a new checkpoint.

    An interrupted run resumes when it is called again with the same arguments.

    Args:
        model: A checkpoint or a shipped model's name.
        out: The new checkpoint, which also keeps the float weights. It must not exist yet.
        minutes: The default is 5, unless `steps` is given.

    The other arguments are those of `train`.

    Raises:
        DerainError: An argument or the data is invalid, or the model has no INT8 form.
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
    budget = make_budget(steps, minutes, DEFAULT_QUANTIZATION_MINUTES)
    checkpoint, output_path = load_model(os.fspath(model)), Path(out)
    recipe = make_quantization_recipe(checkpoint)
    state_path = output_path.parent / f"{output_path.name}.state"
    with options.open_job(recipe, budget, checkpoint) as job, lock_output(output_path, job.process):
        if output_path.exists():
            raise DerainError(f"{output_path} exists. Delete it, or choose another `out`.")
        quantized = quantize_and_calibrate(checkpoint, job, state_path)
        if job.process.is_main:
            quantized.save(output_path)
            state_path.unlink(missing_ok=True)
        return TrainingResult.from_checkpoint(
            quantized if job.process.is_main else None, output_path, checkpoint
        )


def quantize_and_calibrate(
    checkpoint: Checkpoint,
    job: TrainingJob,
    state_path: Path | None = None,
    formats: Sequence[str] = (),
) -> Checkpoint:
    """Return the checkpoint with a new INT8 graph, discarding the previous graph's tables."""
    quantized = _with_float_tables(qat.quantize(checkpoint, job, state_path))
    return (
        recalibrate_uncertainty(quantized, job.sources, formats)
        if job.process.is_main
        else quantized
    )


def _with_float_tables(checkpoint: Checkpoint) -> Checkpoint:
    """Replace the INT8 tables by those of the float network, which the new graph approximates.

    These remain in use only if there are too few validation images to recalibrate.
    """
    calibration = checkpoint.calibration
    retained = {name: values for name, values in calibration.items() if "/" not in name}
    for parameter, values in extract_prefixed_entries(f"{FLOAT}/", calibration).items():
        retained[f"{FLOAT}/{parameter}"] = retained[f"{INT8}/{parameter}"] = values
    return replace(checkpoint, calibration=retained)
