"""`pairs`: rainy/clean pairs from the footage of a fixed camera."""

import argparse
import shlex
from pathlib import Path

import edge_derain
from edge_derain.cli.shared_options import options_to_kwargs
from edge_derain.runtime.commands.check import FOOTAGE_HELP, add_seconds_option
from edge_derain.runtime.commands.program import (
    Commands,
    interrupt_on_termination,
    make_positive_parser,
)


def register(commands: Commands) -> None:
    """Add the command and its options."""
    parser = commands.add(
        "pairs", execute, "make rainy/clean pairs from a fixed camera", "rain.mp4 --out site/"
    )
    parser.add_argument("videos", nargs="+", metavar="VIDEO|CAMERA", help=FOOTAGE_HELP)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new directory")
    parser.add_argument(
        "--max-pairs",
        type=make_positive_parser(int),
        metavar="N",
        help="maximum pair count; longer footage is sampled evenly (default: 5000)",
    )
    add_seconds_option(parser)


@interrupt_on_termination()
def execute(options: argparse.Namespace) -> None:
    """Write the pairs, and print the `train` command to run next."""
    written = edge_derain.pairs(**options_to_kwargs(options))
    print(
        f"Wrote {options.out}: {written.train} pairs in train/, {written.val} in val/ and "
        f"{written.test} in test/. {written.moving} were left out because something moved."
    )
    data = shlex.quote(str(options.out))
    print(f"Next: edge-derain train --init video --data {data} --minutes 5 --out runs/site")
