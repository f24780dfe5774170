"""The command line of `run.pyz`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Sequence

from edge_derain.runtime.commands import bench, calibrate, check, doctor, run
from edge_derain.runtime.commands.program import Commands

DEVICE_COMMANDS = (run, bench, check, calibrate, doctor)


class _DeviceCommands(Commands):
    def add_bundle_option(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--bundle",
            type=Path,
            default=Path(sys.argv[0]).resolve().parent,
            metavar="DIR",
            help="the bundle to use (default: the one that holds run.pyz)",
        )

    def find_bundle(self, options: argparse.Namespace) -> Path:
        return Path(options.bundle)


def main(arguments: Sequence[str] | None = None) -> int:
    commands = _DeviceCommands(
        "python3 run.pyz", "Remove rain with this bundle.", "run rainy.jpg --out clean.png"
    )
    for command in DEVICE_COMMANDS:
        command.register(commands)
    return commands.run(arguments)
