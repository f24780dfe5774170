"""Deraining a video, camera, stream or pipe, with a thread each to decode, infer and encode."""

from __future__ import annotations

import math
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple, Union

import cv2
import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.runtime.media.camera import Camera
from edge_derain.runtime.media.decoder import Decoding
from edge_derain.runtime.media.encoder import find_encoder
from edge_derain.runtime.media.live import LiveSource
from edge_derain.runtime.media.prefetch import INFERENCE_THREAD_NAME, PrefetchQueue
from edge_derain.runtime.media.publisher import Publisher
from edge_derain.runtime.media.raw import PIPE, LiveRawSource, RawSource, RawWriter
from edge_derain.runtime.media.recorder import Recorder
from edge_derain.runtime.media.source import AuxiliaryStreams, Frame, Source, VideoFormat
from edge_derain.runtime.media.urls import is_camera
from edge_derain.runtime.media.video_reader import read_video
from edge_derain.runtime.pipeline.frame_operations import apply_result, push_frame, scale_frame
from edge_derain.runtime.pipeline.no_signal import NoSignalFrame, iter_frames_with_placeholders
from edge_derain.runtime.pipeline.options import VideoOptions
from edge_derain.runtime.pipeline.output_options import (
    OutputOptions,
    list_video_output_paths,
    render_heat_map,
    render_side_by_side,
)
from edge_derain.runtime.pipeline.status import RunStatus

Writer = Union[Recorder, Publisher, RawWriter]
_POLL_SECONDS = 1.0
_READER_JOIN_TIMEOUT_SECONDS = 0.2


class VideoOutput(NamedTuple):
    paths: list[Path]
    corruption: str
    """A description of the corrupt parts of the input, or "" if there are none."""


class _FrameResult(NamedTuple):
    frame: Frame
    derained: Derained | None
    """None for a placeholder frame."""


def derain_video(
    derainer: Derainer,
    name: str,
    destination: Path | str,
    output_options: OutputOptions,
    options: VideoOptions,
) -> VideoOutput:
    """Derain the source `name` into a file or, if `destination` is a string, a pipe or URL."""
    find_encoder(options.encoding)  # validates the codec early
    with limit_opencv_threads(options.encoding.thread_count), ExitStack() as stack:
        source = _open_source(name, destination, options, stack)
        writers = _open_writers(source, destination, output_options, options)
        for writer in writers:
            stack.callback(writer.close)
        stream = derainer.open_stream(output_options.always_on)
        publisher = writers[0] if isinstance(writers[0], Publisher) else None
        status = stack.enter_context(closing(RunStatus(source, stream, publisher)))
        if options.metrics_address and isinstance(source, LiveSource):
            from edge_derain.runtime.pipeline.prometheus import serve_metrics

            address, loaded = options.metrics_address, derainer.video_model
            stack.enter_context(serve_metrics(address, status, source, loaded))

        if isinstance(source, LiveSource):
            frames = _iter_live_frames(source, stream, options.scale, isinstance(destination, Path))
            results = PrefetchQueue(_derain_frames(frames, stream), name=INFERENCE_THREAD_NAME)
        else:
            decoded = PrefetchQueue(_iter_file_frames(source, options))
            stack.callback(decoded.close, _READER_JOIN_TIMEOUT_SECONDS)
            results = PrefetchQueue(_derain_frames(decoded, stream), name=INFERENCE_THREAD_NAME)
        stack.callback(results.close)
        end_timestamp = _write_results(
            results, writers, output_options, status, options.seconds or math.inf
        )
        for writer in writers:
            writer.finish(end_timestamp or (0 if options.fps else source.end_timestamp))
        source.close()
        results.close(math.inf)  # exiting during inference can crash the process
    paths = [path for writer in writers if isinstance(writer, Recorder) for path in writer.paths]
    return VideoOutput(paths, source.describe_corruption())


@contextmanager
def limit_opencv_threads(thread_count: int | None) -> Iterator[None]:
    """Limit OpenCV's threads, and raise its allocation failures as `MemoryError`."""
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(thread_count or previous_count)
    try:
        yield
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError from error
        raise
    finally:
        cv2.setNumThreads(previous_count)


def get_decoding(options: VideoOptions) -> Decoding:
    """Return the decoder's settings. It has the encoder's thread limit."""
    return Decoding(options.encoding.thread_count, options.hardware_device)


def _open_source(
    name: str, destination: Path | str, options: VideoOptions, stack: ExitStack
) -> Source:
    read_auxiliary_streams = destination != PIPE
    source: Source
    if name == PIPE and options.size and options.is_pipe_live:
        source = LiveRawSource(options.size, options.fps, options.camera_name)
    elif name == PIPE and options.size:
        source = RawSource(options.size, options.fps)
    elif is_camera(name):
        source = Camera(
            name,
            options.size,
            options.fps,
            name=options.camera_name,
            retry_first_connection=isinstance(destination, str) and destination != PIPE,
            read_auxiliary_streams=read_auxiliary_streams,
            connection=options.connection,
            decoding=get_decoding(options),
        )
    else:
        source = stack.enter_context(
            read_video(Path(name), read_auxiliary_streams, get_decoding(options))
        )
        if options.fps and source.auxiliary_streams.tracks:
            raise DerainError(f"--fps would desynchronize the audio of {name}. Remove it.")
    return stack.enter_context(closing(source))


def _open_writers(
    source: Source, destination: Path | str, output_options: OutputOptions, options: VideoOptions
) -> list[Writer]:
    is_live = isinstance(source, LiveSource)
    encoding = replace(options.encoding, strip_metadata=output_options.strip_metadata)
    if destination == PIPE:
        return [RawWriter(constant_rate=is_live, fps=options.fps)]
    if isinstance(destination, str):
        return [
            Publisher(
                destination,
                source.auxiliary_streams,
                encoding,
                is_paced=not is_live,
                connection=options.connection,
            )
        ]
    return [
        Recorder(path, auxiliary_streams, encoding, is_live, options.segment_seconds)
        for path, auxiliary_streams in zip(
            list_video_output_paths(destination, output_options),
            (source.auxiliary_streams, AuxiliaryStreams()),
        )
    ]


def _iter_file_frames(source: Source, options: VideoOptions) -> Iterator[Frame]:
    for frame_index, frame in enumerate(source.iter_frames()):
        if fps := options.fps:
            video_format = replace(frame.format, fps=fps, time_base=1 / fps)
            frame = replace(frame, timestamp=float(frame_index / fps), format=video_format)
        yield scale_frame(frame, options.scale)


def _iter_live_frames(
    source: LiveSource, stream: Stream, size: tuple[int, int] | None, is_recording: bool
) -> Iterator[Frame]:
    if first := source.peek_first_frame():
        # Compiling the network may take minutes, and the output should start after it.
        push_frame(stream, scale_frame(first, size))
        stream.flush()
        for frame in iter_frames_with_placeholders(source, first, waits_for_backlog=is_recording):
            yield scale_frame(frame, size)


def _derain_frames(frames: Iterable[Frame], stream: Stream) -> Iterator[_FrameResult]:
    remaining = iter(frames)
    while True:
        try:
            frame = next(remaining, None)
        except DerainError:  # still write the frames before the error
            yield from _to_frame_results(stream.flush())
            raise
        if frame is None or isinstance(frame, NoSignalFrame):
            yield from _to_frame_results(stream.flush())
            if frame is None:
                return
            yield _FrameResult(frame, None)
        else:
            yield from _to_frame_results(push_frame(stream, frame))


def _to_frame_results(results: list[Derained]) -> list[_FrameResult]:
    return [_FrameResult(result.payload, result) for result in results]


def _write_results(
    results: PrefetchQueue[_FrameResult],
    writers: list[Writer],
    output_options: OutputOptions,
    status: RunStatus,
    duration: float,
) -> float | None:
    """Write results until they end. If `duration` elapses first, return the end timestamp."""
    end = None
    try:
        while (result := results.pop(_POLL_SECONDS)) or not results.is_exhausted:
            if result:
                end = result.frame.timestamp + duration if end is None else end
                if result.frame.timestamp >= end:
                    return end
                for writer, frame in zip(writers, _render_output_frames(result, output_options)):
                    writer.write(frame)
                status.record_frame(*result)
            status.log_if_due()
    except KeyboardInterrupt:
        # Ctrl-C is the normal way to end a live run.
        if not (isinstance(status.source, LiveSource) and status.frame_count):
            raise
    if not status.frame_count:
        raise DerainError("The input has no frames. Check that it plays in another program.")
    return None


def _render_output_frames(result: _FrameResult, output_options: OutputOptions) -> list[Frame]:
    """Return the output frame, followed by its heat map if that is a separate video."""
    frame, derained = result
    if derained is None:
        panel_count = 2 + output_options.uncertainty if output_options.side_by_side else 1
        return [replace(frame, pixels=np.tile(frame.to_rgb(), (1, panel_count, 1)))] * 2
    if output_options.side_by_side:
        return [
            replace(frame, pixels=render_side_by_side(frame.to_rgb(), derained, output_options))
        ]
    output_frames = [apply_result(frame, derained)]
    if output_options.uncertainty:
        input_format = frame.format
        heat_map_format = VideoFormat(
            input_format.fps,
            pixel_aspect=input_format.pixel_aspect,
            time_base=input_format.time_base,
        )
        output_frames.append(
            Frame(render_heat_map(derained.sigma), frame.timestamp, heat_map_format)
        )
    return output_frames
