"""Reading and validation of rainy/clean image pairs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import cv2
import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.image_reader import read_rgb

LAYOUT_HINT = "Put rainy images in rain/ and their clean versions, with the same names, in clean/."
# Unrelated images correlate near 0, and a pair in heavy rain still well above these.
_SIDE_BY_SIDE_CORRELATION = 0.15
_SAME_SCENE_CORRELATION = 0.1
_NOISE_THRESHOLD = 16
_SWAPPED_RATIO, _SWAPPED_SAMPLE_COUNT = 10, 16


@dataclass(frozen=True)
class Pair:
    """Two files, or one file twice if it holds the clean and the rainy image side by side."""

    rainy: Path
    clean: Path

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """Read the rainy and the clean image, both uint8 RGB of one size."""
        if self.rainy == self.clean:
            return _split_halves(self.rainy)
        rainy, clean = read_rgb(self.rainy), read_rgb(self.clean)
        if rainy.shape != clean.shape:
            raise DerainError(
                f"{self.rainy} is {rainy.shape[1]}x{rainy.shape[0]} but {self.clean} is "
                f"{clean.shape[1]}x{clean.shape[0]}. The two images of a pair must be aligned "
                "and of one size."
            )
        if not _is_same_scene(rainy, clean):
            raise DerainError(
                f"{self.rainy} and {self.clean} do not show the same scene. "
                "Check that the names in the two directories correspond."
            )
        return rainy, clean


def require_unswapped(pairs: Sequence[Pair]) -> None:
    """Raise `DerainError` if the rainy images are only darker. Usually reads one pair."""
    darkened = None
    for pair in pairs[:: len(pairs) // _SWAPPED_SAMPLE_COUNT + 1]:
        added, removed = compute_difference_energies(*pair.read())
        if removed > _SWAPPED_RATIO * added:
            darkened = pair
        elif added:
            return
    if darkened:
        raise DerainError(
            f"Rainy images such as {darkened.rainy} are only darker than the clean ones, "
            "but rain adds light. The rainy and clean directories seem to be swapped."
        )


def compute_difference_energies(rainy: np.ndarray, clean: np.ndarray) -> tuple[float, float]:
    """Return the energies of the positive and negative differences above _NOISE_THRESHOLD."""
    changes = cv2.subtract(rainy, clean), cv2.subtract(clean, rainy)
    added, removed = (
        cv2.threshold(change, _NOISE_THRESHOLD, 0, cv2.THRESH_TOZERO)[1] for change in changes
    )
    return cv2.norm(added, cv2.NORM_L2SQR), cv2.norm(removed, cv2.NORM_L2SQR)


def _split_halves(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Rain800 stores the clean image on the left and the rainy one on the right."""
    image = read_rgb(path)
    half_width = image.shape[1] // 2
    clean, rainy = image[:, :half_width].copy(), image[:, image.shape[1] - half_width :].copy()
    if not half_width or _compute_edge_correlation(rainy, clean) < _SIDE_BY_SIDE_CORRELATION:
        raise DerainError(
            f"{path} has no matching image, and is not a clean and a rainy image side by side. "
            f"{LAYOUT_HINT} To train on rain-free images alone, pass their directory as `clean`."
        )
    return rainy, clean


def _is_same_scene(rainy: np.ndarray, clean: np.ndarray) -> bool:
    """Rain can mask the edges of a low-texture scene, but it darkens almost no pixels."""
    darkened = np.mean(clean[::4, ::4].astype(np.int16) - rainy[::4, ::4] > 24)
    return bool(
        darkened < 0.1 or _compute_edge_correlation(rainy, clean) >= _SAME_SCENE_CORRELATION
    )


def _compute_edge_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of vertical gradients, which vertical streaks affect least."""
    a, b = (np.diff(image[::4, ::4, 1].astype(np.float32), axis=0) for image in (first, second))
    return float((a * b).sum() / (np.sqrt((a * a).sum() * (b * b).sum()) + 1e-6))
