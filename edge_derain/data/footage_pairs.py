"""Conversion of footage to a directory of pairs, split by time into train/, val/ and test/."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby, product
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock, Timeout

from edge_derain.runtime.checks.footage.ground_truth import GROUND_TRUTH_INDICES, GroundTruth
from edge_derain.runtime.checks.footage.reader import open_footage, require_readable
from edge_derain.runtime.checks.footage.window_filter import WindowFilter
from edge_derain.runtime.errors import DerainError

DEFAULT_MAX_PAIRS = 5000
TILE_SIZE = 192  # a moving object excludes only the tiles that it overlaps
MIN_CLIP_FRAME_COUNT = 4

SPLITS = "train", "val", "test"
TEST_FRACTION = 1 / 3
VALIDATION_FRACTION = 0.2  # of the windows before the test split
MIN_WINDOW_COUNT = 4  # one for each split, and a gap before test/

_SIDES = "rain", "clean"
_Clip = list[str]
"""The file names of one tile's consecutive frames."""


@dataclass(frozen=True)
class WrittenPairs:
    """The output directory, and the number of pairs in each split."""

    folder: Path
    train: int
    val: int
    test: int
    moving: int
    """The number of pairs in the sampled windows that were excluded because of motion."""


def write_pairs(
    sources: Sequence[str | Path],
    output_directory: Path,
    max_pairs: int = DEFAULT_MAX_PAIRS,
    seconds: float | None = None,
) -> WrittenPairs:
    """Write at most `max_pairs` pairs, sampled evenly from `sources`, to a new directory."""
    if max_pairs < len(SPLITS) * MIN_CLIP_FRAME_COUNT:
        raise DerainError(
            f"`max_pairs` must be at least {len(SPLITS) * MIN_CLIP_FRAME_COUNT}, got {max_pairs}: "
            f"train/, val/ and test/ each take {MIN_CLIP_FRAME_COUNT} consecutive frames."
        )
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.glob("[!.]*"))
    ):
        raise DerainError(f"{output_directory} exists and is not empty. Choose another `out`.")
    for source in sources:
        require_readable(source)
    directory = output_directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    # Do not replace an existing directory: it may be the working directory or a mount point.
    staging_parent = directory if directory.exists() else directory.parent
    with _open_staging_directory(
        staging_parent / f".{directory.name}.staging"
    ) as staging_directory:
        for part, side in product((".", *SPLITS), _SIDES):
            (staging_directory / part / side).mkdir(parents=True)
        samplers = [
            _WindowSampler(staging_directory, index, max_pairs / len(sources))
            for index in range(len(sources))
        ]
        for sampler, source in zip(samplers, sources, strict=False):
            sampler.read_source(source, seconds)
        counts = _fill_splits(staging_directory, samplers, max_pairs)
        directory.mkdir(exist_ok=True)
        # Move train/ last, so that an incomplete output is not a valid data set.
        for split in reversed(SPLITS):
            (staging_directory / split).rename(directory / split)
    moving = sum(window.moving for sampler in samplers for window in sampler.windows)
    return WrittenPairs(output_directory, counts["train"], counts["val"], counts["test"], moving)


@contextmanager
def _open_staging_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory below `path`. What a killed run left there is deleted first."""
    path.mkdir(exist_ok=True)
    try:
        lock = FileLock(path / "lock").acquire(timeout=0)
    except Timeout as error:
        raise DerainError(f"Another run is writing to {path}. Choose another `out`.") from error
    with lock:
        shutil.rmtree(path / "pairs", ignore_errors=True)
        try:
            yield path / "pairs"
        finally:
            shutil.rmtree(path)


@dataclass
class _StagedWindow:
    index: int
    clips: list[_Clip]
    moving: int


@dataclass
class _WindowSampler:
    """Samples windows evenly from footage of unknown length, into the staging directory.

    When half of the windows would suffice, every second one is deleted and the stride doubles.
    """

    staging_directory: Path
    source_index: int
    target_pair_count: float
    windows: list[_StagedWindow] = field(default_factory=list)

    def read_source(self, source: str | Path, seconds: float | None) -> None:
        stride, next_index = 1, 0
        with open_footage(source, seconds) as footage:
            window_filter = WindowFilter(footage.name)
            for index, window in enumerate(footage.windows):
                if index < next_index or not self._add_window(
                    index, window_filter.estimate_if_usable(window)
                ):
                    continue
                if self._can_halve():
                    self._delete_windows(self.windows[1::2])
                    self.windows, stride = self.windows[::2], 2 * stride
                next_index = self.windows[-1].index + stride
        if problem := window_filter.get_error_message(MIN_WINDOW_COUNT):
            raise DerainError(problem)
        if len(self.windows) < MIN_WINDOW_COUNT:
            raise DerainError(
                f"There is too much movement in {window_filter.name}, such as people, traffic or "
                "foliage. Use a longer recording, or one with less motion."
            )

    def split_clips(self) -> dict[str, list[_Clip]]:
        """Split by time. The window before test/ is dropped, because adjacent ones are similar."""
        gap = min(round(len(self.windows) * (1 - TEST_FRACTION)), len(self.windows) - 2)
        first_validation = math.floor(gap * (1 - VALIDATION_FRACTION))
        parts = slice(first_validation), slice(first_validation, gap), slice(gap + 1, None)
        return {
            split: [clip for window in self.windows[part] for clip in window.clips]
            for split, part in zip(SPLITS, parts, strict=False)
        }

    def _add_window(self, index: int, truths: list[GroundTruth]) -> bool:
        clips, tiles = [], _split_into_tiles(truths[0].moving) if truths else []
        for tile_index, tile in enumerate(tiles):
            static_indices = _find_longest_static_run(
                [truth.moving[tile].any() for truth in truths]
            )
            if len(static_indices) >= MIN_CLIP_FRAME_COUNT:
                prefix = f"{self.source_index + 1}-{index:06}-{tile_index:03}"
                clips.append(
                    [self._write_pair(f"{prefix}-{i}.png", truths[i], tile) for i in static_indices]
                )
        if clips:
            moving = len(tiles) * len(truths) - sum(map(len, clips))
            self.windows.append(_StagedWindow(index, clips, moving))
        return bool(clips)

    def _write_pair(self, name: str, truth: GroundTruth, tile: tuple[slice, ...]) -> str:
        for side, frame in zip(_SIDES, (truth.rainy, truth.clean), strict=False):
            encoded = cv2.imencode(".png", cv2.cvtColor(frame[tile], cv2.COLOR_RGB2BGR))[1]
            (self.staging_directory / side / name).write_bytes(encoded.tobytes())
        return name

    def _can_halve(self) -> bool:
        half = self.windows[::2]
        # One window is the gap before test/.
        pair_count = sum(len(clip) for window in half[1:] for clip in window.clips)
        return len(half) > MIN_WINDOW_COUNT and pair_count >= self.target_pair_count

    def _delete_windows(self, windows: list[_StagedWindow]) -> None:
        names = (name for window in windows for clip in window.clips for name in clip)
        for name, side in product(names, _SIDES):
            (self.staging_directory / side / name).unlink()


def _fill_splits(
    staging_directory: Path, samplers: list[_WindowSampler], max_pairs: int
) -> dict[str, int]:
    """Move up to `max_pairs` staged pairs into their splits, and return each split's count."""
    by_split = [sampler.split_clips() for sampler in samplers]
    clips = {
        split: [clip for source_splits in by_split for clip in source_splits[split]]
        for split in SPLITS
    }
    staged = {split: sum(map(len, clips[split])) for split in SPLITS}
    # Every split gets one clip. The remainder is allocated in proportion to each split's surplus.
    min_pair_count = min(max_pairs // len(SPLITS), len(GROUND_TRUTH_INDICES))
    surplus = {split: max(pair_count - min_pair_count, 0) for split, pair_count in staged.items()}
    fraction = (max_pairs - min_pair_count * len(SPLITS)) / max(sum(surplus.values()), 1)
    counts = {}
    for split in SPLITS:
        names = [*_select_evenly(clips[split], min_pair_count + int(surplus[split] * fraction))]
        for name, side in product(names, _SIDES):
            (staging_directory / side / name).rename(staging_directory / split / side / name)
        counts[split] = len(names)
    return counts


def _select_evenly(clips: list[_Clip], pair_count: int) -> Iterator[str]:
    """Yield up to `pair_count` file names, from clips that are evenly spaced in `clips`."""
    # Multiples of the golden ratio are a low-discrepancy sequence: every prefix is evenly spaced.
    for index in np.argsort(np.arange(len(clips)) * (5**0.5 - 1) / 2 % 1, kind="stable"):
        if pair_count < MIN_CLIP_FRAME_COUNT:
            return
        yield from clips[index][:pair_count]
        pair_count -= len(clips[index])


def _split_into_tiles(frame: np.ndarray) -> list[tuple[slice, ...]]:
    def split_axis(length: int) -> Iterator[slice]:
        edges = np.linspace(0, length, max(round(length / TILE_SIZE), 1) + 1, dtype=int)
        return map(slice, edges, edges[1:], strict=False)

    return [*product(*map(split_axis, frame.shape[:2]))]


def _find_longest_static_run(motion_flags: Sequence[object]) -> list[int]:
    runs = groupby(range(len(motion_flags)), motion_flags.__getitem__)
    return max(([*frames] for is_moving, frames in runs if not is_moving), key=len, default=[])
