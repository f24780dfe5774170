"""Timing a bundle on this machine, through the same `Derainer` that `run` uses."""

from __future__ import annotations

import logging
import multiprocessing
import time
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Callable, Iterator, Sequence

import numpy as np

from edge_derain.runtime import system_info
from edge_derain.runtime.benchmark.frames import CAMERAS, iter_rainy_frames, render_textured_scene
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.backends.base import Backend, UnavailableError
from edge_derain.runtime.inference.backends.selection import list_backend_candidates
from edge_derain.runtime.inference.bundle import VIDEO, Artifact, Bundle, Model
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.log_format import add_stderr_handler

log = logging.getLogger(__name__)

MIN_FRAME_COUNT = 3
STAGES = "network", "image", "sigma"


@dataclass(frozen=True)
class Workload:
    """What to time: the frame size, the duration and the options of `Derainer`."""

    width: int
    height: int
    seconds: float
    backend: str | None = None
    precision: str | None = None
    threads: int | None = None
    device: str | None = None
    camera: str | None = None
    """For a video model, one of `CAMERAS`."""


@dataclass(frozen=True)
class Latency:
    """Percentiles over every timed frame. Outliers are kept, since they miss deadlines."""

    p50_ms: float
    p95_ms: float
    p99_ms: float
    frames_per_second: float

    @classmethod
    def from_durations(cls, seconds: Sequence[float]) -> Latency:
        """Summarise the time of each frame."""
        p50, p95, p99 = map(_to_milliseconds, np.percentile(seconds, [50, 95, 99]))
        return cls(p50, p95, p99, round(len(seconds) / sum(seconds), 2))


@dataclass(frozen=True)
class Timing:
    """The measurements of one model in one backend and precision."""

    model: str
    camera: str | None
    backend: str
    runtime: str
    artifact: str
    precision: str
    """The artifact's."""
    convolutions: dict[str, int]
    """How many ran in each precision, according to the runtime."""
    reformats: int | None
    float_layers: list[str] | None
    """These two are as in `Kernels`."""
    kernel_note: str | None
    threads: int
    load_ms: float
    """Importing the runtime and reading the model."""
    first_frame_ms: float
    """Includes compiling the model, or fetching it from the cache."""
    frames: int
    stages: dict[str, Latency]
    """`network` with its copies, `image` (tiling, the residual, a stream's history), `sigma`."""
    end_to_end: Latency
    peak_memory_mb: int | None
    start_celsius: float | None
    end_celsius: float | None


@dataclass(frozen=True)
class BenchReport:
    """What `bench --json` prints."""

    target: str
    width: int
    height: int
    machine: system_info.SystemInfo
    results: list[Timing]
    skipped: dict[str, str]
    """Why each backend that this machine lacks was left out of a comparison."""
    budget_ms: float | None
    passed: bool
    """Whether every result's end-to-end p95 is within the budget, if there is one."""


@dataclass(frozen=True)
class _Job:
    model: Model
    workload: Workload
    artifact: Artifact | None = None
    """None lets the backend select it."""


def run_benchmark(
    bundle: Bundle,
    models: Sequence[Model],
    workload: Workload,
    *,
    compare: bool = False,
    budget_ms: float | None = None,
) -> BenchReport:
    """Time each model as `run` would run it or, to `compare`, in each backend and precision."""
    jobs = [job for model in models for job in _list_jobs(bundle, model, workload, compare)]
    measure = _measure_in_new_process if compare or len(jobs) > 1 else _measure_job
    results: list[Timing] = []
    unavailable: dict[str, UnavailableError] = {}
    for job in jobs:
        if (backend := job.workload.backend) in unavailable:
            continue
        try:
            results.append(measure(bundle, job))
        except UnavailableError as error:
            if not (compare and backend):
                raise
            unavailable[backend] = error
    if not results:
        raise next(iter(unavailable.values()))
    return BenchReport(
        bundle.target,
        workload.width,
        workload.height,
        system_info.SystemInfo.detect(),
        results,
        {name: str(error) for name, error in unavailable.items()},
        budget_ms,
        passed=budget_ms is None or all(r.end_to_end.p95_ms <= budget_ms for r in results),
    )


def _measure_job(bundle: Bundle, job: _Job) -> Timing:
    """Time `job.model` in this process."""
    workload = job.workload
    scene = render_textured_scene(workload.width, workload.height)
    frames = iter_rainy_frames(scene, is_moving=CAMERAS.get(workload.camera or "", False))
    start_celsius, start = system_info.read_temperature(), time.perf_counter()
    with Derainer(
        bundle,
        workload.backend,
        workload.threads,
        model=job.model,
        artifact=job.artifact,
        precision=workload.precision,
        device=workload.device,
    ) as derain:
        load_seconds, backend = time.perf_counter() - start, derain.backend
        camera = f", for a {workload.camera} camera" if workload.camera else ""
        log.info("Timing %s%s", derain.image_model.describe(), camera)
        # Always on, since the network runs on every frame for as long as it rains.
        stream = derain.open_stream(always_on=True)
        push = stream.push if workload.camera else lambda frame: [derain(frame, always_on=True)]
        first_frame, *times = _time_frames(push, frames, backend, workload.seconds)
        # Read these first, since kernel inspection raises both.
        peak, end_celsius = system_info.read_peak_memory(), system_info.read_temperature()
        kernels = backend.inspect_last_kernels()
    return Timing(
        model=job.model.name,
        camera=workload.camera,
        backend=backend.name,
        runtime=backend.describe(),
        artifact=backend.artifact.files[0],
        precision=backend.artifact.precision,
        convolutions=dict(Counter(kernels.convolutions.values()).most_common()),
        reformats=kernels.reformats,
        float_layers=kernels.float_layers,
        kernel_note=kernels.note,
        threads=backend.threads,
        load_ms=_to_milliseconds(load_seconds),
        first_frame_ms=_to_milliseconds(sum(first_frame)),
        frames=len(times),
        stages=dict(zip(STAGES, map(Latency.from_durations, zip(*times)))),
        end_to_end=Latency.from_durations([*map(sum, times)]),
        peak_memory_mb=peak and round(peak / 1e6),
        start_celsius=start_celsius,
        end_celsius=end_celsius,
    )


def _list_jobs(bundle: Bundle, model: Model, workload: Workload, compare: bool) -> list[_Job]:
    candidates = list_backend_candidates(
        bundle, model, workload.backend, workload.precision, workload.device
    )
    jobs = [_Job(model, workload)]
    if compare:
        jobs = [
            _Job(model, replace(workload, backend=backend_class.name), artifact)
            for backend_class, artifact in candidates
        ]
    if model.kind != VIDEO:
        return jobs
    return [
        replace(job, workload=replace(job.workload, camera=camera))
        for job in jobs
        for camera in CAMERAS
    ]


def _measure_in_new_process(bundle: Bundle, job: _Job) -> Timing:
    """Measure in a new process, so that the load time and peak memory are this job's alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), add_stderr_handler) as pool:
        try:
            return pool.submit(_measure_job, bundle, job).result()
        except BrokenExecutor as error:
            message = f"The process timing {job.model.name} died. Try a smaller --size."
            raise DerainError(message) from error


def _time_frames(
    push: Callable[[np.ndarray], list[Derained]],
    frames: Iterator[np.ndarray],
    backend: Backend,
    seconds: float,
) -> list[tuple[float, float, float]]:
    """Return the seconds of each stage: for the first result, then for `seconds` more."""
    times: list[tuple[float, float, float]] = []
    end = 0.0
    while len(times) <= MIN_FRAME_COUNT or time.perf_counter() < end:
        frame, busy_before = next(frames), backend.busy_seconds
        start = time.perf_counter()
        results = push(frame)
        derained = time.perf_counter()
        if [result.sigma for result in results]:  # a stream's first frame waits for the second
            network = backend.busy_seconds - busy_before
            times.append((network, derained - start - network, time.perf_counter() - derained))
            end = end or time.perf_counter() + seconds
    return times


def _to_milliseconds(seconds: float) -> float:
    return round(1000 * float(seconds), 3)
