"""A video stream's crop rectangle, chroma siting and projection, on every supported PyAV."""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from edge_derain.runtime.media.ffmpeg_log import dump_container
from edge_derain.runtime.media.mp4_boxes import find_boxes

_CHROMA_LOCATIONS = "left", "center", "topleft", "top", "bottomleft", "bottom"
_CLEAN_APERTURE_PATH = "mdia", "minf", "stbl", "stsd", "*", "clap"
_PROJECTION_SIDE_DATA = {"360-degree": "spherical", "stereoscopic": "stereo ?3d"}


class Crop(NamedTuple):
    """The pixels to remove from each edge of a decoded frame, before it is rotated."""

    top: int
    bottom: int
    left: int
    right: int


def get_crop(stream: Any) -> Crop | None:
    """Return the crop that the container specifies. The decoder applies only the bitstream's."""
    context = stream.codec_context
    if side_data := getattr(context, "coded_side_data", {}).get("frame_cropping"):
        crop: Crop | None = Crop(*struct.unpack("<4I", side_data))
    else:  # FFmpeg reads the `clap` box only from version 7.1
        crop = _read_clean_aperture(stream)
    if crop is None or min(crop) < 0 or not any(crop):
        return None
    is_empty = crop.top + crop.bottom >= context.height or crop.left + crop.right >= context.width
    return None if is_empty else crop


def get_chroma_location(stream: Any) -> str:
    """Return FFmpeg's name for the chroma siting, or "" if it is unspecified."""
    names = "|".join(_CHROMA_LOCATIONS)
    match = re.search(rf"Video: .*[( ]({names})\), \d+x\d+", _dump_stream(stream))
    return match[1] if match else ""


def list_projections(stream: Any) -> list[str]:
    """List the adjectives of the stream's projection tags, such as "360-degree"."""
    side_data = _dump_stream(stream).partition("Side data:")[2]
    return [
        adjective
        for adjective, name in _PROJECTION_SIDE_DATA.items()
        if re.search(rf"(?i){name}[ \w]*: (?!2D|unspecified|rectilinear)", side_data)
    ]


def _dump_stream(stream: Any) -> str:
    """Return the stream's section of FFmpeg's description. PyAV 12 exposes it in no other way."""
    pattern = rf"^ *Stream #0:{stream.index}\b.*?(?=^ *Stream #|\Z)"
    match = re.search(pattern, dump_container(stream.container), re.MULTILINE | re.DOTALL)
    return match[0] if match else ""


def _read_clean_aperture(stream: Any) -> Crop | None:
    """Read the `clap` box of ISO 14496-12: a size, and an offset from the frame's centre."""
    container, context = stream.container, stream.codec_context
    path = Path(container.name)
    if "mp4" not in container.format.name or not path.is_absolute():
        return None
    with path.open("rb") as file:
        tracks = list(find_boxes(file, ("moov", "trak"), 0, container.size))
        boxes = (
            box
            for track in tracks[stream.index : stream.index + 1]
            for box in find_boxes(file, _CLEAN_APERTURE_PATH, *track)
        )
        start, end = next(boxes, (0, 0))
        if end - start < 32:
            return None
        file.seek(start)
        numbers = struct.unpack(">8i", file.read(32))
    if not all(numbers[1::2]):
        return None
    width, height, offset_x, offset_y = (a / b for a, b in zip(numbers[::2], numbers[1::2]))
    left = int((context.width - width) / 2 + offset_x)
    top = int((context.height - height) / 2 + offset_y)
    return Crop(
        top, context.height - top - round(height), left, context.width - left - round(width)
    )
