"""Measure a bundle without ground truth: on real rain, dry photographs and test charts.

python scripts/measure_real_rain.py BUNDLE [--masked DIR] [--dry DIR] [--json]
"""

import argparse
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
from lib.contrast_metrics import DerainFunction, Image, Scores, score_bars, score_street

from edge_derain import Derainer, DerainError
from edge_derain.runtime.checks.image_metrics import compute_studio_luma
from edge_derain.runtime.media.image_reader import list_images_recursively, read_rgb

MASK_DILATION = np.ones((5, 5), np.uint8)
INPAINT_RADIUS = 3
MIN_STREAK_EXCESS = 3.0
# An unchanged image has infinite PSNR. The MSE is clamped to that of 8-bit rounding (58.9 dB), so
# that a few unchanged images cannot dominate the mean.
ROUNDING_MSE = 1 / 12


def compute_psnr(mse: float) -> float:
    return 10 * math.log10(255**2 / max(mse, ROUNDING_MSE))


def score_real_rain(derain: DerainFunction, frames: Iterable[tuple[Image, Image]]) -> Scores:
    """Score RGB frames, each with a H x W mask that is not zero on its streaks.

    Streak removal is the removed fraction of the streaks' excess Y, where the background is
    estimated by inpainting the input; overcorrection lowers the score. `scene_kept_db` is
    the PSNR on Y between output and input away from the streaks.
    """
    removals, scene_psnrs = [], []
    for frame, mask in frames:
        dilated_mask = cv2.dilate(mask, MASK_DILATION)
        inpainted = cv2.inpaint(frame, dilated_mask, INPAINT_RADIUS, cv2.INPAINT_TELEA)
        background = compute_studio_luma(np.asarray(inpainted, np.uint8))
        rainy, derained = compute_studio_luma(frame), compute_studio_luma(derain(frame))
        scene_psnrs.append(compute_psnr(float(np.mean((derained - rainy)[dilated_mask == 0] ** 2))))
        if mask.any():
            before, after = (np.mean((y - background)[mask > 0]) for y in (rainy, derained))
            if before > MIN_STREAK_EXCESS:
                removals.append(1 - abs(after) / before)
    if not removals:
        raise ValueError("no mask marks streaks brighter than their surroundings; check the masks")
    return {
        "streak_removal": float(np.mean(removals)),
        "scene_kept_db": float(np.mean(scene_psnrs)),
    }


def score_dry_photos(derain: DerainFunction, photos: Iterable[Image]) -> Scores:
    """Return the mean, pooled and minimum PSNR on Y between each output and its input."""
    errors = [
        float(np.mean((compute_studio_luma(derain(photo)) - compute_studio_luma(photo)) ** 2))
        for photo in photos
    ]
    return {
        "dry_mean_db": float(np.mean([compute_psnr(error) for error in errors])),
        "dry_pooled_db": compute_psnr(float(np.mean(errors))),
        "dry_worst_db": compute_psnr(max(errors)),
    }


def list_images(directory: Path) -> list[Path]:
    if not (paths := list_images_recursively(directory)):
        raise ValueError(f"found no images in {directory}")
    return paths


def read_masked_frames(directory: Path) -> Iterator[tuple[Image, Image]]:
    masks = {path.stem: path for path in list_images(directory / "mask")}
    for path in list_images(directory / "rain"):
        if path.stem not in masks:
            raise ValueError(f"{path} has no mask of the same name in {directory / 'mask'}")
        mask = read_rgb(masks[path.stem]).max(axis=2)
        yield read_rgb(path), (mask > mask.max() / 2).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path, help="an exported bundle directory")
    parser.add_argument("--masked", type=Path, help="directory of real rain, with rain/ and mask/")
    parser.add_argument(
        "--dry", type=Path, help="directory of rain-free photographs not trained on"
    )
    parser.add_argument(
        "--detect",
        nargs="+",
        type=Path,
        default=[],
        metavar="DIR",
        help="count the images that pass through",
    )
    parser.add_argument("--backend", help="the runtime to use (default: the bundle's first choice)")
    parser.add_argument("--threads", type=int, help="CPU threads for the runtime")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    options = parser.parse_args()

    derainer = Derainer(options.bundle, backend=options.backend, threads=options.threads)

    def derain(frame: Image) -> Image:
        return derainer(frame, always_on=True).image

    scores: Scores = {}
    try:
        if options.masked:
            scores |= score_real_rain(derain, read_masked_frames(options.masked))
        if options.dry:
            scores |= score_dry_photos(derain, map(read_rgb, list_images(options.dry)))
        for directory in options.detect:
            frames = map(read_rgb, list_images(directory))
            is_unchanged = [np.array_equal(derainer(frame).image, frame) for frame in frames]
            scores[f"unchanged in {directory} "] = float(np.mean(is_unchanged))
    except (DerainError, ValueError) as error:
        parser.error(str(error))
    scores |= score_bars(derain) | score_street(derain)

    if options.json:
        print(json.dumps(scores, indent=2))
    else:
        for name, score in scores.items():
            print(f"{name:<16}{score:8.3f}")


if __name__ == "__main__":
    main()
