"""Write audio and subtitle tracks: stream copy if the container allows it, else transcode."""

from __future__ import annotations

import io
import logging
import struct
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np

from edge_derain.runtime.media.containers import ContainerFormat
from edge_derain.runtime.media.decoder import to_fraction
from edge_derain.runtime.media.source import Track
from edge_derain.runtime.media.subtitle_text import TEXT_CODECS, extract_text

log = logging.getLogger(__name__)

_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}
_AAC_BITS_PER_CHANNEL = 96_000
_SYNC_TOLERANCE_SECONDS = 0.08
"""The maximum drift of transcoded audio before silence is inserted or samples are dropped."""
_PRIMING_SECONDS = 0.1


class DeferredTrack(NamedTuple):
    """A track that is held in memory until its container is finished."""

    track: Track
    packets: list[tuple[Any, float]]
    """The arguments for `TrackWriter.write`."""


def copy_stream(container: Any, template: Any) -> Any:
    """Add a stream with the codec parameters of `template`."""
    # PyAV 14 gave this its own method.
    add_stream = getattr(container, "add_stream_from_template", container.add_stream)
    return add_stream(template=template)


def copy_disposition(source_stream: Any, stream: Any) -> None:
    if hasattr(source_stream, "disposition"):  # not in older PyAV
        stream.disposition = source_stream.disposition.value


class TrackWriter:
    """Stream-copies a track's packets. Timestamps are in seconds from the start of the output."""

    is_corrupt = False
    """Whether the last packet was audio that could not be decoded."""
    _has_decoded = False

    def __init__(self, container: Any, template: Any) -> None:
        self.stream = copy_stream(container, template)
        self._last_timestamp = -_PRIMING_SECONDS

    def write(self, content: Any, timestamp: float) -> list[Any]:
        """Return the packets to mux for `content`, a packet or an audio frame of the track."""
        if self.stream.type == "audio":
            self._decode_audio(content)  # only to detect corruption
        may_coincide = self.stream.type == "subtitle" and timestamp == self._last_timestamp
        if timestamp <= self._last_timestamp and not may_coincide:  # trimmed, or overlapping
            return []
        self._last_timestamp = timestamp
        content.pts = content.dts = round(timestamp / to_fraction(content.time_base))
        content.stream = self.stream
        return [content]

    def pad_until(self, timestamp: float) -> list[Any]:
        """Return packets of silence up to `timestamp`. Copied tracks are not padded."""
        return []

    def flush(self) -> list[Any]:
        return []

    def _decode_audio(self, packet: Any) -> list[Any]:
        try:
            audio_frames = packet.decode()
        except av.FFmpegError:
            self.is_corrupt = self._has_decoded  # a recording may start within a packet
            return []
        self.is_corrupt, self._has_decoded = False, True
        return audio_frames


def add_track(
    container: Any, container_format: ContainerFormat, track: Track
) -> TrackWriter | None:
    """Add a stream for `track`. Warn and return None if `container_format` does not support it."""
    writer = _create_writer(container, container_format, track)
    if writer is None:
        log.warning(
            "The %s subtitles are dropped, because %s does not support them. "
            "Write an .mkv to keep them.",
            track.stream.codec_context.name,
            container_format.muxer,
        )
        return None
    writer.stream.metadata.clear()
    writer.stream.metadata.update(track.tags)
    copy_disposition(track.stream, writer.stream)
    return writer


def _create_writer(
    container: Any, container_format: ContainerFormat, track: Track
) -> TrackWriter | None:
    if _is_copyable(track, container_format):
        return TrackWriter(container, track.stream)
    if track.kind == "audio":
        codec_name = "aac" if container_format.has_audio_timestamps else "pcm_s16le"
        return _AudioEncoder(container, track, codec_name)
    if container_format.text_codec and (codec := _match_codec(track, TEXT_CODECS)):
        return _TextConverter(container, codec, container_format.text_codec)
    return None


def _is_copyable(track: Track, container_format: ContainerFormat) -> bool:
    if track.stream is None or not _match_codec(track, container_format.copyable_codecs):
        return False
    is_same_format = track.stream.container.format.name == container_format.muxer
    return container_format.has_audio_timestamps or is_same_format


def _match_codec(track: Track, codecs: tuple[str, ...]) -> str | None:
    codec_id = track.stream.codec_context.codec.id
    return next((name for name in codecs if av.Codec(name).id == codec_id), None)


class _AudioEncoder(TrackWriter):
    """Encodes audio as continuous AAC or PCM, across gaps, overlaps and format changes."""

    def __init__(self, container: Any, track: Track, codec_name: str) -> None:
        self._sample_rate = track.sample_rate if track.sample_rate in _AAC_RATES else 48_000
        self._channels = track.channels if track.channels in _LAYOUTS else 2
        self._layout = _LAYOUTS[self._channels]
        self.stream = container.add_stream(codec_name, self._sample_rate)
        context = self.stream.codec_context
        context.layout, context.time_base = self._layout, Fraction(1, self._sample_rate)
        if codec_name == "aac":
            context.bit_rate = self._channels * min(_AAC_BITS_PER_CHANNEL, 4 * self._sample_rate)
            context.options = {"aac_coder": "fast"}
        self._sample_count, self._is_contiguous = 0, False
        self._resampler: Any = None
        self._input_format: tuple[str, str, int] | None = None

    def write(self, content: Any, timestamp: float) -> list[Any]:
        audio_frames = self._decode_audio(content) if isinstance(content, av.Packet) else [content]
        lead = timestamp - self._sample_count / self._sample_rate
        if lead < -_SYNC_TOLERANCE_SECONDS:
            return []
        is_synchronized = self._is_contiguous and lead < _SYNC_TOLERANCE_SECONDS
        packets = [] if is_synchronized else self.pad_until(timestamp)
        for audio_frame in audio_frames:
            for resampled in self._resample_audio(audio_frame):
                packets += self._encode_samples(resampled.to_ndarray())
            self._is_contiguous = True
        return packets

    def pad_until(self, timestamp: float) -> list[Any]:
        packets = []
        while (missing_count := round(timestamp * self._sample_rate) - self._sample_count) > 0:
            silence = np.zeros((self._channels, min(missing_count, self._sample_rate)), np.float32)
            packets += self._encode_samples(silence)
            self._is_contiguous = False
        return packets

    def flush(self) -> list[Any]:
        return self.stream.encode(None)

    def _resample_audio(self, audio_frame: Any) -> list[Any]:
        input_format = audio_frame.format.name, audio_frame.layout.name, audio_frame.sample_rate
        if input_format != self._input_format:
            self._resampler = av.AudioResampler("fltp", self._layout, self._sample_rate)
            self._input_format = input_format
        audio_frame.pts = None
        return self._resampler.resample(audio_frame)

    def _encode_samples(self, samples: np.ndarray) -> list[Any]:
        audio_frame = av.AudioFrame.from_ndarray(samples, "fltp", self._layout)
        audio_frame.sample_rate, audio_frame.time_base = (
            self._sample_rate,
            Fraction(1, self._sample_rate),
        )
        audio_frame.pts, self._sample_count = (
            self._sample_count,
            self._sample_count + samples.shape[1],
        )
        return self.stream.encode(audio_frame)


class _TextConverter(TrackWriter):
    """Converts text subtitles to SubRip or MP4 timed text, without their styles.

    PyAV 12 cannot open a subtitle encoder, so the stream is created from an in-memory template file
    and the packets, which contain little more than the text, are built directly.
    """

    def __init__(self, container: Any, source_codec: str, codec: str) -> None:
        self._source_codec, self._codec = source_codec, codec
        name, template = (
            ("srt", _SUBRIP_FILE) if codec == "subrip" else ("mp4", _build_timed_text_file())
        )
        self._template = av.open(io.BytesIO(template), "r", name)
        super().__init__(container, self._template.streams[0])

    def write(self, content: Any, timestamp: float) -> list[Any]:
        text = extract_text(bytes(content), self._source_codec).encode()[: 2**16 - 1]
        if not text:
            return []
        packet = av.Packet(text if self._codec == "subrip" else struct.pack(">H", len(text)) + text)
        packet.duration, packet.time_base = content.duration, content.time_base
        packet.is_keyframe = True
        return super().write(packet, timestamp)


_SUBRIP_FILE = b"1\n00:00:00,000 --> 00:00:01,000\nx\n"


def _build_timed_text_file() -> bytes:
    """Make an MP4 with one empty track of 3GPP timed text (TS 26.245): white, centred, low."""

    def pack_box(box_type: bytes, *parts: bytes) -> bytes:
        return struct.pack(">I4s", 8 + sum(map(len, parts)), box_type) + b"".join(parts)

    style = struct.pack(">6xH4x2b4x8x4xHxBI", 1, 1, -1, 1, 16, 0xFFFFFFFF)
    entry = pack_box(b"tx3g", style, pack_box(b"ftab", struct.pack(">HHB", 1, 1, 5), b"Arial"))
    samples = pack_box(b"minf", pack_box(b"stbl", pack_box(b"stsd", struct.pack(">4xI", 1), entry)))
    header = pack_box(b"mdhd", struct.pack(">12xI8x", 1000))
    media = pack_box(b"mdia", header, pack_box(b"hdlr", struct.pack(">8x4s13x", b"sbtl")), samples)
    return pack_box(b"moov", pack_box(b"trak", media))
