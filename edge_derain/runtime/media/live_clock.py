"""Map a camera's timestamps to the local clock, without changing their intervals."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

MAX_DRIFT_SECONDS = 1.0
"""The difference between the camera's clock and the local clock that is left uncorrected."""
HISTORY_SECONDS = 10.0
"""The duration of video over which delays are measured. It must exceed the interval of bursts."""
MAX_INITIAL_LEAD_SECONDS = 30.0
"""The maximum duration of the buffered video with which a connection can start."""
_CALIBRATION_SECONDS = 3.0
_MAX_JUMP_SECONDS = 5.0
_MIN_STEP_SECONDS = 0.001


class _Sample(NamedTuple):
    timestamp: float
    delay: float
    """The arrival time minus the timestamp, before the corrections for a slow camera clock."""
    gap: float
    """The time since the previous frame, by arrival or by timestamp, whichever is longer."""


class LiveClock:
    """Converts a camera's timestamps to timestamps on the clock of the arrival times.

    Late delivery does not change a timestamp. Only a fault of the camera's clock does: a jump, or
    a difference from the local clock above `MAX_DRIFT_SECONDS` that no burst explains.
    """

    def __init__(self) -> None:
        self.offset: float | None = None
        """The offset that was added to the last camera timestamp."""
        self.last_timestamp = -_MIN_STEP_SECONDS
        self.due_time = 0.0
        """When the last frame would have arrived with the longest recent delivery delay."""
        self.max_gap: float | None = None
        """The longest recent interval between frames, or None before the second frame."""
        self._history: deque[_Sample] = deque()
        self._last_camera_timestamp: float | None = None
        self._last_step: float | None = None
        self._last_arrival = self._calibration_end = self._lead = self._correction = 0.0

    def restart(self, nominal_step: float) -> None:
        """Start a new connection, whose timestamps are unrelated to the previous ones."""
        self.offset = self.max_gap = self._last_camera_timestamp = None
        self._last_step = nominal_step
        self._history.clear()

    def compute_timestamp(self, camera_timestamp: float | None, arrival: float) -> float:
        """Return a frame's timestamp on the local clock. Successive results strictly increase."""
        timestamp, gap = arrival, arrival - self._last_arrival
        if not self._history:
            self._calibration_end, self._lead, gap = arrival + _CALIBRATION_SECONDS, 0.0, 0.0
        elif step := self._get_step(camera_timestamp, gap):
            timestamp = self._correct_drift(self.last_timestamp + step, arrival)
            self._last_step, gap = step, max(gap, step)
        self.last_timestamp = max(timestamp, self.last_timestamp + _MIN_STEP_SECONDS)
        self._last_camera_timestamp, self._last_arrival = camera_timestamp, arrival
        if camera_timestamp is not None:
            self.offset = self.last_timestamp - camera_timestamp
        self._record_sample(arrival, gap)
        return self.last_timestamp

    def _get_step(self, camera_timestamp: float | None, arrival_gap: float) -> float | None:
        """Return the camera's step, or the previous one if a timestamp is missing or jumped."""
        if camera_timestamp is not None and self._last_camera_timestamp is not None:
            step = camera_timestamp - self._last_camera_timestamp
            if 0 < step < arrival_gap + _MAX_JUMP_SECONDS:
                return step
        return self._last_step

    def _correct_drift(self, timestamp: float, arrival: float) -> float:
        # A connection starts with buffered frames, so its timestamps lead their arrival times.
        if arrival < self._calibration_end:
            self._lead = min(max(self._lead, timestamp - arrival), MAX_INITIAL_LEAD_SECONDS)
        max_timestamp = arrival + self._lead + MAX_DRIFT_SECONDS
        if timestamp > max_timestamp:
            return min(max_timestamp, self.last_timestamp + (self._last_step or 0))
        # Some frame of every burst arrives on time, unless the camera's clock is slow.
        min_delay = min(sample.delay for sample in self._history) - self._correction
        lag = min(min_delay, arrival - timestamp) + self._lead
        correction = max(lag - MAX_DRIFT_SECONDS, 0.0)
        self._correction += correction
        return timestamp + correction

    def _record_sample(self, arrival: float, gap: float) -> None:
        history, delay = self._history, arrival - self.last_timestamp + self._correction
        history.append(_Sample(self.last_timestamp, delay, gap))
        while len(history) > 2 and history[0].timestamp < self.last_timestamp - HISTORY_SECONDS:
            history.popleft()
        self.due_time = arrival + max(sample.delay for sample in history) - delay
        self.max_gap = max(sample.gap for sample in history) if len(history) > 1 else None
