"""Classify files as images or videos by content, and find them in directories."""

from __future__ import annotations

import io
import mmap
import re
from contextlib import suppress
from pathlib import Path

from PIL import Image

from edge_derain.runtime.media.image_metadata import MALFORMED_IMAGE_ERRORS
from edge_derain.runtime.media.image_reader import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    list_files_recursively,
    open_image,
    warn_unsupported_images,
)

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mxf", ".webm", ".wmv"}
    | {".dav", ".m2ts", ".mjpeg", ".mjpg", ".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".vob", ".y4m"}
    | {".264", ".265", ".h264", ".h265", ".hevc"}
)
"""An unreadable file with one of these suffixes is reported as corrupt instead of skipped."""
_NEXT_JPEG = re.compile(rb"\xff\xd9[\0\xff\r\n]{0,64}?(?=\xff\xd8\xff)")
_JPEG_HEADER_BYTES = 2**17


def is_video(path: Path) -> bool | None:
    """Return True for a video, False for an image, and None for any other file.

    A file that does not open is classified by its suffix, so that reading it reports the error.
    """
    suffix = path.suffix.lower()
    try:
        with open_image(path) as image:
            if image.format == "JPEG":
                return _is_motion_jpeg(path, image.size)
            return image.format == "GIF" and image.is_animated
    except Image.DecompressionBombError:
        return False
    except MALFORMED_IMAGE_ERRORS:
        pass
    if suffix in VIDEO_SUFFIXES:
        return True
    with suppress(OSError):
        from edge_derain.runtime.media.video_reader import (
            can_open_as_video,  # images alone need no PyAV
        )

        if can_open_as_video(path):
            return True
    return False if suffix in IMAGE_SUFFIXES else None


def find_media_files(directory: Path, excluded_directory: Path | None) -> dict[Path, bool]:
    """Map the images and videos in `directory`, outside `excluded_directory`, to `is_video`."""
    files = [
        path
        for path in list_files_recursively(directory)
        if excluded_directory not in path.resolve().parents
    ]
    unsupported = [path for path in files if path.suffix.lower() in UNSUPPORTED_SUFFIXES]
    warn_unsupported_images(unsupported)
    is_video_by_path = {
        path: is_video(path) for path in files if path.suffix.lower() not in UNSUPPORTED_SUFFIXES
    }
    return {
        path: contains_video
        for path, contains_video in is_video_by_path.items()
        if contains_video is not None
    }


def _is_motion_jpeg(path: Path, size: tuple[int, int]) -> bool:
    """Return whether a second JPEG of the same size follows the first, as in Motion JPEG."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        match = _NEXT_JPEG.search(content)
        header = match and content[match.end() : match.end() + _JPEG_HEADER_BYTES]
        del match  # a live match object prevents closing the mmap
    with suppress(*MALFORMED_IMAGE_ERRORS), open_image(io.BytesIO(header or b"")) as second_image:
        return second_image.size == size
    return False
