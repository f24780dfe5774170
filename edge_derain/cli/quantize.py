"""`quantize`: quantization-aware training, then recalibration of the uncertainty."""

import argparse
from pathlib import Path

import edge_derain
from edge_derain.api.defaults import DEFAULT_QUANTIZATION_MINUTES
from edge_derain.cli.shared_options import add_job_options, options_to_kwargs, print_training_result
from edge_derain.runtime.commands.program import Commands


def register(commands: Commands) -> None:
    parser = commands.add(
        "quantize",
        execute,
        "run INT8 quantization-aware training, and calibrate the uncertainty",
        "runs/site/model.safetensors --data pairs/ --out site.safetensors",
    )
    parser.add_argument("model", metavar="MODEL", help="a checkpoint file or a shipped name")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="a new checkpoint")
    add_job_options(parser, DEFAULT_QUANTIZATION_MINUTES)


def execute(options: argparse.Namespace) -> None:
    print_training_result(edge_derain.quantize(**options_to_kwargs(options)), options)
