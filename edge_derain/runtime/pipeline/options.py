"""The video options of `run`, and their validation."""

from __future__ import annotations

from dataclasses import dataclass, field
from fractions import Fraction

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.connection import ConnectionOptions
from edge_derain.runtime.media.containers import Encoding
from edge_derain.runtime.media.raw import PIPE
from edge_derain.runtime.media.urls import is_camera, is_device


@dataclass(frozen=True)
class VideoOptions:
    size: tuple[int, int] | None = None
    """The width and height of raw frames, or the size requested from a camera."""
    fps: Fraction | None = None
    seconds: float | None = None
    """The duration of a live run, measured from its first result."""
    is_pipe_live: bool = False
    encoding: Encoding = field(default_factory=Encoding)
    segment_seconds: float | None = None
    metrics_address: tuple[str, int] | None = None
    camera_name: str | None = None
    """For logs and metrics, in place of the host or the device."""
    connection: ConnectionOptions = field(default_factory=ConnectionOptions)
    scale: tuple[int, int] | None = None
    """The width and height to which frames are scaled before the model."""
    hardware_device: str | None = None
    """The hardware decoder, as TYPE or TYPE:DEVICE."""

    def is_live(self, source: str) -> bool:
        return is_camera(source) or (source == PIPE and self.is_pipe_live)

    def validate_for_source(self, source: str, writes_files: bool) -> None:
        """Reject options that would be ignored."""
        if source == PIPE and not self.size:
            raise DerainError("Raw frames have no size header. Add --size WIDTHxHEIGHT.")
        if self.size and source != PIPE and not is_device(source):
            raise DerainError("--size is for raw frames and cameras. Other inputs keep their size.")
        has_live_option = (
            self.seconds or self.is_pipe_live or self.metrics_address or self.camera_name
        )
        if has_live_option and not self.is_live(source):
            raise DerainError(
                "--live is for raw frames, and --seconds, --metrics and --name for live sources."
            )
        if self.hardware_device and source == PIPE:
            raise DerainError("Raw frames are not decoded, so --hwaccel does not apply. Remove it.")
        if self.segment_seconds and not writes_files:
            raise DerainError("--segment splits a recording, so --out must name a file.")
        if self.segment_seconds and self.segment_seconds < 1:
            raise DerainError("--segment must be at least 1 second.")
