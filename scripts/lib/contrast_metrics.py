"""Metrics of how much contrast a model removes from rain-free structures that resemble rain."""

import itertools
from collections.abc import Callable

import cv2
import numpy as np
import skimage.data
from numpy.typing import NDArray

from edge_derain.data.synthetic.drawing import fill_polygons
from edge_derain.runtime.checks.image_metrics import compute_studio_luma

Image = NDArray[np.uint8]
DerainFunction = Callable[[Image], Image]
Scores = dict[str, float]

CHART_SIZE = 192
BAR_WIDTHS = (1, 2, 3)
BAR_PERIODS = (6, 11, 16, 32)
BAR_SLOPES = (0.0, 0.25)
BAR_AND_BACKGROUND_LEVELS = ((220, 60), (160, 110), (40, 170))
PEDESTRIAN_SIZES, PEDESTRIAN_CONTRAST = ((4, 12), (3, 8), (6, 18)), 70


def score_bars(derain: DerainFunction) -> Scores:
    """Return the mean and minimum fraction of contrast retained on periodic bar charts."""
    scores = {}
    for width in BAR_WIDTHS:
        charts = itertools.product(BAR_PERIODS, BAR_SLOPES, BAR_AND_BACKGROUND_LEVELS)
        retentions = [
            compute_contrast_retention(derain, render_bar_chart(width, *chart)) for chart in charts
        ]
        scores[f"bars_{width}px_mean"] = float(np.mean(retentions))
        scores[f"bars_{width}px_worst"] = min(retentions)
    return scores


def render_bar_chart(width: int, period: int, slope: float, levels: tuple[int, int]) -> Image:
    rows, columns = np.indices((CHART_SIZE, CHART_SIZE))
    offset = (columns - slope * rows - (width - 1) / 2 + period / 2) % period - period / 2
    coverage = np.clip(width / 2 + 0.5 - np.abs(offset), 0, 1)
    bar, background = levels
    return np.dstack([np.rint(background + coverage * (bar - background))] * 3).astype(np.uint8)


def compute_contrast_retention(derain: DerainFunction, chart: Image) -> float:
    """Return the regression slope of output Y on input Y: 1 if intact, 0 if erased."""
    before, after = compute_studio_luma(chart), compute_studio_luma(derain(chart))
    pattern = before - before.mean()
    return float(np.sum(after * pattern) / np.sum(pattern**2))


def score_street(derain: DerainFunction) -> Scores:
    """Return the minimum fraction of contrast retained by lane dashes and by small pedestrians."""
    roads = (_render_road(level, slant) for level in (60, 110) for slant in (0.0, 0.25))
    crowds = (_render_crowd(photo()) for photo in (skimage.data.rocket, skimage.data.coffee))
    return {
        "dash_worst": min(_compute_min_retention(derain, *road) for road in roads),
        "figure_worst": min(_compute_min_retention(derain, *crowd) for crowd in crowds),
    }


def _render_road(level: int, slant: float) -> tuple[Image, Image]:
    """Return a uniform road without and with four dashed lines in perspective."""
    empty = np.full((360, 640, 3), level, np.uint8)
    empty[:120] = 190
    road = empty.copy()
    for lane, near in itertools.product((-1.1, -0.35, 0.35, 1.1), np.arange(1.05, 5, 0.55)):
        corners = [(-0.012, near), (0.012, near), (0.012, near + 0.28), (-0.012, near + 0.28)]
        outline = np.array(
            [(320 + 240 * (lane + slant + x) / z, 120 + 240 / z) for x, z in corners]
        )
        fill_polygons(road, [outline], (225,) * 3, smooth=True)
    return empty, road


def _render_crowd(scene: Image) -> tuple[Image, Image]:
    """Return a darkened photograph without and with bright rectangles of PEDESTRIAN_SIZES."""
    empty = (scene * 0.6).astype(np.uint8)
    crowd = empty.copy()
    positions = itertools.product(
        range(30, len(scene) - 30, 110), range(30, scene.shape[1] - 30, 130)
    )
    for (top, left), (width, height) in zip(positions, itertools.cycle(PEDESTRIAN_SIZES)):
        crowd[top : top + height, left : left + width] += PEDESTRIAN_CONTRAST
    return empty, crowd


def _compute_min_retention(derain: DerainFunction, empty: Image, with_objects: Image) -> float:
    before, after = (
        compute_studio_luma(with_objects) - compute_studio_luma(empty),
        compute_studio_luma(derain(with_objects)) - compute_studio_luma(derain(empty)),
    )
    label_count, labels = cv2.connectedComponents(
        (before > PEDESTRIAN_CONTRAST / 3).astype(np.uint8)
    )
    return min(
        float(after[labels == n].sum() / before[labels == n].sum()) for n in range(1, label_count)
    )
