"""Local and network cameras, with automatic reconnection."""

from __future__ import annotations

import logging
import math
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, Iterable, Iterator

import av

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.connection import DEFAULT_CONNECTION, ConnectionOptions
from edge_derain.runtime.media.decoder import (
    DEFAULT_DECODING,
    Decoder,
    Decoding,
    open_input,
    to_fraction,
)
from edge_derain.runtime.media.http_content import is_image_format, require_live_stream
from edge_derain.runtime.media.live import DEFAULT_QUEUE_SIZE, LiveSource
from edge_derain.runtime.media.live_queue import MAX_TOLERANCE_SECONDS, MIN_TOLERANCE_SECONDS
from edge_derain.runtime.media.memory import free_closed_containers
from edge_derain.runtime.media.received_packets import (
    ReceivedPacket,
    StreamLostError,
    estimate_timestamps,
    start_demuxing,
)
from edge_derain.runtime.media.reconnection import Backoff, ConnectionFailure, diagnose_failure
from edge_derain.runtime.media.source import MPEG_TIME_BASE, Frame, Track, TrackPacket
from edge_derain.runtime.media.tls import prepare_tls
from edge_derain.runtime.media.urls import is_url, redact_urls, validate_url
from edge_derain.runtime.media.v4l2 import RASPBERRY_PI_HINT, open_device

log = logging.getLogger(__name__)

READ_TIMEOUT_SECONDS = 10.0
"""The connection is considered lost after this long without a video packet."""
HTTP_READ_TIMEOUT_SECONDS = 20.0
"""Longer, because Motion JPEG cameras can be set to one frame in many seconds."""
STALL_TIMEOUT_SECONDS = 4.0
"""An open connection may pause this long, and then deliver its backlog, without an outage."""
_DEVICE_TIMEOUT_SECONDS = 10.0
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 2.0
_KEY_FRAME_NOTICE_SECONDS = 1.0
# AAC buffers two blocks of 1024 samples, which also delays the video: by 256 ms at 8 kHz.
_AUDIO_SAMPLE_RATE = 48_000
_MAX_QUEUED_AUDIO_FRAMES = 4000  # over a minute, for compilation or a blocked writer
_MAX_AUDIO_OFFSET_SECONDS = 5.0
_HTTP_OPTIONS = {"analyzeduration": "2000000"}
_RTSP_OPTIONS = {**_HTTP_OPTIONS, "rtsp_flags": "prefer_tcp"}
_FORMATS_WITHOUT_TIMESTAMPS = ("mpjpeg", "h264", "hevc")


class Camera(LiveSource):
    """A camera at `location`: a V4L2 device index or path, or an rtsp:// or http:// URL.

    One thread buffers the compressed packets, and another decodes them as frames are consumed.
    `size` and `fps` are requested from a V4L2 device. The first connection must succeed unless
    `retry_first_connection` is set; a rejected login or certificate raises even then, unless
    `connection.retry` is set. Later connections are retried indefinitely.
    `read_auxiliary_streams` also reads the audio, for a writer.
    """

    def __init__(
        self,
        location: str,
        size: tuple[int, int] | None = None,
        fps: Fraction | None = None,
        *,
        name: str | None = None,
        queue_size: int = DEFAULT_QUEUE_SIZE,
        retry_first_connection: bool = False,
        read_auxiliary_streams: bool = False,
        connection: ConnectionOptions = DEFAULT_CONNECTION,
        decoding: Decoding = DEFAULT_DECODING,
    ) -> None:
        self._is_device = not is_url(location)
        if self._is_device:
            self._location = f"/dev/video{int(location)}" if location.isdecimal() else location
        else:
            self._location = validate_url(location, ("rtsp", "rtsps", "http", "https"))
        self._is_http = self._location.startswith("http")
        self._timeout = HTTP_READ_TIMEOUT_SECONDS if self._is_http else READ_TIMEOUT_SECONDS
        self._size, self._requested_fps, self._connection = size, fps, connection
        self._retry_first_connection = retry_first_connection or connection.retry
        self._read_auxiliary_streams, self._decoding = read_auxiliary_streams, decoding
        self._failed_at, self._is_receiving = 0.0, False
        super().__init__(
            name or redact_urls(self._location), queue_size, is_buffered=not self._is_device
        )

    @property
    def may_deliver_backlog(self) -> bool:
        # The time limit applies if packets arrive, but none can be decoded.
        is_recent = self.get_seconds_since_frame() < 2 * self._timeout
        return self._is_receiving and is_recent and not self._is_device

    def peek_first_frame(self) -> Frame | None:
        # A V4L2 read has no timeout, so the calling thread has to enforce one.
        while self._is_device and not self.has_ended and not self._queue.peek(_MIN_BACKOFF_SECONDS):
            if self.get_current_timestamp() - self._failed_at > _DEVICE_TIMEOUT_SECONDS:
                raise DerainError(f"{self.name} opens but delivers no frames. {RASPBERRY_PI_HINT}")
        return super().peek_first_frame()

    def get_outage_timeout(self) -> float:
        timeout = super().get_outage_timeout()
        if self._is_device or not self._is_receiving:
            return timeout
        return self._timeout if self._clock.max_gap is None else max(timeout, STALL_TIMEOUT_SECONDS)

    def _read_frames(self) -> Iterator[Frame]:
        backoff = Backoff(_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        while not self._closed.is_set():
            try:
                for frame in self._read_connection():
                    if not self._is_receiving:
                        self._record_connection(frame)
                        backoff.reset()
                    yield frame
            except (av.FFmpegError, OSError, StreamLostError) as error:
                if self._closed.is_set():
                    return
                self._failed_at, self._is_receiving = self.get_current_timestamp(), False
                failure = diagnose_failure(error, self._location, self._connection)
                if not self.received_frame_count:
                    self._raise_unless_retryable(error, failure)
                event = "Lost" if self.received_frame_count else "Waiting for"
                self._closed.wait(backoff.record_failure(f"{event} {self.name}", failure))

    def _record_connection(self, frame: Frame) -> None:
        outage = (
            f", after {self.get_seconds_since_frame():.0f} s" if self.received_frame_count else ""
        )
        log.info("Connected to %s%s, at %dx%d.", self.name, outage, *frame.size)
        self.reconnection_count += bool(self.received_frame_count)
        self._is_receiving = True

    def _raise_unless_retryable(self, error: Exception, failure: ConnectionFailure) -> None:
        message = f"Cannot open {self.name}: {failure.reason}."
        if failure.advice and not self._connection.retry:
            raise DerainError(f"{message} {failure.advice}") from None
        is_absent = isinstance(error, FileNotFoundError)
        if self._is_device and not (is_absent and self._retry_first_connection):
            is_accessible = not is_absent and not isinstance(error, PermissionError)
            hint = RASPBERRY_PI_HINT if is_accessible else "Check its cable and permissions."
            raise DerainError(f"{message} {hint}") from None
        if not self._retry_first_connection:
            raise DerainError(f"{message} Check its URL and its power.") from None

    def _connect(self) -> Any:
        if self._is_device:
            return open_device(self._location, self._size, self._requested_fps, self._decoding)
        url, tls_options = prepare_tls(self._location, self._connection)
        options = {**(_HTTP_OPTIONS if self._is_http else _RTSP_OPTIONS), **tls_options}
        return open_input(url, None, (self._timeout, self._timeout), self._decoding, **options)

    def _read_connection(self) -> Iterator[Frame]:
        """Connect and yield frames. The end of the stream raises `StreamLostError`."""
        free_closed_containers()
        request_time = self.get_current_timestamp()
        with closing(self._connect()) as container:
            if not container.streams.video:
                raise StreamLostError("it has no video")
            video, audio = container.streams.video[0], self._select_audio_stream(container)
            queue = start_demuxing(
                container, video.index, self.get_current_timestamp, self._timeout, self._is_device
            )
            try:
                packets = iter(queue)
                if container.format.name in _FORMATS_WITHOUT_TIMESTAMPS or is_image_format(
                    container
                ):
                    packets = estimate_timestamps(queue, request_time)
                if self._is_http and not self.received_frame_count:
                    packets = require_live_stream(container, packets, self.name)
                yield from self._decode_packets(packets, video, audio)
            finally:
                queue.close(math.inf)
        raise StreamLostError("the stream ended")

    def _decode_packets(
        self, packets: Iterable[ReceivedPacket], video: Any, audio: Any
    ) -> Iterator[Frame]:
        decoder = Decoder(video, self.name, self._decoding)
        self.fps = float(decoder.fps)
        self._clock.restart(1 / self.fps)
        for packet, arrival, estimated_timestamp in self._skip_to_key_frames(packets, video.index):
            with suppress(av.FFmpegError):  # decoding recovers at the next key frame
                if packet.stream.index == video.index:
                    for decoded in decoder.decode(packet):
                        timestamp = self._clock.compute_timestamp(
                            estimated_timestamp or decoded.timestamp, arrival
                        )
                        yield Frame(
                            decoded.pixels,
                            timestamp,
                            replace(decoded.format, time_base=MPEG_TIME_BASE),
                            arrival=self._start_time + arrival,
                        )
                elif audio and packet.stream.index == audio.index:
                    self._enqueue_audio(packet)

    def _skip_to_key_frames(
        self, packets: Iterable[ReceivedPacket], video_index: int
    ) -> Iterator[ReceivedPacket]:
        """Skip video packets up to the first key frame, and again whenever decoding is too slow."""
        max_delay = MIN_TOLERANCE_SECONDS if self._is_device else 2 * MAX_TOLERANCE_SECONDS
        is_skipping, notice_time = True, self.get_current_timestamp() + _KEY_FRAME_NOTICE_SECONDS
        for received in packets:
            if self._closed.is_set():
                return
            if received.packet.stream.index != video_index:
                yield received
                continue
            is_overdue = (
                self.get_current_timestamp()
                > max(received.arrival, self._clock.due_time) + max_delay
            )
            is_skipping = is_overdue or (is_skipping and not received.packet.is_keyframe)
            if not is_skipping:
                yield received
            elif self._is_receiving:
                self.received_frame_count += 1
                self.skipped_frame_count += 1
            elif self.get_current_timestamp() > notice_time:
                log.info("Waiting for a key frame from %s.", self.name)
                notice_time = math.inf

    def _select_audio_stream(self, container: Any) -> Any:
        """Return the audio stream to read, if any. The first connection decides if there is one."""
        streams = [stream for stream in container.streams.audio if stream.codec_context]
        if streams and self._read_auxiliary_streams and not self.received_frame_count:
            context = streams[0].codec_context
            channels = len(context.layout.channels) if context.sample_rate else 1
            self.auxiliary_streams.tracks[:] = [
                Track("audio", {}, None, _AUDIO_SAMPLE_RATE, channels)
            ]
        return streams[0] if streams and self.auxiliary_streams.tracks else None

    def _enqueue_audio(self, packet: Any) -> None:
        offset, video_timestamp = self._clock.offset, self._clock.last_timestamp
        for audio in packet.decode():
            has_capacity = len(self.auxiliary_streams.packets) < _MAX_QUEUED_AUDIO_FRAMES
            if has_capacity and offset is not None and audio.pts is not None:
                timestamp = float(audio.pts * to_fraction(packet.time_base)) + offset
                # The audio clock has an arbitrary offset until RTCP synchronizes it with the video.
                max_offset = _MAX_AUDIO_OFFSET_SECONDS + (self._clock.max_gap or 0)
                is_synchronized = abs(timestamp - video_timestamp) < max_offset
                self.auxiliary_streams.packets.append(
                    TrackPacket(0, timestamp if is_synchronized else video_timestamp, audio)
                )
