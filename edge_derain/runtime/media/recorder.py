"""Write video files that remain playable after any failure and are exclusive to one run."""

from __future__ import annotations

import itertools
import logging
import math
import os
import shutil
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Iterator

import av

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import get_creation_mode
from edge_derain.runtime.media.containers import CONTAINERS, Encoding
from edge_derain.runtime.media.muxer import Muxer
from edge_derain.runtime.media.remux import defragment_mp4
from edge_derain.runtime.media.source import AuxiliaryStreams, Frame

log = logging.getLogger(__name__)

# Finalizing a file needs disk space for FFmpeg's buffers and for the frame index.
_BUFFERED_BYTES, _INDEX_BYTES_PER_FRAME = 8_000_000, 64


def _build_muxer_options(muxer: str) -> dict[str, str]:
    """Return the muxer options that flush a fragment each second, which plays without an index."""
    options = {"flush_packets": "1"}
    if muxer in ("mp4", "mov"):
        options["movflags"] = "+frag_keyframe+delay_moov+default_base_moof"
        options["frag_duration"] = "1000000"
    elif muxer == "matroska":
        options["cluster_time_limit"] = "1000"
    return options


class Recorder:
    """Writes frames to `output_path`, or to a new file every `segment_seconds`.

    Each file starts as NAME.partial.EXT, and none is overwritten. Live recordings and segments are
    renamed once they have playable data. The caller renames any other file, after `finish`.
    """

    def __init__(
        self,
        output_path: Path,
        auxiliary_streams: AuxiliaryStreams,
        encoding: Encoding,
        is_live: bool = False,
        segment_seconds: float | None = None,
    ) -> None:
        self.paths: list[Path] = []
        """The files created so far."""
        self._output_path, self._auxiliary_streams, self._encoding = (
            output_path,
            auxiliary_streams,
            encoding,
        )
        self._is_live, self._segment_seconds = is_live, segment_seconds
        self._muxer: Muxer | None = None
        # A frame is written when the next one arrives, which determines its duration.
        self._pending_frame: Frame | None = None
        self._origin, self._origin_arrival = 0.0, 0.0
        self._pending_stem: str | None = None
        """The stem that the open file gets once it is larger than `_header_size`."""
        self._header_size = 0
        self._segment_index, self._frame_count = 0, 0

    def write(self, frame: Frame) -> None:
        if not self.paths:
            self._origin = frame.timestamp if self._is_live else 0.0
            self._origin_arrival = frame.arrival
        self._write_pending_frame(frame.timestamp, frame.timestamp)
        segment_index = int(
            (frame.timestamp - self._origin + 1e-6) // (self._segment_seconds or math.inf)
        )
        if self._muxer is None or segment_index != self._segment_index:
            self._close_file(is_complete=True)
            self._segment_index = segment_index
            self._open_file(frame)
        self._pending_frame = frame

    def finish(self, end_timestamp: float) -> None:
        """End the recording, with its last frame shown until `end_timestamp`."""
        self._write_pending_frame(end_timestamp, end_timestamp if self._is_live else math.inf)
        self._close_file(is_complete=True)

    def close(self) -> None:
        """Finalize the open file so that it is playable, if `finish` was not called."""
        if self._muxer is None:
            return
        with suppress(DerainError):  # do not mask the error that ended the run
            try:
                if self._pending_frame:
                    self._write_pending_frame(
                        self._pending_frame.timestamp, self._pending_frame.timestamp
                    )
            finally:
                self._close_file()
            log.info("The last %d frames are in %s.", self._frame_count, self.paths[-1])

    def _write_pending_frame(self, end_timestamp: float, audio_end_timestamp: float) -> None:
        frame, self._pending_frame = self._pending_frame, None
        if frame is None or self._muxer is None:
            return
        required_bytes = (
            _BUFFERED_BYTES + _INDEX_BYTES_PER_FRAME * self._frame_count + frame.pixels.nbytes
        )
        if shutil.disk_usage(self._output_path.parent).free < required_bytes:
            raise DerainError(f"The disk of {self._output_path} is full. Free some space.")
        duration = (
            end_timestamp - frame.timestamp
            if end_timestamp > frame.timestamp
            else 1 / frame.format.fps
        )
        with self._translate_write_errors():
            self._muxer.write(frame, float(duration), audio_end_timestamp)
        self._frame_count += 1
        # Windows cannot rename an open file.
        can_rename = self._pending_stem and os.name != "nt"
        if can_rename and self.paths[-1].stat().st_size > self._header_size:
            self._rename_playable_file()

    def _open_file(self, first_frame: Frame) -> None:
        stem = self._get_stem()
        self.paths.append(path := self._create_file(f"{stem}.partial"))
        auxiliary_streams, container_format = (
            self._auxiliary_streams,
            CONTAINERS[self._output_path.suffix.lower()],
        )
        if self._is_live:
            creation_time = self._get_date(first_frame.timestamp - self._origin)
            auxiliary_streams = replace(
                auxiliary_streams, tags={"creation_time": f"{creation_time:%Y-%m-%dT%H:%M:%S.%fZ}"}
            )
        if self._segment_seconds:
            auxiliary_streams = replace(auxiliary_streams, chapters=[])
        try:
            with self._translate_write_errors():
                self._muxer = Muxer(
                    str(path.absolute()),
                    container_format,
                    first_frame,
                    auxiliary_streams,
                    self._encoding,
                    origin=first_frame.timestamp if self._segment_index else self._origin,
                    is_live=self._is_live,
                    options=_build_muxer_options(container_format.muxer),
                )
        except BaseException:
            self.paths.pop().unlink()
            raise
        self._frame_count, self._header_size = 0, path.stat().st_size
        self._pending_stem = stem if self._is_live or self._segment_seconds else None

    def _get_date(self, offset: float) -> datetime:
        """Return the date `offset` seconds into the recording, by the current system clock."""
        elapsed = time.monotonic() - self._origin_arrival
        return datetime.now(timezone.utc) + timedelta(seconds=offset - elapsed)

    def _get_stem(self) -> str:
        stem = self._output_path.stem
        if self._segment_seconds and self._is_live:
            start = self._get_date(self._segment_index * self._segment_seconds)
            return f"{stem}-{start:%Y-%m-%dT%H%M%SZ}"
        return f"{stem}-{self._segment_index + 1:04}" if self._segment_seconds else stem

    def _rename_playable_file(self) -> None:
        stem, self._pending_stem = self._pending_stem, None
        if stem is not None:
            self.paths[-1] = self.paths[-1].replace(self._create_file(stem))
            if self._is_live:
                log.info("Recording to %s.", self.paths[-1])

    def _create_file(self, stem: str) -> Path:
        """Atomically create an empty file with a unique name."""
        suffix = self._output_path.suffix
        self._output_path.parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            path = self._output_path.with_name(
                f"{stem}{f'_{attempt}' if attempt > 1 else ''}{suffix}"
            )
            try:
                path.touch(get_creation_mode(self._output_path), exist_ok=False)
                break
            except FileExistsError:
                if path == self._output_path:
                    raise DerainError(
                        f"{path} exists, and a recording is never replaced."
                    ) from None
        return path

    def _close_file(self, is_complete: bool = False) -> None:
        muxer, self._muxer = self._muxer, None
        if muxer:
            with self._translate_write_errors():
                muxer.close()
                if is_complete and not self._is_live:
                    defragment_mp4(self.paths[-1], muxer.deferred_subtitles.values())
            self._rename_playable_file()

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise DerainError(
                f"{self.paths[-1]} could not be written completely: {error.strerror}. "
                "Check the disk's space and quota."
            ) from None
