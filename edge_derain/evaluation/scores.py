"""PSNR and SSIM of several networks on the same pairs."""

from collections import defaultdict
from collections.abc import Mapping

from edge_derain.runtime.checks.image_metrics import ImageMetrics
from edge_derain.runtime.checks.scoring import Clips, StreamFactory, derain_side_by_side

RAINY_INPUT = "rainy input"


def compute_mean_metrics(
    networks: Mapping[str, StreamFactory], clips: Clips, with_input: bool = True
) -> dict[str, ImageMetrics]:
    """Return the mean metrics over all frames by network name, preceded by the rainy input's."""
    scores = defaultdict(list)
    for _, pair, results in derain_side_by_side([*networks.values()], clips):
        if with_input:
            scores[RAINY_INPUT].append(ImageMetrics.from_images(pair.rainy, pair.clean))
        for name, result in zip(networks, results, strict=True):
            scores[name].append(ImageMetrics.from_images(result.image, pair.clean))
    return {
        name: ImageMetrics.compute_mean(frame_metrics) for name, frame_metrics in scores.items()
    }
