"""Plan a run: map each input to its output paths, and prevent overwrites."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Hashable, Iterable, Iterator, Sequence

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.frame_sequence import (
    NUMBERED_FRAMES_DESCRIPTION,
    are_numbered_frames,
    list_numbered_frames,
)
from edge_derain.runtime.media.image_reader import IMAGE_SUFFIXES
from edge_derain.runtime.media.raw import PIPE, STDOUT
from edge_derain.runtime.media.urls import expand_env_reference, is_url, validate_url
from edge_derain.runtime.pipeline.inputs import VIDEO_SUFFIXES, find_media_files, is_video
from edge_derain.runtime.pipeline.options import VideoOptions
from edge_derain.runtime.pipeline.output_options import (
    OutputOptions,
    list_image_output_paths,
    list_video_output_paths,
)
from edge_derain.runtime.pipeline.ownership import require_owned

_CANONICAL_SUFFIXES = {".jpeg": ".jpg", ".tiff": ".tif"}


@dataclass(frozen=True)
class RunJob:
    source: str
    destination: Path | str
    """A `Path` for a file, or a string for the pipe or an RTSP URL."""
    is_video: bool
    frame_directory: Path | None = None
    """Set for an image that is derained in one stream with the other frames in this directory."""

    @property
    def is_still_image(self) -> bool:
        return not (self.is_video or self.frame_directory)


class RunPlan:
    """The jobs of one run. The constructor validates all of them before any is started."""

    def __init__(
        self,
        inputs: Sequence[str],
        output: str,
        image_suffix: str | None,
        output_options: OutputOptions,
        video_options: VideoOptions,
        overwrite: bool = False,
    ) -> None:
        inputs, output = (
            [expand_env_reference(name) for name in inputs],
            expand_env_reference(output),
        )
        video_options.connection.validate_for_locations([*inputs, output])
        is_output_url = is_url(output)
        writes_files = output != PIPE and not is_output_url
        video_options.validate_for_source(inputs[0], writes_files)
        self.output_path, self._image_suffix = Path(output), image_suffix
        self._output_ends_in_slash = output.endswith(("/", os.sep))
        self.output_options, self.video_options = output_options, video_options
        self.overwrite = overwrite
        if writes_files:
            self.jobs = [
                job for source in inputs for job in self._plan_jobs(source, len(inputs) == 1)
            ]
        else:
            destination = validate_url(output, ("rtsp", "rtsps")) if is_output_url else output
            self.jobs = [self._plan_stream_job(inputs, destination)]
        self._protected_file_ids = {
            _get_file_id(Path(job.source)) for job in self.jobs if self._is_file(job.source)
        }
        used_file_ids = set(self._protected_file_ids)
        for job in self.jobs:
            used_file_ids |= self._check_output_conflicts(job, used_file_ids)
        if not overwrite:
            for job in self.jobs:
                for path in self.list_output_paths(job):
                    require_owned(path)

    def check_output_conflicts(self, job: RunJob) -> None:
        """Raise if `job` would overwrite an input or a file passed to `protect_files`."""
        self._check_output_conflicts(job, self._protected_file_ids)

    def protect_files(self, paths: Iterable[Path]) -> None:
        self._protected_file_ids.update(map(_get_file_id, paths))

    def _plan_stream_job(self, inputs: list[str], destination: str) -> RunJob:
        """Plan the job whose frames go to the pipe or to a server."""
        source, path = inputs[0], Path(inputs[0])
        if len(inputs) > 1:
            raise DerainError("--out must be a directory for several inputs.")
        if self._is_file(source) and path.is_dir():
            _require_numbered_frames(path)
        elif self._is_file(source) and not self._is_video(path):
            raise DerainError(f"{source} is an image, so --out must name an image file.")
        if destination == PIPE and os.isatty(STDOUT):
            raise DerainError("`--out -` writes raw frames. Pipe them into another program.")
        if self.output_options.uncertainty and not self.output_options.side_by_side:
            raise DerainError("For a pipe or a stream, --uncertainty needs --side-by-side.")
        return RunJob(source, destination, is_video=True)

    def _plan_jobs(self, source: str, is_only_input: bool) -> Iterator[RunJob]:
        path, output = Path(source), self.output_path
        is_media = output.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES
        if not self._is_file(source):
            if not is_only_input:
                raise DerainError("A camera, a stream or standard input must be the only input.")
            yield self._plan_file_job(source, is_video=True)
        elif is_only_input and not path.is_dir() and self._is_output_a_file():
            yield self._plan_file_job(source, self._is_video(path))
        elif is_only_input and self._is_output_a_file() and output.suffix.lower() in VIDEO_SUFFIXES:
            _require_numbered_frames(path)
            yield self._plan_file_job(source, is_video=True)
        elif self._is_output_a_file() and (output.is_file() or is_media):
            raise DerainError(
                f"--out must be a directory for a directory or several inputs, not {output}."
            )
        elif not path.is_dir():
            yield self._plan_directory_job(path, output / path.name, self._is_video(path))
        else:
            is_inside = path.resolve() in output.resolve().parents
            media = find_media_files(
                path, excluded_directory=output.resolve() if is_inside else None
            )
            if not media:
                raise DerainError(f"There are no images or videos in {source}.")
            directory = output if is_only_input else output / path.resolve().name
            frame_directories = _find_frame_directories(media) if self.video_options.fps else set()
            for file, contains_video in media.items():
                destination = directory / file.relative_to(path)
                job = self._plan_directory_job(file, destination, contains_video)
                is_frame = file.parent in frame_directories
                yield replace(job, frame_directory=file.parent) if is_frame else job

    def _is_file(self, source: str) -> bool:
        return source != PIPE and not self.video_options.is_live(source)

    def _is_video(self, path: Path) -> bool:
        """Classify an input file. If its type is unknown, use the suffix of the output path."""
        if not path.exists():
            raise DerainError(f"{path} does not exist.")
        contains_video = is_video(path) if path.is_file() else None
        return (
            self.output_path.suffix.lower() in VIDEO_SUFFIXES
            if contains_video is None
            else contains_video
        )

    def _is_output_a_file(self) -> bool:
        output = self.output_path
        is_directory = self._output_ends_in_slash or output.is_dir()
        return output.is_file() or (output.suffix[1:2].isalpha() and not is_directory)

    def _plan_file_job(self, source: str, is_video: bool) -> RunJob:
        """Plan the job whose result is `--out` itself."""
        suffixes = self.video_options.encoding.suffixes if is_video else sorted(IMAGE_SUFFIXES)
        if self.output_path.suffix.lower() not in suffixes:
            raise DerainError(
                f"The input is {'a video' if is_video else 'an image'}, so --out must end in one "
                f"of {', '.join(suffixes)}."
            )
        format_suffixes = {
            _CANONICAL_SUFFIXES.get(suffix, suffix)
            for suffix in filter(None, (self._image_suffix, self.output_path.suffix.lower()))
        }
        if len(format_suffixes) > 1:
            raise DerainError(
                f"--format conflicts with --out {self.output_path}. Remove one of them."
            )
        return RunJob(source, self.output_path, is_video)

    def _plan_directory_job(self, source: Path, destination: Path, is_video: bool) -> RunJob:
        """Plan a job that keeps the input's file name, with another suffix if that is required."""
        if is_video:
            if destination.suffix.lower() not in self.video_options.encoding.suffixes:
                destination = destination.with_suffix(self.video_options.encoding.suffixes[0])
        elif self._image_suffix or destination.suffix.lower() not in IMAGE_SUFFIXES:
            destination = destination.with_suffix(self._image_suffix or ".png")
        return RunJob(str(source), destination, is_video)

    def list_output_paths(self, job: RunJob) -> list[Path]:
        """List the files that a job may replace. Segments always get names of their own."""
        if isinstance(job.destination, str) or (
            job.is_video and self.video_options.segment_seconds
        ):
            return []
        return (list_video_output_paths if job.is_video else list_image_output_paths)(
            job.destination, self.output_options
        )

    def _check_output_conflicts(self, job: RunJob, used_file_ids: set[Hashable]) -> set[Hashable]:
        paths = self.list_output_paths(job)
        for path in paths:
            if os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises PermissionError)
                raise DerainError(f"{path} is a directory, so it cannot be an output file.")
            if self.video_options.is_live(job.source) and path.exists():
                raise DerainError(
                    f"{path} exists, and a recording is never replaced. Change --out."
                )
            if _get_file_id(path) in used_file_ids:
                raise DerainError(
                    f"The result of {job.source} would overwrite {path}, which is an input or "
                    "another result. Change --out or --format, or rename one of them."
                )
        return set(map(_get_file_id, paths))


def _require_numbered_frames(directory: Path) -> None:
    if not list_numbered_frames(directory):
        raise DerainError(
            f"--out must be a directory, because {directory} does not consist of "
            f"{NUMBERED_FRAMES_DESCRIPTION}."
        )


def _find_frame_directories(is_video_by_path: dict[Path, bool]) -> set[Path]:
    """Return the directories whose media files are all numbered images."""
    paths_by_directory: dict[Path, list[Path]] = {}
    for path in is_video_by_path:
        paths_by_directory.setdefault(path.parent, []).append(path)
    return {
        directory
        for directory, paths in paths_by_directory.items()
        if are_numbered_frames(paths) and not any(map(is_video_by_path.get, paths))
    }


def _get_file_id(path: Path) -> Hashable:
    """Return a key shared by all paths to one file, including links and case variants."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
