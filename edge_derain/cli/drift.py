"""`drift`: report how INT8 quantization changed the image and the uncertainty."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import edge_derain
from edge_derain.cli.shared_options import options_to_kwargs
from edge_derain.runtime.commands.check import add_limit_option, format_verdict
from edge_derain.runtime.commands.program import Commands

if TYPE_CHECKING:
    from edge_derain.report.changes import BaselineComparison
    from edge_derain.report.drift_report import DriftReport


def register(commands: Commands) -> None:
    parser = commands.add(
        "drift",
        execute,
        "compare bundles with their float model or a baseline, and write a report",
        "bundles/jetson bundles/arm --data pairs/ --device check.json --out report/",
    )
    parser.add_argument("bundles", nargs="+", type=Path, metavar="BUNDLE", help="made by export")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="write report.html and report.json to this directory",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="rainy/clean pairs (default: each bundle's probe)",
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="BUNDLE",
        help="show what changed since this bundle, on the same data, and fail on a regression",
    )
    parser.add_argument(
        "--device",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="include a device's `check --json` or `bench --json` output; may be repeated",
    )
    add_verdict_options(parser)


def add_verdict_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strict", action="store_true", help="also fail if a verdict is not judged"
    )
    parser.add_argument("--limits", type=Path, metavar="FILE", help="override limits, in TOML")
    add_limit_option(parser)


def execute(options: argparse.Namespace) -> int:
    report = edge_derain.drift(**options_to_kwargs(options))
    print_report(report, options.out)
    return 0 if report.passed else 1


def print_report(report: DriftReport, directory: Path | None) -> None:
    from edge_derain.report.output import HTML_FILE

    for model in report.bundles:
        for artifact in model.artifacts:
            print(f"{model.model} for {model.target}: {artifact.name}")
            for verdict in artifact.verdicts:
                print(f"  {format_verdict(verdict)}")
            if artifact.baseline:
                _print_changes(artifact.baseline)
    status = report.status.upper() if report.passed else "FAIL"
    if blocking_verdicts := report.describe_blocking_verdicts():
        status += f": {blocking_verdicts}"
    print(f"{status}. Report: {directory / HTML_FILE}" if directory else f"{status}.")
    for heading, sentences in report.group_by_heading().items():
        for sentence in sentences:
            print(f"  {heading + ':':<11}{sentence}")


def _print_changes(baseline: BaselineComparison) -> None:
    rows = [("", "baseline", "new", "change")]
    rows += [change.format_columns() for change in baseline.changes]
    label_width = max(len(label) for label, *_ in rows)
    print(f"  The baseline is {baseline.model} as {baseline.artifact}.")
    for label, *values in rows:
        print(f"    {label:<{label_width}}{''.join(f'{value:>10}' for value in values)}")
