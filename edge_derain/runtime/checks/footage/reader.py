"""Opening footage, from a video file or a camera, as windows of frames."""

from __future__ import annotations

import math
from contextlib import ExitStack, closing, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, NamedTuple

from tqdm import tqdm

from edge_derain.runtime.checks.footage.windows import Window, iter_windows
from edge_derain.runtime.media.urls import expand_env_reference, is_camera

if TYPE_CHECKING:
    from edge_derain.runtime.media.finite_source import FiniteSource
    from edge_derain.runtime.media.source import Frame

DEFAULT_CAMERA_SECONDS = 30.0
# Each window is read without a pause, so a slow device drops frames only between windows.
_CAMERA_QUEUE_SIZE = 4


class Footage(NamedTuple):
    """An open file or camera."""

    name: str
    """The display name. It appears in reports, so it contains no password and no directory."""
    windows: Iterator[Window]
    preview: Frame | None
    """A camera frame for warming up the network. The duration counts from the first window."""


@contextmanager
def open_footage(source: str | Path, seconds: float | None = None) -> Iterator[Footage]:
    """Open the first `seconds` of `source`: by default a whole file, or DEFAULT_CAMERA_SECONDS."""
    # Imported lazily, because checking an image-only bundle must work without PyAV.
    from edge_derain.runtime.media.camera import Camera
    from edge_derain.runtime.media.video_reader import read_video

    location = expand_env_reference(str(source))
    with ExitStack() as stack:
        if is_camera(location):
            camera = stack.enter_context(closing(Camera(location, queue_size=_CAMERA_QUEUE_SIZE)))
            name, frames, frame_count = (
                camera.name,
                camera.iter_frames(seconds or DEFAULT_CAMERA_SECONDS),
                None,
            )
            preview = camera.peek_first_frame()
        else:
            video = stack.enter_context(read_video(Path(location)))
            name, frames = Path(location).name, _iter_file_frames(video, seconds or math.inf)
            frame_count = None if seconds else video.frame_count or None
            preview = None
        progress = tqdm(frames, name, frame_count, unit="frame", disable=None, leave=False)
        stack.enter_context(progress)
        windows = iter_windows((frame.to_rgb(), frame.timestamp) for frame in progress)
        yield Footage(name, windows, preview)


def require_readable(source: str | Path) -> None:
    """Raise early if `source` is a missing or unsupported file. Cameras are not opened."""
    if not is_camera(expand_env_reference(str(source))):
        with open_footage(source):
            pass


def _iter_file_frames(video: FiniteSource, seconds: float) -> Iterator[Frame]:
    yield from takewhile(lambda frame: frame.timestamp < seconds, video.iter_frames())
    # The decoder's error concealment would be mistaken for rain or for the background.
    video.require_complete()
