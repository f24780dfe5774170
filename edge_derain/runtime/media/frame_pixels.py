"""Access to the pixels of PyAV frames."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from edge_derain.runtime.media.colour import Colour
from edge_derain.runtime.media.stream_properties import Crop
from edge_derain.runtime.media.yuv import YuvPlanes

_PLANAR_YUV = re.compile(r"yuv[ja]?4\d\dp(\d+le)?")


def plane_to_array(plane: Any, bits: int) -> np.ndarray:
    """View a plane of a PyAV frame as an H x W array, without its padding."""
    samples = np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)
    return samples.reshape(plane.height, -1)[:, : plane.width]


def reformat_frame(frame: Any, pixel_format: str, thread_count: int) -> Any:
    """Convert a PyAV frame to `pixel_format` with at most `thread_count` threads; 0 is all."""
    is_threaded = hasattr(frame, "reformat_to")  # older PyAV converts in the calling thread
    return frame.reformat(format=pixel_format, **({"threads": thread_count} if is_threaded else {}))


def read_pixels(frame: Any, colour: Colour, thread_count: int) -> np.ndarray | YuvPlanes:
    """Return YUV as planes, which are not copied if the frame is planar, and the rest as RGB."""
    layout = frame.format
    is_high_bit_depth = layout.components[0].bits > 8
    if layout.is_rgb or layout.has_palette or len(layout.components) < 3:
        rgb_format = "rgb48le" if is_high_bit_depth else "rgb24"
        return np.ascontiguousarray(reformat_frame(frame, rgb_format, thread_count).to_ndarray())
    if not _PLANAR_YUV.fullmatch(layout.name):
        subsampling = "420" if layout.chroma_height(2) == 1 else "422"
        planar_format = f"yuv{subsampling}p{'10le' if is_high_bit_depth else ''}"
        frame = reformat_frame(frame, planar_format, thread_count)
    bits = frame.format.components[0].bits
    return YuvPlanes([plane_to_array(plane, bits) for plane in frame.planes[:3]], colour, bits)


def crop_image(image: np.ndarray, crop: Crop, frame_size: tuple[int, int]) -> np.ndarray:
    """Crop an RGB image or one plane, which may be subsampled, of a frame of `frame_size`."""
    width, height = frame_size
    step_x, step_y = -(-width // image.shape[1]), -(-height // len(image))
    row_count = -(-(height - crop.top - crop.bottom) // step_y)
    column_count = -(-(width - crop.left - crop.right) // step_x)
    return image[crop.top // step_y :, crop.left // step_x :][:row_count, :column_count].copy()
