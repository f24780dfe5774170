"""`bench`: time a bundle on this machine."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from edge_derain.runtime.commands.backend_options import (
    add_backend_options,
    find_bundle,
    get_model_name,
    open_derainer,
)
from edge_derain.runtime.commands.cost_options import COST_OPTION_NAMES, add_cost_options
from edge_derain.runtime.commands.program import Commands, make_positive_parser, parse_frame_size
from edge_derain.runtime.errors import CheckFailedError, DerainError
from edge_derain.runtime.media.containers import DEFAULT_CODEC, Encoding

if TYPE_CHECKING:
    from edge_derain.runtime.benchmark.latency import BenchReport, Timing

DEFAULT_SIZE = 1280, 720


def register(commands: Commands) -> None:
    parser = commands.add(
        "bench", execute, "measure latency and memory", "--size 1920x1080 --budget-ms 33"
    )
    parser.add_argument(
        "--size",
        type=parse_frame_size,
        metavar="WxH",
        help="default: {}x{}".format(*DEFAULT_SIZE),
    )
    parser.add_argument(
        "--seconds",
        type=make_positive_parser(float),
        default=5,
        metavar="N",
        help="how long to time each column; minutes show throttling (default: %(default)s)",
    )
    parser.add_argument(
        "--budget-ms",
        type=make_positive_parser(float),
        metavar="N",
        help="fail if the p95 latency is above it",
    )
    parser.add_argument(
        "--compare", action="store_true", help="time each of the bundle's backends and precisions"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    add_backend_options(commands, parser, calibration=False)
    footage_group = parser.add_argument_group("a camera's whole pipeline")
    footage_group.add_argument(
        "--footage",
        type=Path,
        metavar="VIDEO",
        help="time each stage on this clip, with one thread unless --threads is given, and say "
        "how many such cameras this machine can carry",
    )
    footage_group.add_argument("--codec", help="the encoder, as for `run`")
    add_cost_options(footage_group)


def execute(options: argparse.Namespace) -> None:
    conflicting = (
        ("size", "compare", "budget_ms") if options.footage else ("codec", *COST_OPTION_NAMES)
    )
    if name := next((name for name in conflicting if getattr(options, name)), None):
        relation = "conflicts with" if options.footage else "needs"
        raise DerainError(f"--{name.replace('_', '-')} {relation} --footage.")
    (_bench_footage if options.footage else _bench_models)(options)


def _bench_footage(options: argparse.Namespace) -> None:
    from edge_derain.runtime.benchmark.footage import format_footage_report, time_footage
    from edge_derain.runtime.inference.bundle import VIDEO
    from edge_derain.runtime.pipeline.options import VideoOptions

    if not options.footage.exists():
        raise DerainError(
            f"{options.footage} does not exist. --footage takes a file; record a camera first."
        )
    options.threads = options.threads or 1  # as for each of several cameras
    encoding = Encoding(
        options.codec or DEFAULT_CODEC, bit_rate=options.bitrate, thread_count=options.threads
    )
    video_options = VideoOptions(
        encoding=encoding, scale=options.scale, hardware_device=options.hwaccel
    )
    with open_derainer(options, VIDEO) as derain:
        report = time_footage(derain.video_model, options.footage, video_options, options.seconds)
    print(json.dumps(asdict(report), indent=2) if options.json else format_footage_report(report))


def _bench_models(options: argparse.Namespace) -> None:
    from edge_derain.runtime.benchmark.latency import Workload, run_benchmark
    from edge_derain.runtime.inference.bundle import Bundle

    width, height = options.size or DEFAULT_SIZE
    bundle = Bundle.open(find_bundle(options))
    report = run_benchmark(
        bundle,
        bundle.find_models(get_model_name(options)),
        Workload(
            width,
            height,
            options.seconds,
            options.backend,
            options.precision,
            options.threads,
            options.device,
        ),
        compare=options.compare,
        budget_ms=options.budget_ms,
    )
    print(json.dumps(asdict(report), indent=2) if options.json else _format_report(report))
    if not report.passed:
        slowest = max(report.results, key=lambda result: result.end_to_end.p95_ms)
        raise CheckFailedError(
            f"The p95 latency of {slowest.model} is {slowest.end_to_end.p95_ms:.1f} ms, over the "
            f"budget of {report.budget_ms:g} ms. Try a smaller frame or a faster model. "
            "`--model video` times only the model that derains video."
        )


def _format_report(report: BenchReport) -> str:
    lines = []
    for model in dict.fromkeys(result.model for result in report.results):
        lines += [f"{model} at {report.width}x{report.height} on {report.machine}", ""]
        lines += _format_table([result for result in report.results if result.model == model])
        lines.append("")
    lines += [f"{name} was skipped: {reason}" for name, reason in report.skipped.items()]
    if report.budget_ms and report.passed:
        lines.append(f"Within the budget of {report.budget_ms:g} ms.")
    return "\n".join(lines).rstrip()


def _format_table(results: list[Timing]) -> list[str]:
    columns, lines = [*map(_format_column, results)], []
    for label in columns[0]:
        cells = [column[label] for column in columns]
        if any(cells):
            lines.append(f"{label:<28}" + "".join(f"{cell:>28}" for cell in cells))
    return [*lines, "", *dict.fromkeys(map(_describe_kernels, results))]


def _format_column(result: Timing) -> dict[str, str]:
    latencies = {
        f"{name} p50/p95/p99, ms": f"{time.p50_ms:.1f} / {time.p95_ms:.1f} / {time.p99_ms:.1f}"
        for name, time in {**result.stages, "end to end": result.end_to_end}.items()
    }
    temperatures = [f"{t:.0f}" for t in (result.start_celsius, result.end_celsius) if t is not None]
    return {
        "": _format_title(result),
        "camera": result.camera or "",
        "threads": str(result.threads),
        "load, ms": f"{result.load_ms:.0f}",
        "first frame, ms": f"{result.first_frame_ms:.0f}",
        **latencies,
        "frames a second": f"{result.end_to_end.frames_per_second:.1f}",
        "frames timed": str(result.frames),
        "peak memory, MB": str(result.peak_memory_mb or ""),
        "temperature, C": " to ".join(temperatures),
    }


def _describe_kernels(result: Timing) -> str:
    counts = ", ".join(f"{count} in {name.upper()}" for name, count in result.convolutions.items())
    attributes = [result.runtime, counts and f"convolutions: {counts}", result.kernel_note]
    if result.reformats is not None:
        attributes.append(f"reformats: {result.reformats}")
    if result.float_layers is not None:
        attributes.append(f"other layers in float: {len(result.float_layers)}")
    return f"{_format_title(result)}: {'; '.join(filter(None, attributes))}"


def _format_title(result: Timing) -> str:
    return f"{result.backend} {result.precision.upper()}"
