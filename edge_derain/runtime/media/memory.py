"""The memory of codecs: freeing it, and naming a lack of it."""

from __future__ import annotations

import gc
from contextlib import contextmanager
from typing import Any, Iterator

import av
import numpy as np

from edge_derain.runtime.errors import DerainError

_BYTES_PER_PIXEL = 32  # x264 needs about 25 to open
_HAS_REFERENCE_CYCLES = int(av.__version__.partition(".")[0]) < 19


def free_closed_containers() -> None:
    """Free the codecs of closed containers, with their threads and buffers.

    In older PyAV a container and its streams form a reference cycle. Python rarely collects cycles
    of long-lived objects, so each reconnection would leak its decoder.
    """
    if _HAS_REFERENCE_CYCLES:
        gc.collect()


@contextmanager
def diagnose_out_of_memory(context: Any, advice: str) -> Iterator[None]:
    """Raise `DerainError` if a codec `context` fails while its frames cannot be allocated.

    Most codecs report that as a generic error or as invalid data.
    """
    try:
        yield
    except av.FFmpegError:
        try:
            np.empty(context.width * context.height * _BYTES_PER_PIXEL, np.uint8)
        except MemoryError:
            raise DerainError(
                f"Out of memory in {context.name}, for frames of {context.width}x{context.height}. "
                f"{advice}"
            ) from None
        raise
