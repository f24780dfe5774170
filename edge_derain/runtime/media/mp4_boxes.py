"""Find boxes in an MP4 or QuickTime file, for properties that PyAV does not expose."""

from __future__ import annotations

import struct
from typing import BinaryIO, Iterator, Sequence

# The bytes between a box's header and its first child. "*" is a visual sample entry.
_CHILD_OFFSETS = {"stsd": 8, "*": 78}


def find_boxes(
    file: BinaryIO, box_path: Sequence[str], start: int, end: int
) -> Iterator[tuple[int, int]]:
    """Yield the content's start and end offsets of each box at `box_path`, within a byte range."""
    while start + 8 <= end:
        file.seek(start)
        header = file.read(16).ljust(16, b"\0")
        size, box_type, large_size = struct.unpack(">I4sQ", header)
        size, header_size = (large_size, 16) if size == 1 else (size or end - start, 8)
        if size < header_size:
            return
        content_start, start = start + header_size, min(start + size, end)
        if box_path[0] not in ("*", box_type.decode("latin-1")):
            continue
        if len(box_path) == 1:
            yield content_start, start
        else:
            first_child = content_start + _CHILD_OFFSETS.get(box_path[0], 0)
            yield from find_boxes(file, box_path[1:], first_child, start)
