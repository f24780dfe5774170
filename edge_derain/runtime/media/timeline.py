"""Rebase packet timestamps across the discontinuities of concatenated recordings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import av

from edge_derain.runtime.media.decoder import to_fraction

_DISCONTINUITY_FLAG = 0x200  # AVFMT_TS_DISCONT
_MAX_BACKWARD_STEP_SECONDS, _MAX_GAP_SECONDS = 1, 600
_MIN_SEGMENT_SECONDS = 0.05


@dataclass
class _StreamPosition:
    """A stream's state. The timestamps are in seconds and include the segment's offset."""

    segment_index: int
    first_start: float
    """The presentation timestamp of the stream's first packet in this segment."""
    max_start: float
    end: float
    max_delay: float = 0.0
    """The largest difference between a packet's pts and its dts."""


class Timeline:
    """Preserves gaps. Only a backward step or a very large forward step starts a new segment."""

    def __init__(self, container: Any) -> None:
        self.origin = max(container.start_time or 0, 0) / av.time_base
        self.allows_discontinuities = bool(int(container.format.flags) & _DISCONTINUITY_FLAG)
        # All streams share one offset per segment, so that they stay synchronized.
        self._segment_offsets = [0.0]
        self.discontinuities: list[float] = []
        """The timestamps of the segment boundaries, in seconds."""
        self._positions: dict[int, _StreamPosition] = {}

    def rebase_timestamps(self, packet: Any) -> tuple[float, float]:
        """Offset the pts and dts of `packet` in place. Return its start and end in seconds."""
        time_base = float(to_fraction(packet.time_base))
        duration = (packet.duration or 0) * time_base
        ticks = packet.dts if packet.pts is None else packet.pts
        position = self._positions.get(packet.stream.index)
        segment_index = position.segment_index if position else len(self._segment_offsets) - 1
        if ticks is None:
            start = position.end if position else 0.0
        else:
            timestamp = ticks * time_base - self.origin
            if position and self._is_discontinuous(packet, timestamp, position):
                segment_index, position = self._find_next_segment(timestamp, position), None
            offset_ticks = round(self._segment_offsets[segment_index] / time_base)
            if packet.dts is not None:
                packet.dts += offset_ticks
            if packet.pts is not None:
                packet.pts += offset_ticks
            start = timestamp + offset_ticks * time_base
        if packet.stream.type != "subtitle":  # sparse, so they always use the latest segment
            position = position or _StreamPosition(segment_index, start, start, start)
            position.max_start = max(position.max_start, start)
            position.end = max(position.end, start + duration)
            if None not in (packet.pts, packet.dts):
                position.max_delay = max(position.max_delay, (packet.pts - packet.dts) * time_base)
            self._positions[packet.stream.index] = position
        return start, start + duration

    def _is_discontinuous(self, packet: Any, timestamp: float, position: _StreamPosition) -> bool:
        start = timestamp + self._segment_offsets[position.segment_index]
        step = start - position.max_start
        if packet.is_discard:  # an edit list repeats the packets from the preceding key frame
            return False
        if self.allows_discontinuities:  # such a stream can also jump between key frames
            max_reordering = _MAX_BACKWARD_STEP_SECONDS + position.max_delay
            if not -max_reordering < step < _MAX_GAP_SECONDS:
                return True
        if not packet.is_keyframe:  # only a key frame is never reordered before earlier packets
            return False
        is_restart = start < position.first_start + _MIN_SEGMENT_SECONDS / 2
        return step < -(_MIN_SEGMENT_SECONDS if is_restart else _MAX_BACKWARD_STEP_SECONDS)

    def _find_next_segment(self, timestamp: float, position: _StreamPosition) -> int:
        """Return the latest segment's index. Append a segment unless another stream already did."""
        if position.segment_index == len(self._segment_offsets) - 1:
            end = max(stream_position.end for stream_position in self._positions.values())
            # After a restart at the origin, another stream may begin before this packet.
            is_near_origin = 0 < timestamp < _MAX_BACKWARD_STEP_SECONDS
            self._segment_offsets.append(end if is_near_origin else end - timestamp)
            self.discontinuities.append(end)
        return len(self._segment_offsets) - 1
