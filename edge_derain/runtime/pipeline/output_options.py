"""The options that images and video share, and the outputs that they enable."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from edge_derain.runtime.inference.derained import Derained

HEAT_MAP_MAX_SIGMA = 16
"""In 8-bit intensity levels. The scale is fixed, so that heat maps are comparable."""


@dataclass(frozen=True)
class OutputOptions:
    uncertainty: bool = False
    side_by_side: bool = False
    strip_metadata: bool = False
    always_on: bool = False
    """Whether images and frames in which no rain is detected are derained too."""


def list_image_output_paths(output_path: Path, output_options: OutputOptions) -> list[Path]:
    """List the paths of the result, sigma and the heat map.

    Suffixes are appended to the full name, so the outputs of `a.jpg` and `a.png` do not collide.
    """
    suffixes = ("", ".sigma.npy", ".sigma.png") if output_options.uncertainty else ("",)
    return [output_path.with_name(output_path.name + suffix) for suffix in suffixes]


def list_video_output_paths(output_path: Path, output_options: OutputOptions) -> list[Path]:
    """List the path of the result, then that of the heat map if it is a separate video."""
    heat_map_path = output_path.with_name(f"{output_path.name}.sigma{output_path.suffix}")
    return (
        [output_path, heat_map_path]
        if output_options.uncertainty and not output_options.side_by_side
        else [output_path]
    )


def render_heat_map(sigma: np.ndarray) -> np.ndarray:
    """Colour sigma as uint8 RGB: from black at 0 through purple and orange to pale yellow."""
    levels = cv2.convertScaleAbs(sigma, alpha=255 / HEAT_MAP_MAX_SIGMA)
    colours = cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO)
    return cv2.cvtColor(colours, cv2.COLOR_BGR2RGB, colours)


def render_side_by_side(
    rainy: np.ndarray, result: Derained, output_options: OutputOptions
) -> np.ndarray:
    """Stack the input, the result and, if enabled, the heat map horizontally."""
    heat_map_panels = [render_heat_map(result.sigma)] if output_options.uncertainty else []
    return np.hstack([rainy, result.image, *heat_map_panels])
