"""The decoded frames of a live source, and the policy for dropping them."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple

from edge_derain.runtime.media.prefetch import PrefetchQueue
from edge_derain.runtime.media.source import Frame

MIN_TOLERANCE_SECONDS, MAX_TOLERANCE_SECONDS = 0.15, 2.0
_RECOVERY_IDLE_SECONDS = 0.15


class ScheduledFrame(NamedTuple):
    frame: Frame
    due_time: float
    """When a consumer at exactly the camera's rate takes the frame, given the recent bursts."""


class DropPolicy:
    """Decides how long after its due time a frame is dropped.

    The tolerance starts at `max_tolerance`, which absorbs the stalls of a consumer that keeps up on
    average. Each dropped frame lowers it, so a slower consumer converges to a low latency. It is
    restored when the consumer waits for frames, which a slower one never does.
    """

    def __init__(self, max_tolerance: float) -> None:
        self._max_tolerance = self.tolerance = max_tolerance
        self._idle_seconds = 0.0

    def record_start(self, delay: float) -> None:
        """Record the first frame's `delay`. It measures compilation, not the consumer's speed."""
        self.tolerance = self._max_tolerance + min(max(delay, 0), self._max_tolerance)
        self._idle_seconds = 0.0

    def record_drop(self, frame_duration: float) -> None:
        # A drop lowers the delay by `frame_duration`. Half of it avoids a long gap in the video.
        self.tolerance = max(self.tolerance - frame_duration / 2, MIN_TOLERANCE_SECONDS)
        self._idle_seconds = 0.0

    def record_idle_time(self, seconds: float) -> None:
        self._idle_seconds += seconds
        if self._idle_seconds > _RECOVERY_IDLE_SECONDS:
            self.tolerance = self._max_tolerance


class LiveFrameQueue(PrefetchQueue[ScheduledFrame]):
    """Drops each frame that is overdue and has a successor.

    With `is_buffered`, the producer has a buffer of its own, so it blocks on a full queue until the
    oldest frame is overdue. Otherwise it never blocks, and evicts the oldest frame.
    """

    def __init__(
        self,
        frames: Iterable[ScheduledFrame],
        max_size: int,
        get_time: Callable[[], float],
        is_buffered: bool,
    ) -> None:
        self.dropped_count, self._has_started = 0, False
        self._get_time, self._is_buffered = get_time, is_buffered
        self._policy = DropPolicy(MAX_TOLERANCE_SECONDS if is_buffered else MIN_TOLERANCE_SECONDS)
        super().__init__(frames, max_size)

    def pop(self, timeout: float | None = None) -> ScheduledFrame | None:
        with self._condition:
            wait_start, is_idle = self._get_time(), not self._items
            self.peek(timeout)
            if is_idle:
                self._policy.record_idle_time(self._get_time() - wait_start)
            while len(self._items) > 1 and self._get_seconds_until_overdue() <= 0:
                self._drop_oldest(self._items[1])
            if self._items and not self._has_started:
                self._has_started = True
                self._policy.record_start(self._get_time() - self._items[0].due_time)
            return super().pop(0)

    def _enqueue_item(self, item: ScheduledFrame) -> bool:
        with self._condition:
            while len(self._items) == self._max_size:
                if self._is_buffered and (timeout := self._get_seconds_until_overdue()) > 0:
                    self._condition.wait(timeout)
                else:
                    self._drop_oldest(self._items[1] if self._max_size > 1 else item)
            return super()._enqueue_item(item)

    def _get_seconds_until_overdue(self) -> float:
        return self._items[0].due_time + self._policy.tolerance - self._get_time()

    def _drop_oldest(self, successor: ScheduledFrame) -> None:
        frame_duration = successor.frame.timestamp - self._items.popleft().frame.timestamp
        self._policy.record_drop(frame_duration)
        self.dropped_count += 1
