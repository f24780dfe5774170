"""`train`: from scratch, fine-tuning or distilling."""

import argparse
from pathlib import Path

import edge_derain
from edge_derain.api.defaults import DEFAULT_ARCHITECTURE, DEFAULT_TRAINING_MINUTES, RECIPES
from edge_derain.cli.shared_options import add_job_options, options_to_kwargs, print_training_result
from edge_derain.runtime.commands.program import Commands, make_positive_parser


def register(commands: Commands) -> None:
    parser = commands.add(
        "train",
        execute,
        "train a model, or resume the run in --out",
        "--data pairs/ --init umffnet-t --minutes 10 --out runs/site",
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="run directory")
    parser.add_argument(
        "--model",
        metavar="ARCH",
        help="umffnet-t, -b, -l, balanced, realtime, video, udr-s2former or udr-s2former-small "
        f"(default: {DEFAULT_ARCHITECTURE})",
    )
    parser.add_argument("--init", metavar="MODEL", help="fine-tune this model")
    parser.add_argument("--recipe", choices=RECIPES, default="fast", help="default: fast")
    parser.add_argument(
        "--boldness",
        type=make_positive_parser(float),
        metavar="N",
        help="above 1, remove ambiguous streaks too (default: 1, or without --data that of --init)",
    )
    add_job_options(parser, DEFAULT_TRAINING_MINUTES)


def execute(options: argparse.Namespace) -> None:
    print_training_result(edge_derain.train(**options_to_kwargs(options)), options)
