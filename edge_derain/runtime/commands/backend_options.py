"""The options of every command that runs a bundle."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from edge_derain.runtime.commands.program import Commands, make_positive_parser

if TYPE_CHECKING:
    from edge_derain.runtime.inference.derainer import Derainer

log = logging.getLogger(__name__)


def add_bundle_options(commands: Commands, parser: argparse.ArgumentParser) -> None:
    """Add `--bundle` and `--model`."""
    commands.add_bundle_option(parser)
    parser.set_defaults(commands=commands)
    parser.add_argument(
        "--model",
        help="use only this model, by name or by kind (image or video); without a bundle, a "
        "shipped model or a checkpoint (default: the one that suits the input)",
    )


def add_backend_options(
    commands: Commands, parser: argparse.ArgumentParser, calibration: bool = True
) -> None:
    """Add the options that `open_derainer` reads."""
    add_bundle_options(commands, parser)
    add = parser.add_argument
    add("--backend", help="the runtime to use (default: the bundle's first choice)")
    add("--device", help="for OpenVINO: CPU, GPU, NPU or another that `doctor` lists")
    add("--precision", help="such as int8 or fp16, if the bundle holds several")
    add("--threads", type=make_positive_parser(int), metavar="N", help="default: all cores")
    parser.set_defaults(calibration=None, max_sigma=None)
    if calibration:
        add("--calibration", type=Path, metavar="FILE", help="uncertainty tables from `calibrate`")


def find_bundle(options: argparse.Namespace) -> Path:
    """Return the bundle directory that the options refer to. A workstation may build it first."""
    commands: Commands = options.commands
    return commands.find_bundle(options)


def get_model_name(options: argparse.Namespace) -> str | None:
    """Return the model to select. Without `--bundle`, the bundle is built from `--model`."""
    return options.model if options.bundle else None


def open_derainer(options: argparse.Namespace, kind: str | None = None) -> Derainer:
    """Load the selected models, or only the one for inputs of this `kind`, and log the backend."""
    from edge_derain.runtime.inference.bundle import Bundle, choose_model
    from edge_derain.runtime.inference.derainer import Derainer

    bundle, model_name = Bundle.open(find_bundle(options)), get_model_name(options)
    derain = Derainer(
        bundle,
        options.backend,
        options.threads,
        model=choose_model(bundle.find_models(model_name), kind) if kind else model_name,
        precision=options.precision,
        device=options.device,
        calibration=options.calibration,
        max_sigma=options.max_sigma,
    )
    for loaded in derain.models:
        log.info("%s", loaded.describe())
    return derain
