"""Building a model's probe: the pairs stored in its bundle for checking it on the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import cv2
import numpy as np

from edge_derain.bundling.limit_files import CHECK_DATA_DIRECTORY
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.data.sources import ImagePair, PairedSource, get_rain_type
from edge_derain.data.synthetic.clips import synthesize_clip
from edge_derain.data.synthetic.rain_presets import DISTANT_VIDEO_PRESETS
from edge_derain.data.synthetic.rain_types import add_synthetic_rain
from edge_derain.evaluation.recalibration import (
    get_calibration_image_hashes,
    is_fitted_on_synthetic_rain,
    sample_crop,
)
from edge_derain.models.architectures import get_architecture
from edge_derain.runtime.checks.dataset.clips import are_from_footage, group_pairs_for_model
from edge_derain.runtime.checks.dataset.reading import Pair
from edge_derain.runtime.checks.probe import HeldOutClips, NamedPair
from edge_derain.runtime.inference.bundle import VIDEO
from edge_derain.settings import Settings, read_settings


class _ProbeSize(Settings, frozen=True):
    clips: int
    frames: int
    side: int


class _ProbeRecipe(Settings, frozen=True):
    seed: int
    sizes: dict[str, _ProbeSize]
    """Keyed by model kind."""
    photos: dict[str, str]
    """The credit and licence of each photograph, keyed by file stem."""


@dataclass(frozen=True)
class ProbeClips:
    clips: list[list[ImagePair]]
    """For an image model, each clip has one frame."""
    description: str
    skip_reason: str | None
    """Why the clips cannot evaluate this model's calibration, or None if they can."""
    credits: dict[str, str]
    real_rain: bool = False
    """Whether the clips come from real footage."""


def build_default_probe(checkpoint: Checkpoint) -> ProbeClips:
    """Add the model's type of synthetic rain to crops of the built-in photographs."""
    recipe, kind = _load_recipe(), get_architecture(checkpoint.architecture).kind
    size, rain = recipe.sizes[kind], get_rain_type(checkpoint.provenance)
    rng, clips = np.random.default_rng(recipe.seed), []
    for photo in islice(cycle(map(_load_photo, recipe.photos)), size.clips):
        scene, _ = sample_crop((photo, photo), size.side, rng)
        # With so few images, one hard rain sample would dominate every metric.
        if kind == VIDEO:
            clip = synthesize_clip(scene, rng, size.frames, DISTANT_VIDEO_PRESETS)
            clips.append([*zip(*clip, strict=True)])
        else:
            clips.append([add_synthetic_rain(scene, rain, rng, hard_rain=0)])
    skip_reason = None
    if not is_fitted_on_synthetic_rain(checkpoint):
        table_status = (
            "were fitted on other rain" if checkpoint.calibration else "were never fitted"
        )
        skip_reason = (
            f"The built-in probe is synthetic rain, and this model's tables {table_status}. "
            "Pass your own pairs as `data`."
        )
    return ProbeClips(clips, "the built-in probe's synthetic rain", skip_reason, recipe.photos)


def select_probe_candidates(source: PairedSource, kind: str) -> list[Sequence[Pair]]:
    """Sample short clips evenly from the test split, or from the training split if it is empty."""
    size = _load_recipe().sizes[kind]
    segments: list[Sequence[Pair]] = [
        clip[start : start + size.frames]
        for clip in group_pairs_for_model(kind, source.test or source.training)
        for start in range(0, len(clip), size.frames)
    ]
    segments = [segment for segment in segments if len(segment) == size.frames] or segments
    indices = np.linspace(
        0, len(segments), min(size.clips, len(segments)), endpoint=False, dtype=int
    )
    return [segments[index] for index in indices]


def build_user_probe(
    checkpoint: Checkpoint, source: PairedSource, candidates: Iterable[Sequence[Pair]]
) -> ProbeClips:
    """Crop `candidates`, excluding the pairs that the uncertainty tables were fitted on."""
    recipe = _load_recipe()
    side = recipe.sizes[get_architecture(checkpoint.architecture).kind].side
    held_out = HeldOutClips(candidates, get_calibration_image_hashes(checkpoint))
    clips = (_crop_clip(clip, side, [recipe.seed, index]) for index, clip in enumerate(held_out))
    split = "test pairs" if source.test else "training pairs, which may have trained the weights"
    real_rain = are_from_footage(source.test or source.training)
    return ProbeClips([*filter(None, clips)], f"crops of your {split}", None, {}, real_rain)


def _crop_clip(clip: Iterable[NamedPair], side: int, seed: list[int]) -> list[ImagePair]:
    """Apply the same random crop to every frame."""
    return [
        sample_crop((pair.rainy, pair.clean), side, np.random.default_rng(seed)) for pair in clip
    ]


def _load_recipe() -> _ProbeRecipe:
    return read_settings(CHECK_DATA_DIRECTORY / "probe.toml", _ProbeRecipe)


def _load_photo(name: str) -> np.ndarray:
    content = (CHECK_DATA_DIRECTORY / "photos" / f"{name}.jpg").read_bytes()
    return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR))[..., ::-1]
