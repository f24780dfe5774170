"""Access to FFmpeg's log. PyAV's log settings are global, so each change is scoped."""

from __future__ import annotations

import logging
import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import av

_lock = threading.Lock()
_restore_settings = ExitStack()
_active_count = 0


@contextmanager
def capture_ffmpeg_log() -> Iterator[None]:
    """Send FFmpeg's errors to the "libav" loggers until the last such block exits.

    They do not propagate to the root logger, because they may contain URLs with passwords.
    """
    global _active_count
    with _lock:
        if not _active_count:
            _restore_settings.enter_context(_override_log_settings())
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if not _active_count:
                _restore_settings.close()


def dump_container(container: Any) -> str:
    """Return FFmpeg's verbose description of an input, as `ffprobe -v verbose` prints it."""
    with capture_ffmpeg_log(), _lock:
        av.logging.set_level(av.logging.VERBOSE)
        av.logging.set_libav_level(av.logging.VERBOSE)
        try:
            return container.dumps_format()
        finally:
            av.logging.set_libav_level(av.logging.INFO)  # FFmpeg's default; PyAV has no getter
            av.logging.set_level(av.logging.ERROR)


@contextmanager
def _override_log_settings() -> Iterator[None]:
    logger, handler = logging.getLogger("libav"), logging.NullHandler()
    level, skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
    propagate, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        yield
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skip_repeated)
        logger.removeHandler(handler)
        logger.propagate = propagate
