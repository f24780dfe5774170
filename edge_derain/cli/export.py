"""`export`: write a bundle for a device."""

import argparse
import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import edge_derain
from edge_derain.api.defaults import DEFAULT_MODELS, DEFAULT_QUANTIZATION_MINUTES
from edge_derain.cli.drift import add_verdict_options, print_report
from edge_derain.cli.shared_options import add_budget_options, options_to_kwargs
from edge_derain.runtime.commands.program import (
    Commands,
    interrupt_on_termination,
    make_positive_parser,
    parse_frame_size,
)
from edge_derain.runtime.inference.bundle import RUNNER, VIDEO, Bundle
from edge_derain.runtime.validation import to_list


def register(commands: Commands) -> None:
    parser = commands.add(
        "export", execute, "write a bundle: one directory to copy to the device", "--target jetson"
    )
    parser.add_argument(
        "--target",
        required=True,
        action="append",
        help="jetson, x86, arm or a profile's .toml file; repeat it for several bundles from one "
        "quantization",
    )
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        help="a checkpoint or shipped name; repeat it for an image model and a video model "
        f"(default: {' and '.join(DEFAULT_MODELS)})",
    )
    data = parser.add_mutually_exclusive_group()
    data.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="your rainy/clean pairs, to calibrate the uncertainty on",
    )
    data.add_argument(
        "--clean", type=Path, metavar="DIR", help="or rain-free images to add synthetic rain to"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the bundle, or with several targets their parent (default: bundles/TARGET)",
    )
    parser.add_argument(
        "--size",
        type=parse_frame_size,
        metavar="WxH",
        help="add standalone ONNX models for frames of this size",
    )
    add_verdict_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--threads", type=make_positive_parser(int), metavar="N", help="default: all cores"
    )
    add_budget_options(
        parser,
        f"quantization budget per float model (default: {DEFAULT_QUANTIZATION_MINUTES} minutes)",
    )


@interrupt_on_termination()
def execute(options: argparse.Namespace) -> None:
    from edge_derain.api.export import FailedBundleError

    print_bundles = _print_json if options.json else _print_text
    try:
        # `options_to_kwargs` maps each option to the parameter of `export` with the same name.
        directories = to_list(edge_derain.export(**options_to_kwargs(options)))
    except FailedBundleError as error:
        print_bundles([*map(Bundle.open, error.directories)])
        raise
    bundles = [*map(Bundle.open, directories)]
    print_bundles(bundles)
    if not options.json:
        _print_next_commands(bundles, options.data)


def _print_json(bundles: Sequence[Bundle]) -> None:
    from edge_derain.report.output import read_report

    entries = []
    for bundle in bundles:
        report = read_report(bundle.directory)
        artifacts = [
            {
                "model": model.model,
                "format": artifact.name,
                "size_bytes": artifact.size_bytes,
                "pooled_psnr_y": artifact.pooled_psnr_y,
                "verdicts": [*map(asdict, artifact.verdicts)],
            }
            for model in report.bundles
            for artifact in model.artifacts
        ]
        entries.append(
            {
                "target": bundle.target,
                "directory": str(bundle.directory),
                "passed": report.passed,
                "summary": report.summary,
                "artifacts": artifacts,
            }
        )
    passed = all(entry["passed"] for entry in entries)
    print(json.dumps({"passed": passed, "bundles": entries}, indent=2))


def _print_text(bundles: Sequence[Bundle]) -> None:
    from edge_derain.report.output import read_report

    for bundle in bundles:
        _print_files(bundle)
        print_report(read_report(bundle.directory), bundle.directory)
        print()


def _print_files(bundle: Bundle) -> None:
    from edge_derain.runtime.inference.standalone import get_standalone_file_name

    def format_size(names: list[str]) -> str:
        return f"{sum((bundle.directory / name).stat().st_size for name in names) / 1e6:.1f} MB"

    names = " and ".join(model.name for model in bundle.models)
    print(f"Wrote {bundle.directory}: {names} for {bundle.target}, {format_size([*bundle.hashes])}")
    for artifact in (artifact for model in bundle.models for artifact in model.artifacts):
        verified = artifact.verified
        print(
            f"  {artifact.files[0]:<32}{format_size(artifact.files):>7}  "
            f"within {verified['image_rms']:.2f} levels of the simulation on {verified['runtime']}"
        )
    # Export writes no bundle if a standalone model differs from the runner.
    for name in (get_standalone_file_name(model.kind) for model in bundle.models):
        if name in bundle.hashes:
            print(f"  {name:<32}{format_size([name]):>7}  matches the runner")


def _print_next_commands(bundles: Sequence[Bundle], data: Path | None) -> None:
    has_video = any(model.kind == VIDEO for model in bundles[0].models)
    run_arguments = "rain.mp4 --out clean.mp4" if has_video else "rainy.jpg --out clean.png"
    print("Next: copy the directory to the device and follow its README.md, or try it here:")
    runner = shlex.quote(str(bundles[0].directory / RUNNER))
    print(f"  python {runner} check --footage rain.mp4")
    print(f"  python {runner} run {run_arguments}")
    if data:
        directories = (bundle.directory for bundle in bundles)
        command = "edge-derain", "drift", *directories, "--data", data, "--out", "report"
        print("The report above is on crops. To evaluate on the whole pairs:")
        print(f"  {shlex.join(map(str, command))}")
