"""Decode a video stream into progressive frames in display orientation, with PyAV."""

from __future__ import annotations

import struct
from collections import deque
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, Iterator, NamedTuple

import av
import av.filter
import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.colour import Colour
from edge_derain.runtime.media.frame_pixels import crop_image, read_pixels
from edge_derain.runtime.media.hardware_decoding import create_hardware_decoder
from edge_derain.runtime.media.memory import diagnose_out_of_memory
from edge_derain.runtime.media.opencv_settings import MAX_PIXELS, PIXEL_LIMIT_DESCRIPTION
from edge_derain.runtime.media.orientation import (
    IDENTITY_ORIENTATION,
    apply_orientation,
    get_matrix_orientation,
)
from edge_derain.runtime.media.source import DEFAULT_FPS, VideoFormat
from edge_derain.runtime.media.stream_properties import get_chroma_location, get_crop
from edge_derain.runtime.media.yuv import YuvPlanes

FULL_RANGE, LIMITED_RANGE = 2, 1
_GENERATE_TIMESTAMPS = 1  # AVFMT_FLAG_GENPTS
_MAX_FPS = 1000  # a higher value is the stream's time base, not its frame rate

# PyAV 12.3 crashes on codec options if probing adds a stream, as it does in FLV.
_PROBE_OPTIONS = {"max_pixels": str(MAX_PIXELS)} if int(av.__version__.split(".")[0]) >= 19 else {}


class Decoding(NamedTuple):
    thread_count: int | None = None
    """The decoder's thread limit. None uses every core."""
    hardware_device: str | None = None
    """TYPE or TYPE:DEVICE, such as "cuda". None decodes in software."""


DEFAULT_DECODING = Decoding()


class DecodedFrame(NamedTuple):
    pixels: np.ndarray | YuvPlanes
    """As in `Frame`."""
    timestamp: float | None
    """In seconds on the stream's clock, or None if the stream has no timestamps."""
    format: VideoFormat
    is_corrupt: bool


def open_input(
    name: str,
    format: str | None = None,
    timeout: Any = None,
    decoding: Any = DEFAULT_DECODING,
    **options: str,
) -> Any:
    """Open a PyAV container for reading, with the demuxer's and the protocol's `options`."""
    device = decoding.hardware_device
    keywords = get_metadata_error_options()
    if device:
        keywords["hwaccel"] = create_hardware_decoder(device)
    try:
        container = av.open(
            name,
            format=format,
            options=_PROBE_OPTIONS,
            container_options=options,
            timeout=timeout,
            **keywords,
        )
    except RuntimeError:  # PyAV's error if the device supports none of the streams
        if not device:
            raise
        raise DerainError(
            f"The hardware decoder {device} does not support this codec. Remove --hwaccel."
        ) from None
    # PyAV sets GENPTS to generate missing timestamps, which delays packets and misorders B-frames.
    container.flags = int(container.flags) & ~_GENERATE_TIMESTAMPS
    return container


def get_metadata_error_options() -> dict[str, Any]:
    """Return the `av.open` keywords that older PyAV needs to accept tags that are not UTF-8."""
    is_strict = hasattr(av.container.Container, "metadata_errors")
    return {"metadata_errors": "surrogateescape"} if is_strict else {}


def list_video_streams(container: Any) -> list[Any]:
    """List the video streams, excluding cover art, which has no frame rate."""
    streams = list(container.streams.video)
    return [stream for stream in streams if stream.average_rate] or streams[:1]


def to_fraction(rational: Any) -> Fraction:
    """Convert a PyAV rational to a `Fraction`. An unset value becomes 0."""
    return Fraction(rational.numerator, rational.denominator) if rational else Fraction(0)


class Decoder:
    """Decodes the packets of one video stream."""

    def __init__(self, stream: Any, name: str, decoding: Decoding = DEFAULT_DECODING) -> None:
        self._stream, self._context = stream, stream.codec_context
        if self._context is None:
            raise DerainError(f"PyAV has no decoder for {name}. Convert it to H.264.")
        if self._context.width * self._context.height > MAX_PIXELS:
            raise DerainError(
                f"The frames of {name} exceed {PIXEL_LIMIT_DESCRIPTION}. Scale them down."
            )
        self._context.options = {"max_pixels": str(MAX_PIXELS)}
        self._thread_count = self._context.thread_count = decoding.thread_count or 0
        self.is_awaiting_key_frame = True
        """Whether packets are dropped, because the frames that they refer to are missing."""
        rates = map(to_fraction, (stream.guessed_rate, stream.average_rate))
        self.fps = next((rate for rate in rates if 0 < rate < _MAX_FPS), DEFAULT_FPS)
        self.time_base = to_fraction(stream.time_base)
        self._crop, self._chroma_location = get_crop(stream), get_chroma_location(stream)
        self._coded_size = self._context.width, self._context.height
        self._format: VideoFormat | None = None
        self._orientation = IDENTITY_ORIENTATION
        self._timestamp_selector = _TimestampSelector()
        self._deinterlacer = _Deinterlacer(self._thread_count)
        self._pending_attributes: deque[tuple[float | None, Colour, bool]] = deque()

    def decode(self, packet: Any) -> Iterator[DecodedFrame]:
        """Decode `packet` and yield the available frames. None flushes the decoder.

        Raises `av.FFmpegError` for an undecodable packet. Decoding can continue with the next one.
        """
        if self.is_awaiting_key_frame and packet is not None and not packet.is_keyframe:
            return
        self.is_awaiting_key_frame = False
        self._timestamp_selector.record_packet(packet)
        with diagnose_out_of_memory(self._context, "Raise the memory limit."):
            frames = self._context.decode(packet)
        for frame in frames:
            self._format = self._format or self._read_format(frame)
            ticks = self._timestamp_selector.select_timestamp(frame)
            timestamp = None if ticks is None else float(ticks * self.time_base)
            self._pending_attributes.append((timestamp, self._get_colour(frame), frame.is_corrupt))
            yield from map(self._convert_frame, self._deinterlacer.push(frame))
        if packet is None:
            yield from map(self._convert_frame, self._deinterlacer.flush())

    def _convert_frame(self, frame: Any) -> DecodedFrame:
        assert self._format
        timestamp, colour, is_corrupt = self._pending_attributes.popleft()
        pixels = read_pixels(frame, colour, self._thread_count)
        size = frame.width, frame.height
        crop = self._crop if size == self._coded_size else None

        def transform_image(image: np.ndarray) -> np.ndarray:
            cropped = crop_image(image, crop, size) if crop else image
            return apply_orientation(cropped, self._orientation)

        pixels = (
            pixels.map_planes(transform_image)
            if isinstance(pixels, YuvPlanes)
            else transform_image(pixels)
        )
        return DecodedFrame(pixels, timestamp, replace(self._format, colour=colour), is_corrupt)

    def _get_colour(self, frame: Any) -> Colour:
        is_full_range = frame.color_range == FULL_RANGE and not frame.format.is_rgb
        tags = frame.colorspace, self._context.color_primaries, self._context.color_trc
        matrix, primaries, transfer = map(int, tags)
        colour = Colour(matrix, primaries, transfer, is_full_range)
        return colour.with_default_tags(frame.width, frame.height)

    def _read_format(self, frame: Any) -> VideoFormat:
        side_data = frame.side_data
        if matrix := side_data.get("DISPLAYMATRIX"):
            self._orientation = get_matrix_orientation(np.frombuffer(matrix, np.int32))
        aspect = to_fraction(self._stream.sample_aspect_ratio) or Fraction(1)
        light_level_data = side_data.get("CONTENT_LIGHT_LEVEL")
        return VideoFormat(
            self.fps,
            pixel_aspect=1 / aspect if self._orientation >= 5 else aspect,
            time_base=self.time_base,
            chroma_location=self._chroma_location,
            mastering_display=_format_mastering_display(
                side_data.get("MASTERING_DISPLAY_METADATA")
            ),
            light_levels="{},{}".format(*struct.unpack_from("2I", light_level_data))
            if light_level_data
            else "",
        )


def _format_mastering_display(side_data: Any) -> str:
    """Format FFmpeg's AVMasteringDisplayMetadata: ten rationals, then two flags."""
    if not side_data:
        return ""
    *numbers, has_primaries, has_luminance = struct.unpack_from("22i", side_data)
    if not (has_primaries and has_luminance and all(numbers[1::2])):
        return ""
    units = [50_000] * 8 + [10_000] * 2
    values = [round(unit * a / b) for unit, a, b in zip(units, numbers[::2], numbers[1::2])]
    return "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*values)


class _TimestampSelector:
    """Selects a frame's pts or dts as ffmpeg does: whichever was out of order less often."""

    def __init__(self) -> None:
        self._last_ticks: dict[str, int] = {}
        self._out_of_order_counts = {"pts": 0, "dts": 0}
        self._first_packet_dts: int | None = None
        self._delay: int | None = None

    def record_packet(self, packet: Any) -> None:
        if packet is not None and self._first_packet_dts is None:
            self._first_packet_dts = packet.dts

    def select_timestamp(self, frame: Any) -> int | None:
        for field, ticks in (("pts", frame.pts), ("dts", frame.dts)):
            if ticks is not None:
                self._out_of_order_counts[field] += ticks <= self._last_ticks.get(field, ticks - 1)
                self._last_ticks[field] = ticks
        if self._delay is None:
            # With B-frames, a decoded frame carries a later packet's dts. Without a pts, as in AVI,
            # that delay must be subtracted to keep the video synchronized with the audio.
            has_only_dts = frame.pts is None and None not in (frame.dts, self._first_packet_dts)
            self._delay = frame.dts - self._first_packet_dts if has_only_dts else 0
        use_pts = (
            frame.pts is not None
            and self._out_of_order_counts["pts"] <= self._out_of_order_counts["dts"]
        )
        ticks = frame.pts if use_pts or frame.dts is None else frame.dts
        return None if ticks is None else ticks - self._delay


class _Deinterlacer:
    """Outputs one progressive frame per input frame. Inactive until the first interlaced frame."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._graph: Any = None
        self._layout: tuple[int, int, str] | None = None

    def push(self, frame: Any) -> list[Any]:
        layout = frame.width, frame.height, frame.format.name
        flushed = self.flush() if layout != self._layout else []
        self._layout = layout
        if self._graph is None and frame.interlaced_frame and min(layout[:2]) >= 8:
            self._graph = graph = av.filter.Graph()
            graph.link_nodes(
                graph.add_buffer(None, *layout, time_base=Fraction(1)),
                graph.add(
                    "bwdif", f"mode=send_frame:deint=interlaced:threads={self._thread_count}"
                ),
                graph.add("buffersink"),
            ).configure()
        return flushed + (self._filter_frame(frame) if self._graph else [frame])

    def flush(self) -> list[Any]:
        flushed = self._filter_frame(None) if self._graph else []
        self._graph = None
        return flushed

    def _filter_frame(self, frame: Any) -> list[Any]:
        self._graph.push(frame)
        ready = []
        with suppress(BlockingIOError, EOFError):
            while True:
                ready.append(self._graph.pull())
        return ready
