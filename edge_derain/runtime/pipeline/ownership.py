"""Distinguish the outputs of `run` from the user's files by an extended attribute.

On a platform or file system without extended attributes, every file is treated as the user's.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import compute_sha256

_ATTRIBUTE_NAME, _INPUT_ATTRIBUTE_NAME = "user.edge-derain.result", "user.edge-derain.input"
_INPUT_PREFIX_BYTES = 1024
_XATTR_ERRORS = OSError, AttributeError


def mark_as_result(path: Path) -> None:
    with suppress(*_XATTR_ERRORS):
        os.setxattr(path, _ATTRIBUTE_NAME, _get_file_signature(path))


def is_result(path: Path) -> bool:
    """Return whether `path` is marked and unmodified. Editing or overwriting keeps the mark."""
    with suppress(*_XATTR_ERRORS):
        return os.getxattr(path, _ATTRIBUTE_NAME) == _get_file_signature(path)
    return False


def require_owned(path: Path) -> None:
    """Raise unless `path` is absent, an empty file or an unmodified result."""
    if not os.path.lexists(path):
        return
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or (status.st_size and not is_result(path)):
        raise DerainError(
            f"{path} exists, and is not known as the result of an earlier run. "
            "Change --out, or add --overwrite to replace it."
        )


def require_replaceable(path: Path) -> None:
    """Like `require_owned`, but also raise for a read-only file, which a rename would replace."""
    require_owned(path)
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise DerainError(f"{path} is read-only. Change --out, or add --overwrite to replace it.")


def record_input(result_path: Path, input_path: Path) -> None:
    """Store the input's size and the hash of its first bytes, for `is_truncated_input`."""
    with suppress(*_XATTR_ERRORS):
        value = f"{input_path.stat().st_size} {_hash_prefix(input_path)}"
        os.setxattr(result_path, _INPUT_ATTRIBUTE_NAME, value.encode())


def is_truncated_input(result_path: Path, input_path: Path) -> bool:
    """Return whether `input_path` starts like the input of `result_path`, but is smaller.

    This detects a cut in formats that store no length, such as MPEG-TS and raw H.264.
    """
    with suppress(*_XATTR_ERRORS, ValueError):
        size, prefix_hash = os.getxattr(result_path, _INPUT_ATTRIBUTE_NAME).decode().split()
        return input_path.stat().st_size < int(size) and _hash_prefix(input_path) == prefix_hash
    return False


def _hash_prefix(path: Path) -> str:
    with path.open("rb") as file:
        return compute_sha256(file.read(_INPUT_PREFIX_BYTES))


def _get_file_signature(path: Path) -> bytes:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}".encode()
