"""Named sets of hyperparameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.data.batches import Sampling
from edge_derain.models.architectures import DISTILLATION_HINT, Architecture, get_architecture
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import VIDEO
from edge_derain.training.losses import LossWeights

WARM_UP_FRACTION = 0.02
PIXELS_PER_STEP = 8 * 64**2
FINE_TUNING_LR_FACTOR = 0.5
# A video model costs a fraction of an image model per pixel.
VIDEO_BATCH_FACTOR = 3
# On a GPU, launching the kernels of a smaller step takes longer than running them.
CUDA_VIDEO_BATCH, CUDA_VIDEO_CROP = 64, 128
# Streams play all frames of a clip but the first and the last, back and forth.
CLIP_FRAME_COUNT = 8
IMAGE_TRANSPLANT_FRACTION = 0.8
# With moving objects in every clip, a model removes less of the user's rain and retains no more.
VIDEO_TRANSPLANT_FRACTION = 0.46


@dataclass(frozen=True)
class Schedule:
    """A learning rate schedule."""

    stored_name: str
    """Identifies the schedule in provenance and in state files, so it must not change."""
    compute_factor: Callable[[float], float]
    """Maps the elapsed fraction of the budget to a fraction of the peak learning rate."""


def _compute_linear_decay(progress: float) -> float:
    return min((progress + 1e-3) / WARM_UP_FRACTION, (1 - progress) / (1 - WARM_UP_FRACTION))


LINEAR_DECAY_SCHEDULE = Schedule("warm_up_then_linear", _compute_linear_decay)
# UMFFNet's paper halves the learning rate every 50 of its 300 epochs.
STEP_DECAY_SCHEDULE = Schedule("halved_six_times", lambda progress: 0.5 ** int(6 * progress))
# One cycle of UDR-S2Former's triangular schedule.
TRIANGULAR_SCHEDULE = Schedule(
    "up_a_fifth_and_back", lambda progress: 1 - abs(2 * progress - 1) / 6
)


@dataclass(frozen=True)
class Recipe:
    sampling: Sampling
    losses: LossWeights
    learning_rate: float
    schedule: Schedule
    soap: bool
    weight_decay: float = 0.0
    adam_betas: tuple[float, float] = (0.9, 0.99)

    def with_device_defaults(self, device_type: str) -> Recipe:
        if device_type != "cuda" or self.sampling.frames == 1:
            return self
        sampling = replace(self.sampling, batch=CUDA_VIDEO_BATCH, crop=CUDA_VIDEO_CROP)
        return replace(self, sampling=sampling)

    def with_boldness(self, boldness: float) -> Recipe:
        return replace(self, losses=replace(self.losses, boldness=boldness))


# At 30 dB, the gradient of a PSNR term is about 270 times that of RMSE, so this matches the paper's
# 0.2.
_FAST_PERCEPTUAL_WEIGHT = 7e-4
FAST_LOSSES = LossWeights(
    content=0.5,
    frequency=0,
    rmse=1,
    uncertainty=0.002,
    perceptual=_FAST_PERCEPTUAL_WEIGHT,
    coarse_outputs=0.05,
)
# The L1 term favours leaving ambiguous streaks, which flicker in video.
VIDEO_LOSSES = replace(FAST_LOSSES, content=0.3, uncertainty=0.015)

PAPER_RECIPES = {
    "paper": Recipe(
        Sampling(crop=256, batch=8),
        LossWeights(content=1, frequency=0.1, rmse=0, uncertainty=0.1, likelihood_moves_image=True),
        learning_rate=1e-3,
        schedule=STEP_DECAY_SCHEDULE,
        soap=False,
        adam_betas=(0.9, 0.999),
    ),
    "udr-paper": Recipe(
        Sampling(crop=256, batch=9),
        LossWeights(
            content=0,
            frequency=0,
            rmse=0,
            uncertainty=2 / 3,  # so that the five outputs' weights sum to 1
            psnr=1,
            perceptual=0.2,
            coarse_outputs=0.5 / 4,
            likelihood_moves_image=True,
        ),
        learning_rate=8.4e-4,
        schedule=TRIANGULAR_SCHEDULE,
        soap=False,
        adam_betas=(0.9, 0.999),
    ),
}


def get_recipe(name: str, architecture_name: str, fine_tuning: bool) -> Recipe:
    """Return the recipe `name`. Only "fast" uses the architecture's learning rate and crop size."""
    architecture = get_architecture(architecture_name)
    if name == "paper":
        if architecture.kind == VIDEO:
            raise DerainError(f'{architecture_name} has no "paper" recipe. Set `recipe` to "fast".')
        return PAPER_RECIPES[architecture.paper_recipe]
    rate = architecture.learning_rate * (FINE_TUNING_LR_FACTOR if fine_tuning else 1)
    return _make_fast_recipe(
        architecture, batch=max(PIXELS_PER_STEP // architecture.crop**2, 4), learning_rate=rate
    )


def make_quantization_recipe(checkpoint: Checkpoint) -> Recipe:
    """Return the QAT recipe: larger batches and a low learning rate, as weights change little."""
    architecture = get_architecture(checkpoint.architecture)
    if not architecture.quantizable:
        raise DerainError(
            f"{checkpoint.architecture} has no INT8 form, so it exports only in float. "
            f"{DISTILLATION_HINT}"
        )
    recipe = _make_fast_recipe(
        architecture, 2 * PIXELS_PER_STEP // architecture.crop**2, learning_rate=1e-4
    )
    if architecture.kind == VIDEO:  # the float model is the target, so objects cost no removal
        recipe = replace(recipe, sampling=replace(recipe.sampling, transplant=1.0))
    return replace(recipe, weight_decay=0).with_boldness(checkpoint.boldness)


def _make_fast_recipe(architecture: Architecture, batch: int, learning_rate: float) -> Recipe:
    is_video = architecture.kind == VIDEO
    batch, frames = (VIDEO_BATCH_FACTOR * batch, CLIP_FRAME_COUNT) if is_video else (batch, 1)
    transplant = VIDEO_TRANSPLANT_FRACTION if is_video else IMAGE_TRANSPLANT_FRACTION
    return Recipe(
        Sampling(architecture.crop, batch, transplant, frames=frames),
        VIDEO_LOSSES if is_video else FAST_LOSSES,
        learning_rate,
        LINEAR_DECAY_SCHEDULE,
        soap=True,
        weight_decay=0.05,
    )
