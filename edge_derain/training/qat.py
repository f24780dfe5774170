"""Quantization-aware training of a float checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.networks import build_float_network
from edge_derain.models.architectures import get_architecture
from edge_derain.quantization.bias_correction import correct_bias
from edge_derain.quantization.lowering import lower_network
from edge_derain.quantization.ranges import (
    calibrate_activation_ranges,
    clamp_residual_if_non_positive,
)
from edge_derain.quantization.simulation import FakeQuantizedNetwork
from edge_derain.runtime.files import compute_sha256
from edge_derain.training.loop import (
    TrainingJob,
    fit,
    make_sampler,
    run_initial_validation,
)
from edge_derain.training.monitor import Monitor
from edge_derain.training.provenance import get_run_identity, make_provenance_record
from edge_derain.training.samples import Network, Sampler
from edge_derain.training.state import StateFile
from edge_derain.training.streams import GROUP_COUNT, StreamSampler
from edge_derain.training.validation import Validation

CALIBRATION_BATCH_COUNT = 24
WARM_UP_STEP_COUNT = 2 * GROUP_COUNT  # until most streams have a history of their own
MAX_CALIBRATION_BATCH_PIXELS = 200_000  # calibration runs on the CPU, also for a GPU's batches


def quantize(
    checkpoint: Checkpoint, job: TrainingJob, state_path: Path | None = None
) -> Checkpoint:
    """Return `checkpoint` with a trained INT8 graph added. The float weights are unchanged.

    The image output is distilled from the float model. The uncertainty is trained on the true
    errors, including quantization noise. The uncertainty tables are kept, so the caller must refit
    them.
    """
    job.validate_crop_size(checkpoint.architecture)
    torch.manual_seed(job.seed)
    architecture, network = (
        get_architecture(checkpoint.architecture),
        build_float_network(checkpoint),
    )
    sampler = make_sampler(job)
    samples = _collect_calibration_samples(network.to(job.process.device), sampler)
    network.cpu()
    graph = calibrate_activation_ranges(
        lower_network(network, architecture.inputs), (inputs for inputs, _ in samples)
    )
    simulation = FakeQuantizedNetwork(
        clamp_residual_if_non_positive(graph, [residual for _, residual in samples])
    )

    identity = {"model": compute_sha256(checkpoint.to_bytes())} | get_run_identity(job)
    state = StateFile(state_path, identity) if state_path else None
    validation = Validation(architecture, job.sources)
    initial_score, job = run_initial_validation(network, validation, job)
    # With the clean images as targets, a short run would overfit to their type of rain and remove
    # less of other types.
    distillation_job = job if job.teacher else replace(job, teacher=checkpoint, teacher_weight=1.0)
    monitor = Monitor(simulation, validation, None, job.process.is_main)
    progress = fit(simulation, distillation_job, state, monitor, sampler=sampler)

    graph = correct_bias(simulation.to_graph(), samples)
    final_score = validation.score(
        FakeQuantizedNetwork(graph).to(job.process.device), initial_score.clip_count
    )
    record = make_provenance_record(
        "quantize", job, progress, initial_score.psnr_y, final_score.psnr_y
    )
    provenance = *checkpoint.float_provenance, record | {"imitates_float": not job.teacher}
    return replace(checkpoint, provenance=provenance, quantized=graph)


@torch.no_grad()
def _collect_calibration_samples(
    network: Network, sampler: Sampler
) -> list[tuple[list[Tensor], Tensor]]:
    """Return batches of network inputs with their true residuals, on the CPU."""
    samples = []
    for _ in range(WARM_UP_STEP_COUNT if isinstance(sampler, StreamSampler) else 0):
        sampler.run_step(network)
    for _ in range(CALIBRATION_BATCH_COUNT):
        sample, _ = sampler.run_step(network)
        crop_count = max(MAX_CALIBRATION_BATCH_PIXELS // sample.clean[0, 0].numel(), 1)
        rows = torch.randperm(len(sample.clean))[:crop_count]
        inputs = [values[rows].cpu() for values in sample.inputs.values()]
        samples.append((inputs, sample.residual[rows].cpu()))
    return samples
