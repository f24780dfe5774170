"""Apply EXIF orientations and display matrices to images and video frames."""

from __future__ import annotations

import cv2
import numpy as np

IDENTITY_ORIENTATION = 1
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_ORIENTATION_BY_SIGNS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def get_matrix_orientation(matrix: np.ndarray) -> int:
    """Return the EXIF orientation equivalent to a flattened 3 x 3 display matrix."""
    return _ORIENTATION_BY_SIGNS.get(tuple(np.sign(matrix[[0, 1, 3, 4]])), IDENTITY_ORIENTATION)


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip `pixels` for display. An `orientation` outside 2 to 8 is a no-op."""
    if 5 <= orientation <= 8:
        pixels = cv2.transpose(pixels)
    return cv2.flip(pixels, _FLIPS[orientation]) if orientation in _FLIPS else pixels
