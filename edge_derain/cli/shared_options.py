"""Option handling and output that several commands share."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_derain.api.defaults import DEVICES, RAIN_TYPES
from edge_derain.runtime.commands.program import make_positive_parser

if TYPE_CHECKING:
    from edge_derain.api.training_options import TrainingResult


def options_to_kwargs(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for the command's API function, without CLI-only options."""
    return {name: value for name, value in vars(options).items() if name not in ("execute", "json")}


def add_job_options(parser: argparse.ArgumentParser, default_minutes: int) -> None:
    data = parser.add_argument_group("data (repeat either to mix sources)")
    for flag, help_text in (
        ("--data", "rainy/clean pairs"),
        ("--clean", "rain-free images or videos to add synthetic rain to"),
    ):
        data.add_argument(
            flag, action="append", default=[], type=Path, metavar="DIR", help=help_text
        )
    data.add_argument(
        "--rain",
        choices=RAIN_TYPES,
        help="the rain for --clean (default: what the model was trained on, else streaks)",
    )
    add_budget_options(parser, f"budget (default: {default_minutes} minutes)")
    tuning = parser.add_argument_group("tuning")
    tuning.add_argument("--teacher", metavar="MODEL", help="distil from this model")
    tuning.add_argument(
        "--vgg", type=Path, metavar="FILE", help="add a perceptual loss from these VGG-19 weights"
    )
    tuning.add_argument(
        "--learning-rate",
        type=make_positive_parser(float),
        metavar="RATE",
        help="peak learning rate",
    )
    tuning.add_argument(
        "--crop", type=make_positive_parser(int), metavar="PIXELS", help="crop side length"
    )
    tuning.add_argument(
        "--batch", type=make_positive_parser(int), metavar="N", help="batch size per process"
    )
    tuning.add_argument(
        "--no-mirror",
        action="store_true",
        help="disable horizontal flips, for benchmarks whose test rain has one direction",
    )
    tuning.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    tuning.add_argument("--device", choices=DEVICES, help="default: CUDA if available")
    tuning.add_argument(
        "--threads", type=make_positive_parser(int), metavar="N", help="default: all cores"
    )


def add_budget_options(parser: argparse.ArgumentParser, title: str) -> None:
    budget = parser.add_argument_group(title)
    budget.add_argument(
        "--minutes", type=make_positive_parser(float), metavar="N", help="total training time"
    )
    budget.add_argument(
        "--steps", type=make_positive_parser(int), metavar="N", help="total optimizer steps"
    )


def print_training_result(result: TrainingResult, options: argparse.Namespace) -> None:
    """Print the checkpoint path, the metrics and the `export` command to run next."""
    if not result.is_main_process:
        return
    print(f"Wrote {result.path} after {result.steps} steps in {result.minutes} minutes.")
    before, after = result.initial_validation_psnr_y, result.validation_psnr_y
    if before is None or after is None:
        print("There were too few images for a validation split.")
    else:
        print(f"Validation PSNR on Y: {before:.2f} dB before, {after:.2f} dB after")
    for label, preservation in (
        ("before", result.initial_preservation),
        ("after", result.preservation),
    ):
        if preservation:
            print(f"Preservation {label}: {preservation.format_summary()}")
    # `export` calibrates and evaluates on one directory, so prefer real pairs to synthetic rain.
    data = ("--data", options.data[0]) if options.data else ("--clean", options.clean[0])
    command = "edge-derain", "export", "--model", result.path, *data, "--target", "jetson"
    print(f"Next: {shlex.join(map(str, command))}")
