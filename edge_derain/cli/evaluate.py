"""`evaluate`: PSNR and SSIM on pairs."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import edge_derain
from edge_derain.cli.shared_options import options_to_kwargs
from edge_derain.runtime.commands.program import Commands


def register(commands: Commands) -> None:
    parser = commands.add(
        "evaluate",
        execute,
        "print PSNR and SSIM of a model, or of each artifact in a bundle",
        "bundles/x86 --data Rain100L/test",
    )
    parser.add_argument(
        "model", metavar="MODEL|BUNDLE", help="a checkpoint, shipped name or bundle"
    )
    parser.add_argument(
        "--data",
        required=True,
        type=Path,
        metavar="DIR",
        help="rainy/clean pairs, or their frames in order",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(options: argparse.Namespace) -> None:
    evaluation = edge_derain.evaluate(**options_to_kwargs(options))
    if options.json:
        print(json.dumps(asdict(evaluation), indent=2))
        return
    labels = {
        name: f"{model}: {name.removeprefix(f'{model}: ')}"
        for name, model in evaluation.models.items()
    }
    width = max(map(len, [*labels.values(), *evaluation.results])) + 2
    format_row = f"{{:<{width}}}{{:>12}}{{:>14}}{{:>9}}{{:>10}}".format
    format_psnr, format_ssim = "{:.2f}".format, "{:.4f}".format
    print(f"Means of {evaluation.pairs} pairs")
    print(format_row("", "PSNR Y, dB", "PSNR RGB, dB", "SSIM Y", "SSIM RGB"))
    for name, metrics in evaluation.results.items():
        cells = (
            format_psnr(metrics.psnr_y),
            format_psnr(metrics.psnr_rgb),
            format_ssim(metrics.ssim_y),
            format_ssim(metrics.ssim_rgb),
        )
        print(format_row(labels.get(name, name), *cells))
