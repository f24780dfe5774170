"""Derain one image file, preserving its bit depth and channels."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from edge_derain.runtime.files import RenameHook, atomic_output_path
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.media.bit_depth import apply_residual
from edge_derain.runtime.media.image_metadata import Metadata
from edge_derain.runtime.media.image_reader import ImageFile, read_image
from edge_derain.runtime.media.image_writer import validate_output_format, write_image
from edge_derain.runtime.pipeline.output_options import (
    OutputOptions,
    list_image_output_paths,
    render_heat_map,
    render_side_by_side,
)

_BAND_ROWS = 64


class ImageJob:
    """The constructor reads the image. The caller derains it, and passes the result to `write`."""

    def __init__(self, input_path: Path, output_path: Path, output_options: OutputOptions) -> None:
        self._output_path, self._output_options = output_path, output_options
        image = read_image(input_path)
        if output_options.strip_metadata:
            image = replace(image, metadata=image.metadata.strip_descriptive_tags())
        if output_options.side_by_side:
            image = ImageFile(image.to_rgb(), image.metadata)
        validate_output_format(image, output_path)  # before inference, which can take minutes
        self._image = image

    def to_rgb(self) -> np.ndarray:
        """Return the model's input."""
        return self._image.to_rgb()

    def write(self, result: Derained, before_rename: RenameHook = None) -> list[Path]:
        """Write `result` and the files of its uncertainty, and return their paths."""
        image, options = self._image, self._output_options
        if options.side_by_side:
            image = ImageFile(render_side_by_side(image.pixels, result, options), image.metadata)
        else:
            _apply_residual_in_bands(result.image, image.pixels)
        write_image(image, self._output_path, before_rename)
        del image, self._image  # limits peak memory for large images
        paths = list_image_output_paths(self._output_path, options)
        if options.uncertainty:
            _, sigma_path, heat_map_path = paths
            with atomic_output_path(sigma_path, before_rename) as temporary_path:
                np.save(temporary_path, result.sigma)
            heat_map = ImageFile(render_heat_map(result.sigma), Metadata())
            write_image(heat_map, heat_map_path, before_rename)
        return paths


def _apply_residual_in_bands(derained: np.ndarray, pixels: np.ndarray) -> None:
    """Update `pixels` in bands of `_BAND_ROWS` rows, which limits peak memory."""
    for top in range(0, len(derained), _BAND_ROWS):
        band, derained_band = pixels[top : top + _BAND_ROWS], derained[top : top + _BAND_ROWS]
        if band.ndim == 2:
            derained_band = cv2.cvtColor(derained_band, cv2.COLOR_RGB2GRAY)
        band[...] = apply_residual(band, derained_band)
