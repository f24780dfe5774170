"""A disk cache of compiled models, outside the bundle.

Each entry is written by an atomic rename and includes its own hash. Processes therefore need no
lock, and neither a killed process nor disk corruption can pass a partial model to a runtime.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Callable, Sequence, TypeVar

from edge_derain.runtime.disk_cache import CACHE_ERRORS, evict_entries, mark_used, warn_unwritable
from edge_derain.runtime.files import compute_sha256, get_cache_directory, write_atomically

Compiled = TypeVar("Compiled")

MAX_ENTRY_COUNT = 32  # per backend, with LRU eviction

_memory_entries: dict[str, bytes] = {}
"""Entries that could not be written to disk, so that a process compiles each model only once."""


def load_or_build(
    backend: str,
    key: Sequence[object],
    load: Callable[[bytes], Compiled | None],
    build: Callable[[], tuple[Compiled, bytes]],
) -> Compiled:
    """Load a cache entry, or build and store it.

    `key` must include everything that the result depends on. `load` returns None for a stale entry.
    """
    name = compute_sha256(repr((backend, *key)).encode())[:32]
    stored = _memory_entries.get(name) or _read_entry(backend, name)
    compiled = load(stored) if stored else None
    if compiled is None:
        compiled, content = build()
        _write_entry(backend, name, content)
    return compiled


def get_compiled_cache_directory() -> Path:
    return get_cache_directory() / "compiled"


def _read_entry(backend: str, name: str) -> bytes | None:
    with suppress(*CACHE_ERRORS):
        path = get_compiled_cache_directory() / backend / name
        digest, _, content = path.read_bytes().partition(b"\n")
        mark_used(path)
        if digest == compute_sha256(content).encode():
            return content
    return None


def _write_entry(backend: str, name: str, content: bytes) -> None:
    try:
        directory = get_compiled_cache_directory() / backend
        write_atomically(directory / name, compute_sha256(content).encode() + b"\n" + content)
    except CACHE_ERRORS as error:
        if not _memory_entries:
            warn_unwritable("compiled model", error)
        _memory_entries[name] = content
        for oldest in [*_memory_entries][:-MAX_ENTRY_COUNT]:
            _memory_entries.pop(oldest, None)
        return
    evict_entries(directory.glob("*"), MAX_ENTRY_COUNT, Path.unlink)
