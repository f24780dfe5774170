"""`run`: derain images, directories, videos, cameras, streams and raw frames."""

from __future__ import annotations

import argparse
import logging
from concurrent.futures import Future
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

from edge_derain.runtime.commands.backend_options import add_backend_options, open_derainer
from edge_derain.runtime.commands.connection_options import (
    add_connection_options,
    build_connection_options,
)
from edge_derain.runtime.commands.cost_options import COST_OPTION_NAMES, add_cost_options
from edge_derain.runtime.commands.program import (
    Commands,
    interrupt_on_termination,
    make_positive_parser,
    parse_frame_size,
)
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.containers import (
    DEFAULT_CODEC,
    DEFAULT_QUALITY,
    LOSSLESS_CODEC,
    Encoding,
)
from edge_derain.runtime.validation import describe_error

if TYPE_CHECKING:
    from edge_derain.runtime.pipeline.planner import RunJob

log = logging.getLogger(__name__)

_IMAGE_FORMATS = "jpg", "jpeg", "png", "tif", "tiff", "webp"
_ENCODER_OPTIONS = "codec", "lossless", "quality", "bitrate"
_VIDEO_OPTIONS = (*_ENCODER_OPTIONS, *COST_OPTION_NAMES, "segment")


def register(commands: Commands) -> None:
    parser = commands.add(
        "run",
        execute_command,
        "derain images, directories, video and cameras",
        "rainy.jpg --out clean.png",
    )
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="images, videos, and directories of them or of numbered frames; or one of: a camera "
        "(0, /dev/video0), an rtsp:// or http:// URL, env:NAME for a URL in an environment "
        "variable, - for raw RGB frames",
    )
    add(
        "--out",
        required=True,
        metavar="PATH",
        help="a file, a directory, an rtsp:// URL, env:NAME, or - for raw RGB frames",
    )
    add("--uncertainty", action="store_true", help="also save sigma and its heat map")
    add("--side-by-side", action="store_true", help="show the input beside the result")
    add("--format", type=str.lower, choices=_IMAGE_FORMATS, help="for images (default: their own)")
    add("--strip-metadata", action="store_true", help="remove EXIF, XMP, dpi and video tags")
    add("--overwrite", action="store_true", help="also replace files that are not earlier results")
    add("--always-on", action="store_true", help="derain even where no rain is detected")
    add(
        "--max-sigma",
        type=make_positive_parser(float),
        metavar="LEVELS",
        help="leave pixels unchanged where sigma, the expected error, is above this",
    )
    add_backend_options(commands, parser)

    video_group = parser.add_argument_group("video")
    add, add_codec = (
        video_group.add_argument,
        video_group.add_mutually_exclusive_group().add_argument,
    )
    add_codec("--codec", help="h264 (default), hevc, vp9, or an encoder such as h264_nvenc")
    add_codec("--lossless", action="store_true", help="write FFV1, to .mkv or .avi")
    add(
        "--quality",
        type=_parse_quality,
        metavar="0-51",
        help=f"lower is better ({DEFAULT_QUALITY})",
    )
    add(
        "--segment",
        type=make_positive_parser(float),
        metavar="SECONDS",
        help="start a new file this often",
    )
    add(
        "--size",
        type=parse_frame_size,
        metavar="WxH",
        help="of raw frames, or to request from a camera",
    )
    add(
        "--fps",
        type=_parse_frame_rate,
        help="default: the source's, or 25 for raw and numbered frames",
    )
    add_cost_options(video_group)

    add = parser.add_argument_group("live sources").add_argument
    add("--live", action="store_true", help="drop raw frames that come too fast, as for a camera")
    add("--seconds", type=make_positive_parser(float), metavar="N", help="stop after this long")
    add(
        "--metrics",
        type=_parse_host_and_port,
        metavar="[HOST:]PORT",
        help="serve /metrics and /health",
    )
    add("--name", help="of the camera, in logs and metrics (default: its host or device)")
    add_connection_options(parser)


def _parse_quality(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 51):
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 51, not {text}")
    return int(text)


def _parse_frame_rate(text: str) -> Fraction:
    with suppress(ValueError, ZeroDivisionError):
        if "e" not in text.lower() and 0.001 <= Fraction(text) <= 1000:
            return Fraction(text).limit_denominator(1001)
    raise argparse.ArgumentTypeError(f"must be like 25 or 30000/1001, and at most 1000, not {text}")


def _parse_host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise argparse.ArgumentTypeError(f"must be like 9100 or 0.0.0.0:9100, not {text}")
    return host.strip("[]") or "127.0.0.1", int(port)


def _reject_options(options: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    """Raise if one of the options `names` was given."""
    for name in names:
        value = getattr(options, name)
        if value is not None and value is not False:
            raise DerainError(f"--{name.replace('_', '-')} does not apply: {reason}. Remove it.")


def _reject_unused_options(options: argparse.Namespace, jobs: list[RunJob]) -> None:
    if not any(job.is_video for job in jobs):
        _reject_options(options, _VIDEO_OPTIONS, "the results are images")
    if all(job.is_still_image for job in jobs):
        _reject_options(options, ("fps",), "the input has no video and no numbered frames")
    if all(job.is_video for job in jobs):
        _reject_options(options, ("format",), "the input has no images")


def _build_encoding(options: argparse.Namespace) -> Encoding:
    if options.lossless:
        _reject_options(options, ("quality", "bitrate"), "it conflicts with --lossless")
    if options.out == "-":
        _reject_options(options, _ENCODER_OPTIONS, "`--out -` writes raw frames")
    return Encoding(
        LOSSLESS_CODEC if options.lossless else options.codec or DEFAULT_CODEC,
        DEFAULT_QUALITY if options.quality is None else options.quality,
        bit_rate=options.bitrate,
        thread_count=options.threads,
    )


@interrupt_on_termination()
def execute_command(options: argparse.Namespace) -> None:
    from edge_derain.runtime.inference.bundle import VIDEO
    from edge_derain.runtime.pipeline.job_runner import JobRunner
    from edge_derain.runtime.pipeline.options import VideoOptions
    from edge_derain.runtime.pipeline.output_options import OutputOptions
    from edge_derain.runtime.pipeline.planner import RunPlan

    video_options = VideoOptions(
        size=options.size,
        fps=options.fps,
        seconds=options.seconds,
        is_pipe_live=options.live,
        encoding=_build_encoding(options),
        segment_seconds=options.segment,
        metrics_address=options.metrics,
        camera_name=options.name,
        scale=options.scale,
        hardware_device=options.hwaccel,
        connection=build_connection_options(options),
    )
    output_options = OutputOptions(
        options.uncertainty, options.side_by_side, options.strip_metadata, options.always_on
    )
    plan = RunPlan(
        options.inputs,
        options.out,
        options.format and f".{options.format}",
        output_options,
        video_options,
        options.overwrite,
    )
    _reject_unused_options(options, plan.jobs)
    # These fail once, instead of for each video.
    if options.codec:
        from edge_derain.runtime.media.encoder import find_encoder

        find_encoder(video_options.encoding)
    if options.hwaccel:
        from edge_derain.runtime.media.hardware_decoding import create_hardware_decoder

        create_hardware_decoder(options.hwaccel)
    has_still_images = any(job.is_still_image for job in plan.jobs)
    derainer = open_derainer(options, None if has_still_images else VIDEO)
    with closing(JobRunner(plan, derainer).run_jobs()) as futures:
        _report_results(futures, len(plan.jobs))


def _report_results(futures: Iterator[Future[list[Path]]], job_count: int) -> None:
    """Print the files as they are written. A job that fails does not stop the others."""
    from tqdm import tqdm

    from edge_derain.runtime.pipeline.job_runner import JOB_ERRORS, is_disk_full

    if job_count == 1:
        for path in next(futures).result():
            print(path)
        return
    failure_count = 0
    for future in tqdm(futures, total=job_count, unit="file", disable=None):
        try:
            for path in future.result():
                tqdm.write(str(path))
        except JOB_ERRORS as error:
            if is_disk_full(error):
                raise
            failure_count += 1
            with tqdm.external_write_mode():
                log.error("error: %s", describe_error(error))
    if failure_count:
        raise DerainError(f"{failure_count} of {job_count} files failed. The others are done.")
