"""The frame size limit, and the environment variables that OpenCV reads at import time."""

import os

MAX_PIXELS = 120_000_000
PIXEL_LIMIT_DESCRIPTION = f"the limit of {MAX_PIXELS // 10**6} megapixels"


def configure_opencv() -> None:
    """Disable OpenCV's log, which would corrupt raw frames on standard output."""
    os.environ["OPENCV_LOG_LEVEL"] = "SILENT"
