"""PSNR and SSIM of 8-bit images, following the conventions of the deraining literature."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Iterable

import cv2
import numpy as np

_BT601 = np.array([[65.481, 128.553, 24.966, 16 * 255]]) / 255
_SSIM_RADIUS = 5


@dataclass(frozen=True)
class ImageMetrics:
    psnr_y: float
    psnr_rgb: float
    ssim_y: float
    ssim_rgb: float

    @classmethod
    def from_images(cls, image: np.ndarray, clean: np.ndarray) -> ImageMetrics:
        image_y, clean_y = compute_studio_luma(image), compute_studio_luma(clean)
        return cls(
            compute_psnr(image_y, clean_y),
            compute_psnr(image, clean),
            compute_ssim(image_y, clean_y),
            compute_ssim(image, clean),
        )

    @classmethod
    def compute_mean(cls, scores: Iterable[ImageMetrics]) -> ImageMetrics:
        return cls(*np.mean([astuple(score) for score in scores], axis=0).tolist())


def compute_studio_luma(rgb: np.ndarray) -> np.ndarray:
    """Return the BT.601 studio-range Y (16 to 235) of uint8 RGB, as float32 and not rounded."""
    return cv2.transform(rgb.astype(np.float32), _BT601)


def compute_psnr(image: np.ndarray, clean: np.ndarray) -> float:
    """Return the PSNR in dB. Identical images score as if one value were off by one level."""
    squared_error = max(cv2.norm(image, clean, cv2.NORM_L2SQR), 1.0)
    return float(10 * np.log10(255**2 * image.size / squared_error))


def compute_psnr_y(image: np.ndarray, clean: np.ndarray) -> float:
    return compute_psnr(compute_studio_luma(image), compute_studio_luma(clean))


def compute_ssim(image: np.ndarray, clean: np.ndarray) -> float:
    """Return the SSIM of Wang et al. (2004): an 11x11 Gaussian window of deviation 1.5.

    Only windows inside the image count, and the channels are averaged.
    """
    planes = zip(cv2.split(image), cv2.split(clean))
    return float(np.mean([_compute_plane_ssim(*pair) for pair in planes]))


def _compute_plane_ssim(x: np.ndarray, y: np.ndarray) -> float:
    """Compute SSIM from x + y and x - y, a form in which float32 is precise enough, and faster."""
    mean_sum, sum_variance = _compute_local_moments(
        cv2.addWeighted(x, 1, y, 1, -255, dtype=cv2.CV_32F)
    )
    mean_difference, difference_variance = _compute_local_moments(
        cv2.subtract(x, y, dtype=cv2.CV_32F)
    )
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    luminance_term, difference_squared = (
        np.square(mean_sum + 255) + 2 * c1,
        np.square(mean_difference),
    )
    sum_variance += 2 * c2
    similarity = (luminance_term - difference_squared) * (sum_variance - difference_variance)
    similarity /= (luminance_term + difference_squared) * (sum_variance + difference_variance)
    valid_region = similarity[_SSIM_RADIUS:-_SSIM_RADIUS, _SSIM_RADIUS:-_SSIM_RADIUS]
    return float((valid_region if valid_region.size else similarity).mean(dtype=np.float64))


def _compute_local_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    window = (2 * _SSIM_RADIUS + 1,) * 2
    mean, mean_square = (cv2.GaussianBlur(v, window, 1.5) for v in (values, np.square(values)))
    return mean, mean_square - np.square(mean)
