"""Interleaved timing of several jobs, so that changes in the machine's speed affect all equally."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from edge_derain.runtime.benchmark.frames import PERIOD, iter_rainy_frames
from edge_derain.runtime.inference.backends.imports import (
    import_litert,
    import_onnxruntime,
    import_openvino,
)
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.temporal.stream import Stream

MIN_ROUND_COUNT = 3
TIME_SLICE_SECONDS = 0.1  # a short job repeats for this long, as it would on a stream
FRAMES_PER_CALL = 8  # of a stream, so that work which only some frames need is counted too


class Timing(NamedTuple):
    """Medians over all calls."""

    seconds: float
    outside_runtime: float
    """The part that is not spent in an inference runtime's own call."""

    def to_per_frame(self, frame_count: int) -> Timing:
        return Timing(self.seconds / frame_count, self.outside_runtime / frame_count)


def time_interleaved(jobs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, Timing]:
    """Time `jobs` round-robin for at least `seconds`, after one warm-up call of each."""
    for job in jobs.values():
        job()
    calls: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
    round_count, deadline = 0, time.perf_counter() + seconds
    with _record_runtime_durations() as runtime_durations:
        while round_count < MIN_ROUND_COUNT or time.perf_counter() < deadline:
            round_count += 1
            for name, job in jobs.items():
                _wait_until_idle()
                slice_end = time.perf_counter() + TIME_SLICE_SECONDS
                while (start := time.perf_counter()) < slice_end:
                    runtime_durations.clear()
                    job()
                    elapsed = time.perf_counter() - start
                    calls[name].append((elapsed, elapsed - sum(runtime_durations)))
    return {name: Timing(*np.median(times, axis=0).tolist()) for name, times in calls.items()}


def run_end_to_end(
    derain: Callable[..., Derained], frame: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    result = derain(frame, always_on=True)
    return result.image, result.sigma


def make_stream_job(stream: Stream, scene: np.ndarray, is_moving: bool) -> Callable[[], object]:
    """Return a job that derains the next FRAMES_PER_CALL frames of a stream and reads sigma."""
    frames = itertools.cycle([*itertools.islice(iter_rainy_frames(scene, is_moving), PERIOD)])

    def push_frames() -> None:
        for frame in itertools.islice(frames, FRAMES_PER_CALL):
            for result in stream.push(frame):
                _ = result.sigma

    return push_frames


def tile_to_size(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Tile `image` to the given size. Random noise would make the table lookups slower."""
    repeats = -(-height // image.shape[0]), -(-width // image.shape[1]), 1
    return np.tile(image, repeats)[:height, :width].copy()


@contextmanager
def _record_runtime_durations() -> Iterator[list[float]]:
    """Yield a list to which each inference call of a runtime appends its duration."""
    durations: list[float] = []

    def wrap_with_timer(method: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **options)
            durations.append(time.perf_counter() - start)
            return result

        return call_timed

    with ExitStack() as patches:
        for owner, name in (
            (import_openvino().InferRequest, "infer"),
            (import_litert().Interpreter, "invoke"),
            (import_onnxruntime().InferenceSession, "run"),
        ):
            patches.enter_context(patch.object(owner, name, wrap_with_timer(getattr(owner, name))))
        yield durations


def _wait_until_idle(poll_interval: float = 0.005, timeout: float = 1) -> None:
    """Wait for a runtime's threads to stop spinning, since they would slow down the next job."""
    for _ in range(round(timeout / poll_interval)):
        before = time.process_time()
        time.sleep(poll_interval)
        if time.process_time() - before < poll_interval / 5:
            return
