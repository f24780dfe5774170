"""Float training: from random weights, by fine-tuning or by distillation."""

from pathlib import Path

import torch

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.networks import build_float_network, extract_weights
from edge_derain.models.architectures import get_architecture
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import compute_sha256
from edge_derain.training.loop import TrainingJob, fit, run_initial_validation
from edge_derain.training.monitor import Monitor
from edge_derain.training.provenance import get_run_identity, make_provenance_record
from edge_derain.training.state import StateFile, TrainingProgress
from edge_derain.training.validation import Validation

MODEL_FILE = "model.safetensors"
STATE_FILE = "state.safetensors"


def train(
    architecture_name: str, job: TrainingJob, output_directory: Path, init: Checkpoint | None = None
) -> Checkpoint | None:
    """Train into `output_directory`, or resume the run in it. Only rank 0 returns a checkpoint."""
    if init and init.architecture != architecture_name:
        raise DerainError(
            f"`init` is a {init.architecture} checkpoint, but `model` is {architecture_name}. "
            "Omit `model` to fine-tune, or pass the checkpoint as `teacher` to distil."
        )
    if (output_directory / MODEL_FILE).exists() and not (output_directory / STATE_FILE).exists():
        raise DerainError(
            f"{output_directory} contains a finished run. Choose another `out`, and set `init` "
            f"to {output_directory / MODEL_FILE} to continue training."
        )
    torch.manual_seed(job.seed)
    architecture = get_architecture(architecture_name)
    job.validate_crop_size(architecture_name)
    network = build_float_network(init) if init else architecture.build()
    identity = {"architecture": architecture_name, "init": init and compute_sha256(init.to_bytes())}
    state = StateFile(output_directory / STATE_FILE, identity | get_run_identity(job))
    validation = Validation(architecture, job.sources)
    initial_score, job = run_initial_validation(network, validation, job)

    def save_checkpoint(progress: TrainingProgress, score: float | None = None) -> Checkpoint:
        record = make_provenance_record("train", job, progress, initial_score.psnr_y, score)
        init_provenance = init.float_provenance if init else ()
        checkpoint = Checkpoint(
            architecture_name, extract_weights(network), (*init_provenance, record)
        )
        checkpoint.save(output_directory / MODEL_FILE)
        return checkpoint

    monitor = Monitor(network, validation, output_directory, job.process.is_main)
    progress = fit(network, job, state, monitor, on_save=save_checkpoint)
    if not job.process.is_main:
        return None
    checkpoint = save_checkpoint(
        progress, validation.score(network, initial_score.clip_count).psnr_y
    )
    state.path.unlink(missing_ok=True)
    return checkpoint
