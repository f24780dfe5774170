"""The state of a video run, for its progress bar, log and metrics."""

from __future__ import annotations

import logging
import math
import time
from collections import deque

from tqdm import tqdm

from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.runtime.media.live import LiveSource
from edge_derain.runtime.media.publisher import Publisher
from edge_derain.runtime.media.source import Frame, Source

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 60
_HEALTH_TIMEOUT_SECONDS = 10.0
_LATENCY_WINDOW_SIZE = 30


class RunStatus:
    """Counters of a video run. The writer thread updates them, and any thread may read them."""

    def __init__(self, source: Source, stream: Stream, publisher: Publisher | None) -> None:
        self.source, self.stream, self.publisher = source, stream, publisher
        self.frame_count, self.placeholder_count = 0, 0
        """The numbers of derained frames and of "NO SIGNAL" placeholder frames written."""
        self._result: Derained | None = None
        self._latencies: deque[float] = deque(maxlen=_LATENCY_WINDOW_SIZE)
        self._progress_bar = tqdm(
            total=source.frame_count or None, unit="frame", leave=False, disable=None
        )
        self._start_time = self._last_log_time = self._last_result_time = time.monotonic()
        self._frame_count_at_last_log = 0

    @property
    def rain(self) -> float:
        return self._result.rain if self._result else math.nan

    @property
    def mean_sigma(self) -> float:
        return float(self._result.sigma.mean()) if self._result else math.nan

    @property
    def latency(self) -> float:
        """The mean time from a live frame's arrival until it was written, over recent frames."""
        latest = list(self._latencies)
        return sum(latest) / len(latest) if latest else math.nan

    def get_health_error(self) -> str:
        """Return the reason why the run is unhealthy, or "" if it is healthy."""
        source, timeout = self.source, _HEALTH_TIMEOUT_SECONDS
        if isinstance(source, LiveSource):
            timeout = max(timeout, source.get_outage_timeout())
            if source.get_seconds_since_frame() > timeout:
                return f"no frame from the camera for {source.get_seconds_since_frame():.0f} s"
        if not self.frame_count:
            return "starting"
        if time.monotonic() - self._last_result_time > timeout:
            return f"no result for {timeout:.0f} s: the model or the output is blocked"
        if self.publisher and not self.publisher.is_connected:
            return "not connected to the server"
        return ""

    def record_frame(self, frame: Frame, result: Derained | None) -> None:
        """Record a written frame. `result` is None for a placeholder frame."""
        if result is None:
            self.placeholder_count += 1
        else:
            self.frame_count, self._result = self.frame_count + 1, result
            self._last_result_time = time.monotonic()
            self._latencies.append(self._last_result_time - frame.arrival)
            self._progress_bar.update()

    def log_if_due(self) -> None:
        """Log the status of a live run, at most once every `LOG_INTERVAL_SECONDS`."""
        source, now = self.source, time.monotonic()
        if not isinstance(source, LiveSource) or now - self._last_log_time < LOG_INTERVAL_SECONDS:
            return
        rate = (self.frame_count - self._frame_count_at_last_log) / (now - self._last_log_time)
        self._last_log_time, self._frame_count_at_last_log = now, self.frame_count
        with tqdm.external_write_mode():
            log.info(
                "%s: %s; %.1f frames a second, latency %.0f ms, rain %.3f; so far %d frames in, "
                "%d derained, %d dropped, %d network runs, %d reconnections.",
                *(
                    source.name,
                    self.get_health_error() or "ok",
                    rate,
                    1000 * self.latency,
                    self.rain,
                ),
                *(source.received_frame_count, self.frame_count, source.dropped_frame_count),
                *(self.stream.network_runs, source.reconnection_count),
            )

    def close(self) -> None:
        """Remove the progress bar, and log a summary."""
        self._progress_bar.close()
        if self._result is None:
            return
        source, (height, width) = self.source, self._result.image.shape[:2]
        log.info(
            "Derained %d frames of %dx%d, %.2f a second%s. The network ran %d times.",
            *(
                self.frame_count,
                width,
                height,
                self.frame_count / (time.monotonic() - self._start_time),
            ),
            f", and dropped {source.dropped_frame_count}" if isinstance(source, LiveSource) else "",
            self.stream.network_runs,
        )
