"""Publish video to an RTSP server, with automatic reconnection."""

from __future__ import annotations

import logging
import math
import time
from contextlib import suppress
from dataclasses import replace

import av

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.connection import DEFAULT_CONNECTION, ConnectionOptions
from edge_derain.runtime.media.containers import RTSP, Encoding
from edge_derain.runtime.media.muxer import Muxer
from edge_derain.runtime.media.reconnection import Backoff, diagnose_failure
from edge_derain.runtime.media.source import AuxiliaryStreams, Frame
from edge_derain.runtime.media.tls import prepare_tls
from edge_derain.runtime.media.urls import redact_urls

log = logging.getLogger(__name__)

_RETRY_INTERVAL_SECONDS = 1.0
_AUDIO_LEAD_SECONDS = 0.5
"""Audio is sent early, because FFmpeg buffers a video frame until it has later audio."""
_OPTIONS = {
    "rtsp_transport": "tcp",
    "timeout": "5000000",  # microseconds; MediaMTX takes 2 s to reject a password
    "max_interleave_delta": "1",
}
_PATH_ERRORS = (av.error.HTTPBadRequestError, av.error.HTTPNotFoundError)


class Publisher:
    """Sends frames to an RTSP server, and drops them while it is unreachable.

    Raises `DerainError` if the server rejects the credentials or path of the first session, or its
    certificate is not trusted, unless `connection.retry` is set.
    `is_paced` sends each frame at its timestamp, for a source that is not live.
    """

    def __init__(
        self,
        url: str,
        auxiliary_streams: AuxiliaryStreams,
        encoding: Encoding,
        is_paced: bool,
        connection: ConnectionOptions = DEFAULT_CONNECTION,
    ) -> None:
        self.sent_frame_count, self.dropped_frame_count, self._session_count = 0, 0, 0
        self._url, self._name, self._connection = url, redact_urls(url), connection
        self._auxiliary_streams, self._encoding, self._is_paced = (
            auxiliary_streams,
            encoding,
            is_paced,
        )
        self._muxer: Muxer | None = None
        self._start_time: float | None = None
        self._next_attempt = 0.0
        self._backoff = Backoff(_RETRY_INTERVAL_SECONDS, _RETRY_INTERVAL_SECONDS)

    @property
    def is_connected(self) -> bool:
        return self._muxer is not None

    @property
    def reconnection_count(self) -> int:
        return max(self._session_count - 1, 0)

    def write(self, frame: Frame) -> None:
        if self._is_paced:
            self._start_time = self._start_time or time.monotonic() - frame.timestamp
            time.sleep(max(self._start_time + frame.timestamp - time.monotonic(), 0))
        try:
            if self._muxer is None and time.monotonic() >= self._next_attempt:
                self._connect(frame)
            if self._muxer:
                duration = float(1 / frame.format.fps)
                self._muxer.write(frame, duration, frame.timestamp + _AUDIO_LEAD_SECONDS)
                self.sent_frame_count += 1
                return
        except (av.FFmpegError, OSError) as error:
            self._handle_connection_error(error)
        self.dropped_frame_count += 1
        for _ in self._auxiliary_streams.pop_packets_until(math.inf):
            pass

    def finish(self, end_timestamp: float) -> None:
        self.close()
        if not self.sent_frame_count:
            raise DerainError(f"Nothing was published: {self._name} could not be reached.")

    def close(self) -> None:
        muxer, self._muxer = self._muxer, None
        if muxer:
            with suppress(av.FFmpegError):
                muxer.close()

    def _connect(self, first_frame: Frame) -> None:
        auxiliary_streams = replace(self._auxiliary_streams, tags={}, chapters=[])
        url, tls_options = prepare_tls(self._url, self._connection)
        self._muxer = Muxer(
            url,
            RTSP,
            first_frame,
            auxiliary_streams,
            self._encoding,
            origin=first_frame.timestamp,
            is_live=True,
            options={**_OPTIONS, **tls_options},
        )
        self._session_count += 1
        self._backoff.reset()
        log.info("Publishing to %s.", self._name)

    def _handle_connection_error(self, error: Exception) -> None:
        failure = diagnose_failure(error, self._url, self._connection)
        if failure.is_login_rejected or isinstance(error, _PATH_ERRORS):
            advice = "Check the password, and that the server accepts this path."
            failure = failure._replace(advice=advice)
        if failure.advice and not (self._session_count or self._connection.retry):
            raise DerainError(
                f"Cannot publish to {self._name}: {failure.reason}. {failure.advice}"
            ) from None
        event = "Lost" if self._session_count else "Waiting for"
        delay = self._backoff.record_failure(f"{event} the server {self._name}", failure)
        if self._muxer:
            self._muxer.abort()
        self._muxer, self._next_attempt = None, time.monotonic() + delay
