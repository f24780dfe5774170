"""`edge_derain.pairs`."""

import os
from collections.abc import Iterable
from pathlib import Path

from edge_derain.data.footage_pairs import DEFAULT_MAX_PAIRS, WrittenPairs, write_pairs
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.validation import (
    AnyPath,
    require_positive,
    require_positive_integers,
    to_list,
    translate_os_errors,
)


@translate_os_errors()
def pairs(
    videos: AnyPath | Iterable[AnyPath],
    *,
    out: AnyPath,
    max_pairs: int | None = None,
    seconds: float | None = None,
) -> WrittenPairs:
    """Make rainy/clean pairs from a fixed camera's footage of rain.

    Args:
        videos: One or more video files, or a camera in the syntax that `run` accepts.
        out: The output directory, which must be new. It gets train/, val/ and test/, split by time.
        max_pairs: The maximum pair count, by default 5000. Longer footage is sampled evenly.
        seconds: The maximum duration to read from each source.

    Raises:
        DerainError: The footage is unreadable, too short or from a moving camera.
    """
    require_positive_integers(max_pairs=max_pairs)
    require_positive(seconds=seconds)
    if not (sources := [os.fspath(video) for video in to_list(videos)]):
        raise DerainError("`videos` is empty. Pass at least one video or camera.")
    return write_pairs(sources, Path(out), max_pairs or DEFAULT_MAX_PAIRS, seconds)
