"""Preservation on a user's footage, measured by compositing figures into some of its windows."""

from __future__ import annotations

from collections import Counter
from typing import Any, List, Sequence, Tuple

import cv2
import numpy as np

from edge_derain.runtime.checks.footage.ground_truth import GROUND_TRUTH_INDICES, GroundTruth
from edge_derain.runtime.checks.footage.windows import Window
from edge_derain.runtime.checks.preservation.compositing import composite_objects, get_grid_capacity
from edge_derain.runtime.checks.preservation.metrics import Preservation, measure_scenes
from edge_derain.runtime.checks.preservation.objects import SceneObject, build_figures
from edge_derain.runtime.checks.preservation.scenes import Scene
from edge_derain.runtime.checks.scoring import StreamFactory
from edge_derain.runtime.inference.bundle import IMAGE, VIDEO

_SeparatedClip = List[Tuple[np.ndarray, np.ndarray]]
"""Each frame's background, and the rain that is added to it."""

_CROP_SIDE = 64
_DENSITY_WINDOW = 9, 15  # pixels; about the size of a small figure


class FootagePreservation:
    """Measures the 1st, 2nd, 4th, 8th... window, so the cost barely grows with the length.

    Windows with and without a ground truth are counted separately, so that a short shower in long
    dry footage is measured too.
    """

    def __init__(self, open_stream: StreamFactory, kind: str, footage_name: str) -> None:
        self._open_stream, self._kind, self._footage_name = open_stream, kind, footage_name
        self._window_counts: Counter[bool] = Counter()
        self._rng = np.random.RandomState(0)
        self._rain_counts = np.zeros((0, 0), np.float32)
        self._unmeasured_crop: tuple[_SeparatedClip, str] | None = None
        self.figure_count = 0
        """The number of figures in `grid_preservation`."""
        self.grid_preservation = Preservation(kind, {}, {})
        """The result for figures that are spread over the frame."""
        self.densest_rain_preservation = Preservation(kind, {}, {})
        """For a video model: the result where it rains most, such as under a dripping gutter."""

    def add_window(self, window: Window, ground_truths: Sequence[GroundTruth]) -> None:
        """`ground_truths` is empty if the window has none."""
        shape = window.frames[0].shape[:2]
        if not get_grid_capacity(*shape[::-1]):
            return
        if self._rain_counts.shape != shape:
            self._rain_counts = np.zeros(shape, np.float32)
        # Earlier windows choose the position, because this one would add a selection bias.
        if ground_truths and self._kind == VIDEO and self._rain_counts.any():
            self._unmeasured_crop = self._crop_densest_rain(window, ground_truths)
        for truth in ground_truths:
            self._rain_counts += truth.visible_rain

        self._window_counts[bool(ground_truths)] += 1
        count = self._window_counts[bool(ground_truths)]
        if not count & (count - 1):
            clip = _separate_rain(window, ground_truths, self._kind)
            self._measure_grid(clip, window.timestamps[0])
            self.measure_densest_rain()

    def measure_densest_rain(self) -> None:
        """Measure the last rainy window, unless that is done. Call this after the last window."""
        if self._unmeasured_crop is None:
            return
        (clip, description), self._unmeasured_crop = self._unmeasured_crop, None
        scenes = (_build_scene(clip, [figure], description) for figure in build_figures(VIDEO))
        measured = measure_scenes(self._open_stream, VIDEO, scenes)
        self.densest_rain_preservation = self.densest_rain_preservation.merge_with(measured)

    def _measure_grid(self, clip: _SeparatedClip, timestamp: float) -> None:
        height, width = self._rain_counts.shape
        figures = build_figures(self._kind)
        indices = self._rng.permutation(len(figures))[: get_grid_capacity(width, height)]
        description = f"in {self._footage_name} near {timestamp:.1f} s"
        scene = _build_scene(clip, [figures[index] for index in indices], description)
        measured = measure_scenes(self._open_stream, self._kind, [scene])
        self.grid_preservation = self.grid_preservation.merge_with(measured)
        self.figure_count += len(indices)

    def _crop_densest_rain(
        self, window: Window, ground_truths: Sequence[GroundTruth]
    ) -> tuple[_SeparatedClip, str]:
        """Return the clip around the position with the most rain so far, and its description."""
        _, _, _, (x, y) = cv2.minMaxLoc(cv2.blur(self._rain_counts, _DENSITY_WINDOW))
        offsets = np.arange(_CROP_SIDE) - _CROP_SIDE // 2
        height, width = self._rain_counts.shape
        region = np.ix_((y + offsets).clip(0, height - 1), (x + offsets).clip(0, width - 1))
        clip = _separate_rain(window, ground_truths, VIDEO, region)
        return clip, f"at x={x}, y={y} in {self._footage_name}"


def _separate_rain(
    window: Window, ground_truths: Sequence[GroundTruth], kind: str, region: Any = ...
) -> _SeparatedClip:
    """Split the part of each frame that `region` indexes.

    Without a ground truth, and where something moves, the rain stays in the background.
    """
    frame_count = 1 if kind == IMAGE else len(GROUND_TRUTH_INDICES)
    frames = [window.frames[index][region] for index in GROUND_TRUTH_INDICES[:frame_count]]
    backgrounds = [
        np.where(truth.moving[region][..., None], truth.rainy[region], truth.clean[region])
        for truth in ground_truths[:frame_count]
    ] or frames
    return [
        (background, cv2.subtract(frame, background))
        for frame, background in zip(frames, backgrounds)
    ]


def _build_scene(clip: _SeparatedClip, figures: list[SceneObject], description: str) -> Scene:
    """Draw the figures between the background and the rain."""
    composites = composite_objects([background for background, _ in clip], figures)
    inputs = [cv2.add(composite.image, rain) for composite, (_, rain) in zip(composites, clip)]
    return Scene(description, figures, composites, inputs, is_rain_free=False)
