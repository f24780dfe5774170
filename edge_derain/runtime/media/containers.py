"""Output container formats and encoding options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class ContainerFormat(NamedTuple):
    muxer: str
    """The name of the FFmpeg muxer."""
    copyable_codecs: tuple[str, ...] = ()
    """Audio and subtitle codecs that are stream-copied. Other audio is transcoded."""
    text_codec: str | None = None
    """The codec to which other text subtitles are converted."""
    has_audio_timestamps: bool = True
    """If False, a gap, an offset or an encoder delay in the audio would desynchronize it."""


_COMMON_AUDIO_CODECS = ("aac", "mp3", "ac3", "eac3")
_PCM_CODECS = (
    "pcm_s16le",
    "pcm_s16be",
    "pcm_s24le",
    "pcm_s24be",
    "pcm_s32le",
    "pcm_f32le",
    "pcm_u8",
)
_MATROSKA_AUDIO_CODECS = (
    *_COMMON_AUDIO_CODECS,
    *_PCM_CODECS,
    "alac",
    "dts",
    "flac",
    "mp2",
    "opus",
    "truehd",
    "vorbis",
)
_BITMAP_SUBTITLES = ("dvb_subtitle", "dvd_subtitle", "hdmv_pgs_subtitle")
CONTAINERS = {
    ".mp4": ContainerFormat(
        "mp4",
        (*_COMMON_AUDIO_CODECS, "alac", "flac", "opus", "mov_text", "dvd_subtitle"),
        "mov_text",
    ),
    ".mkv": ContainerFormat(
        "matroska",
        (*_MATROSKA_AUDIO_CODECS, *_BITMAP_SUBTITLES, "ass", "subrip", "webvtt"),
        "subrip",
    ),
    ".mov": ContainerFormat(
        "mov", (*_COMMON_AUDIO_CODECS, *_PCM_CODECS, "alac", "mov_text"), "mov_text"
    ),
    ".ts": ContainerFormat("mpegts", (*_COMMON_AUDIO_CODECS, "dts", "mp2", "opus", "dvb_subtitle")),
    ".avi": ContainerFormat(
        "avi",
        ("mp3", "mp2", "ac3", "pcm_s16le", "pcm_u8", "pcm_alaw", "pcm_mulaw"),
        has_audio_timestamps=False,
    ),
}
RTSP = ContainerFormat("rtsp")
LOSSLESS_CODEC, LOSSLESS_SUFFIXES = "ffv1", (".mkv", ".avi")
DEFAULT_CODEC, DEFAULT_QUALITY = "h264", 17


@dataclass(frozen=True)
class Encoding:
    codec: str = DEFAULT_CODEC
    """FFmpeg's name for a codec or an encoder."""
    quality: int = DEFAULT_QUALITY
    """On x264's CRF scale: lower is better, and subtracting 6 about doubles the file size."""
    strip_metadata: bool = False
    bit_rate: int | None = None
    """The maximum video bit rate in bits per second. `quality` applies below it."""
    thread_count: int | None = None
    """The encoder's thread limit. None uses every core."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The supported output file suffixes. The first is the default."""
        return LOSSLESS_SUFFIXES if self.codec == LOSSLESS_CODEC else tuple(CONTAINERS)
