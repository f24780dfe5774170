"""An infinite iterator of training crops, sampled from a bounded pool of decoded pairs."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from edge_derain.data.augmentation import augment_clip, composite_rain
from edge_derain.data.clip_motion import MOTION_STRIDE, estimate_clip_motion, mirror_clip_motion
from edge_derain.data.sources import DataSource, ImagePair, SyntheticRain, sample_crop
from edge_derain.data.synthetic.scenes import vary_scene
from edge_derain.runtime.checks.dataset.reading import compute_difference_energies

POOL_PIXELS = 48_000_000  # 288 MB for each source, divided among the loader's workers
# A pair is replaced after crops have covered its area this many times, which keeps the loading time
# far below the step time.
USES_PER_PIXEL = 2
LARGE_PAIR_WINDOW_COUNT, LARGE_PAIR_WINDOW_SIZE = 4, 384
# The fraction of composited backgrounds that get generated content, such as pedestrians and lamps.
GENERATED_BACKGROUND_PROBABILITY = 0.3
STEPS_PER_CLIP = 16  # the mean number of steps for which a training stream plays one clip

Batch = tuple[torch.Tensor, ...]
"""Rainy and clean uint8 N x H x W x 3 images. For video, the new clips of one step: rainy and clean
N x T x H x W x 3, and their motion."""


@dataclass(frozen=True)
class Sampling:
    crop: int
    batch: int
    transplant: float = 0.0
    """The fraction of crops whose rain is composited onto another background.

    For recorded clips, it is the fraction that go through `augment_clip`.
    """
    mirror: bool = True
    """Whether to flip crops horizontally. Real wind varies, but a benchmark's streaks may not."""
    frames: int = 1
    """Above 1, each crop is a clip of this many consecutive frames."""


class _Entry(NamedTuple):
    rainy: np.ndarray
    clean: np.ndarray
    additive: bool = False
    motions: np.ndarray | None = None
    """For a clip, the result of `estimate_clip_motion`."""

    @property
    def pixel_count(self) -> int:
        return self.clean.size // 3


class _Pool:
    """A shuffle buffer. A data set that fits is decoded once; otherwise entries are evicted."""

    def __init__(
        self, source: DataSource, sampling: Sampling, rng: np.random.Generator, capacity: int
    ) -> None:
        self._sampling, self._rng, self._capacity = sampling, rng, capacity
        self._holds_all_pairs = True
        self._incoming = self._iter_entries(source)
        self._entries: deque[_Entry] = deque()
        self._pixel_count = 0
        self._pixels_to_load = 0.0
        # Fill the pool before the first crop, or a short run would overfit to the first few pairs.
        while 0 < self._load_next_entry() <= capacity - self._pixel_count:
            pass

    def sample_crop(self) -> tuple[np.ndarray, ...]:
        size, rng = self._sampling.crop, self._rng
        self._pixels_to_load += self._sampling.frames * size**2 / USES_PER_PIXEL
        if self._pixels_to_load > 0:
            self._pixels_to_load -= self._load_next_entry()

        entry = self._sample_entry()
        if entry.motions is not None:
            return self._sample_clip_crop(entry.rainy, entry.clean, entry.motions)
        rainy, clean = sample_crop([entry.rainy, entry.clean], size, rng)
        if entry.additive and rng.random() < self._sampling.transplant:
            (background,) = sample_crop([self._sample_entry().clean], size, rng)
            background = np.rot90(background[:: rng.choice((1, -1))], int(rng.integers(4)))
            if rng.random() < 0.5:
                background = background[..., rng.permutation(3)]
            background = np.ascontiguousarray(background)
            if rng.random() < GENERATED_BACKGROUND_PROBABILITY:
                background = vary_scene(background, rng)
            rainy, clean = composite_rain(rainy, clean, background), background
        if self._sampling.mirror and rng.random() < 0.5:
            return _flip_horizontally(rainy), _flip_horizontally(clean)
        return rainy, clean

    def _sample_clip_crop(
        self, rainy: np.ndarray, clean: np.ndarray, motions: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        size, cell_count = self._sampling.crop, self._sampling.crop // MOTION_STRIDE
        row, column = (self._rng.integers(count - cell_count + 1) for count in motions.shape[1:3])
        motions = motions[:, row : row + cell_count, column : column + cell_count]
        top, left = row * MOTION_STRIDE, column * MOTION_STRIDE
        rainy, clean = (clip[:, top : top + size, left : left + size] for clip in (rainy, clean))
        if self._sampling.mirror and self._rng.random() < 0.5:
            return _flip_horizontally(rainy), _flip_horizontally(clean), mirror_clip_motion(motions)
        return rainy, clean, motions

    def _sample_entry(self) -> _Entry:
        return self._entries[self._rng.integers(len(self._entries))]

    def _load_next_entry(self) -> int:
        """Load the next pair and return its pixel count, or 0 if there is none."""
        if (entry := next(self._incoming, None)) is None:
            return 0
        while self._entries and self._pixel_count + entry.pixel_count > self._capacity:
            self._pixel_count -= self._entries.popleft().pixel_count
            self._holds_all_pairs = False
        self._entries.append(entry)
        self._pixel_count += entry.pixel_count
        return entry.pixel_count

    def _iter_entries(self, source: DataSource) -> Iterator[_Entry]:
        sampling = self._sampling
        # Synthetic pairs already have a new background, and moving objects, each.
        is_recorded = not isinstance(source, SyntheticRain)
        while True:
            for pair in source.iter_training_pairs(self._rng, sampling.crop, sampling.frames):
                for rainy, clean in self._iter_windows(pair):
                    if sampling.frames > 1:
                        yield self._make_clip_entry(rainy, clean, augment=is_recorded)
                    else:
                        yield _Entry(rainy, clean, is_recorded and is_additive(rainy, clean))
            if self._holds_all_pairs and sampling.frames == 1:  # clips differ in every epoch
                return

    def _make_clip_entry(self, rainy: np.ndarray, clean: np.ndarray, *, augment: bool) -> _Entry:
        if min(clean.shape[1:3]) < self._sampling.crop:
            rainy, clean = sample_crop([rainy, clean], self._sampling.crop, self._rng)
        height, width = (length - length % MOTION_STRIDE for length in clean.shape[1:3])
        rainy, clean = rainy[:, :height, :width], clean[:, :height, :width]
        if augment and self._rng.random() < self._sampling.transplant:
            rainy, clean = augment_clip(rainy, clean, self._rng)
        return _Entry(rainy, clean, motions=estimate_clip_motion(rainy, clean, self._rng))

    def _iter_windows(self, pair: ImagePair) -> Iterator[Sequence[np.ndarray]]:
        """Yield random windows of a large pair, so that a few images cannot fill the pool."""
        size = max(LARGE_PAIR_WINDOW_SIZE, self._sampling.crop)
        if pair[0].shape[-3] * pair[0].shape[-2] <= LARGE_PAIR_WINDOW_COUNT * size**2:
            yield pair
            return
        self._holds_all_pairs = False
        for _ in range(LARGE_PAIR_WINDOW_COUNT):
            yield [window.copy() for window in sample_crop(pair, size, self._rng)]


def _flip_horizontally(images: np.ndarray) -> np.ndarray:
    return cv2.flip(images.reshape(-1, *images.shape[-2:]), 1).reshape(images.shape)


def is_additive(rainy: np.ndarray, clean: np.ndarray) -> bool:
    """Return whether the rain only adds light, as streaks do.

    Drops on glass also darken and depend on their background, so they cannot be composited.
    """
    added, removed = compute_difference_energies(rainy, clean)
    return removed <= 0.25 * added


class BatchDataset(IterableDataset[Batch]):
    """The data of each training step. Sources are sampled in proportion to their weights."""

    def __init__(
        self, sources: Sequence[DataSource], sampling: Sampling, seed: Sequence[int]
    ) -> None:
        self._sources, self._sampling, self._seed = sources, sampling, seed

    def __iter__(self) -> Iterator[Batch]:
        worker, sampling = get_worker_info(), self._sampling
        rng = np.random.default_rng([*self._seed, worker.id if worker else 0])
        capacity = POOL_PIXELS // (worker.num_workers if worker else 1)
        weights = np.array([source.sampling_weight for source in self._sources])
        pools = [
            _Pool(source, sampling, rng, int(capacity * weight / weights.max()))
            for source, weight in zip(self._sources, weights, strict=True)
        ]
        crop_count = math.ceil(sampling.batch / (STEPS_PER_CLIP if sampling.frames > 1 else 1))
        while True:
            pool_indices = rng.choice(len(pools), crop_count, p=weights / weights.sum())
            crops = (pools[index].sample_crop() for index in pool_indices)
            yield tuple(torch.from_numpy(np.stack(part)) for part in zip(*crops, strict=True))
