"""Placeholder frames for a camera outage."""

from __future__ import annotations

from typing import Iterator

import cv2
import numpy as np

from edge_derain.runtime.media.live import LiveSource
from edge_derain.runtime.media.source import Frame

_PLACEHOLDER_INTERVAL_SECONDS = 0.2
_PLACEHOLDER_LAG_SECONDS = 0.5
"""Placeholders are timestamped this early, to precede a frame that is still being decoded."""
_MIN_PLACEHOLDER_STEP_SECONDS = 0.04
_BACKGROUND, _FONT = (0, 0, 128), cv2.FONT_HERSHEY_SIMPLEX


class NoSignalFrame(Frame):
    """A "NO SIGNAL" placeholder, so that a frozen frame is not mistaken for live video."""


def iter_frames_with_placeholders(
    source: LiveSource, first_frame: Frame, waits_for_backlog: bool
) -> Iterator[Frame]:
    """Yield the frames of `source`, and five placeholder frames per second during an outage.

    Placeholders displace the frames that a stalled connection delivers later. With
    `waits_for_backlog`, they therefore start only once the connection is lost.
    """
    placeholder = _render_no_signal_frame(*first_frame.size[::-1])
    last_timestamp, has_outage_started = first_frame.timestamp, False
    while not source.has_ended:
        frame = source.pop_frame(_PLACEHOLDER_INTERVAL_SECONDS)
        is_waiting = waits_for_backlog and source.may_deliver_backlog
        timeout = source.get_outage_timeout()
        is_outage = not is_waiting and source.get_seconds_since_frame() > timeout
        if frame is None and is_outage and not source.has_ended:
            timestamp = source.get_current_timestamp() - _PLACEHOLDER_LAG_SECONDS
            if not has_outage_started:  # the last frame is shown for at most `timeout`
                timestamp = min(timestamp, last_timestamp + timeout)
            # The camera's timestamps can lead the local clock by a few seconds.
            timestamp = max(timestamp, last_timestamp + _MIN_PLACEHOLDER_STEP_SECONDS)
            frame = NoSignalFrame(placeholder, timestamp, first_frame.format)
        if frame and frame.timestamp >= last_timestamp:
            last_timestamp, has_outage_started = frame.timestamp, isinstance(frame, NoSignalFrame)
            yield frame
        elif frame:
            source.skipped_frame_count += 1


def _render_no_signal_frame(height: int, width: int) -> np.ndarray:
    placeholder = np.full((height, width, 3), _BACKGROUND, np.uint8)
    text = "NO SIGNAL"
    (unit_width, unit_height), _ = cv2.getTextSize(text, _FONT, 1, 2)
    scale = min(0.7 * width / unit_width, 0.5 * height / unit_height)
    corner = round((width - scale * unit_width) / 2), round((height + scale * unit_height) / 2)
    cv2.putText(placeholder, text, corner, _FONT, scale, (255, 255, 255), max(round(2 * scale), 1))
    return placeholder
