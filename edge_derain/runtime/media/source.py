"""The `Source` interface and its data types: frames, audio and subtitle tracks, and tags."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Iterator, NamedTuple

import numpy as np

from edge_derain.runtime.media.bit_depth import to_8_bits
from edge_derain.runtime.media.colour import Colour
from edge_derain.runtime.media.yuv import YuvPlanes, resize_image

DEFAULT_FPS = Fraction(25)
MPEG_TIME_BASE = Fraction(1, 90_000)


@dataclass(frozen=True)
class VideoFormat:
    """The stream properties that a writer needs to preserve a video's appearance and timing."""

    fps: Fraction = DEFAULT_FPS
    """The nominal frame rate. Each frame has its own timestamp."""
    colour: Colour = field(default_factory=Colour)
    pixel_aspect: Fraction = Fraction(1)
    time_base: Fraction = MPEG_TIME_BASE
    """The tick in seconds. Every frame's timestamp is a multiple of it."""
    chroma_location: str = ""
    """FFmpeg's name for the chroma siting, or "" if it is unspecified."""
    mastering_display: str = ""
    """HDR mastering display metadata, in the syntax of x264 and x265."""
    light_levels: str = ""
    """HDR MaxCLL and MaxFALL in nits, such as "1000,400"."""


@dataclass(frozen=True)
class Frame:
    pixels: np.ndarray | YuvPlanes
    """Upright. An array is RGB, H x W x 3: uint8, or uint16 for more than 8 bits."""
    timestamp: float
    """The presentation time, in seconds from the start of the source."""
    format: VideoFormat
    arrival: float = field(default_factory=time.monotonic)
    """The value of `time.monotonic` when the frame was read."""

    def to_rgb(self) -> np.ndarray:
        """Return the pixels as uint8 RGB, H x W x 3."""
        return to_8_bits(self.to_full_depth_rgb())

    def to_full_depth_rgb(self) -> np.ndarray:
        """Return the pixels as RGB, H x W x 3: uint8, or uint16 for more than 8 bits."""
        pixels = self.pixels
        return pixels.to_full_depth_rgb() if isinstance(pixels, YuvPlanes) else pixels

    @property
    def size(self) -> tuple[int, ...]:
        """The width and the height."""
        return self.pixels.shape[1::-1]

    def with_size(self, size: tuple[int, ...]) -> Frame:
        """Return this frame scaled to a width and a height."""
        if self.size == size:
            return self
        if isinstance(self.pixels, YuvPlanes):
            return replace(self, pixels=self.pixels.resize(size))
        return replace(self, pixels=resize_image(self.pixels, size))


class Track(NamedTuple):
    """An audio or subtitle stream."""

    kind: str
    """Either "audio" or "subtitle"."""
    tags: dict[str, str]
    stream: Any = None
    """The PyAV stream, if its packets can be copied. A camera's audio comes decoded instead."""
    sample_rate: int = 0
    """The sample rate for transcoding the audio. `channels` is its channel count."""
    channels: int = 0


class TrackPacket(NamedTuple):
    """A PyAV packet or audio frame of one of the tracks."""

    track_index: int
    timestamp: float
    content: Any


@dataclass
class AuxiliaryStreams:
    """A video's audio, subtitles and metadata. A reader appends packets and a writer pops them."""

    tags: dict[str, str] = field(default_factory=dict)
    video_tags: dict[str, str] = field(default_factory=dict)
    tracks: list[Track] = field(default_factory=list)
    chapters: list[Any] = field(default_factory=list)
    attachments: list[Any] = field(default_factory=list)
    packets: deque[TrackPacket] = field(default_factory=deque)
    corrupt_audio_timestamps: set[int] = field(default_factory=set)
    """The timestamps, in whole seconds, at which a writer could not decode the audio."""

    def pop_packets_until(self, timestamp: float) -> Iterator[TrackPacket]:
        """Remove and yield packets in read order, up to the first at or after `timestamp`."""
        while self.packets and self.packets[0].timestamp < timestamp:
            yield self.packets.popleft()


class Source(ABC):
    """A file, camera or pipe. Iterating over it, once, gives uint8 RGB frames, H x W x 3."""

    def __init__(self, name: str) -> None:
        self.name = name
        """The display name, without credentials."""
        self.fps = float(DEFAULT_FPS)
        """The nominal rate."""
        self.frame_count = 0
        """The frame count that a file declares, or 0 if it is unknown."""
        self.end_timestamp = 0.0
        """The end timestamp of a file's last frame. Valid after all frames have been read."""
        self.auxiliary_streams = AuxiliaryStreams()

    @abstractmethod
    def iter_frames(self) -> Iterator[Frame]:
        """Yield the frames, with increasing timestamps and the size of the first frame."""

    def __iter__(self) -> Iterator[np.ndarray]:
        return (frame.to_rgb() for frame in self.iter_frames())

    def describe_corruption(self) -> str:
        """Describe the corrupt parts of the source, or return "" if there are none."""
        return ""

    def close(self) -> None:  # noqa: B027 (a pipe has nothing to release)
        """Release the file or the connection."""
