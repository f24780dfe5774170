"""The joint histogram of uncertainty codes and errors, from which all metrics are computed."""

from __future__ import annotations

from typing import Iterator, Literal, NamedTuple

import cv2
import numpy as np

from edge_derain.runtime.checks.image_metrics import compute_studio_luma
from edge_derain.runtime.inference.tables import TABLE_ROW_COUNT, get_table_rows

# A rain pixel is one that the model changed by more than this in any channel.
RAIN_RESIDUAL_THRESHOLD = 10
STREAK_THRESHOLD = 10  # `rain_removed` is measured where the input's luma error exceeds this
# Additional images are merged into the existing groups, which bounds memory.
MAX_GROUP_COUNT = 100

PixelClass = Literal["all", "rain", "dry"]


class HistogramBins(NamedTuple):
    """A sparse histogram of RGB values: parallel arrays with one entry per non-empty bin."""

    table_row: np.ndarray
    error: np.ndarray
    """The absolute error, in 8-bit intensity levels."""
    is_censored: np.ndarray
    """The clean value is saturated (0 or 255), so the true error may be larger."""
    counts: np.ndarray


class LumaSums(NamedTuple):
    """Sums of the luma error against the clean image, before and after deraining."""

    pixel_count: float
    input_squares: float
    result_squares: float
    input_streaks: float
    """The sum of absolute errors over pixels whose input error exceeds STREAK_THRESHOLD."""
    result_streaks: float

    @classmethod
    def from_images(cls, rainy: np.ndarray, clean: np.ndarray, image: np.ndarray) -> LumaSums:
        """Sum over one image."""
        clean_luma = compute_studio_luma(clean)
        before, after = (
            cv2.absdiff(compute_studio_luma(rgb), clean_luma) for rgb in (rainy, image)
        )
        streaks = (before > STREAK_THRESHOLD).view(np.uint8)
        squares = (cv2.norm(error, cv2.NORM_L2SQR) for error in (before, after))
        streak_sums = (cv2.norm(error, cv2.NORM_L1, streaks) for error in (before, after))
        return cls(clean_luma.size, *squares, *streak_sums)


class _Group(NamedTuple):
    keys: np.ndarray
    """Sorted. Each key packs the rain flag, the censoring flag, the table row and the error."""
    counts: np.ndarray
    luma_sums: np.ndarray

    def merge_with(self, other: _Group) -> _Group:
        keys, index = np.unique(np.append(self.keys, other.keys), return_inverse=True)
        counts = np.bincount(index, np.append(self.counts, other.counts))
        return _Group(keys, counts.astype(np.int64), self.luma_sums + other.luma_sums)


class ErrorHistogram:
    """The joint histogram of absolute errors and uncertainty codes.

    It is independent of the uncertainty tables, so any tables can be evaluated on it or fitted to
    it. Counts are grouped by image or scene, and the groups are bootstrap-resampled for confidence
    intervals.
    """

    def __init__(self) -> None:
        self.image_count = 0
        self._groups: dict[int, _Group] = {}

    def add(
        self,
        rainy: np.ndarray,
        clean: np.ndarray,
        image: np.ndarray,
        codes: np.ndarray,
        scene_index: int | None = None,
    ) -> None:
        """Count the errors of `image`, the derained `rainy`, against `clean`.

        All three are uint8 H x W x 3, and `codes` is uint8 H x W x 2. Images that are given the
        same `scene_index` are resampled together.
        """
        red, green, blue = cv2.split(cv2.absdiff(image, rainy))
        is_rain = np.maximum(np.maximum(red, green), blue) > RAIN_RESIDUAL_THRESHOLD
        row = get_table_rows(codes) + is_rain * np.int32(2 * TABLE_ROW_COUNT)
        row = row[..., None] + ((clean == 0) | (clean == 255)) * np.int32(TABLE_ROW_COUNT)
        keys, counts = np.unique(row * 256 + cv2.absdiff(image, clean), return_counts=True)
        group = _Group(keys, counts, np.array(LumaSums.from_images(rainy, clean, image)))
        self._add_group(group, self.image_count if scene_index is None else scene_index)
        self.image_count += 1

    def merge(self, other: ErrorHistogram, scene_index: int) -> None:
        """Add all of `other`, as one scene."""
        for group in other._groups.values():
            self._add_group(group, scene_index)
        self.image_count += other.image_count

    def _add_group(self, group: _Group, scene_index: int) -> None:
        group_index = scene_index % MAX_GROUP_COUNT
        existing = self._groups.get(group_index)
        self._groups[group_index] = existing.merge_with(group) if existing else group

    def get_luma_sums(self) -> np.ndarray:
        """Return a row of `LumaSums` for each group."""
        return np.array([group.luma_sums for group in self._groups.values()])

    def iter_groups(self, pixel_class: PixelClass = "all") -> Iterator[HistogramBins]:
        """Yield each group's histogram for "all", "rain" or "dry" pixels."""
        for keys, counts, _ in self._groups.values():
            rain_start = np.searchsorted(keys, 2 * TABLE_ROW_COUNT * 256)
            selection = {
                "all": slice(None),
                "dry": slice(rain_start),
                "rain": slice(rain_start, None),
            }[pixel_class]
            row, error = np.divmod(keys[selection].astype(np.intp), 256)
            yield HistogramBins(
                row % TABLE_ROW_COUNT,
                error,
                row // TABLE_ROW_COUNT % 2 == 1,
                counts[selection].astype(float),
            )

    def count_by_error(self, pixel_class: PixelClass = "all") -> np.ndarray:
        """Return the number of values with each absolute error from 0 to 255."""
        return np.sum(
            [np.bincount(bins.error, bins.counts, 256) for bins in self.iter_groups(pixel_class)],
            axis=0,
        )
