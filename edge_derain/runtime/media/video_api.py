"""`edge_derain.read_video`: the frames that `run` gives to the model, for Python programs."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterator

from edge_derain.runtime.media import video_reader
from edge_derain.runtime.media.decoder import Decoding
from edge_derain.runtime.media.source import Source
from edge_derain.runtime.validation import AnyPath, require_positive_integers, translate_os_errors


@contextmanager
def read_video(
    path: AnyPath, *, threads: int | None = None, hwaccel: str | None = None
) -> Iterator[Source]:
    """Open a video file, or a directory of numbered frames, for a `with` block.

    Iterating over the video, once, yields uint8 RGB frames, H x W x 3, as a player shows them:
    rotated, cropped, deinterlaced, and converted with the file's colour matrix. `fps` is its frame
    rate. If the part that was read is corrupt, the end of the block raises `DerainError`.

    Args:
        path: The file or the directory.
        threads: The decoder's thread limit. The default is every core.
        hwaccel: A hardware decoder, TYPE or TYPE:DEVICE, such as "cuda". A missing one is an error.
    """
    require_positive_integers(threads=threads)
    decoding = Decoding(threads, hwaccel)
    with ExitStack() as stack:
        with translate_os_errors():
            video = stack.enter_context(video_reader.read_video(Path(path), decoding=decoding))
        yield video
        video.require_complete()
