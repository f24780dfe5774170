"""Argument validation for the public API, equivalent to argparse's for the commands."""

from __future__ import annotations

import os
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Iterable, Iterator, Sequence, TypeVar, Union

from edge_derain.runtime.errors import DerainError

AnyPath = Union[str, "os.PathLike[str]"]
Item = TypeVar("Item", bound=AnyPath)

MAX_NUMBER = 10**9  # libraries take 32-bit integers


def to_list(value: Item | Iterable[Item] | None) -> list[Item]:
    """Normalize a repeatable argument (None, one value or an iterable) to a list."""
    if value is None:
        return []
    return [value] if isinstance(value, (str, os.PathLike)) else [*value]


def to_paths(value: AnyPath | Iterable[AnyPath] | None) -> list[Path]:
    return [Path(item) for item in to_list(value)]


def to_optional_path(value: AnyPath | None) -> Path | None:
    return None if value is None else Path(value)


def require_positive(**numbers: float | None) -> None:
    """Raise `DerainError` unless each value is None or in (0, `MAX_NUMBER`]."""
    for name, value in numbers.items():
        if value is not None and not (isinstance(value, Real) and 0 < value <= MAX_NUMBER):
            raise DerainError(f"{name} must be above 0 and at most a billion, not {value!r}.")


def require_positive_integers(**counts: int | None) -> None:
    """Raise `DerainError` unless each value is None or a positive integer."""
    for name, value in counts.items():
        if value is not None and not isinstance(value, Integral):
            raise DerainError(f"{name} must be an integer, not {value!r}.")
    require_positive(**counts)


def require_choice(name: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise DerainError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Convert an `OSError` into a `DerainError` that names the path."""
    try:
        yield
    except OSError as error:
        raise DerainError(describe_error(error)) from error


def describe_error(error: BaseException) -> str:
    """Return the message for a `DerainError`, an `OSError` or a `MemoryError`."""
    if isinstance(error, OSError):
        prefix = f"{error.filename}: " if error.filename else ""
        return f"{prefix}{error.strerror or error}."
    if isinstance(error, MemoryError):
        return "Out of memory. Use smaller frames or batches."
    return str(error)
