"""Distinguish a live HTTP stream from a video file and from a snapshot."""

from __future__ import annotations

from typing import Any, Iterator

import av

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.decoder import to_fraction
from edge_derain.runtime.media.received_packets import ReceivedPacket

# Some cameras declare this Content-Length, or a larger one, for an endless stream.
_UNBOUNDED_CONTENT_LENGTH = 2**31 - 1
_DURATION_TOLERANCE_SECONDS = 0.5
_SNAPSHOT_RECIPE = (
    "ffmpeg -v error -re -loop 1 -framerate 2 -f image2 -i URL -s 1280x720 -pix_fmt rgb24 "
    "-f rawvideo - | python3 run.pyz run - --size 1280x720 --fps 2 --live --out clean.mkv"
)


def is_image_format(container: Any) -> bool:
    name = container.format.name
    return bool(name.endswith("_pipe") or name in ("image2", "mjpeg"))


def require_live_stream(
    container: Any, packets: Iterator[ReceivedPacket], name: str
) -> Iterator[ReceivedPacket]:
    """Yield `packets`, and raise `DerainError` as soon as they prove to be a snapshot or a file."""
    if is_image_format(container):
        yield from _require_second_image(packets, name)
    elif container.duration:
        yield from _require_endless_video(container, packets, name)
    else:
        yield from packets


def _require_second_image(packets: Iterator[ReceivedPacket], name: str) -> Iterator[ReceivedPacket]:
    try:
        first_two = next(packets), next(packets)
    except (StopIteration, av.FFmpegError):  # without a Content-Length, the end is an I/O error
        raise DerainError(
            f"{name} returns a single image, so it is a snapshot URL. Use the camera's RTSP or "
            f"Motion JPEG URL, or poll this one: {_SNAPSHOT_RECIPE}"
        ) from None
    yield from first_two
    yield from packets


def _require_endless_video(
    container: Any, packets: Iterator[ReceivedPacket], name: str
) -> Iterator[ReceivedPacket]:
    """An endless stream may declare a duration too, but it has no length and does not end there."""
    file_error = DerainError(f"{name} is a file, not a live stream. Download it first.")
    if 0 < (container.size or 0) < _UNBOUNDED_CONTENT_LENGTH:
        raise file_error
    declared_end, end = ((container.start_time or 0) + container.duration) / av.time_base, 0.0
    connection_error = None
    try:
        for received in packets:
            packet = received.packet
            end_ticks = (packet.pts or packet.dts or 0) + (packet.duration or 0)
            end = max(end, float(end_ticks * to_fraction(packet.time_base)))
            yield received
    except av.FFmpegError as error:
        connection_error = error
    if abs(end - declared_end) < _DURATION_TOLERANCE_SECONDS:
        raise file_error
    if connection_error:
        raise connection_error
