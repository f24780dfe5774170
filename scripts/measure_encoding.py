"""Compare the cost of `run` from H.264 to H.264 at 720p with ffmpeg's, and update the docs.

python scripts/measure_encoding.py DRY_VIDEO RAINY_VIDEO [--frames N] [--no-docs]

Both videos are scaled and repeated as needed. Each time includes its process's start-up. It also
compares the dry result's quality and size with those of ffmpeg's `-preset veryfast -crf 18`. It
needs ffmpeg on the PATH and an idle machine. The exit status is 1 if a measurement misses its goal.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from lib.bundles import write_benchmark_bundle
from lib.doc_tables import format_markdown_table, replace_table
from lib.processes import parse_number, run_program

from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.runtime.inference.bundle import RUNNER, Bundle
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.media.containers import DEFAULT_QUALITY

WIDTH, HEIGHT = 1280, 720
CAMERA_ENCODING = "-c:v libx264 -preset veryfast -crf 23 -bf 0 -pix_fmt yuv420p"
# The settings of `VideoEncoder` for a file.
RUN_ENCODING = (
    f"-c:v libx264 -preset superfast -crf {DEFAULT_QUALITY} -bf 0 -mbtree 1 -rc-lookahead 4 "
    "-thread_type slice"
)
REFERENCE_ENCODING = "-c:v libx264 -preset veryfast -crf 18"
MAX_DRY_RATIO, MAX_RAIN_RATIO = 1.2, 1.07


class Cost(NamedTuple):
    """Per frame."""

    cpu_seconds: float
    elapsed_seconds: float


def run_ffmpeg(source: Path, options: str, output: object, input_options: str = "") -> str:
    command = ["ffmpeg", "-nostdin", "-y", *input_options.split(), "-i", source, *options.split()]
    return subprocess.run(
        [*map(str, (*command, output))], check=True, capture_output=True, text=True
    ).stderr


def write_camera_clip(source: Path, frame_count: int, path: Path) -> Path:
    """Write `frame_count` frames of `source` at 720p."""
    options = f"-frames:v {frame_count} -an -vf scale={WIDTH}:{HEIGHT} {CAMERA_ENCODING}"
    run_ffmpeg(source, options, path, "-stream_loop -1")
    return path


def measure_ffmpeg(clip: Path, frame_count: int, filters: str = "null") -> Cost:
    start = os.times()
    run_ffmpeg(clip, f"-vf {filters} {RUN_ENCODING}", clip.with_stem("ffmpeg"))
    _, _, user_seconds, system_seconds, seconds = np.subtract(os.times(), start) / frame_count
    return Cost(user_seconds + system_seconds, seconds)


def measure_run(bundle: Bundle, clip: Path, frame_count: int, *options: str) -> tuple[Cost, int]:
    """Return the cost of `run`, and the number of network runs."""
    output = clip.with_stem(f"{clip.stem}-result")
    result = run_program(bundle.directory / RUNNER, "run", clip, "--out", output, *options)
    cost = Cost(result.cpu_seconds / frame_count, result.seconds / frame_count)
    return cost, int(parse_number(" times", result.stderr, "The network ran"))


def measure_network(bundle: Bundle, run_count: int) -> Cost:
    """Time the runtime's own call, with the threads that `run` uses."""
    with Derainer(bundle) as derain:
        backend, rng = derain.backend, np.random.default_rng(0)
        inputs = {
            name: rng.integers(256, size=(HEIGHT, WIDTH, channel_count), dtype=np.uint8)
            for name, channel_count in backend.model.inputs.items()
        }
        backend.run(inputs)
        start = np.array([time.process_time(), time.perf_counter()])
        for _ in range(run_count):
            backend.run(inputs)
        return Cost(*([time.process_time(), time.perf_counter()] - start) / run_count)


def compare_quality(bundle: Bundle, clip: Path) -> bool:
    """Print and check that `run` is within 1 dB and twice the size of REFERENCE_ENCODING."""
    result, reference = clip.with_stem("result"), clip.with_stem("reference")
    run_program(bundle.directory / RUNNER, "run", clip, "--out", result)
    run_ffmpeg(clip, REFERENCE_ENCODING, reference)
    result_psnr, reference_psnr = (
        parse_number(" min", run_ffmpeg(path, f"-i {clip} -lavfi psnr -f null", "-"), "average:")
        for path in (result, reference)
    )
    size_ratio = result.stat().st_size / reference.stat().st_size
    print(f"{result_psnr:.2f} dB against {reference_psnr:.2f}, at {size_ratio:.2f} times the size")
    return result_psnr >= reference_psnr - 1 and size_ratio <= 2


def format_row(job: str, cost: Cost, ratio: str = "") -> list[str]:
    return [job, f"{1000 * cost.cpu_seconds:.1f}", f"{1 / cost.elapsed_seconds:.0f}", ratio]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dry", type=Path, help="without rain")
    parser.add_argument("rainy", type=Path, help="in rain throughout")
    parser.add_argument("--model", default="video", help="a shipped name or a checkpoint")
    parser.add_argument(
        "--frames",
        type=int,
        default=300,
        help="of the rainy clip; the dry one has four times as many (default: %(default)s)",
    )
    parser.add_argument("--rounds", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--no-docs", action="store_true", help="only print the table")
    options = parser.parse_args()
    dry_count, rain_count = 4 * options.frames, options.frames
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        bundle = write_benchmark_bundle(load_model(options.model), "model", directory / "bundle")
        short_clip = write_camera_clip(options.dry, rain_count // 4, directory / "short.mp4")
        is_quality_met = compare_quality(bundle, short_clip)  # also compiles the network
        dry_clip = write_camera_clip(options.dry, dry_count, directory / "dry.mp4")
        rain_clip = write_camera_clip(options.rainy, rain_count, directory / "rain.mp4")
        rounds = []
        for _ in range(options.rounds):
            dry, dry_runs = measure_run(bundle, dry_clip, dry_count)
            rounds.append(
                [
                    dry,
                    measure_ffmpeg(dry_clip, dry_count),
                    measure_ffmpeg(rain_clip, rain_count),
                    measure_run(bundle, rain_clip, rain_count, "--always-on")[0],
                    measure_network(bundle, rain_count // 4),
                ]
            )
        # Interference only adds time, so the minimum is the most repeatable statistic.
        dry, dry_transcode, rain_transcode, rain, network = map(min, zip(*rounds, strict=True))
        median = measure_ffmpeg(rain_clip, rain_count, "tmedian=radius=2")
    dry_ratio = dry.cpu_seconds / dry_transcode.cpu_seconds
    rain_ratio = rain.cpu_seconds / (rain_transcode.cpu_seconds + network.cpu_seconds)
    table = format_markdown_table(
        ["720p, H.264 to H.264", "CPU ms a frame", "Frames a second", "CPU time ratio"],
        [
            format_row("Dry: ffmpeg's transcode", dry_transcode),
            format_row(
                f"Dry: `run`, with the network on {dry_runs} of {dry_count} frames",
                dry,
                f"**{dry_ratio:.2f}** to the transcode",
            ),
            format_row("Rain: ffmpeg's transcode", rain_transcode),
            format_row("Rain: the network alone", network),
            format_row(
                "Rain: `run --always-on`",
                rain,
                f"**{rain_ratio:.2f}** to those two together",
            ),
            format_row(
                "Rain: ffmpeg's `tmedian`, 5 frames",
                median,
                f"{median.cpu_seconds / rain.cpu_seconds:.2f} to `run`",
            ),
        ],
    )
    print(table)
    if not options.no_docs:
        replace_table("pipeline", table)
    return int(not is_quality_met or dry_ratio > MAX_DRY_RATIO or rain_ratio > MAX_RAIN_RATIO)


if __name__ == "__main__":
    sys.exit(main())
