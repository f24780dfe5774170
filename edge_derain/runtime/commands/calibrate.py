"""`calibrate`: refit the uncertainty tables to the rain at this camera."""

from __future__ import annotations

import argparse
import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from edge_derain.runtime.commands.backend_options import (
    add_backend_options,
    open_derainer,
)
from edge_derain.runtime.commands.check import (
    FOOTAGE_HELP,
    add_seconds_option,
    format_footage_summary,
)
from edge_derain.runtime.commands.program import Commands, interrupt_on_termination
from edge_derain.runtime.inference.bundle import VIDEO

if TYPE_CHECKING:
    from edge_derain.runtime.checks.calibrate import CalibrationResult


def register(commands: Commands) -> None:
    """Add the command and its options."""
    parser = commands.add(
        "calibrate",
        execute,
        "refit the uncertainty to your own rain",
        "--footage rain.mp4 --out site.npz",
    )
    add = parser.add_argument
    add("--footage", required=True, metavar="VIDEO|CAMERA", help=FOOTAGE_HELP)
    add("--out", required=True, type=Path, metavar="FILE", help="for `run --calibration`")
    add_seconds_option(parser)
    add("--json", action="store_true", help="print JSON instead of text")
    add_backend_options(commands, parser, calibration=False)


@interrupt_on_termination()
def execute(options: argparse.Namespace) -> int:
    """Calibrate the model that derains video, and return 1 if the tables did not improve."""
    from edge_derain.runtime.checks.calibrate import calibrate_on_footage

    with open_derainer(options, VIDEO) as derain:
        result = calibrate_on_footage(derain, options.footage, options.out, options.seconds)
    if options.json:
        print(json.dumps(asdict(result), indent=2))
    else:
        _print_result(result)
    return int(result.file is None)


def _print_result(result: CalibrationResult) -> None:
    from edge_derain.runtime.checks.verdicts import METRIC_FORMATS

    print(format_footage_summary(result.footage))
    print(f"Fitted on the first {result.fitted_frames}. On the later {result.later_frames}:")
    print(f"  {'':<30}{'before':>8}{'after':>8}")
    for name in "coverage_90", "miscalibration_area", "ence", "confident_errors":
        label, format_spec = METRIC_FORMATS[name]
        before, after = result.before[name], result.after[name]
        print(f"  {label:<30}{before:>8{format_spec}}{after:>8{format_spec}}")
    if result.file is None:
        print("The new tables are no better than the bundle's own, so nothing was written.")
    else:
        option = f"--calibration {shlex.quote(result.file)}"
        print(f"Wrote {result.file} for {result.model}. Add `{option}` to `run` and `check`.")
