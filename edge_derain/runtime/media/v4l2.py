"""Open a V4L2 device in its best input format."""

from __future__ import annotations

from contextlib import closing
from fractions import Fraction
from typing import Any

import av

from edge_derain.runtime.media.decoder import DEFAULT_DECODING, Decoding, open_input, to_fraction

RASPBERRY_PI_HINT = (
    "A Raspberry Pi camera module delivers no frames through V4L2. Pipe them instead: "
    "rpicam-vid -t 0 -n --width 1280 --height 720 --framerate 15 --codec mjpeg --flush -o - | "
    "ffmpeg -v error -f mjpeg -i - -f rawvideo -pix_fmt rgb24 - | "
    "python3 run.pyz run - --size 1280x720 --fps 15 --live --out clean.mkv"
)
# Uncompressed formats are preferred, but USB 2 bandwidth limits their frame rate at large sizes.
_DEVICE_FORMATS: list[dict[str, str]] = [{}, {"input_format": "mjpeg"}, {"input_format": "h264"}]


def open_device(
    path: str,
    size: tuple[int, int] | None,
    fps: Fraction | None,
    decoding: Decoding = DEFAULT_DECODING,
) -> Any:
    """Open a V4L2 device in the input format that best matches `size` and `fps`.

    A driver silently substitutes its nearest supported mode, so each format is probed.
    """
    requested_options = {"video_size": "{}x{}".format(*size)} if size else {}
    if fps:
        requested_options["framerate"] = str(fps)
    candidates, errors = [], []
    for format_options in _DEVICE_FORMATS:
        try:
            with closing(
                open_input(path, "v4l2", **requested_options, **format_options)
            ) as container:
                stream = container.streams.video[0]
                actual_size = stream.codec_context.width, stream.codec_context.height
                rate = to_fraction(stream.average_rate)
        except av.FFmpegError as error:
            errors.append(error)
            continue
        score = size in (None, actual_size), -abs(rate - fps) if fps else rate
        candidates.append((score, format_options))
        if fps and score == (True, 0):
            break
    if not candidates:
        raise errors[0]
    _, best_options = max(candidates, key=lambda candidate: candidate[0])
    return open_input(path, "v4l2", None, decoding, **requested_options, **best_options)
