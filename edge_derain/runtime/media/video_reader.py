"""Read video files: frames with timestamps, audio and subtitle tracks, and decode errors."""

from __future__ import annotations

import logging
import re
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

import av

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.concatenation import demux_all_parts, reject_concatenated_mp4
from edge_derain.runtime.media.decode_errors import DecodeErrorLog
from edge_derain.runtime.media.decoder import (
    DEFAULT_DECODING,
    DecodedFrame,
    Decoder,
    Decoding,
    list_video_streams,
    open_input,
)
from edge_derain.runtime.media.ffmpeg_log import capture_ffmpeg_log
from edge_derain.runtime.media.finite_source import FiniteSource
from edge_derain.runtime.media.frame_sequence import FrameSequence
from edge_derain.runtime.media.source import AuxiliaryStreams, Frame, Track, TrackPacket
from edge_derain.runtime.media.stream_properties import list_projections
from edge_derain.runtime.media.timeline import Timeline
from edge_derain.runtime.media.truncation import TruncationDetector

log = logging.getLogger(__name__)

# FFmpeg also exposes text files, playlists and still images as video streams.
_NON_VIDEO_FORMATS = re.compile(r"tty|bin|xbin|adf|idf|ico|concat|hls|dash|sdp|image2|.*_pipe")
_STILL_BRANDS = {"avif", "heic", "heix", "mif1", "crx "}


@contextmanager
def read_video(
    path: Path, read_auxiliary_streams: bool = False, decoding: Decoding = DEFAULT_DECODING
) -> Iterator[FiniteSource]:
    """Open a video file, or a directory of numbered frames.

    `read_auxiliary_streams` also reads a file's audio, subtitles and tags.
    """
    if path.is_dir():
        if decoding.hardware_device:
            raise DerainError(f"--hwaccel does not apply to the images in {path}. Remove it.")
        yield FrameSequence(path)
        return
    if not path.is_file():
        raise DerainError(f"{path} does not exist.")
    with capture_ffmpeg_log():
        with av.logging.Capture() as logged:
            container = _open_container(path, decoding)
        if container is None:
            raise DerainError(f"{path} is corrupt or is not a video. Replace or remove it.")
        errors = [message for _, _, message in logged]
        with container:
            reject_concatenated_mp4(container, path)
            with closing(
                VideoFile(container, str(path), read_auxiliary_streams, errors, decoding)
            ) as video:
                yield video


def can_open_as_video(path: Path) -> bool:
    """Return whether a file contains video, regardless of its name."""
    container = _open_container(path)
    if container is None:
        return False
    with container:
        context = list_video_streams(container)[0].codec_context
        is_cover_art = container.streams.audio and not list_video_streams(container)[0].average_rate
        if container.format.name == "mjpeg" or is_cover_art:  # or a JPEG with a broken header
            return False
        return bool(context and context.width)


def _open_container(path: Path, decoding: Decoding = DEFAULT_DECODING) -> Any:
    with path.open("rb") as file:
        is_mjpeg = file.read(2) == b"\xff\xd8"
    try:
        # The path is absolute, because FFmpeg would parse the `12:` of `12:30.mp4` as a protocol.
        container = open_input(
            str(path.absolute()), "mjpeg" if is_mjpeg else None, decoding=decoding
        )
    except av.FFmpegError:
        return None
    is_still = container.metadata.get("major_brand") in _STILL_BRANDS
    if (
        is_still
        or _NON_VIDEO_FORMATS.fullmatch(container.format.name)
        or not container.streams.video
    ):
        container.close()
        return None
    return container


class VideoFile(FiniteSource):
    """Yields every decodable frame, as ffmpeg does, and records decode errors."""

    def __init__(
        self,
        container: Any,
        name: str,
        read_auxiliary_streams: bool,
        errors: list[str],
        decoding: Decoding,
    ) -> None:
        super().__init__(name)
        self._container, self._stream = container, list_video_streams(container)[0]
        self._decoder = Decoder(self._stream, name, decoding)
        self.fps = float(self._decoder.fps)
        self._duration = (container.duration or 0) / av.time_base
        self.frame_count = self._stream.frames or round(self._duration * self.fps)
        if read_auxiliary_streams:
            self.auxiliary_streams = _build_auxiliary_streams(container, self._stream, name)
        self._track_indices = {
            track.stream.index: index for index, track in enumerate(self.auxiliary_streams.tracks)
        }
        self._timeline = Timeline(container)
        self._truncation_detector = TruncationDetector(container, self._stream)
        self._error_log = DecodeErrorLog(
            (container.format.name, self._stream.codec_context.name), errors
        )
        self._lock, self._is_closed = threading.Lock(), False
        self._size: tuple[int, ...] = ()
        self._read_frame_count, self._last_timestamp = 0, 0.0

    def iter_frames(self) -> Iterator[Frame]:
        batches = self._decode_packets()
        while True:
            with self._lock:
                batch = None if self._is_closed else next(batches, None)
            if batch is None:
                break
            yield from map(self._to_frame, batch)
        if not self._read_frame_count:
            raise DerainError(f"No frame of {self.name} can be decoded. Replace or remove it.")
        if (
            self._last_timestamp < self._duration < self.end_timestamp
        ):  # Matroska's frame durations are estimates
            self.end_timestamp = self._duration

    def describe_corruption(self) -> str:
        timestamps = self._error_log.format_timestamps(
            self._timeline.discontinuities, self.auxiliary_streams.corrupt_audio_timestamps
        )
        if not timestamps:
            return ""
        lost_count = self.frame_count - self._read_frame_count
        loss = (
            f" and about {lost_count} are lost"
            if lost_count > 0
            else "; the video or audio is corrupt there"
        )
        return (
            f"{self.name} is corrupt or truncated, near {timestamps}. "
            f"{self._read_frame_count} frames were read{loss}."
        )

    def close(self) -> None:
        with self._lock:  # closing the container under another thread's read would crash
            self._is_closed = True
        self._error_log.close()

    def _decode_packets(self) -> Iterator[list[DecodedFrame]]:
        for packet in self._iter_video_packets():
            batch: list[DecodedFrame] = []
            try:
                batch.extend(self._decoder.decode(packet))
            except av.FFmpegError:
                self._error_log.record_error()
            if any(decoded.is_corrupt for decoded in batch):
                self._error_log.record_error()
            yield batch

    def _iter_video_packets(self) -> Iterator[Any]:
        """Yield the video packets and then None. Queue the packets of the other tracks."""
        try:
            for packet in demux_all_parts(self._container, Path(self.name)):
                self._truncation_detector.record_packet(packet)
                index = packet.stream.index
                is_video = index == self._stream.index
                # In a transport stream, even frames after a key frame may lack their references.
                is_start = (
                    is_video and packet.is_keyframe and not self._timeline.allows_discontinuities
                )
                self._error_log.is_enabled |= is_start or self._read_frame_count > 0
                if packet.is_corrupt:
                    self._error_log.record_incomplete_packet()
                if packet.size and is_video:
                    self._error_log.current_timestamp = end = self._timeline.rebase_timestamps(
                        packet
                    )[1]
                    self.end_timestamp = max(self.end_timestamp, end)
                    yield packet
                elif packet.size and index in self._track_indices:
                    start = self._timeline.rebase_timestamps(packet)[0]
                    self.auxiliary_streams.packets.append(
                        TrackPacket(self._track_indices[index], start, packet)
                    )
        except av.FFmpegError:
            if self._container.format.name != "mpjpeg":  # which always ends with an error
                self._error_log.record_error()
        if self._truncation_detector.is_truncated():
            self._error_log.record_error()
        yield None

    def _to_frame(self, decoded: DecodedFrame) -> Frame:
        expected_timestamp = self._last_timestamp + 1 / self.fps if self._read_frame_count else 0.0
        timestamp = expected_timestamp
        if decoded.timestamp is not None:
            timestamp = max(decoded.timestamp - self._timeline.origin, 0.0)
        if self._read_frame_count and timestamp <= self._last_timestamp:
            timestamp = self._last_timestamp + float(self._decoder.time_base)
        if decoded.timestamp is None:
            self.end_timestamp = timestamp + 1 / self.fps
        frame = Frame(decoded.pixels, timestamp, decoded.format)
        self._size = self._size or frame.size
        self._read_frame_count, self._last_timestamp = self._read_frame_count + 1, timestamp
        return frame.with_size(self._size)


def _build_auxiliary_streams(container: Any, video: Any, name: str) -> AuxiliaryStreams:
    if len(list_video_streams(container)) > 1:
        log.warning("%s has several video streams. Only the first is kept.", name)
    for projection in list_projections(video):
        log.warning("%s is tagged as %s video. The result loses that tag.", name, projection)
    auxiliary_streams = AuxiliaryStreams(dict(container.metadata), dict(video.metadata))
    for stream in container.streams:
        context, tags = stream.codec_context, dict(stream.metadata)
        if stream.type == "audio" and context and context.sample_rate:
            channels = len(context.layout.channels)
            auxiliary_streams.tracks.append(
                Track("audio", tags, stream, context.sample_rate, channels)
            )
        elif stream.type == "subtitle" and context:
            auxiliary_streams.tracks.append(Track("subtitle", tags, stream))
        elif stream.type in ("audio", "subtitle"):
            log.warning("Track %d of %s cannot be read.", stream.index, name)
    with suppress(AttributeError):  # older PyAV has neither
        auxiliary_streams.chapters = container.chapters()
        auxiliary_streams.attachments = list(container.streams.attachments)
    return auxiliary_streams
