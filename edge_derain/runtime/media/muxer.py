"""Mux video, audio, subtitles and tags into one container: a file or an RTSP session."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import av

from edge_derain.runtime.media.containers import ContainerFormat, Encoding
from edge_derain.runtime.media.decoder import get_metadata_error_options
from edge_derain.runtime.media.encoder import VideoEncoder
from edge_derain.runtime.media.memory import free_closed_containers
from edge_derain.runtime.media.source import AuxiliaryStreams, Frame
from edge_derain.runtime.media.tags import add_tag_options, filter_tags
from edge_derain.runtime.media.tracks import DeferredTrack, TrackWriter, add_track

_AUTO_BITSTREAM_FILTERS = 0x200000  # AVFMT_FLAG_AUTO_BSF
_SILENCE_LAG_SECONDS = 1.0
"""The maximum lag of a camera's audio behind its video before the gap is padded with silence."""


class Muxer:
    """An open output container. Its timestamps are relative to `origin` on the source's clock.

    Raises `av.FFmpegError` if a write fails.
    """

    def __init__(
        self,
        destination: str,
        container_format: ContainerFormat,
        first_frame: Frame,
        auxiliary_streams: AuxiliaryStreams,
        encoding: Encoding,
        *,
        origin: float,
        is_live: bool,
        options: dict[str, str],
    ) -> None:
        free_closed_containers()
        self._auxiliary_streams, self._origin, self._is_live = auxiliary_streams, origin, is_live
        self._strip_metadata = encoding.strip_metadata
        tags = self._filter_tags(auxiliary_streams.tags)
        self.deferred_subtitles: dict[int, DeferredTrack] = {}
        """For `defragment_mp4`, by track index. In fragments, FFmpeg mistimes them or aborts."""
        self._container: Any = av.open(
            destination,
            "w",
            container_format.muxer,
            container_options=add_tag_options(options, container_format.muxer, tags),
            **get_metadata_error_options(),
        )
        try:
            self._container.metadata.update(tags)
            self._video = VideoEncoder(self._container, first_frame, encoding, is_live)
            self._video.stream.metadata.update(self._filter_tags(auxiliary_streams.video_tags))
            self._tracks = self._add_tracks(container_format)
            self._add_chapters_and_attachments(container_format)
            self._container.start_encoding()
            # Fragmented MP4 clears this flag, although ADTS audio still needs its filter.
            self._container.flags = int(self._container.flags) | _AUTO_BITSTREAM_FILTERS
        except BaseException:
            self.abort()
            raise

    def write(self, frame: Frame, duration: float, audio_end_timestamp: float) -> None:
        """Write `frame`, and the audio and subtitles that start before `audio_end_timestamp`."""
        timestamp = frame.timestamp - self._origin
        for packet in self._auxiliary_streams.pop_packets_until(audio_end_timestamp):
            if deferred := self.deferred_subtitles.get(packet.track_index):
                deferred.packets.append((packet.content, packet.timestamp - self._origin))
            elif track := self._tracks.get(packet.track_index):
                self._container.mux(track.write(packet.content, packet.timestamp - self._origin))
                if track.is_corrupt:
                    self._auxiliary_streams.corrupt_audio_timestamps.add(round(packet.timestamp))
        if self._is_live:  # otherwise a reader would block on audio during an outage
            for track in self._tracks.values():
                self._container.mux(track.pad_until(timestamp - _SILENCE_LAG_SECONDS))
        if not (self._is_live and self._video.is_timestamp_used(timestamp)):
            self._container.mux(self._video.encode(frame, timestamp, duration))

    def close(self) -> None:
        """Flush the encoders and finalize the container."""
        try:
            self._container.mux(self._video.flush())
            for track in self._tracks.values():
                self._container.mux(track.flush())
        except BaseException:
            self.abort()
            raise
        self._container.close()

    def abort(self) -> None:
        """Close the container after a failure, without flushing the encoders."""
        with suppress(av.FFmpegError):
            self._container.close()

    def _add_tracks(self, container_format: ContainerFormat) -> dict[int, TrackWriter]:
        writers = {}
        for track_index, track in enumerate(self._auxiliary_streams.tracks):
            track = track._replace(tags=self._filter_tags(track.tags))
            if track.kind == "subtitle" and container_format.muxer in ("mp4", "mov"):
                self.deferred_subtitles[track_index] = DeferredTrack(track, [])
            elif writer := add_track(self._container, container_format, track):
                writers[track_index] = writer
        return writers

    def _add_chapters_and_attachments(self, container_format: ContainerFormat) -> None:
        if self._auxiliary_streams.chapters and not self._strip_metadata:
            self._container.set_chapters(self._auxiliary_streams.chapters)
        for font in (
            self._auxiliary_streams.attachments if container_format.muxer == "matroska" else ()
        ):
            self._container.add_attachment(font.name, font.mimetype, font.data)

    def _filter_tags(self, tags: dict[str, str]) -> dict[str, str]:
        return filter_tags(tags, self._strip_metadata)
