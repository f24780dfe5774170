"""Measure `run.pyz`: start-up, memory, large frames and long streams. Linux only.

python scripts/measure_runner.py [--parts PART ...]

It rewrites each table in docs/benchmarks.md whose parts all ran. Only `start` and `scaling` need an
idle machine. The exit status is 1 if a measurement misses its goal.
"""

import argparse
import functools
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import skimage.data
from lib.bundles import RUNTIMES, write_benchmark_bundle
from lib.doc_tables import format_markdown_table, replace_table
from lib.processes import WORKSTATION_MAIN, ProcessResult, run_program
from lib.video_files import write_video
from speed.timing import (
    FRAMES_PER_CALL,
    make_stream_job,
    run_end_to_end,
    tile_to_size,
    time_interleaved,
)

from edge_derain import Derainer
from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.data.synthetic.rain import synthesize_pair
from edge_derain.runtime.benchmark.frames import PERIOD, iter_rainy_frames, render_textured_scene
from edge_derain.runtime.checks.image_metrics import compute_psnr_y, compute_studio_luma
from edge_derain.runtime.inference.bundle import RUNNER, Bundle
from edge_derain.runtime.inference.tiling import MIN_TILE_PIXELS

IMAGE_MODEL, VIDEO_MODEL = "umffnet-t", "video"
MAX_MEMORY_GROWTH = 1.1
MAX_VIDEO_MEMORY_MB = 400


class Measurement(NamedTuple):
    job: str
    result: str
    goal: str = ""
    is_met: bool = True


class BenchmarkContext:
    """A temporary directory, with one bundle per model that is written on first use."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.output_path = directory, directory / "out"
        self.get_bundle = functools.cache(self._write_bundle)

    def run_command(self, model: str, command: str, *arguments: object) -> ProcessResult:
        return run_program(self.get_bundle(model).directory / RUNNER, command, *arguments)

    def run_bench(self, model: str, *options: object) -> list[dict[str, Any]]:
        return json.loads(self.run_command(model, "bench", "--json", *options).stdout)["results"]

    def measure_bench_memory(
        self, model: str, backend: str, size: str, seconds: float = 0.5
    ) -> int:
        results = self.run_bench(model, "--backend", backend, "--size", size, "--seconds", seconds)
        return max(result["peak_memory_mb"] for result in results)

    def run_video(self, width: int, height: int, frame_count: int) -> ProcessResult:
        """Derain an H.264 file of a fixed camera in rain."""
        path = self.directory / f"{height}-{frame_count}.mp4"
        clip = itertools.islice(
            iter_rainy_frames(render_textured_scene(width, height), False), PERIOD
        )
        write_video(
            path, itertools.islice(itertools.cycle(clip), frame_count), fps=25, encoder="libx264"
        )
        return self.run_command(VIDEO_MODEL, "run", path, "--out", self.output_path, "--always-on")

    def _write_bundle(self, model: str) -> Bundle:
        return write_benchmark_bundle(load_model(model), model, self.directory / model)


def render_sky_and_ground(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a rainy and a clean image whose tiles' statistics differ from the whole image's."""
    ground = cv2.resize(skimage.data.coffee(), (width, height)) * 0.25
    clouds = np.random.default_rng(0).uniform(185, 225, (6, 8, 1)) + np.array([-8, 0, 12])
    sky = cv2.resize(clouds, (width, height), interpolation=cv2.INTER_CUBIC)
    horizon = round(0.4 * height)
    scene = np.vstack([sky[:horizon], ground[horizon:]]).astype(np.uint8)
    rng = np.random.default_rng(0)
    while True:  # resample until the rain is visible and the scene is not darkened
        rainy, clean = synthesize_pair(scene, rng)
        if compute_psnr_y(rainy, clean) < 34 and cv2.PSNR(clean, scene) > 25:
            return rainy, clean


def measure_startup(context: BenchmarkContext) -> Iterator[Measurement]:
    source = context.directory / "720p.png"
    cv2.imwrite(str(source), render_sky_and_ground(720, 1280)[0][..., ::-1])
    options = "--out", context.output_path, "--overwrite"
    _, *runs = (
        context.run_command("realtime", "run", source, "--always-on", *options) for _ in range(6)
    )
    seconds, peak = np.median([run.seconds for run in runs]), max(run.peak_mb for run in runs)
    job = "`realtime` with a warm cache, from start to a saved 720p PNG"
    yield Measurement(
        job, f"{seconds:.2f} s, {peak:.0f} MB", "1 s, 250 MB", seconds < 1 and peak < 250
    )
    seconds = np.median([run_program(WORKSTATION_MAIN, "--help").seconds for _ in range(5)])
    yield Measurement("`edge-derain --help`", f"{seconds:.2f} s", "0.3 s", seconds < 0.3)


def measure_peak_memory(context: BenchmarkContext) -> Iterator[Measurement]:
    for model in IMAGE_MODEL, VIDEO_MODEL:
        peaks = {
            n: context.measure_bench_memory(model, b, "1920x1080") for n, (b, _) in RUNTIMES.items()
        }
        measurement = Measurement(
            f"Memory of `{model}` at 1080p, by `bench`",
            "; ".join(f"{peak} MB with {runtime}" for runtime, peak in peaks.items()),
        )
        yield (
            apply_video_memory_goal(measurement, max(peaks.values()))
            if model == VIDEO_MODEL
            else measurement
        )
    peak = context.run_video(1920, 1080, 60).peak_mb
    job = "Memory of `video` on a 1080p file, with decoding and encoding"
    yield apply_video_memory_goal(Measurement(job, f"{peak:.0f} MB"), peak)


def apply_video_memory_goal(measurement: Measurement, peak: float) -> Measurement:
    return measurement._replace(goal=f"{MAX_VIDEO_MEMORY_MB} MB", is_met=peak < MAX_VIDEO_MEMORY_MB)


def measure_long_runs(context: BenchmarkContext) -> Iterator[Measurement]:
    peaks = [context.run_video(640, 360, frame_count).peak_mb for frame_count in (100, 1000)]
    yield compare_peak_memory(
        "Memory of `video` on files of 100 and 1,000 frames of 640x360", *peaks
    )


def measure_many_sizes(context: BenchmarkContext) -> Iterator[Measurement]:
    rainy, _ = render_sky_and_ground(200, 240)
    peaks = []
    for image_count in (20, 200):
        directory = context.directory / f"sizes-{image_count}"
        directory.mkdir()
        for index in range(image_count):  # steps of 4, so that padding does not make sizes equal
            rows, columns = 200 - 4 * (index // 20), 240 - 4 * (index % 20)
            cv2.imwrite(str(directory / f"{index}.png"), rainy[:rows, :columns])
        peaks.append(
            context.run_command(
                IMAGE_MODEL, "run", directory, "--out", context.output_path / directory.name
            ).peak_mb
        )
    yield compare_peak_memory(
        f"Memory of `{IMAGE_MODEL}` on directories of 20 and 200 image sizes", *peaks
    )


def compare_peak_memory(job: str, small_job_mb: float, large_job_mb: float) -> Measurement:
    goal = f"within {MAX_MEMORY_GROWTH - 1:.0%}"
    return Measurement(
        job,
        f"{small_job_mb:.0f} and {large_job_mb:.0f} MB",
        goal,
        large_job_mb <= MAX_MEMORY_GROWTH * small_job_mb,
    )


def measure_scaling(context: BenchmarkContext) -> Iterator[Measurement]:
    rainy, clean = render_sky_and_ground(500, 750)
    frame_sizes = {f"{rows}p": (rows * 16 // 9, rows) for rows in (720, 1080, 2160)}
    for model in IMAGE_MODEL, "realtime", VIDEO_MODEL:
        jobs, pixels = {}, {}
        for name, (width, height) in frame_sizes.items():
            derain, pixels[name] = Derainer(context.get_bundle(model)), width * height
            if model == VIDEO_MODEL:
                jobs[name] = make_stream_job(
                    derain.open_stream(always_on=True),
                    tile_to_size(clean, width, height),
                    is_moving=False,
                )
                pixels[name] *= FRAMES_PER_CALL
            else:
                jobs[name] = functools.partial(
                    run_end_to_end, derain, tile_to_size(rainy, width, height)
                )
        pixel_times = {
            name: 1e9 * time.seconds / pixels[name]
            for name, time in time_interleaved(jobs, 2).items()
        }
        yield Measurement(
            f"Nanoseconds for each pixel with `{model}`",
            ", ".join(f"{nanoseconds:.1f} at {name}" for name, nanoseconds in pixel_times.items()),
            "within 20%",
            max(pixel_times.values()) <= 1.2 * min(pixel_times.values()),
        )


def measure_large_photo(context: BenchmarkContext) -> Iterator[Measurement]:
    source = context.directory / "photo.jpg"
    cv2.imwrite(str(source), np.tile(render_sky_and_ground(500, 750)[0][..., ::-1], (8, 8, 1)))
    peak = context.run_command(
        IMAGE_MODEL, "run", source, "--out", context.output_path, "--uncertainty", "--always-on"
    ).peak_mb
    job = f"Memory of `{IMAGE_MODEL}` on a 24-megapixel photograph, with `--uncertainty`"
    yield Measurement(job, f"{peak:.0f} MB", "1000 MB", peak <= 1000)


def measure_tiling(context: BenchmarkContext) -> Iterator[Measurement]:
    rainy, clean = render_sky_and_ground(1600, 1400)
    derainer = functools.partial(Derainer, context.get_bundle(IMAGE_MODEL))
    untiled = derainer(max_tile_pixels=rainy.size)(rainy, always_on=True).image
    for description, pixels in (
        ("a photograph's small tiles", MIN_TILE_PIXELS),
        ("two tiles", 1_300_000),
    ):
        tiled = derainer(max_tile_pixels=pixels)(rainy, always_on=True).image
        yield compare_tiled_output(
            f"`{IMAGE_MODEL}` in {description}, sky over dark ground", tiled, untiled, clean
        )

    clean = tile_to_size(skimage.data.coffee(), 3840, 2160)
    frames = [*itertools.islice(iter_rainy_frames(clean, is_moving=False), 5)]
    derainers = (
        Derainer(context.get_bundle(VIDEO_MODEL), max_tile_pixels=n) for n in (10**6, 10**7)
    )
    tiled, untiled = ([*derain.stream(frames, always_on=True)][-2].image for derain in derainers)
    yield compare_tiled_output(
        "`video` on a 4K stream, in tiles of a megapixel", tiled, untiled, clean
    )


def compare_tiled_output(
    job: str, tiled: np.ndarray, untiled: np.ndarray, clean: np.ndarray
) -> Measurement:
    untiled_psnr = compute_psnr_y(untiled, clean)
    change = compute_psnr_y(tiled, clean) - untiled_psnr
    # A seam would show as a jump in the difference, all along 300 pixels of a row or column.
    difference = compute_studio_luma(tiled) - compute_studio_luma(untiled)
    step = max(
        np.abs(cv2.blur(np.diff(lines, axis=0), (300, 1))).max()
        for lines in (difference, difference.T.copy())
    )
    return Measurement(
        job,
        f"{change:+.2f} dB from the whole frame's {untiled_psnr:.1f}; "
        f"seams up to {step:.2f} levels",
        "within 0.05 dB and half a level",
        abs(change) <= 0.05 and step < 0.5,
    )


PARTS: dict[str, Callable[[BenchmarkContext], Iterator[Measurement]]] = {
    "start": measure_startup,
    "scaling": measure_scaling,
    "memory": measure_peak_memory,
    "long": measure_long_runs,
    "sizes": measure_many_sizes,
    "photo": measure_large_photo,
    "tiles": measure_tiling,
}
TABLES = {
    "runner-times": ["start", "scaling"],
    "runner-memory": ["memory", "long", "sizes", "photo", "tiles"],
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().parts
    measurements: dict[str, list[Measurement]] = {part: [] for part in parts}
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = BenchmarkContext(Path(temporary_directory))
        for part in measurements:
            for measurement in PARTS[part](context):
                status = "met" if measurement.is_met else "MISSED"
                suffix = f" (goal: {measurement.goal}, {status})" if measurement.goal else ""
                print(f"{measurement.job}: {measurement.result}{suffix}", flush=True)
                measurements[part].append(measurement)
    for table, table_parts in TABLES.items():
        if set(table_parts) <= set(parts):
            rows = ([row.job, row.result] for part in table_parts for row in measurements[part])
            replace_table(table, format_markdown_table(["Job", "Result"], rows, alignment="---"))
    return int(not all(row.is_met for rows in measurements.values() for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
