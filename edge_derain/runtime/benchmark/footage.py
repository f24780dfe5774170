"""Timing each stage of a camera's pipeline on a video file, dry and in rain.

The stages run in turn in one thread, so that the process's CPU time can be attributed to them.
"""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

import av

from edge_derain.runtime import system_info
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import FRAME
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import FunctionModel, LoadedModel
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.runtime.inference.tiling import Tensors
from edge_derain.runtime.media.encoder import VideoEncoder
from edge_derain.runtime.media.video_reader import read_video
from edge_derain.runtime.pipeline.frame_operations import apply_result, push_frame, scale_frame
from edge_derain.runtime.pipeline.options import VideoOptions
from edge_derain.runtime.pipeline.video_pipeline import get_decoding, limit_opencv_threads

STAGES = DECODE, STREAM, NETWORK, ENCODE = "decode", "stream", "network", "encode"
WARM_UP_FRAME_COUNT = 3  # they compile the network and open the encoder
MIN_VIDEO_SECONDS = 1.0  # covers two rain detections, if the file is that long


@dataclass(frozen=True)
class PipelineTiming:
    """The cost of one camera in one kind of weather."""

    frames: int
    network_runs: int
    cpu_ms: dict[str, float]
    """CPU time per frame of each of STAGES. `stream` is everything around the network: rain
    detection, colour conversion and alignment. `decode` includes scaling."""
    network_ms: float
    """The network's elapsed time per frame, which limits an accelerator."""
    output_kbit_per_second: int
    cameras: float
    """How many such cameras this machine can carry at their full frame rate."""


@dataclass(frozen=True)
class FootageReport:
    """The output of `bench --footage --json`."""

    model: str
    width: int
    height: int
    frames_per_second: float
    threads: int
    machine: system_info.SystemInfo
    dry: PipelineTiming
    rain: PipelineTiming
    peak_memory_mb: int | None


class _StageClock:
    """Accumulates CPU time by stage. A nested stage's time is excluded from the enclosing one."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        start = time.process_time() - sum(self.seconds.values())
        yield
        self.seconds.update({stage: time.process_time() - sum(self.seconds.values()) - start})


def time_footage(
    model: LoadedModel, path: Path, options: VideoOptions, seconds: float
) -> FootageReport:
    """Time the pipeline on `path` for about `seconds` dry, and as long in rain."""
    with read_video(path, decoding=get_decoding(options)) as video:
        width, height = options.scale or next(video.iter_frames()).size
    with limit_opencv_threads(options.encoding.thread_count):
        dry, rain = (_time_pipeline(model, path, options, seconds, rain) for rain in (False, True))
    peak_bytes = system_info.read_peak_memory()
    return FootageReport(
        model.describe(),
        width,
        height,
        round(video.fps, 3),
        model.backend.threads,
        system_info.SystemInfo.detect(),
        dry,
        rain,
        peak_bytes and round(peak_bytes / 1e6),
    )


def format_footage_report(report: FootageReport) -> str:
    """Return the report as a table with a column for each kind of weather."""

    def format_column(timing: PipelineTiming) -> dict[str, str]:
        return {
            **{f"{stage}, CPU ms a frame": f"{ms:.1f}" for stage, ms in timing.cpu_ms.items()},
            "total, CPU ms a frame": f"{sum(timing.cpu_ms.values()):.1f}",
            "network, elapsed ms a frame": f"{timing.network_ms:.1f}",
            "frames timed": str(timing.frames),
            "network runs": str(timing.network_runs),
            "output, kbit/s": str(timing.output_kbit_per_second),
        }

    dry, rain = format_column(report.dry), format_column(report.rain)
    memory = f" Each takes about {report.peak_memory_mb} MB." if report.peak_memory_mb else ""
    return "\n".join(
        [
            f"{report.width}x{report.height} at {report.frames_per_second:g} frames a second, "
            f"with --threads {report.threads}, on {report.machine}",
            "",
            f"{'':<28}{'dry':>10}{'in rain':>10}",
            *(f"{label:<28}{dry[label]:>10}{rain[label]:>10}" for label in dry),
            "",
            f"This machine can carry {report.dry.cameras:g} such cameras while it is dry, and "
            f"{report.rain.cameras:g} in rain.{memory}",
        ]
    )


def count_cameras(
    cpu_seconds: float, accelerator_seconds: float, frame_rate: float, core_count: int
) -> float:
    """Return how many cameras fit, from a frame's time on the CPU and on an accelerator."""
    frame_seconds = max(cpu_seconds / core_count, accelerator_seconds)
    return math.floor(10 / (frame_seconds * frame_rate)) / 10


def _time_pipeline(
    model: LoadedModel, path: Path, options: VideoOptions, seconds: float, is_raining: bool
) -> PipelineTiming:
    """In rain the network runs on every frame. Otherwise its residual is discarded."""
    clock, backend = _StageClock(), model.backend

    def run_network(inputs: Tensors) -> Derained:
        with clock.measure_stage(NETWORK):
            result = model.run(inputs)
        return result if is_raining else Derained(inputs[FRAME], result.codes, result.tables)

    stream = Stream(FunctionModel(run_network, model.kind), always_on=is_raining)
    encoder = None
    frame_count, byte_count, deadline = -WARM_UP_FRAME_COUNT, 0, math.inf
    with read_video(path, decoding=get_decoding(options)) as video, av.open(
        os.devnull, "w", "matroska"
    ) as container:
        frames = video.iter_frames()
        while frame_count < MIN_VIDEO_SECONDS * video.fps or time.perf_counter() < deadline:
            if frame_count == 0:
                clock.seconds.clear()
                byte_count, deadline = 0, time.perf_counter() + seconds
                warm_up_runs, warm_up_seconds = stream.network_runs, backend.busy_seconds
            with clock.measure_stage(DECODE):
                frame = next(frames, None)
                frame = frame and scale_frame(frame, options.scale)
            if frame is None:
                break
            with clock.measure_stage(STREAM):
                results = push_frame(stream, frame)
            with clock.measure_stage(ENCODE):
                for result in results:
                    output = apply_result(result.payload, result)
                    encoder = encoder or VideoEncoder(container, output, options.encoding, True)
                    packets = encoder.encode(output, output.timestamp, 1 / video.fps)
                    byte_count += sum(packet.size for packet in packets)
            frame_count += 1
    if frame_count <= 0:
        raise DerainError(f"{path} is too short to time. Use a clip of several seconds.")
    network_seconds = (backend.busy_seconds - warm_up_seconds) / frame_count
    cameras = count_cameras(
        sum(clock.seconds.values()) / frame_count,
        network_seconds if backend.uses_accelerator else 0,
        video.fps,
        system_info.count_usable_cores(),
    )
    return PipelineTiming(
        frame_count,
        stream.network_runs - warm_up_runs,
        {stage: round(1000 * clock.seconds[stage] / frame_count, 2) for stage in STAGES},
        round(1000 * network_seconds, 2),
        round(8 * byte_count / frame_count * video.fps / 1000),
        cameras,
    )
