"""Atomic file writes: a reader sees the old content or the new, never a partial file."""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator, Optional

RenameHook = Optional[Callable[[Path, Path], None]]
"""Called with the temporary and the final path just before a rename. It may raise to cancel it."""


@contextmanager
def atomic_output_path(path: Path, before_rename: RenameHook = None) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        temporary_path.touch(get_creation_mode(path))
        yield temporary_path
        fsync_and_rename(temporary_path, path, before_rename)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            # ENOSPC has no filename, and the temporary path is meaningless to the user.
            error.filename = str(path)
        raise
    finally:
        # on a read-only file system this fails too and would mask the cause
        with suppress(OSError):
            temporary_path.unlink()


def get_creation_mode(path: Path) -> int:
    """Return the mode for a file that will replace `path`, so that private data stays private."""
    return stat.S_IMODE(path.stat().st_mode) | 0o600 if path.is_file() else 0o666


def fsync_and_rename(source_path: Path, path: Path, before_rename: RenameHook = None) -> None:
    """Flush `source_path` to disk and rename it. It inherits the mode and owner of `path`."""
    with source_path.open("rb+") as file:
        os.fsync(file.fileno())
    if before_rename:
        before_rename(source_path, path)
    if path.is_file():
        status = path.stat()
        with suppress(OSError):  # FAT has no modes
            source_path.chmod(stat.S_IMODE(status.st_mode))
        with suppress(OSError, AttributeError):  # another owner needs root; Windows has no chown
            os.chown(source_path, -1, status.st_gid)
            os.chown(source_path, status.st_uid, -1)
    source_path.replace(path)


def write_atomically(
    path: Path, content: bytes | bytearray, before_rename: RenameHook = None
) -> None:
    with atomic_output_path(path, before_rename) as temporary_path:
        temporary_path.write_bytes(content)


def require_writable(directory: Path) -> None:
    """Create `directory`, and raise `PermissionError` early if it is not writable."""
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(directory))


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def get_cache_directory() -> Path:
    """Return the cache directory for on-demand bundles and compiled models."""
    if configured_path := os.environ.get("EDGE_DERAIN_CACHE"):
        return Path(configured_path)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edge-derain"
