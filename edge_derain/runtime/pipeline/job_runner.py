"""Run the jobs of a plan and move their outputs into place. A failed job does not stop the rest."""

from __future__ import annotations

import errno
import itertools
import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, Callable, Generator, Iterable, Iterator

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import fsync_and_rename
from edge_derain.runtime.inference.bundle import VIDEO
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.tiling import MAX_VIDEO_PIXELS
from edge_derain.runtime.media.prefetch import INFERENCE_THREAD_NAME
from edge_derain.runtime.pipeline.image_job import ImageJob
from edge_derain.runtime.pipeline.ownership import (
    is_truncated_input,
    mark_as_result,
    record_input,
    require_replaceable,
)
from edge_derain.runtime.pipeline.planner import RunJob, RunPlan

log = logging.getLogger(__name__)

JOB_ERRORS = DerainError, OSError, MemoryError
_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error`, one of `JOB_ERRORS`, would also fail the remaining jobs."""
    return isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS


class JobRunner:
    def __init__(self, plan: RunPlan, derainer: Derainer) -> None:
        self._plan, self._derainer = plan, derainer
        # Inference runs in a worker thread, so that the main thread can handle Ctrl-C.
        self._inference_executor = ThreadPoolExecutor(1, INFERENCE_THREAD_NAME)
        self._write_executor = ThreadPoolExecutor(1)
        if all(job.is_still_image for job in plan.jobs):
            self._require_image_model(plan.jobs[0])
        if len(plan.jobs) > 1:  # fails once, instead of for each file
            plan.output_path.mkdir(parents=True, exist_ok=True)

    def run_jobs(self) -> Generator[Future[list[Path]], None, None]:
        """Yield a future for each job, which returns the paths written or raises `JOB_ERRORS`.

        An image is encoded and written while the next one is read and derained.
        """
        try:
            with self._write_executor:
                for (is_video, frame_directory), jobs in itertools.groupby(
                    self._plan.jobs, lambda job: (job.is_video, job.frame_directory)
                ):
                    if is_video:
                        yield from map(self._run_video_job, jobs)
                    elif frame_directory:
                        yield from _iter_with_lookahead(self._start_frame_jobs(jobs))
                    else:
                        yield from _iter_with_lookahead(map(self._start_image_job, jobs))
        finally:
            self._inference_executor.shutdown(wait=False)

    def _start_image_job(self, job: RunJob) -> Future[list[Path]]:
        try:
            self._require_image_model(job)
            image_job = self._read_image(job)
            always_on = self._plan.output_options.always_on
            result = self._run_inference(self._derainer, image_job.to_rgb(), always_on)
            if result.is_pass_through:
                log.info(
                    "No rain was detected in %s, so it is unchanged. --always-on overrides this.",
                    job.source,
                )
            return self._start_writing(job, image_job, result)
        except JOB_ERRORS as error:
            return _make_failed_future(error)

    def _start_frame_jobs(self, jobs: Iterable[RunJob]) -> Iterator[Future[list[Path]]]:
        """Derain the numbered frames of one directory as a stream, and write each as an image."""
        fps = self._plan.video_options.fps
        assert fps
        stream = self._derainer.open_stream(self._plan.output_options.always_on)
        pending: deque[tuple[RunJob, ImageJob]] = deque()
        for frame_index, job in enumerate(jobs):
            try:
                image_job = self._read_image(job)
            except JOB_ERRORS as error:
                yield _make_failed_future(error)
                continue
            pending.append((job, image_job))
            timestamp = float(frame_index / fps)
            for result in self._run_inference(stream.push, image_job.to_rgb(), timestamp):
                yield self._start_writing(*pending.popleft(), result)
        for result in self._run_inference(stream.flush):
            yield self._start_writing(*pending.popleft(), result)

    def _require_image_model(self, job: RunJob) -> None:
        model = self._derainer.image_model.model
        if model.kind == VIDEO:
            raise DerainError(
                f"{job.source} is a single image, but {model.name} is a video model, which finds "
                "rain by comparing consecutive frames. Use a bundle or --model with an image "
                "model, such as realtime. For a directory of numbered frames, add --fps N."
            )

    def _run_inference(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._inference_executor.submit(function, *arguments).result()

    def _read_image(self, job: RunJob) -> ImageJob:
        return ImageJob(Path(job.source), Path(job.destination), self._plan.output_options)

    def _start_writing(
        self, job: RunJob, image_job: ImageJob, result: Derained
    ) -> Future[list[Path]]:
        future = self._write_executor.submit(self._write_image, job, image_job, result)
        if result.image[..., 0].size > MAX_VIDEO_PIXELS:  # too large to keep two
            wait([future])
        return future

    def _write_image(self, job: RunJob, image_job: ImageJob, result: Derained) -> list[Path]:
        self._validate_outputs(job)
        paths = image_job.write(result, partial(self._prepare_replacement, job))
        self._plan.protect_files(paths)
        return paths

    def _run_video_job(self, job: RunJob) -> Future[list[Path]]:
        future: Future[list[Path]] = Future()
        try:
            future.set_result(self._derain_video(job))
        except JOB_ERRORS as error:
            future.set_exception(error)
        return future

    def _derain_video(self, job: RunJob) -> list[Path]:
        # Imported here, because images alone need no PyAV.
        from edge_derain.runtime.media.ffmpeg_log import capture_ffmpeg_log
        from edge_derain.runtime.pipeline.video_pipeline import derain_video

        plan = self._plan
        self._validate_outputs(job)
        with capture_ffmpeg_log():
            paths, corruption = derain_video(
                self._derainer, job.source, job.destination, plan.output_options, plan.video_options
            )
        if not plan.video_options.is_live(job.source):  # a live recording cannot be reproduced
            paths = self._commit_video(job, paths, corruption)
            plan.protect_files(paths)
        if corruption:
            raise DerainError(f"{corruption} The rest is in {paths[0]}." if paths else corruption)
        return paths

    def _commit_video(self, job: RunJob, paths: list[Path], corruption: str) -> list[Path]:
        """Rename the partial files `paths` to the job's output paths, if it has any."""
        output_paths = self._plan.list_output_paths(job)
        if not output_paths:  # segments have their final names
            for path in paths:
                mark_as_result(path)
            return paths
        try:
            self._validate_outputs(job)
            if not self._plan.overwrite:
                _require_complete_replacement(job, output_paths[0], corruption)
            for path, output_path in zip(paths, output_paths):
                fsync_and_rename(path, output_path, partial(self._prepare_replacement, job))
        except DerainError as error:
            raise DerainError(f"{error} The new result is in {paths[0]}.") from None
        return output_paths

    def _validate_outputs(self, job: RunJob) -> None:
        # The plan is checked again: on a case-insensitive file system, a collision is only
        # detectable once the first file exists.
        self._plan.check_output_conflicts(job)
        if not self._plan.overwrite:
            for path in self._plan.list_output_paths(job):
                require_replaceable(path)

    def _prepare_replacement(self, job: RunJob, temporary_path: Path, path: Path) -> None:
        mark_as_result(temporary_path)
        if job.is_video:
            record_input(temporary_path, Path(job.source))
        if not self._plan.overwrite:
            require_replaceable(path)


def _require_complete_replacement(job: RunJob, output_path: Path, corruption: str) -> None:
    """Raise if the result of a corrupt or truncated input would replace an earlier result."""
    if not corruption and is_truncated_input(output_path, Path(job.source)):
        corruption = f"{job.source} is a truncated copy of the input of {output_path}."
    if corruption and output_path.exists() and output_path.stat().st_size:
        raise DerainError(
            f"{corruption} The earlier {output_path} is kept; add --overwrite to replace it."
        )


def _iter_with_lookahead(futures: Iterator[Future[list[Path]]]) -> Iterator[Future[list[Path]]]:
    """Yield each future once the next job has started, so that the caller's wait overlaps it."""
    previous = next(futures)
    for future in futures:
        yield previous
        previous = future
    yield previous


def _make_failed_future(error: BaseException) -> Future[list[Path]]:
    future: Future[list[Path]] = Future()
    future.set_exception(error)
    return future
