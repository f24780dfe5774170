"""Handle files that were joined with `cat`, of which FFmpeg silently reads only the first parts."""

from __future__ import annotations

import mmap
import re
from pathlib import Path
from typing import Any, Iterator

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.decoder import open_input
from edge_derain.runtime.media.mp4_boxes import find_boxes

_HEADER_PATTERNS = {
    "matroska,webm": rb"(?s)\x1a\x45\xdf\xa3.{1,64}?(?:matroska|webm)",
    "flv": rb"(?s)FLV\x01.\0\0\0\x09",
    "asf": re.escape(bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")),
}
_ADVICE = "Derain them separately, or join them with ffmpeg."


def demux_all_parts(container: Any, path: Path) -> Iterator[Any]:
    """Yield the packets of `container`, and then those of any files appended to it in `path`."""
    end_offset = 0
    for packet in container.demux():
        end_offset = max(end_offset, packet.pos or 0)
        yield packet
    while start_offset := _find_header(path, container.format.name, end_offset + 1):
        end_offset = start_offset
        with open_input(f"subfile,,start,{start_offset},end,0,,:{path.absolute()}") as part:
            if _list_stream_formats(part) != _list_stream_formats(container):
                raise DerainError(f"{path} consists of files in different formats. {_ADVICE}")
            for packet in part.demux():
                end_offset = max(end_offset, start_offset + (packet.pos or 0))
                packet.stream = container.streams[packet.stream.index]
                yield packet


def reject_concatenated_mp4(container: Any, path: Path) -> None:
    if "mp4" not in container.format.name:
        return
    with path.open("rb") as file:
        file_count = min(
            len(list(find_boxes(file, [box_type], 0, container.size)))
            for box_type in ("ftyp", "moov")
        )
    if file_count > 1:
        raise DerainError(
            f"{path} consists of {file_count} MP4 files, and only the first can be read. {_ADVICE}"
        )


def _find_header(path: Path, format_name: str, min_offset: int) -> int | None:
    if format_name not in _HEADER_PATTERNS:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        match = re.compile(_HEADER_PATTERNS[format_name]).search(content, min_offset)
        return match.start() if match else None


def _list_stream_formats(container: Any) -> list[tuple[Any, ...]]:
    return [
        (stream.time_base, context.name, context.extradata)
        for stream in container.streams
        if (context := stream.codec_context)
    ]
