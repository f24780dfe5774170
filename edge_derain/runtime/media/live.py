"""Live sources, which a background thread reads and timestamps with the local clock."""

from __future__ import annotations

import threading
import time
from abc import abstractmethod
from typing import Iterator

from edge_derain.runtime.media.live_clock import LiveClock
from edge_derain.runtime.media.live_queue import LiveFrameQueue, ScheduledFrame
from edge_derain.runtime.media.source import Frame, Source

DEFAULT_QUEUE_SIZE = 4
_POLL_SECONDS = 0.2
_MIN_OUTAGE_SECONDS, _MAX_OUTAGE_SECONDS = 2.0, 60.0


class LiveSource(Source):
    """A source without backpressure. It queues `queue_size` decoded frames.

    `is_buffered` means that `_read_frames` loses nothing while it is suspended.
    """

    def __init__(self, name: str, queue_size: int, is_buffered: bool = False) -> None:
        super().__init__(name)
        self.received_frame_count, self.reconnection_count = 0, 0
        self.skipped_frame_count = 0
        """The number of frames that were dropped outside the queue."""
        self._start_time, self._last_frame_time = time.monotonic(), 0.0
        self._clock, self._closed = LiveClock(), threading.Event()
        self._queue = LiveFrameQueue(
            self._schedule_frames(), queue_size, self.get_current_timestamp, is_buffered
        )

    @abstractmethod
    def _read_frames(self) -> Iterator[Frame]:
        """Yield the frames, with timestamps from `_clock`. This runs in the source's thread."""

    @property
    def dropped_frame_count(self) -> int:
        return self._queue.dropped_count + self.skipped_frame_count

    @property
    def has_ended(self) -> bool:
        return self._queue.is_exhausted

    @property
    def may_deliver_backlog(self) -> bool:
        """Whether the frames that are missing since the last one can still arrive."""
        return False

    def get_current_timestamp(self) -> float:
        """Return the seconds since the source was created, which is the clock of its frames."""
        return time.monotonic() - self._start_time

    def get_seconds_since_frame(self) -> float:
        """Return the time since the last frame was read or, before the first, since the start."""
        return self.get_current_timestamp() - self._last_frame_time

    def get_outage_timeout(self) -> float:
        """Return the seconds without a frame that mean an outage, at the measured frame rate."""
        gap = max(self._clock.max_gap or 0, 1 / self.fps)
        return min(max(2 * gap, _MIN_OUTAGE_SECONDS), _MAX_OUTAGE_SECONDS)

    def peek_first_frame(self) -> Frame | None:
        """Block until a frame is queued and return it without removing it. None means the end."""
        scheduled = self._queue.peek()
        return scheduled.frame if scheduled else None

    def pop_frame(self, timeout: float) -> Frame | None:
        """Remove and return the oldest frame that is not overdue, or None on timeout."""
        scheduled = self._queue.pop(timeout)
        return scheduled.frame if scheduled else None

    def iter_frames(self, duration: float = float("inf")) -> Iterator[Frame]:
        """Yield frames until the source ends or is closed, for at most `duration` seconds."""
        self.peek_first_frame()
        end = self.get_current_timestamp() + duration
        while not self.has_ended and self.get_current_timestamp() < end:
            if frame := self.pop_frame(_POLL_SECONDS):
                yield frame

    def close(self) -> None:
        self._closed.set()
        self._queue.close(_POLL_SECONDS)

    def _schedule_frames(self) -> Iterator[ScheduledFrame]:
        size: tuple[int, ...] = ()
        for frame in self._read_frames():
            size = size or frame.size
            self.received_frame_count += 1
            self._last_frame_time = self.get_current_timestamp()
            yield ScheduledFrame(frame.with_size(size), self._clock.due_time)
