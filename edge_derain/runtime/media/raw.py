"""Raw frames on standard input and output: packed rgb24 without headers or padding."""

from __future__ import annotations

import io
import logging
import os
from fractions import Fraction
from typing import Iterator

import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.live import DEFAULT_QUEUE_SIZE, LiveSource
from edge_derain.runtime.media.source import DEFAULT_FPS, Frame, Source, VideoFormat

log = logging.getLogger(__name__)

PIPE = "-"
STDIN, STDOUT = 0, 1
_STDIN_NAME = "standard input"


class RawSource(Source):
    """Reads every frame of standard input, at a constant frame rate."""

    def __init__(self, size: tuple[int, int], fps: Fraction | None) -> None:
        super().__init__(_STDIN_NAME)
        self._size, self._format = size, VideoFormat(fps or DEFAULT_FPS)
        self.fps = float(self._format.fps)

    def iter_frames(self) -> Iterator[Frame]:
        for frame_index, pixels in enumerate(read_raw_frames(*self._size)):
            yield Frame(pixels, frame_index / self.fps, self._format)


class LiveRawSource(LiveSource):
    """Reads standard input as a live source, with arrival times as timestamps."""

    def __init__(self, size: tuple[int, int], fps: Fraction | None, name: str | None) -> None:
        self._size, self._format = size, VideoFormat(fps or DEFAULT_FPS)
        super().__init__(name or _STDIN_NAME, DEFAULT_QUEUE_SIZE)
        self.fps = float(self._format.fps)

    def _read_frames(self) -> Iterator[Frame]:
        for pixels in read_raw_frames(*self._size):
            yield Frame(
                pixels,
                self._clock.compute_timestamp(None, self.get_current_timestamp()),
                self._format,
            )


class RawWriter:
    """Writes frames to standard output. Raw frames have no timestamps.

    With `constant_rate`, frames are therefore duplicated or dropped to produce `fps`, which
    defaults to the source's nominal rate.
    """

    def __init__(self, constant_rate: bool, fps: Fraction | None) -> None:
        self._constant_rate, self._fps = constant_rate, float(fps or 0)
        self._previous: Frame | None = None
        self._origin, self._written_count = 0.0, 0

    def write(self, frame: Frame) -> None:
        if self._previous is None:
            self._origin, self._fps = frame.timestamp, self._fps or float(frame.format.fps)
            height, width = frame.pixels.shape[:2]
            log.info("Writing rgb24 frames of %dx%d, %g a second.", width, height, self._fps)
        self._repeat_frame_until(frame.timestamp)
        self._previous = frame
        # Tolerate a lead of one frame, so that jitter does not alternately drop and duplicate.
        if (
            not self._constant_rate
            or self._written_count <= self._count_frames_due(frame.timestamp) + 1
        ):
            self._emit_frame(frame)

    def finish(self, end_timestamp: float) -> None:
        self._repeat_frame_until(end_timestamp)

    def close(self) -> None:
        """Standard output stays open."""

    def _count_frames_due(self, timestamp: float) -> int:
        return round((timestamp - self._origin) * self._fps)

    def _repeat_frame_until(self, timestamp: float) -> None:
        while (
            self._constant_rate
            and self._previous
            and self._written_count < self._count_frames_due(timestamp)
        ):
            self._emit_frame(self._previous)

    def _emit_frame(self, frame: Frame) -> None:
        write_raw_frame(frame.to_rgb())
        self._written_count += 1


def read_raw_frames(width: int, height: int) -> Iterator[np.ndarray]:
    # Not sys.stdin: a thread blocked on it holds a lock that interpreter shutdown needs.
    stdin = io.FileIO(STDIN, closefd=False)
    while True:
        frame = np.empty((height, width, 3), np.uint8)
        unfilled = frame.reshape(-1).data
        while unfilled and (byte_count := stdin.readinto(unfilled)):
            unfilled = unfilled[byte_count:]
        if len(unfilled) == frame.size:
            return
        if unfilled:
            raise DerainError(
                f"Standard input ended {frame.size - len(unfilled)} bytes into a frame of "
                f"{frame.size}. Check that it carries rgb24 frames of {width}x{height}."
            )
        yield frame


def write_raw_frame(frame: np.ndarray) -> None:
    unwritten = frame.reshape(-1).data
    try:
        while unwritten:
            unwritten = unwritten[os.write(STDOUT, unwritten) :]
    except BrokenPipeError:
        raise DerainError(
            "The program that reads the frames has ended. See its messages."
        ) from None
