"""Writing input videos for tests and measurements, independently of the runner's own encoder."""

from __future__ import annotations

import os
from fractions import Fraction
from pathlib import Path
from typing import Any, Iterable

import av
import numpy as np

_ENCODER_SETTINGS = {  # encoder: (pixel format, options)
    "ffv1": ("bgr0", {}),
    "libx264": ("yuv420p", {"preset": "veryfast", "crf": "18"}),
    "mjpeg": ("yuvj420p", {"qmax": "3"}),
    "mpeg4": ("yuv420p", {}),
}


def write_video(
    path: Path | str, frames: Iterable[np.ndarray], fps: float = 25, encoder: str = "ffv1"
) -> Path:
    """Write uint8 RGB `frames` at a constant `fps`, and return `path`. FFV1 is lossless."""
    pixel_format, options = _ENCODER_SETTINGS[encoder]
    with av.open(os.fspath(path), "w") as container:
        frame_rate = Fraction(fps).limit_denominator(1001)
        stream: Any = container.add_stream(encoder, frame_rate, options=dict(options))
        context = stream.codec_context
        context.pix_fmt = pixel_format
        for frame_index, pixels in enumerate(frames):
            if frame_index == 0:
                context.height, context.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return Path(path)
