"""The `edge-derain` command."""

import argparse
import atexit
import gc
from collections.abc import Sequence
from pathlib import Path

from edge_derain.api.defaults import DEFAULT_MODELS
from edge_derain.cli import drift, evaluate, export, models, pairs, quantize, train
from edge_derain.runtime.commands.device import DEVICE_COMMANDS
from edge_derain.runtime.commands.program import Commands

WORKSTATION_COMMANDS = (train, quantize, export, drift, evaluate, pairs, models)


class _WorkstationCommands(Commands):
    def add_bundle_option(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--bundle",
            type=Path,
            metavar="DIR",
            help="a directory made by export (default: one is built and cached)",
        )

    def find_bundle(self, options: argparse.Namespace) -> Path:
        from edge_derain.api.default_bundle import get_or_build_bundle

        models = [options.model] if options.model else DEFAULT_MODELS
        return options.bundle or get_or_build_bundle(models)


def main(arguments: Sequence[str] | None = None) -> int:
    # Collecting PyTorch's objects at interpreter shutdown would take over a second.
    atexit.register(gc.freeze)
    commands = _WorkstationCommands(
        "edge-derain",
        "Train, quantize and deploy rain removal with a per-pixel uncertainty.",
        "export --target jetson",
    )
    for command in (*WORKSTATION_COMMANDS, *DEVICE_COMMANDS):
        command.register(commands)
    return commands.run(arguments)
