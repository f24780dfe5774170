"""Read a directory of numbered image files as one video."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator, Sequence

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.finite_source import FiniteSource
from edge_derain.runtime.media.image_reader import is_image, make_natural_sort_key, read_rgb
from edge_derain.runtime.media.source import Frame, VideoFormat

NUMBERED_FRAMES_DESCRIPTION = (
    "numbered frames (images whose names differ only in their digits, such as 1.png and 2.png)"
)


def list_numbered_frames(directory: Path) -> list[Path]:
    """List the images directly in `directory` in order, or none unless all are numbered frames."""
    paths = sorted(filter(is_image, directory.iterdir()), key=make_natural_sort_key)
    return paths if are_numbered_frames(paths) else []


def are_numbered_frames(paths: Sequence[Path]) -> bool:
    patterns = {tuple(re.split(r"\d+", path.name.lower())) for path in paths}
    return len(paths) > 1 and len(patterns) == 1


class FrameSequence(FiniteSource):
    """Yields 8-bit frames at `DEFAULT_FPS`, and skips the unreadable ones."""

    def __init__(self, directory: Path) -> None:
        super().__init__(str(directory))
        self._paths = list_numbered_frames(directory)
        if not self._paths:
            raise DerainError(
                f"{directory} is a directory, and not one of {NUMBERED_FRAMES_DESCRIPTION}. "
                "Pass each video file separately."
            )
        self.frame_count = len(self._paths)
        self._error_messages: list[str] = []

    def iter_frames(self) -> Iterator[Frame]:
        size: tuple[int, ...] = ()
        for frame_index, path in enumerate(self._paths):
            try:
                frame = Frame(read_rgb(path), frame_index / self.fps, VideoFormat())
            except DerainError as error:
                self._error_messages.append(str(error))
                continue
            size = size or frame.size
            yield frame.with_size(size)
        if not size:
            raise DerainError(self.describe_corruption())

    def describe_corruption(self) -> str:
        if not self._error_messages:
            return ""
        return (
            f"{len(self._error_messages)} of the {self.frame_count} frames in {self.name} are "
            f"lost. {self._error_messages[0]}"
        )
