"""Rewrite a fragmented MP4, which survives a crash, as a regular one, which editors seek in.

FFmpeg's `hybrid_fragmented` flag would avoid the copy, but it excludes `faststart`, and PyAV 12
does not have it.
"""

from __future__ import annotations

import logging
import shutil
from pathlib import Path
from typing import Any, Collection, Iterable, Iterator

import av

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import atomic_output_path
from edge_derain.runtime.media.containers import CONTAINERS, ContainerFormat
from edge_derain.runtime.media.decoder import get_metadata_error_options, open_input
from edge_derain.runtime.media.tags import add_tag_options, filter_tags
from edge_derain.runtime.media.tracks import DeferredTrack, add_track, copy_disposition, copy_stream

log = logging.getLogger(__name__)

_FREE_SPACE_MARGIN = 1.1


def defragment_mp4(path: Path, subtitles: Collection[DeferredTrack] = ()) -> None:
    """Replace an MP4 or MOV file with a copy that has `subtitles` and one index, at its start.

    Other containers are left unchanged, and so is a file for whose copy there is no disk space.
    """
    container_format = CONTAINERS[path.suffix.lower()]
    muxer = container_format.muxer
    if muxer not in ("mp4", "mov"):
        return
    if shutil.disk_usage(path.parent).free < _FREE_SPACE_MARGIN * path.stat().st_size:
        if subtitles:
            raise DerainError(
                f"The disk is too full to add the subtitles to {path}. Free some space."
            )
        log.warning("The disk has no space to copy %s, so it remains a fragmented MP4.", path)
        return
    with atomic_output_path(path) as temporary_path, open_input(str(path.absolute())) as source:
        tags = filter_tags(source.metadata)
        timescale = source.streams.video[0].time_base.denominator
        options = {"movflags": "+faststart", "video_track_timescale": str(timescale)}
        with av.open(
            str(temporary_path.absolute()),
            "w",
            muxer,
            container_options=add_tag_options(options, muxer, tags),
            **get_metadata_error_options(),
        ) as destination:
            destination.metadata.update(tags)
            _copy_content(source, destination, container_format, subtitles)


def _copy_content(
    source: Any,
    destination: Any,
    container_format: ContainerFormat,
    subtitles: Collection[DeferredTrack],
) -> None:
    streams = [stream for stream in source.streams if stream.type != "data"]  # the chapter track
    copies = {stream.index: copy_stream(destination, stream) for stream in streams}
    for stream in streams:
        copy = copies[stream.index]
        copy.metadata.clear()
        copy.metadata.update(filter_tags(stream.metadata))
        copy_disposition(stream, copy)
        if stream.type == "video":
            copy.codec_context.codec_tag = stream.codec_context.codec_tag
    if hasattr(source, "chapters"):  # not in older PyAV
        destination.set_chapters(source.chapters())
    writers = [add_track(destination, container_format, deferred.track) for deferred in subtitles]
    for writer, deferred in zip(writers, subtitles):
        if writer:
            for content, timestamp in deferred.packets:
                destination.mux(writer.write(content, timestamp))
    for packet in _restore_durations(source.demux(streams)):
        packet.stream = copies[packet.stream.index]
        destination.mux(packet)


def _restore_durations(packets: Iterable[Any]) -> Iterator[Any]:
    """End each packet at the next one of its track. PyAV 12 reads no durations from fragments."""
    first_dts: dict[int, int] = {}
    pending_packets: dict[int, Any] = {}
    for packet in packets:
        if not packet.size:
            continue
        first_dts.setdefault(packet.stream.index, packet.dts)
        if (previous := pending_packets.get(packet.stream.index)) is not None:
            previous.duration = packet.dts - previous.dts
            yield previous
        pending_packets[packet.stream.index] = packet
    for index, packet in pending_packets.items():
        packet.duration = max(first_dts[index] + packet.stream.duration - packet.dts, 1)
        yield packet
