"""Detect a truncated file whose demuxer reports no error, as after a cut between two packets."""

from __future__ import annotations

from typing import Any

import av

from edge_derain.runtime.media.decoder import to_fraction

# The duration of other formats is an estimate, or is written before the content is known.
_FORMATS_WITH_EXACT_DURATION = ("asf", "avi", "mov", "mxf")
_TOLERANCE_SECONDS = 0.5
_TRANSPORT_PACKET_SIZES = 188, 192, 204
_UNKNOWN_AVI_FRAME_COUNT = 2**30


class TruncationDetector:
    """Compares the packets that were read with the length that the container declares."""

    def __init__(self, container: Any, video_stream: Any) -> None:
        self._container, self._format = container, container.format.name.split(",")[0]
        self._declared_end = (container.duration or 0) / av.time_base
        if self._format == "avi":  # FFmpeg scales `duration` to the size of a truncated file
            frame_count = video_stream.frames % _UNKNOWN_AVI_FRAME_COUNT
            self._declared_end = float(frame_count * to_fraction(video_stream.time_base))
        self._end, self._max_duration, self._end_position = 0.0, 0.0, 0

    def record_packet(self, packet: Any) -> None:
        if not packet.size:
            return
        time_base = float(to_fraction(packet.time_base))
        duration = (packet.duration or 0) * time_base
        self._end = max(self._end, max(packet.pts or 0, packet.dts or 0) * time_base + duration)
        self._end_position = (packet.pos or 0) + packet.size
        if packet.stream.type == "video":
            self._max_duration = max(self._max_duration, duration)

    def is_truncated(self) -> bool:
        """Call this after the last packet."""
        if self._format == "mpegts":
            return all(self._container.size % size for size in _TRANSPORT_PACKET_SIZES)
        if self._format == "yuv4mpegpipe":
            return self._end_position < self._container.size
        tolerance = _TOLERANCE_SECONDS + 2 * self._max_duration
        is_short = self._end < self._declared_end - tolerance
        return is_short and self._format in _FORMATS_WITH_EXACT_DURATION
