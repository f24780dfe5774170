"""`check`: verify a bundle's files, outputs, rain removal and uncertainty on this machine."""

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
)
from edge_derain.runtime.commands.program import (
    Commands,
    interrupt_on_termination,
    make_positive_parser,
    parse_frame_size,
)

if TYPE_CHECKING:
    from edge_derain.runtime.checks.footage_errors import FootageSummary
    from edge_derain.runtime.checks.result import CheckResult
    from edge_derain.runtime.checks.verdicts import Verdict

FOOTAGE_HELP = "a video of rain from a fixed camera, or that camera as `run` names it"


def register(commands: Commands) -> None:
    """Add the command and its options."""
    parser = commands.add(
        "check",
        execute,
        "check a bundle's files, outputs, rain removal, uncertainty and preservation",
        "--footage rain.mp4",
    )
    add = parser.add_argument
    add("--footage", metavar="VIDEO|CAMERA", help=f"evaluate on {FOOTAGE_HELP}")
    add_seconds_option(parser)
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="evaluate on rainy/clean pairs (default: the probe)",
    )
    add(
        "--size",
        type=parse_frame_size,
        action="append",
        metavar="WxH",
        help="also test frames of this size; may be repeated (default on TensorRT: the footage's "
        "size, or else 1280x720 and 1920x1080)",
    )
    add(
        "--strict",
        action="store_true",
        help="also fail if removal, calibration or preservation is not judged",
    )
    add("--json", action="store_true", help="print JSON instead of text")
    add_limit_option(parser)
    add_backend_options(commands, parser)


def add_seconds_option(parser: argparse.ArgumentParser) -> None:
    """Add `--seconds`, for a command that reads footage."""
    parser.add_argument(
        "--seconds",
        type=make_positive_parser(float),
        metavar="N",
        help="how much footage to read (default: all of a file, and 30 seconds of a camera)",
    )


def add_limit_option(parser: argparse.ArgumentParser) -> None:
    """Add `--limit`, which may be repeated."""
    parser.add_argument(
        "--limit",
        action="append",
        default=[],
        metavar="NAME=MIN:MAX",
        help="override a limit, such as coverage_90=0.88:0.92 or ence=:0.2",
    )


@interrupt_on_termination()
def execute(options: argparse.Namespace) -> int:
    """Check the bundle, print the verdicts, and return 1 if it did not pass."""
    from edge_derain.runtime.checks.api import check

    result = check(
        find_bundle(options),
        model=get_model_name(options),
        data=options.data,
        footage=options.footage,
        seconds=options.seconds,
        size=options.size,
        calibration=options.calibration,
        strict=options.strict,
        limit=options.limit,
        backend=options.backend,
        device=options.device,
        precision=options.precision,
        threads=options.threads,
    )
    if options.json:
        print(json.dumps(asdict(result), indent=2))
    else:
        _print_result(result)
    return int(not result.passed)


def format_verdict(verdict: Verdict) -> str:
    """Return a verdict's name, status and reason, in columns."""
    return f"{verdict.name:<12} {verdict.status.upper():<11} {verdict.reason}"


def format_footage_summary(footage: FootageSummary) -> str:
    """Return the frame counts and the fractions of rain and of moving pixels, as one line."""
    line = (
        f"{footage.source}: {footage.judged_frames} of {footage.frames} frames of "
        f"{footage.width}x{footage.height} were used. {footage.rain_share:.1%} of their pixels "
        f"are under streaks, and {footage.moving_share:.1%} are left out because something moves."
    )
    missed_rain = f" The model found no rain in {footage.dry_frames} of those frames."
    return line + missed_rain if footage.dry_frames else line


def _print_result(result: CheckResult) -> None:
    model = None
    for verdict in result.verdicts:
        if verdict.model != model and len(result.models) > 1:
            model = verdict.model
            print(f"\n{model}")
        print(format_verdict(verdict))
        for finding in verdict.findings:
            print("  {:<10} {:<36} {:<24} {}".format(finding.status, *finding.format_columns()))
    print()
    if result.footage and result.footage.judged_frames:
        print(format_footage_summary(result.footage))
    print(result.summary)
