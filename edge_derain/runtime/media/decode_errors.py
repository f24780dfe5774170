"""Locate corruption in a video file. Much of it is reported only in FFmpeg's error log."""

from __future__ import annotations

import logging
import re
from typing import Iterable

# Decoders log these for valid files from many cameras, and after a cut at an open GOP.
# The last is logged for the next segment of a concatenated Matroska file.
_BENIGN_ERRORS = re.compile(
    r"SEI|APP fields|mmco|co located POCs|VUI|NAL unit \d+ of type|element with ID 0x18538067"
)
# Opening a file probes its first packets and logs many benign errors. Only these count.
_CONTAINER_ERRORS = re.compile(r"ended prematurely|partial file|EBML number|exceeds containing")
_MAX_LISTED_TIMESTAMPS = 5


class DecodeErrorLog(logging.Handler):
    """Records the errors logged by FFmpeg's `components` (demuxer, decoder) until it is closed."""

    def __init__(self, components: Iterable[str], errors_on_opening: Iterable[str]) -> None:
        super().__init__(logging.ERROR)
        self.current_timestamp = 0.0
        """The read position in the file, in seconds."""
        self.is_enabled = False
        """Errors are ignored while this is False: a stream recording starts in mid-GOP."""
        self._error_timestamps = (
            {0} if any(map(_CONTAINER_ERRORS.search, errors_on_opening)) else set()
        )
        self._incomplete_packet_timestamps: set[int] = set()
        self._loggers = [logging.getLogger(f"libav.{name}") for name in components]
        for logger in self._loggers:
            logger.addHandler(self)

    def record_error(self) -> None:
        if self.is_enabled:
            self._error_timestamps.add(max(round(self.current_timestamp), 0))

    def record_incomplete_packet(self) -> None:
        self._incomplete_packet_timestamps.add(max(round(self.current_timestamp), 0))

    def format_timestamps(
        self, discontinuities: Iterable[float], audio_timestamps: set[int]
    ) -> str:
        """Format the first error timestamps for a message.

        Packets at `discontinuities` are always flagged as incomplete, so those are ignored.
        """
        ignored = {round(boundary) + step for boundary in discontinuities for step in (-1, 0, 1)}
        timestamps = sorted(
            self._error_timestamps
            | (self._incomplete_packet_timestamps - ignored)
            | audio_timestamps
        )
        listed = ", ".join(f"{timestamp} s" for timestamp in timestamps[:_MAX_LISTED_TIMESTAMPS])
        return listed + (" and later" if len(timestamps) > _MAX_LISTED_TIMESTAMPS else "")

    def emit(self, record: logging.LogRecord) -> None:
        if not _BENIGN_ERRORS.search(record.getMessage()):
            self.record_error()

    def close(self) -> None:
        for logger in self._loggers:
            logger.removeHandler(self)
        super().close()
