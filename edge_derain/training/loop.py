"""The training loop for float networks, distillation and quantization-aware training."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.networks import build_float_network
from edge_derain.data.batches import Batch, BatchDataset
from edge_derain.data.sources import DataSource
from edge_derain.models.architectures import get_architecture
from edge_derain.runtime.errors import CheckFailedError, DerainError
from edge_derain.runtime.system_info import count_usable_cores
from edge_derain.training.distributed import Process
from edge_derain.training.losses import Objective
from edge_derain.training.monitor import Monitor
from edge_derain.training.perceptual import PerceptualLoss
from edge_derain.training.recipes import Recipe
from edge_derain.training.samples import ImageSampler, Sample, Sampler
from edge_derain.training.soap import Soap
from edge_derain.training.state import StateFile, TrainingProgress
from edge_derain.training.streams import StreamSampler
from edge_derain.training.validation import Score, Validation

SECONDS_BETWEEN_SAVES = 120
# Of `Budget.minutes`, for each of the initial and the final validation.
VALIDATION_TIME_FRACTION = 0.05
STEPS_PER_VALIDATION_CLIP = 4
MAX_GRADIENT_NORM = 1.0
# Reading a value from a GPU waits for its queue, so the weights are checked only this often.
STEPS_BETWEEN_FINITE_CHECKS = 25
# On a CPU, workers would compete with the training step for cores.
MAX_CUDA_LOADER_WORKER_COUNT = 12

_DIVERGED_MESSAGE = (
    "The loss or a weight is no longer finite, so training stopped. Anything saved before that is "
    "intact. Try a lower `learning_rate`, with another `out`."
)


@dataclass(frozen=True)
class Budget:
    """The run ends at whichever limit it reaches first."""

    steps: int | None = None
    minutes: float | None = None

    def get_progress_fraction(self, progress: TrainingProgress) -> float:
        return max(
            progress.step / self.steps if self.steps else 0.0,
            progress.seconds / (60 * self.minutes) if self.minutes else 0.0,
        )


@dataclass(frozen=True)
class TrainingJob:
    sources: Sequence[DataSource]
    recipe: Recipe
    budget: Budget
    process: Process
    seed: int = 0
    teacher: Checkpoint | None = None
    perceptual: PerceptualLoss | None = None
    teacher_weight: float = 0.5
    """The weight of the teacher's output in the target. The clean image has the remainder."""

    def validate_crop_size(self, architecture: str) -> None:
        multiple = get_architecture(architecture).size_multiple
        if self.recipe.sampling.crop % multiple:
            raise DerainError(
                f"`crop` must be a multiple of {multiple} for {architecture}, "
                f"got {self.recipe.sampling.crop}."
            )


def run_initial_validation(
    network: nn.Module, validation: Validation, job: TrainingJob
) -> tuple[Score, TrainingJob]:
    """Score `network` before training, on a number of clips proportional to the budget.

    Also return `job` with the time of the initial and final validation deducted from its minutes.
    """
    steps, minutes = job.budget.steps, job.budget.minutes
    max_clip_count = math.ceil(steps / STEPS_PER_VALIDATION_CLIP) if steps else None
    timeout = VALIDATION_TIME_FRACTION * 60 * minutes if minutes else math.inf
    score = validation.score(network.to(job.process.device), max_clip_count, timeout)
    if minutes:
        minutes = max(minutes - 2 * job.process.broadcast(score.seconds) / 60, minutes / 2)
    return score, replace(job, budget=Budget(steps, minutes))


class _Teacher:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._network = build_float_network(checkpoint).to(device)
        self._architecture = get_architecture(checkpoint.architecture)

    @torch.no_grad()
    def predict_residual(self, sample: Sample) -> Tensor:
        """Pad the crops as needed, because their size is chosen for the student."""
        if not self._architecture.inputs.keys() <= sample.inputs.keys():
            raise DerainError("`teacher` must be an image model to train an image model.")
        side = sample.rainy.shape[-1]
        padding = (0, -side % self._architecture.size_multiple) * 2
        inputs = (sample.inputs[name] for name in self._architecture.inputs)
        residual = self._network(*(nn.functional.pad(i, padding, "replicate") for i in inputs))[0]
        return residual[..., :side, :side].float()


class _TrainingStep:
    """One optimization step, with its network, teacher, objective and optimizers on the device."""

    def __init__(self, network: nn.Module, job: TrainingJob) -> None:
        self._job, self._device = job, job.process.device
        self._dtype = job.process.autocast_dtype
        self._network = job.process.wrap_distributed(network.to(self._device).train())
        self._teacher = _Teacher(job.teacher, self._device) if job.teacher else None
        self._objective = Objective(job.recipe.losses, job.perceptual).to(self._device)
        self._scaler = torch.GradScaler(self._device.type, enabled=self._dtype is torch.float16)
        self.optimizers = _make_optimizers(network, job)

    def __call__(self, sampler: Sampler, progress_fraction: float) -> dict[str, Tensor]:
        """Return the loss terms. Only FP16's loss scaling and SOAP's new bases wait for a GPU."""
        with torch.autocast(self._device.type, self._dtype, self._dtype is not torch.float32):
            sample, prediction = sampler.run_step(self._network)
            target = self._compute_target(sample)
        terms = self._objective(prediction, sample, target)
        self._network.zero_grad()
        self._scaler.scale(torch.stack([*terms.values()]).sum()).backward()

        for optimizer in self.optimizers:
            self._scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(self._network.parameters(), MAX_GRADIENT_NORM, foreach=True)
        # Occasional FP16 overflow is expected, and GradScaler then reduces its scale. Both
        # optimizers must skip that step, because clipping propagates the overflow to all gradients.
        may_overflow = self._scaler.is_enabled() and self._scaler.get_scale() > 1
        if not may_overflow or norm.isfinite():
            lr_factor = self._job.recipe.schedule.compute_factor(progress_fraction)
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * lr_factor
                self._scaler.step(optimizer)
        self._scaler.update()
        return {name: term.detach() for name, term in terms.items()}

    def _compute_target(self, sample: Sample) -> Tensor:
        """Return the target residual: the ground truth, blended with the teacher's if any."""
        if self._teacher is None:
            return sample.residual
        teacher_residual = self._teacher.predict_residual(sample)
        return sample.residual.lerp(teacher_residual, self._job.teacher_weight)


def _make_optimizers(network: nn.Module, job: TrainingJob) -> list[torch.optim.Optimizer]:
    recipe = job.recipe

    def should_use_soap(parameter: Tensor) -> bool:
        return recipe.soap and parameter.ndim == 4

    adam_parameters = [p for p in network.parameters() if not should_use_soap(p)]
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.Adam(adam_parameters, recipe.learning_rate, recipe.adam_betas, fused=True)
    ]
    if filters := [*filter(should_use_soap, network.parameters())]:
        optimizers.append(Soap(filters, recipe.learning_rate, recipe.weight_decay))
    for optimizer in optimizers:
        optimizer.param_groups[0]["peak_lr"] = recipe.learning_rate
    return optimizers


def make_sampler(job: TrainingJob, first_step: int = 0) -> Sampler:
    """Return the job's sampler, whose data differs for each process and first step."""
    batches, sampling = _iter_batches(job, first_step), job.recipe.sampling
    if sampling.frames > 1:
        return StreamSampler(batches, sampling.batch, job.process.device)
    return ImageSampler(batches, job.process.device)


def _iter_batches(job: TrainingJob, first_step: int) -> Iterator[Batch]:
    spare_core_count = max(count_usable_cores() // job.process.count - 1, 1)
    on_cuda = job.process.device.type == "cuda"
    # Every start method but "fork" would execute the caller's script again.
    start_method = "fork" if on_cuda and sys.platform == "linux" else None
    try:
        yield from DataLoader(
            BatchDataset(
                job.sources, job.recipe.sampling, (job.seed, job.process.rank, first_step)
            ),
            batch_size=None,
            num_workers=min(spare_core_count, MAX_CUDA_LOADER_WORKER_COUNT) if on_cuda else 0,
            multiprocessing_context=start_method,
            pin_memory=on_cuda,
        )
    # DataLoader prefixes a worker's message with its traceback.
    except DerainError as error:
        raise DerainError(str(error).rpartition("DerainError: ")[2].strip()) from error


def fit(
    network: nn.Module,
    job: TrainingJob,
    state: StateFile | None,
    monitor: Monitor,
    on_save: Callable[[TrainingProgress], object] = lambda progress: None,
    sampler: Sampler | None = None,
) -> TrainingProgress:
    """Train `network` in place until the budget is exhausted, resuming from `state` if it exists.

    `sampler` is the job's sampler for step 0, from a caller that has already filled its pool.
    """
    process = job.process
    step = _TrainingStep(network, job)
    progress = state.restore(network, step.optimizers) if state else TrainingProgress()
    if process.rank:  # or all processes would draw the same stream events
        torch.manual_seed(hash((job.seed, process.rank)) % 2**63)
    if sampler is None or progress.step:
        sampler = make_sampler(job, progress.step)

    start_time, saved_at = time.monotonic() - progress.seconds, progress.seconds
    with monitor.show_progress(progress.step, job.budget.get_progress_fraction(progress)):
        while (progress_fraction := job.budget.get_progress_fraction(progress)) < 1:
            try:
                losses = step(sampler, progress_fraction)
            except torch.linalg.LinAlgError as error:  # SOAP's covariances are not finite
                raise CheckFailedError(_DIVERGED_MESSAGE) from error
            except RuntimeError as error:
                # On a CPU, PyTorch raises a plain RuntimeError when it is out of memory.
                if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                    raise DerainError("Out of memory. Lower `batch` or `crop`.") from error
                raise
            progress = TrainingProgress(
                progress.step + 1, process.broadcast(time.monotonic() - start_time)
            )
            monitor.record(progress.step, job.budget.get_progress_fraction(progress), losses)
            if progress.step % STEPS_BETWEEN_FINITE_CHECKS == 0:
                _require_finite_in_fp16(network)
            if process.is_main and progress.seconds - saved_at >= SECONDS_BETWEEN_SAVES:
                saved_at = progress.seconds
                _require_finite_in_fp16(network)
                if state:
                    state.save(network, step.optimizers, progress)
                on_save(progress)
                monitor.validate(progress.step)
    _require_finite_in_fp16(network)
    return progress


def _require_finite_in_fp16(network: nn.Module) -> None:
    """Raise if a weight overflows FP16, the checkpoint dtype. The loss overflows much later."""
    weights = torch.cat([weight.detach().flatten() for weight in network.parameters()])
    if not weights.half().isfinite().all():
        raise CheckFailedError(_DIVERGED_MESSAGE)
