"""What the video pipeline does to a frame before and after the model."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction

from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.runtime.media.bit_depth import apply_residual
from edge_derain.runtime.media.source import Frame
from edge_derain.runtime.media.yuv import YuvPlanes

_MAX_ASPECT_DENOMINATOR = 1000  # codecs store each term of the pixel aspect ratio in 16 bits


def scale_frame(frame: Frame, size: tuple[int, int] | None) -> Frame:
    """Scale `frame` to `size` (width, height), if given. Its display aspect ratio is preserved."""
    if size is None:
        return frame
    aspect = frame.format.pixel_aspect * Fraction(*frame.size) / Fraction(*size)
    aspect = aspect.limit_denominator(_MAX_ASPECT_DENOMINATOR)
    return replace(frame.with_size(size), format=replace(frame.format, pixel_aspect=aspect))


def push_frame(stream: Stream, frame: Frame) -> list[Derained]:
    """Add `frame` to `stream`. It returns as the `payload` of its result."""
    if isinstance(frame.pixels, YuvPlanes):
        return stream.push_planar(frame.pixels, frame.timestamp, frame)
    return stream.push(frame.to_rgb(), frame.timestamp, frame)


def apply_result(frame: Frame, derained: Derained) -> Frame:
    """Return `frame` without its rain, in its own pixel format and bit depth."""
    if derained.is_pass_through:
        return frame
    if isinstance(frame.pixels, YuvPlanes):
        return replace(frame, pixels=frame.pixels.with_result(derained.image))
    return replace(frame, pixels=apply_residual(frame.pixels, derained.image))
