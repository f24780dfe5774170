"""Rain-free videos as training data: real motion and compression under synthetic rain."""

import logging
from collections.abc import Iterator, Sequence
from itertools import filterfalse, islice, takewhile
from pathlib import Path

import cv2
import numpy as np

from edge_derain.data.synthetic.distributions import LogUniform, sample_categorical
from edge_derain.data.synthetic.moving_objects import Frames
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.image_reader import is_image, list_files_recursively
from edge_derain.runtime.media.source import Frame
from edge_derain.runtime.media.video_reader import can_open_as_video, read_video

log = logging.getLogger(__name__)

VALIDATION_FRAME_COUNT = 12  # at the start of each video; they are never trained on
MIN_FRAME_COUNT = VALIDATION_FRAME_COUNT + 8
FRAME_STRIDES = {1: 0.35, 2: 0.25, 3: 0.2, 5: 0.2}  # above 1, a lower frame rate
DOWNSCALING = LogUniform(1, 3.5)
MAX_OPEN_VIDEO_COUNT = 8
WINDOW_COUNT, CANDIDATE_COUNT = 8, 12  # of each segment, and for each window
MIN_MOTION = 2.0  # mean standard deviation over time, in intensity levels


def list_videos(path: Path) -> list[Path]:
    """Return the videos at or below `path` that are long enough to train on."""
    files = list_files_recursively(path) if path.is_dir() else [path] * path.is_file()
    videos = []
    for file in filter(can_open_as_video, filterfalse(is_image, files)):
        with read_video(file) as video:
            frame_count = sum(1 for _ in islice(video.iter_frames(), MIN_FRAME_COUNT))
        problem = f"{file} has {frame_count} frames, and `clean` needs {MIN_FRAME_COUNT} in a video"
        if frame_count == MIN_FRAME_COUNT:
            videos.append(file)
        elif file == path:
            raise DerainError(f"{problem}. Pass a longer one.")
        else:
            log.warning("%s, so it is skipped.", problem)
    return videos


def iter_video_windows(
    paths: Sequence[Path], side: int, frame_count: int, rng: np.random.Generator
) -> Iterator[Frames]:
    """Yield endless clips of `frame_count` frames, `side` pixels square, that favour motion."""
    readers = [
        _iter_window_groups(paths[first::MAX_OPEN_VIDEO_COUNT], side, frame_count, rng)
        for first in range(min(len(paths), MAX_OPEN_VIDEO_COUNT))
    ]
    while True:
        yield from next(readers[rng.integers(len(readers))])


def read_validation_window(path: Path, side: int, rng: np.random.Generator) -> Frames:
    with read_video(path) as video:
        frames = [*islice(video, VALIDATION_FRAME_COUNT)]
    return _find_moving_window(frames, side, rng)[0]


def _iter_window_groups(
    paths: Sequence[Path], side: int, frame_count: int, rng: np.random.Generator
) -> Iterator[list[Frames]]:
    """Yield the windows of one segment at a time. Decoding is sequential, without seeking."""
    while True:
        with read_video(paths[int(rng.integers(len(paths)))]) as video:
            frames = islice(video.iter_frames(), VALIDATION_FRAME_COUNT, None)
            while windows := _cut_next_segment(frames, side, frame_count, rng):
                yield windows


def _cut_next_segment(
    frames: Iterator[Frame], side: int, frame_count: int, rng: np.random.Generator
) -> list[Frames]:
    """Return windows of the next frames, or none at the video's end or at a change of size."""
    stride = sample_categorical(rng, FRAME_STRIDES)
    segment = [frame.to_rgb() for frame in islice(frames, 0, frame_count * stride, stride)]
    if len(segment) < frame_count or len({frame.shape for frame in segment}) > 1:
        return []
    candidates = (_find_moving_window(segment, side, rng) for _ in range(WINDOW_COUNT))
    first_window, _ = next(candidates)
    moving = takewhile(lambda candidate: candidate[1] >= MIN_MOTION, candidates)
    return [first_window, *(window for window, _ in moving)]


def _find_moving_window(
    frames: Sequence[np.ndarray], side: int, rng: np.random.Generator
) -> tuple[Frames, float]:
    """Return the window with the most motion among random ones, and that motion."""
    height, width = frames[0].shape[:2]
    size = min(round(side * DOWNSCALING.sample(rng)), height, width)
    corners = rng.integers((height - size + 1, width - size + 1), size=(CANDIDATE_COUNT, 2))
    boxes = [np.s_[top : top + size, left : left + size] for top, left in corners]
    motions = [np.std([f[box][::8, ::8, 1] for f in frames[::2]], axis=0).mean() for box in boxes]
    box = boxes[np.argmax(motions)]
    window = [cv2.resize(f[box], (side, side), interpolation=cv2.INTER_AREA) for f in frames]
    return np.stack(window), float(max(motions))
