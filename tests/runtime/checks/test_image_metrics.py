import numpy as np
import pytest
from skimage import color, metrics

from edge_derain.runtime.checks.image_metrics import ImageMetrics


def test_image_metrics_match_scikit_image(rainy_pairs):
    def compute_reference_ssim(*pair, **options):
        wang_options = {"gaussian_weights": True, "use_sample_covariance": False}
        return metrics.structural_similarity(*pair, data_range=255, **wang_options, **options)

    pair = rainy_pairs[0]
    lumas = [color.rgb2ycbcr(image)[..., 0] for image in pair]
    image_metrics = ImageMetrics.from_images(*pair)
    assert image_metrics.psnr_y == pytest.approx(
        metrics.peak_signal_noise_ratio(*lumas, data_range=255)
    )
    assert image_metrics.psnr_rgb == pytest.approx(metrics.peak_signal_noise_ratio(*pair))
    assert image_metrics.ssim_y == pytest.approx(compute_reference_ssim(*lumas), abs=1e-5)
    assert image_metrics.ssim_rgb == pytest.approx(
        compute_reference_ssim(*pair, channel_axis=2), abs=1e-5
    )


def test_image_metrics_are_finite_for_identical_single_pixels():
    pixel = np.zeros((1, 1, 3), np.uint8)
    image_metrics = ImageMetrics.from_images(pixel, pixel)
    assert np.isfinite(image_metrics.psnr_y) and image_metrics.ssim_y == pytest.approx(1)
