"""Encode frames into a container's video stream, with colour tags."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
import cv2
import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.colour import BT470BG, RGB, rgb_to_yuv420
from edge_derain.runtime.media.containers import DEFAULT_QUALITY, LOSSLESS_CODEC, Encoding
from edge_derain.runtime.media.decoder import FULL_RANGE, LIMITED_RANGE
from edge_derain.runtime.media.frame_pixels import plane_to_array, reformat_frame
from edge_derain.runtime.media.memory import diagnose_out_of_memory
from edge_derain.runtime.media.source import Frame, VideoFormat
from edge_derain.runtime.media.yuv import YuvPlanes

_ALIASES = {"h264": "libx264", "h265": "libx265", "hevc": "libx265"}
# Matched against the suffix of the encoder's name. Other encoders get a target bit rate.
_QUALITY_OPTIONS = {
    "crf": ("libx264", "libx264rgb", "libx265", "libsvtav1", "libaom-av1", "libvpx-vp9"),
    "cq": ("_nvenc",),
    "global_quality": ("_qsv",),
}
# These encoders obey a bit rate limit only in CBR mode, where a minimum quantizer prevents waste.
_CBR_ENCODERS = ("libaom-av1", "libvpx-vp9")
_BITS_PER_PIXEL = 0.2  # at the default quality
# Fast presets leave CPU time for inference.
_SPEED_OPTIONS = {
    "libx264": {"preset": "superfast"},
    "libx265": {"preset": "superfast"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "6"},
    "libaom-av1": {"usage": "realtime", "cpu-used": "8"},
}
# `superfast` disables lookahead, which compresses static scenes better at no cost in time but uses
# more memory.
_LOOKAHEAD_OPTIONS = {"mbtree": "1", "rc-lookahead": "4"}
_PIXEL_FORMATS = ("yuv420p", "nv12", "yuvj420p", "yuv422p10le", "rgb24")
_HIGH_BIT_DEPTH_PIXEL_FORMATS = ("yuv420p10le", "p010le", "yuv422p10le")
_KEY_FRAME = 1  # AV_PICTURE_TYPE_I
_LIVE_KEY_FRAME_SECONDS, _KEY_FRAME_SECONDS = 1, 10
_MEMORY_ADVICE = "Raise the memory limit, or use a smaller --scale."
_MIN_TIME_BASES = {"mpeg4": Fraction(1, 60_000)}


def find_encoder(encoding: Encoding) -> Any:
    """Return PyAV's video encoder for `encoding`. Raise if it would ignore `encoding.bit_rate`."""
    codec = _find_encoder_by_name(encoding.codec)
    has_rate_control = codec.name == "mjpeg" or (codec.lossy and not codec.intra_only)
    if encoding.bit_rate and not has_rate_control:
        raise DerainError(
            f"{codec.name} cannot limit its bit rate. Remove --bitrate, or choose another --codec."
        )
    return codec


def _find_encoder_by_name(name: str) -> Any:
    try:
        codec = av.Codec(_ALIASES.get(name, name), "w")
        if codec.type == "video":
            return codec
    except ValueError:
        pass
    raise DerainError(
        f"PyAV has no video encoder named {name}. Try h264, hevc or vp9, or list all its codecs "
        "with `python3 -m av --codecs`."
    )


class VideoEncoder:
    """Adds a video stream with the format of `first_frame`. All frames must have its size."""

    def __init__(
        self, container: Any, first_frame: Frame, encoding: Encoding, is_live: bool
    ) -> None:
        codec, video_format = find_encoder(encoding), first_frame.format
        self._pixel_format = _choose_pixel_format(codec, first_frame.pixels.dtype == np.uint16)
        self._is_rgb = av.VideoFormat(self._pixel_format).is_rgb
        height, width = first_frame.pixels.shape[:2]
        self._colour = video_format.colour.with_default_tags(width, height)
        if self._is_rgb or codec.name == "mjpeg":
            matrix = RGB if self._is_rgb else BT470BG
            self._colour = replace(self._colour, matrix=matrix, is_full_range=True)
        self._time_base = _MIN_TIME_BASES.get(codec.name, video_format.time_base)
        if container.format.name == "avi":  # AVI stores an empty frame for each unused tick
            self._time_base = 1 / video_format.fps
        self._key_frame_seconds = _LIVE_KEY_FRAME_SECONDS if is_live else _KEY_FRAME_SECONDS
        self._last_ticks, self._last_key_frame = -1, 0.0
        self._durations: dict[int, int] = {}
        self._thread_count = encoding.thread_count or 0
        try:
            self.stream = container.add_stream(codec.name, video_format.fps)
            self._configure_stream(width, height, video_format)
            context = self.stream.codec_context
            context.options, context.bit_rate = _build_encoder_options(
                context, encoding, video_format, is_live
            )
            if codec.id == av.Codec("hevc").id and container.format.name in ("mp4", "mov"):
                context.codec_tag = "hvc1"  # Apple's players reject the default tag
            with diagnose_out_of_memory(context, _MEMORY_ADVICE):
                context.open()
        except (av.FFmpegError, ValueError) as error:
            raise DerainError(
                f"{codec.name} cannot write {width}x{height} to {container.format.name} here: "
                f"{getattr(error, 'strerror', error)}. Choose another --codec or container."
            ) from None

    def encode(self, frame: Frame, timestamp: float, duration: float) -> list[Any]:
        """Encode `frame` at `timestamp` (seconds) and return the available packets."""
        video_frame = self._to_video_frame(frame)
        video_frame = reformat_frame(video_frame, self._pixel_format, self._thread_count)
        self._last_ticks = max(round(timestamp / self._time_base), self._last_ticks + 1)
        video_frame.pts, video_frame.time_base = self._last_ticks, self._time_base
        self._durations[video_frame.pts] = max(round(duration / self._time_base), 1)
        if timestamp >= self._last_key_frame + self._key_frame_seconds:
            video_frame.pict_type, self._last_key_frame = _KEY_FRAME, timestamp
        return self._encode_packets(video_frame)

    def is_timestamp_used(self, timestamp: float) -> bool:
        """Return whether `timestamp` precedes the last pts in ticks, as can happen in AVI."""
        return round(timestamp / self._time_base) < self._last_ticks

    def flush(self) -> list[Any]:
        return self._encode_packets(None)

    def _configure_stream(self, width: int, height: int, video_format: VideoFormat) -> None:
        context, colour = self.stream.codec_context, self._colour
        context.width = width if self._is_rgb else width + width % 2
        context.height = height if self._is_rgb else height + height % 2
        context.pix_fmt = self._pixel_format
        context.time_base = self.stream.time_base = self._time_base
        context.sample_aspect_ratio = video_format.pixel_aspect
        context.colorspace, context.color_primaries = colour.matrix, colour.primaries
        context.color_trc = colour.transfer
        context.color_range = FULL_RANGE if colour.is_full_range else LIMITED_RANGE
        # x265 takes this as its frame thread count, at most 16. Its `pools` holds the limit.
        context.thread_count = 0 if context.name == "libx265" else self._thread_count
        context.max_b_frames = 0  # they add CPU time and latency, and skew VFR durations

    def _to_video_frame(self, frame: Frame) -> Any:
        """Convert to RGB or to planar YUV 4:2:0, with the encoder's bit depth."""
        context = self.stream.codec_context
        is_high_bit_depth = context.format.components[0].bits > 8
        if self._is_rgb:
            rgb = _convert_to_rgb(frame, is_high_bit_depth)
            return av.VideoFrame.from_ndarray(rgb, "rgb48le" if is_high_bit_depth else "rgb24")
        bits, planar = (10, "yuv420p10le") if is_high_bit_depth else (8, "yuv420p")
        planar = self._pixel_format if self._pixel_format == "yuvj420p" else planar
        video_frame = av.VideoFrame(context.width, context.height, planar)
        video_frame.colorspace, video_frame.color_range = context.colorspace, context.color_range
        for plane, samples in zip(video_frame.planes, self._to_yuv_planes(frame, bits)):
            plane_to_array(plane, bits)[...] = samples
        return video_frame

    def _to_yuv_planes(self, frame: Frame, bits: int) -> list[np.ndarray]:
        pixels, (pad_right, pad_bottom) = frame.pixels, (length % 2 for length in frame.size)
        if (
            isinstance(pixels, YuvPlanes)
            and (pixels.colour, pixels.bits) == (self._colour, bits)
            and not (pad_right or pad_bottom)
        ):
            return pixels.to_yuv420()
        rgb = _convert_to_rgb(frame, bits > 8)
        if pad_right or pad_bottom:  # 4:2:0 needs even sides
            rgb = cv2.copyMakeBorder(rgb, 0, pad_bottom, 0, pad_right, cv2.BORDER_REPLICATE)
        return rgb_to_yuv420(rgb, self._colour, bits)

    def _encode_packets(self, video_frame: Any) -> list[Any]:
        with diagnose_out_of_memory(self.stream.codec_context, _MEMORY_ADVICE):
            packets = self.stream.encode(video_frame)
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 1)
        return packets


def _convert_to_rgb(frame: Frame, is_high_bit_depth: bool) -> np.ndarray:
    if not is_high_bit_depth:
        return frame.to_rgb()
    rgb = frame.to_full_depth_rgb()
    return rgb * np.uint16(257) if rgb.dtype == np.uint8 else rgb


def _choose_pixel_format(codec: Any, is_high_bit_depth: bool) -> str:
    if codec.name == LOSSLESS_CODEC:
        return "rgb48le" if is_high_bit_depth else "bgr0"
    preferred_formats = (
        _HIGH_BIT_DEPTH_PIXEL_FORMATS + _PIXEL_FORMATS if is_high_bit_depth else _PIXEL_FORMATS
    )
    supported_formats = {layout.name for layout in codec.video_formats or ()}
    if codec.name == "mjpeg":
        return "yuvj420p"
    return next(
        (name for name in preferred_formats if name in supported_formats), _PIXEL_FORMATS[0]
    )


def _build_encoder_options(
    context: Any, encoding: Encoding, video_format: VideoFormat, is_live: bool
) -> tuple[dict[str, str], int]:
    """Return the encoder's options and its bit rate."""
    name = context.name
    options = dict(_SPEED_OPTIONS.get(name, {}))
    if name in ("libx264", "libx265"):
        options["forced-idr"] = "1"
        display_key, light_key = "mastering-display", "cll"
        parameters = {}
        if name == "libx265":
            display_key, light_key, parameters = "master-display", "max-cll", {"log-level": "none"}
            parameters["pools"] = str(encoding.thread_count or "")
        parameters.update(
            {display_key: video_format.mastering_display, light_key: video_format.light_levels}
        )
        options[f"{name[3:]}-params"] = ":".join(f"{k}={v}" for k, v in parameters.items() if v)
        if is_live:
            options["tune"] = "zerolatency"
    if name == "libx264" and not is_live:
        options.update(_LOOKAHEAD_OPTIONS)
    if video_format.chroma_location and not context.format.is_rgb:
        options["chroma_sample_location"] = video_format.chroma_location
    if name == "libsvtav1" and encoding.thread_count:
        options["svtav1-params"] = f"lp={encoding.thread_count}"
    limit, quality = encoding.bit_rate, encoding.quality
    if limit:  # a buffer of one second
        options.update(maxrate=str(limit), bufsize=str(limit))
        quality = max(quality, 1)  # 0 is x264's lossless mode, which ignores the limit
        if name in _CBR_ENCODERS:
            return {**options, "minrate": str(limit), "qmin": str(quality)}, limit
    for option, encoders in _QUALITY_OPTIONS.items():
        if name.endswith(encoders):
            bit_rate = limit if limit and name.endswith("_qsv") else 0  # selects its QVBR mode
            return {**options, option: str(quality)}, bit_rate
    bits_per_pixel = _BITS_PER_PIXEL * 2 ** ((DEFAULT_QUALITY - quality) / 6)
    bit_rate = round(bits_per_pixel * context.width * context.height * video_format.fps)
    bit_rate = min(bit_rate, limit or 2**31 - 1)
    return {**options, "bt": str(bit_rate)}, bit_rate
