"""Synthetic images whose errors are sampled from known distributions."""

import numpy as np
from scipy import stats

from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.inference.tables import get_table_rows


def sample_images(alpha, beta, image_count=10, side=64, seed=0, grey=128, scale_codes=(100, 180)):
    """Yield (rainy, clean, image, codes) with errors from each row's `alpha` and `beta`.

    `rainy` differs from `image` by 20 levels in the top quarter, so those are rain pixels.
    """
    rng = np.random.default_rng(seed)
    for _ in range(image_count):
        scale, shape = rng.integers(*scale_codes, (side, side)), rng.integers(64, 192, (side, side))
        codes = np.dstack([scale, shape]).astype(np.uint8)
        table_rows = get_table_rows(codes)[..., None].repeat(3, axis=2)
        errors = stats.gennorm.rvs(beta[table_rows], scale=alpha[table_rows], random_state=rng)
        image = np.full((side, side, 3), grey, np.uint8)
        rainy = image.copy()
        rainy[: side // 4] = grey - 20 if grey >= 20 else grey + 20
        yield rainy, np.rint(grey + errors).clip(0, 255).astype(np.uint8), image, codes


def build_histogram(images):
    histogram = ErrorHistogram()
    for image in images:
        histogram.add(*image)
    return histogram
