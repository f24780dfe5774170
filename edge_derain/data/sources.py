"""Training data sources: directories of pairs, or rain-free images with synthetic rain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from edge_derain.data.footage_pairs import MIN_CLIP_FRAME_COUNT
from edge_derain.data.synthetic.clips import add_rain_to_clip, synthesize_clip
from edge_derain.data.synthetic.distributions import (
    LogUniform,
    sample_bernoulli,
    sample_categorical,
)
from edge_derain.data.synthetic.moving_objects import Frames, add_moving_objects
from edge_derain.data.synthetic.rain_types import STREAKS, add_synthetic_rain
from edge_derain.data.synthetic.scenes import vary_scene
from edge_derain.data.videos import iter_video_windows, list_videos, read_validation_window
from edge_derain.runtime.checks.dataset.clips import group_clips, group_pairs_for_model
from edge_derain.runtime.checks.dataset.discovery import (
    CLEAN_DIRECTORIES,
    RAINDS_DIRECTORIES,
    RAINY_DIRECTORIES,
    find_pairs,
    group_images_by_split,
    has_split,
)
from edge_derain.runtime.checks.dataset.reading import Pair, require_unswapped
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import IMAGE
from edge_derain.runtime.media.image_reader import list_images_recursively, read_rgb
from edge_derain.settings import read_text

ImagePair = tuple[np.ndarray, np.ndarray]
"""Rainy and clean uint8 RGB arrays of equal shape. For video, each is T x H x W x 3."""
Clip = list[ImagePair]
"""Consecutive frames. An image is a clip of one."""

MAX_VALIDATION_SCENE_COUNT = 40
VALIDATION_FRACTION = 0.2  # of the scenes, up to MAX_VALIDATION_SCENE_COUNT
MAX_VALIDATION_PAIR_COUNT = 120  # Applies where scenes have several rainy images.
SYNTHESIS_WINDOW_SIZE = 256
WINDOWS_PER_PHOTO = 16
CLIP_WINDOW = 128
# A downscaled photograph is sharper, and its fur, grass and highlights are the most similar to
# rain.
DOWNSCALE_FACTOR, DOWNSCALE_PROBABILITY = LogUniform(1.0, 2.5), 0.5
# The probability of using a photograph without rain, and without the simulated weather and camera
# that would blur it.
DRY_PHOTO_PROBABILITY = 0.3
# Long enough that, as in a real stream, most frames have a steady-state history.
VALIDATION_FRAME_COUNT = 12
# In training, rain-free crops also represent the rain-free regions of rainy frames.
EXTRA_DRY_PROBABILITY = 0.08
MAX_PHOTO_SIDE = 1920
# Real motion without rain is the main lesson of a rain-free video.
DRY_VIDEO_PROBABILITY, VIDEO_OBJECTS_PROBABILITY = 0.25, 0.3
VIDEO_QUARTER_TURNS = {0: 0.55, 1: 0.15, 2: 0.15, 3: 0.15}
# A video shows one scene, so it takes this many to be sampled as often as another source.
VIDEOS_PER_SOURCE = 20
# The licence of a data directory, which is stored in checkpoints.
TERMS_FILE = "TERMS.txt"

_SYNTHETIC = "synthetic rain"
_UNAMBIGUOUS_RAINY_NAMES = frozenset({"rain", "rainy"})


class DataSource(Protocol):
    directory: Path

    @property
    def sampling_weight(self) -> float:
        """How often training samples this source, relative to the others."""

    @property
    def validation(self) -> Sequence[object]:
        """The pairs or photographs that are held out."""

    def iter_training_pairs(
        self, rng: np.random.Generator, crop_size: int, frame_count: int = 1
    ) -> Iterator[ImagePair]:
        """Yield one shuffled epoch, or an infinite sequence if the pairs are synthetic."""

    def iter_validation_clips(self, model_kind: str) -> Iterator[Clip]:
        """Yield held-out clips for a model of `model_kind`, identical on every call."""

    def describe(self) -> dict[str, object]:
        """Return the provenance entry of this source."""


def split_scenes[Item](scenes: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """Return the training scenes and the validation scenes.

    Validation takes the end of the list, so that neighbouring video frames stay in one split.
    """
    held_out = min(
        MAX_VALIDATION_SCENE_COUNT, math.ceil(len(scenes) * VALIDATION_FRACTION), len(scenes) - 1
    )
    return scenes[: len(scenes) - held_out], scenes[len(scenes) - held_out :]


@dataclass
class PairedSource:
    directory: Path
    training: Sequence[Pair]
    validation: Sequence[Pair]
    test: Sequence[Pair] | None = None

    @property
    def sampling_weight(self) -> float:
        return 1.0

    @classmethod
    def open(cls, directory: Path) -> PairedSource:
        """Open `directory`. Validation pairs are decoded now, so that a corrupt one fails early."""
        training = find_pairs(directory, "train")
        if has_split(directory, "val"):
            validation = find_pairs(directory, "val")
        else:
            # Several rainy images may have the same clean image. Keep them in one split.
            held_out = set(split_scenes([*dict.fromkeys(pair.clean for pair in training)])[1])
            validation = [pair for pair in training if pair.clean in held_out]
            training = [pair for pair in training if pair.clean not in held_out]
        if (stride := len(validation) // MAX_VALIDATION_PAIR_COUNT + 1) > 1:
            clips = group_clips(validation)
            segments = [
                segment
                for clip in clips
                for segment in _split_clip(clip, VALIDATION_FRAME_COUNT // 2)
            ]
            validation = [pair for segment in segments[::stride] for pair in segment]

        for pair in validation:
            pair.read()
        require_unswapped([*training, *validation])
        test = find_pairs(directory, "test") if has_split(directory, "test") else None
        return cls(directory, training, validation, test)

    def iter_training_pairs(
        self, rng: np.random.Generator, crop_size: int, frame_count: int = 1
    ) -> Iterator[ImagePair]:
        if frame_count == 1:
            return (self.training[index].read() for index in rng.permutation(len(self.training)))
        segments = [
            segment
            for clip in self._clips
            for segment in _split_clip(clip, frame_count)
            if len(segment) >= MIN_CLIP_FRAME_COUNT
        ]
        if not segments:
            raise DerainError(
                f"{self.directory} has no {MIN_CLIP_FRAME_COUNT} consecutive frames, which a video "
                "model needs. Number the frames of each clip in order, as `pairs` does."
            )
        return (
            _read_stacked_frames(segments[index], frame_count)
            for index in rng.permutation(len(segments))
        )

    @cached_property
    def _clips(self) -> list[list[Pair]]:
        return group_clips(self.training)

    def iter_validation_clips(self, model_kind: str) -> Iterator[Clip]:
        for clip in group_pairs_for_model(model_kind, self.validation):
            for segment in _split_clip(clip, VALIDATION_FRAME_COUNT):
                yield [pair.read() for pair in segment]

    def describe(self) -> dict[str, object]:
        return _describe_source(self.directory, "pairs", self.training, self.validation)


@dataclass
class SyntheticRain:
    directory: Path
    training: Sequence[Path]
    validation: Sequence[Path]
    rain: str

    @property
    def sampling_weight(self) -> float:
        return 1.0

    @classmethod
    def open(cls, directory: Path, rain: str = STREAKS) -> SyntheticRain:
        splits = group_images_by_split(directory)
        photos = splits["train"]
        if misplaced := splits["test"] or _find_rainy_images(photos, directory):
            raise DerainError(
                f"{misplaced[0]} is in a directory of rainy or test images. Set `clean` to a "
                "directory of only rain-free training images, or pass pairs as `data`."
            )
        if not photos:
            raise DerainError(
                f"{directory} has no images. `clean` takes rain-free photographs and videos."
            )
        training, validation = split_scenes(photos)
        if held_out := splits["val"]:
            training, validation = (
                photos,
                held_out[:: math.ceil(len(held_out) / MAX_VALIDATION_SCENE_COUNT)],
            )
        for photo in validation:  # fail early on a corrupt file
            read_rgb(photo)
        return cls(directory, training, validation, rain)

    def iter_training_pairs(
        self, rng: np.random.Generator, crop_size: int, frame_count: int = 1
    ) -> Iterator[ImagePair]:
        crop_size = max(crop_size, SYNTHESIS_WINDOW_SIZE if frame_count == 1 else CLIP_WINDOW)
        while True:
            photo = _read_photo(self.training[int(rng.integers(len(self.training)))])
            stays_dry = frame_count == 1 and sample_bernoulli(rng, DRY_PHOTO_PROBABILITY)
            if frame_count > 1 or sample_bernoulli(rng, DOWNSCALE_PROBABILITY):
                photo = _downscale_photo(photo, 1 / DOWNSCALE_FACTOR.sample(rng))
            # Take more windows from a large photograph, to amortize its decoding.
            for _ in range(min(math.ceil(photo[..., 0].size / crop_size**2), WINDOWS_PER_PHOTO)):
                (window,) = sample_crop([photo], crop_size, rng)
                scene = vary_scene(np.ascontiguousarray(window), rng)
                rainy, clean = (
                    (scene, scene) if stays_dry else self._add_rain(scene, frame_count, rng)
                )
                yield clean if sample_bernoulli(rng, EXTRA_DRY_PROBABILITY) else rainy, clean

    def iter_validation_clips(self, model_kind: str) -> Iterator[Clip]:
        for seed, path in enumerate(self.validation):
            photo, rng = _read_photo(path), np.random.default_rng(seed)
            if model_kind == IMAGE:
                yield [add_synthetic_rain(photo, self.rain, rng)]
            else:
                (window,) = sample_crop([photo], 3 * CLIP_WINDOW // 2, rng)
                yield [
                    *zip(*self._add_rain(window.copy(), VALIDATION_FRAME_COUNT, rng), strict=True)
                ]

    def _add_rain(self, scene: np.ndarray, frame_count: int, rng: np.random.Generator) -> ImagePair:
        if frame_count == 1:
            return add_synthetic_rain(scene, self.rain, rng, hard_rain=1)
        self._require_streaks()
        return synthesize_clip(scene, rng, frame_count)

    def _require_streaks(self) -> None:
        if self.rain != STREAKS:
            raise DerainError(f'`rain` must be "streaks" for a video model, got "{self.rain}".')

    def describe(self) -> dict[str, object]:
        description = _describe_source(self.directory, _SYNTHETIC, self.training, self.validation)
        return description | {"rain": self.rain}


class SyntheticRainOnVideo(SyntheticRain):
    """Rain-free videos. The first frames of each one are held out, and the rest are trained on."""

    @property
    def sampling_weight(self) -> float:
        return min(len(self.training) / VIDEOS_PER_SOURCE, 1.0)

    def iter_training_pairs(
        self, rng: np.random.Generator, crop_size: int, frame_count: int = 1
    ) -> Iterator[ImagePair]:
        crop_size = max(crop_size, SYNTHESIS_WINDOW_SIZE if frame_count == 1 else CLIP_WINDOW)
        for window in iter_video_windows(self.training, crop_size, frame_count, rng):
            if frame_count == 1:
                yield self._add_rain(vary_scene(window[0], rng), frame_count, rng)
                continue
            scenes = np.rot90(window, sample_categorical(rng, VIDEO_QUARTER_TURNS), (1, 2)).copy()
            if sample_bernoulli(rng, VIDEO_OBJECTS_PROBABILITY):
                add_moving_objects(scenes, rng)
            rainy, clean = self._add_rain_to_clip(scenes, rng)
            yield clean if sample_bernoulli(rng, DRY_VIDEO_PROBABILITY) else rainy, clean

    def iter_validation_clips(self, model_kind: str) -> Iterator[Clip]:
        for seed, path in enumerate(self.validation):
            rng = np.random.default_rng(seed)
            scenes = read_validation_window(path, 3 * CLIP_WINDOW // 2, rng)
            if model_kind == IMAGE:
                yield [add_synthetic_rain(scenes[0], self.rain, rng)]
            else:
                yield [*zip(*self._add_rain_to_clip(scenes, rng), strict=True)]

    def _add_rain_to_clip(self, scenes: Frames, rng: np.random.Generator) -> ImagePair:
        self._require_streaks()
        return add_rain_to_clip(scenes, rng)

    def describe(self) -> dict[str, object]:
        return super().describe() | {"is_video": True}


def get_rain_type(provenance: Sequence[dict[str, Any]]) -> str:
    """Return the type of synthetic rain last used in `provenance`, or STREAKS if there is none."""
    sources = (source for record in reversed(provenance) for source in record["data"])
    return next((s.get("rain", STREAKS) for s in sources if s["kind"] == _SYNTHETIC), STREAKS)


def open_sources(paired: Sequence[Path], rain_free: Sequence[Path], rain: str) -> list[DataSource]:
    if not paired and not rain_free:
        raise DerainError("Give `data` with rainy/clean pairs, or `clean` with rain-free images.")
    sources: list[DataSource] = [*map(PairedSource.open, paired)]
    for path in rain_free:
        sources += open_rain_free_sources(path, rain)
    return sources


def open_rain_free_sources(path: Path, rain: str) -> list[SyntheticRain]:
    """Open the photographs and the videos at `path` as one source each, if it has any."""
    videos = list_videos(path)
    if not videos:
        return [SyntheticRain.open(path, rain)]
    test_videos = [video for video in videos if "test" in video.relative_to(path).parts]
    if misplaced := test_videos or _find_rainy_images(videos, path):
        raise DerainError(
            f"{misplaced[0]} is in a directory of rainy or test footage. `clean` takes only "
            "rain-free training videos; `pairs` turns rainy footage into `data`."
        )
    has_photos = path.is_dir() and list_images_recursively(path)
    photo_sources = [SyntheticRain.open(path, rain)] if has_photos else []
    return [*photo_sources, SyntheticRainOnVideo(path, videos, videos, rain)]


def sample_crop(
    images: Sequence[np.ndarray], crop_size: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Crop the same random square from each image or clip. Smaller ones are mirror-padded."""
    *time_axis, height, width, _ = images[0].shape
    if min(height, width) < crop_size:
        padding = [(0, 0)] * len(time_axis)
        padding += (0, max(crop_size - height, 0)), (0, max(crop_size - width, 0)), (0, 0)
        return sample_crop([np.pad(p, padding, "symmetric") for p in images], crop_size, rng)
    top, left = rng.integers(height - crop_size + 1), rng.integers(width - crop_size + 1)
    return [image[..., top : top + crop_size, left : left + crop_size, :] for image in images]


def sample_clip_window(clip: Clip, max_side: int, rng: np.random.Generator) -> Clip:
    """Return one random window of every frame. It is never padded, which would bias metrics."""
    top, left = (rng.integers(max(length - max_side, 0) + 1) for length in clip[0][0].shape[:2])
    window = np.s_[top : top + max_side, left : left + max_side]
    return [(rainy[window].copy(), clean[window].copy()) for rainy, clean in clip]


def _split_clip(clip: Sequence[Pair], frame_count: int) -> list[Sequence[Pair]]:
    return [clip[start : start + frame_count] for start in range(0, len(clip), frame_count)]


def _read_stacked_frames(segment: Sequence[Pair], frame_count: int) -> ImagePair:
    """Read and stack `segment`, reflected in time if it is shorter than `frame_count`."""
    rainy, clean = zip(*(pair.read() for pair in segment), strict=True)
    order = np.pad(np.arange(len(segment)), (0, frame_count - len(segment)), "reflect")
    return np.stack(rainy)[order], np.stack(clean)[order]


def _find_rainy_images(photos: Sequence[Path], directory: Path) -> list[Path]:
    """Return the photos in rainy directories. data/ and input/ count only if a clean one exists."""
    parts_by_photo = {
        photo: {part.lower() for part in photo.relative_to(directory).parts} for photo in photos
    }
    is_paired = any(parts & CLEAN_DIRECTORIES for parts in parts_by_photo.values())
    rainy = RAINY_DIRECTORIES | RAINDS_DIRECTORIES if is_paired else _UNAMBIGUOUS_RAINY_NAMES
    return [
        photo
        for photo, parts in parts_by_photo.items()
        if parts & rainy and not parts & CLEAN_DIRECTORIES
    ]


def _read_photo(path: Path) -> np.ndarray:
    """Read a photograph, downscaled to at most MAX_PHOTO_SIDE."""
    photo = read_rgb(path)
    return _downscale_photo(photo, MAX_PHOTO_SIDE / max(photo.shape))


def _downscale_photo(photo: np.ndarray, factor: float) -> np.ndarray:
    if factor >= 1 or min(photo.shape[:2]) * factor < 1:
        return photo
    return cv2.resize(photo, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def _describe_source(
    directory: Path, source_kind: str, training: Sequence[object], validation: Sequence[object]
) -> dict[str, object]:
    terms = directory / TERMS_FILE
    return {
        # Omit the full path: checkpoints are distributed, and it would disclose private
        # information.
        "name": directory.resolve().name,
        "kind": source_kind,
        "training": len(training),
        "validation": len(validation),
        "terms": read_text(terms, "replace").strip() if terms.is_file() else None,
    }
