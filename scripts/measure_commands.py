"""Time every command and `stream`, on a small job and on one ten times its size.

    python scripts/measure_commands.py PAIRS VIDEO [--only train "run VIDEO" ...]

Each job runs in a new process, through each entry point: `edge-derain`, a bundle's run.pyz and
the Python API. Times are CPU seconds including start-up, which depend little on the machine's load.
Each process is pinned to one core, and the cores run different jobs.
The table is written into docs/benchmarks.md.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import compress, cycle, islice
from pathlib import Path
from typing import NamedTuple

import cv2
from lib.doc_tables import format_markdown_table, replace_table
from lib.processes import WORKSTATION_MAIN, ProcessResult, run_program
from lib.video_files import write_video

import edge_derain
from edge_derain.runtime.checks.dataset.discovery import find_pairs

PAIR_COUNT, STEP_COUNT, FRAME_COUNT = 5, 5, 100  # `calibrate` needs 90 frames
FRAME_SIZE = 640, 360
SCALES = 1, 10
ENTRY_POINTS = "edge-derain", "run.pyz", "Python"
TITLES = ["Job", "Size", "Seconds", "Seconds, 10x input", "MB", "MB, 10x input"]

_STREAM_PROGRAM = """
with read_video({video!r}) as video:
    for result in Derainer({bundle!r}, max_sigma=12).stream(video, video.fps):
        result.sigma
"""


class Job(NamedTuple):
    size: str | None
    """A description of the small job, or None if the command has only one size."""
    command: str | None
    python: str | None = None
    on_device: bool = False


_PAIRS_LABEL, _FRAMES_LABEL = f"{PAIR_COUNT} pairs", f"{FRAME_COUNT} frames"
JOBS = {
    "train": Job(
        f"{_PAIRS_LABEL}, {STEP_COUNT} steps",
        "train --init {model} --data {pairs} --steps {steps} --out {out}",
        "train(init={model!r}, data={pairs!r}, steps={steps}, out={out!r})",
    ),
    "quantize": Job(
        f"{_PAIRS_LABEL}, {STEP_COUNT} steps",
        "quantize {model} --data {pairs} --steps {steps} --out {out}",
        "quantize({model!r}, data={pairs!r}, steps={steps}, out={out!r})",
    ),
    "export": Job(
        f"{_PAIRS_LABEL}, 2 targets",
        "export --target arm --target x86 --model {model} --data {pairs} --out {out}",
        "with suppress(CheckFailedError):\n"
        "    export(['arm', 'x86'], model={model!r}, data={pairs!r}, out={out!r})",
    ),
    "export --size": Job(
        "{}x{}".format(*FRAME_SIZE),
        "export --target x86 --model video --size {width}x{height} --out {out}",
        "with suppress(CheckFailedError):\n"
        "    export('x86', model='video', size=({width}, {height}), out={out!r})",
    ),
    "drift --baseline": Job(
        _PAIRS_LABEL,
        "drift {image_bundle} --baseline {image_bundle} --data {pairs} --out {out}",
        "drift({image_bundle!r}, baseline={image_bundle!r}, data={pairs!r}, out={out!r})",
    ),
    "evaluate": Job(
        _PAIRS_LABEL,
        "evaluate {image_bundle} --data {pairs}",
        "evaluate({image_bundle!r}, data={pairs!r})",
    ),
    "pairs": Job(_FRAMES_LABEL, "pairs {video} --out {out}", "pairs({video!r}, out={out!r})"),
    "check": Job(
        _PAIRS_LABEL,
        "check --bundle {image_bundle} --data {pairs}",
        "check({image_bundle!r}, data={pairs!r})",
        on_device=True,
    ),
    "check --footage": Job(
        _FRAMES_LABEL,
        "check --bundle {bundle} --footage {video}",
        "check({bundle!r}, footage={video!r})",
        on_device=True,
    ),
    "calibrate": Job(
        _FRAMES_LABEL,
        "calibrate --bundle {bundle} --footage {video} --out {out}.npz",
        on_device=True,
    ),
    "run DIRECTORY": Job(
        f"{PAIR_COUNT} images", "run {pairs}/rain --bundle {bundle} --out {out}", on_device=True
    ),
    "run VIDEO": Job(
        _FRAMES_LABEL, "run {video} --bundle {bundle} --out {out}.mp4", on_device=True
    ),
    "run FRAMES --fps --scale --bitrate --max-sigma": Job(
        _FRAMES_LABEL,
        "run {frames} --bundle {bundle} --fps 25 --scale 184x320 --bitrate 200k --max-sigma 12 "
        "--out {out}.mp4",
        on_device=True,
    ),
    "bench --footage": Job(
        _FRAMES_LABEL,
        "bench --bundle {bundle} --footage {video} --scale 184x320 --seconds 60",
        on_device=True,
    ),
    "read_video and stream": Job(_FRAMES_LABEL, None, _STREAM_PROGRAM, on_device=True),
    "bench": Job(None, "bench --bundle {bundle} --size 640x360 --seconds 0.1", on_device=True),
    "doctor": Job(None, "doctor --bundle {bundle}", on_device=True),
    "models": Job(None, "models"),
}


def make_inputs(options: argparse.Namespace, directory: Path, scale: int) -> dict[str, object]:
    """Write the pairs and the video for `scale`, repeating the given inputs as needed."""
    pairs, video = directory / "pairs", directory / "video.mp4"
    for index, pair in enumerate(
        islice(cycle(find_pairs(options.pairs, "train")), scale * PAIR_COUNT)
    ):
        for side, path in ("rain", pair.rainy), ("clean", pair.clean):
            (pairs / side).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, pairs / side / f"{index}{path.suffix}")
    frames_directory = directory / "frames"
    frames_directory.mkdir()
    with edge_derain.read_video(options.video) as source:
        frames = [*islice(cycle(source), scale * FRAME_COUNT)]
    write_video(video, frames, fps=25, encoder="libx264")
    for index, frame in enumerate(frames):
        cv2.imwrite(str(frames_directory / f"{index:04}.jpg"), frame[..., ::-1])
    width, height = (round(length * scale**0.5) for length in FRAME_SIZE)
    paths = {"pairs": str(pairs), "video": str(video), "frames": str(frames_directory)}
    return {**paths, "steps": scale * STEP_COUNT, "width": width, "height": height}


def list_entry_points(job: Job) -> list[str]:
    return [*compress(ENTRY_POINTS, (job.command, job.on_device, job.python))]


def measure_job(job: Job, entry_point: str, values: dict[str, object]) -> ProcessResult:
    with tempfile.TemporaryDirectory() as directory:
        values = values | {"out": f"{directory}/out"}
        runner = Path(f"{values['bundle']}/run.pyz")
        if job.command and entry_point != "Python":
            arguments = (argument.format(**values) for argument in job.command.split())
            return run_program(runner if entry_point == "run.pyz" else WORKSTATION_MAIN, *arguments)
        code = str(job.python).format(**values)
        names = ", ".join(name for name in edge_derain.__all__ if re.search(rf"\b{name}[()]", code))
        lines = (
            [f"import sys; sys.path.insert(0, {str(runner)!r})"] if entry_point == "run.pyz" else []
        )
        lines += ["from contextlib import suppress", f"from edge_derain import {names}", code]
        program = Path(directory) / "job.py"
        program.write_text("\n".join(lines))
        return run_program(program)


def pin_to_core(cores: multiprocessing.SimpleQueue[int]) -> None:
    """Pin a worker to one core, because spin-waiting threads would count as CPU time."""
    os.sched_setaffinity(0, [cores.get()])


def measure_rows(names: list[str], inputs: list[dict[str, object]]) -> Iterator[list[str]]:
    context, allowed_cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    cores = context.SimpleQueue()
    for core in allowed_cores:
        cores.put(core)
    with ProcessPoolExecutor(len(allowed_cores), context, pin_to_core, (cores,)) as workers:
        futures = {
            (name, entry_point, scale): workers.submit(measure_job, JOBS[name], entry_point, values)
            for name in names
            for entry_point in list_entry_points(JOBS[name])
            for scale, values in zip(SCALES, inputs, strict=True)
            if JOBS[name].size or scale == SCALES[0]
        }
        for name in names:
            seconds, memory = [], []
            for scale in SCALES:
                selected = (futures.get((name, entry_point, scale)) for entry_point in ENTRY_POINTS)
                runs = [future and future.result() for future in selected]
                times = (f"{run.cpu_seconds:.1f}" if run else "-" for run in runs)
                seconds.append(" / ".join(times) if any(runs) else "")
                memory.append(f"{max(run.peak_mb for run in runs if run):.0f}" if any(runs) else "")
            print(f"{name}: {', '.join(seconds)}", file=sys.stderr)
            yield [f"`{name}`", JOBS[name].size or "", *seconds, *memory]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pairs", type=Path)
    parser.add_argument("video", type=Path, help="rain, from a fixed camera")
    parser.add_argument("--model", default="realtime", help="for images (default: %(default)s)")
    parser.add_argument(
        "--only", nargs="+", choices=JOBS, help="run these jobs and do not update docs"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        models = {"bundle": [options.model, "video"], "image_bundle": [options.model]}
        common_values = {"model": options.model} | {
            name: str(
                edge_derain.export(
                    "x86", model=model_names, out=f"{directory}/{name}", report=False
                )
            )
            for name, model_names in models.items()
        }
        inputs = [common_values | make_inputs(options, Path(directory, str(n)), n) for n in SCALES]
        table = format_markdown_table(TITLES, measure_rows(options.only or [*JOBS], inputs))
    print(table)
    if not options.only:
        replace_table("commands", table)


if __name__ == "__main__":
    main()
