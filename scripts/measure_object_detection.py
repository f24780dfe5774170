"""Measure what deraining does for an object detector, and print a Markdown table.

    python scripts/measure_object_detection.py CLIPS bundles/x86

The detector's people and vehicles in a dry clip are the reference. The result is the fraction of
them that it finds again under composited real rain. It needs `pip install transformers timm`, and
downloads the detector from Hugging Face.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lib.footage import FILTERS, FilterMethod, Footage, Method, ModelMethod
from lib.video_metrics import WARM_UP_FRAME_COUNT, Frames
from scipy.optimize import linear_sum_assignment
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from edge_derain import Derainer

DETECTOR = "facebook/detr-resnet-50"
CLASS_GROUPS = {"person": 0, "bicycle": 1, "motorcycle": 1, "car": 1, "bus": 1, "truck": 1}
# The second threshold is lower, so that a score that hovers around the first is not a miss.
REFERENCE_SCORE, MATCH_SCORE, MIN_IOU = 0.9, 0.7, 0.5
FRAME_COUNT, FRAME_STRIDE = 40, 6


class Detector:
    def __init__(self) -> None:
        self._processor = AutoImageProcessor.from_pretrained(DETECTOR)
        self._network = AutoModelForObjectDetection.from_pretrained(DETECTOR).eval()

    @torch.no_grad()
    def detect_objects(self, frame: np.ndarray, min_score: float) -> np.ndarray:
        """Return a row of (left, top, right, bottom, class group) for each person and vehicle."""
        outputs = self._network(**self._processor(frame, do_resize=False, return_tensors="pt"))
        found: Any = self._processor.post_process_object_detection(
            outputs, min_score, [frame.shape[:2]]
        )[0]
        names = [self._network.config.id2label[int(label)] for label in found["labels"]]
        boxes = zip(found["boxes"].tolist(), names, strict=True)
        rows = [(*box, CLASS_GROUPS[name]) for box, name in boxes if name in CLASS_GROUPS]
        return np.reshape(rows, (-1, 5))


def count_matches(reference: np.ndarray, found: np.ndarray) -> int:
    """Return the size of the largest one-to-one matching between two lists of objects."""
    first, second = reference[:, None], found[None]
    sides = np.minimum(first[..., 2:4], second[..., 2:4]) - np.maximum(first, second)[..., :2]
    intersection = sides.clip(min=0).prod(axis=2)
    areas = sum((boxes[..., 2:4] - boxes[..., :2]).prod(axis=2) for boxes in (first, second))
    matches = (intersection >= MIN_IOU * (areas - intersection)) & (first == second)[..., 4]
    return int(matches[linear_sum_assignment(matches, maximize=True)].sum())


def select_frames(frames: Frames) -> Frames:
    return frames[WARM_UP_FRAME_COUNT::FRAME_STRIDE]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clips", type=Path, metavar="CLIPS")
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    options = parser.parse_args()

    detector, median_name = Detector(), next(iter(FILTERS))
    methods: dict[str, Method] = {
        "Rainy": lambda clip: clip.frames,
        "Derained": ModelMethod(Derainer(options.bundle)),
        median_name: FilterMethod(FILTERS[median_name]),
    }
    print(f"| Objects | {' | '.join(methods)} |\n|{'--:|' * (len(methods) + 1)}")
    for rainy, dry in Footage(options.clips).iter_composited_clips(FRAME_COUNT):
        references = [
            detector.detect_objects(f, REFERENCE_SCORE) for f in select_frames(dry.frames)
        ]
        match_counts = [
            sum(
                count_matches(reference, detector.detect_objects(frame, MATCH_SCORE))
                for reference, frame in zip(references, select_frames(method(rainy)), strict=True)
            )
            for method in methods.values()
        ]
        object_count = sum(map(len, references))
        fractions = " | ".join(f"{count / object_count:.0%}" for count in match_counts)
        print(f"| {object_count} | {fractions} |", flush=True)


if __name__ == "__main__":
    main()
