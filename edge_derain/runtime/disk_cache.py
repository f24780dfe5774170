"""LRU eviction and error reporting for the disk caches of compiled models and of bundles."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable

log = logging.getLogger(__name__)

# `Path.home` raises the last two if the user has no home directory.
CACHE_ERRORS = (OSError, KeyError, RuntimeError)


def mark_used(entry: Path) -> None:
    """Make `entry` the most recently used one."""
    with suppress(OSError):  # a read-only cache is still usable
        os.utime(entry)


def evict_entries(entries: Iterable[Path], max_count: int, remove: Callable[[Path], None]) -> None:
    """Call `remove` on all but the `max_count` most recently used of `entries`."""
    with suppress(OSError):  # another process may be evicting concurrently
        for entry in sorted(entries, key=lambda path: path.stat().st_mtime)[:-max_count]:
            remove(entry)


def warn_unwritable(subject: str, error: Exception) -> None:
    """Log that `subject` cannot be cached because of `error`, and how to fix that."""
    log.warning(
        "The %s cannot be cached (%s), so every start builds it again. "
        "Set EDGE_DERAIN_CACHE to a writable directory.",
        subject,
        error,
    )
