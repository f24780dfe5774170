"""The benchmark's candidates, built from the shipped weights."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from lib.bundles import RUNTIMES, write_benchmark_bundle

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.shipped import find_model
from edge_derain.models.architectures import get_architecture
from edge_derain.models.prediction import LEVELS_PER_UNIT
from edge_derain.runtime.benchmark.frames import CAMERAS, iter_rainy_frames
from edge_derain.runtime.checks.dataset.reading import Pair
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.inference.bundle import FRAME, VIDEO
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.tables import Tables
from edge_derain.runtime.inference.temporal.changes import (
    CHANGES,
    Neighbours,
    compute_frame_differences,
    rgb_to_luma,
)
from edge_derain.runtime.inference.tiling import Tensors
from edge_derain.uncertainty.tabulation import FLOAT, get_tables
from speed import baselines, convert
from speed.macs import count_macs_per_pixel

TEACHER = "umffnet-t"
WEIGHTS_SUFFIX = "-rain100l"
MODELS = {name: name + WEIGHTS_SUFFIX for name in (TEACHER, "balanced", "realtime")} | {
    "video": "video"
}
BASELINES = {  # runtime: (the tool's display name, its key in `convert.TOOLS`, its loader)
    "OpenVINO": ("NNCF", "nncf", baselines.load_openvino),
    "LiteRT on x86": ("litert-torch", "litert_torch", baselines.load_litert),
    "ONNX Runtime": ("quantize_static", "quantize_static", baselines.load_onnxruntime),
}
VIDEO_BASELINE_RUNTIME = "OpenVINO"
CALIBRATION_IMAGE_COUNT, CALIBRATION_SIDE = 24, 320

Pipeline = Derainer | baselines.BaselinePipeline


@dataclass(frozen=True)
class Candidate:
    name: str
    runtime: str
    is_baseline: bool
    """Whether the speed-ups of its runtime are relative to it."""
    macs_per_pixel: float
    tables: Tables
    open_pipeline: Callable[[int], Pipeline]
    """Takes the number of threads."""
    fingerprint: str
    """Changes whenever the model that runs does."""
    camera: str | None = None
    """Set for the video model, which is timed through a stream and has no Rain100L score."""
    tool: str | None = None
    """The baseline tool that quantized the video model, if this project did not."""

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.name, self.tool, self.camera, self.runtime)))


def iter_project_candidates(cache: Path) -> Iterator[Candidate]:
    """Yield each model in each runtime, and the video model once for each kind of camera."""
    for name, weights in MODELS.items():
        checkpoint = Checkpoint.load(find_model(weights))
        assert checkpoint.quantized is not None
        macs = count_macs_per_pixel(checkpoint.quantized)
        bundle = write_benchmark_bundle(checkpoint, name, cache / "ours" / name)
        (model,) = bundle.models
        for runtime, artifact in zip(RUNTIMES, model.artifacts, strict=True):
            tables = Tables.from_bytes(bundle.read(artifact.tables))
            derainer = partial(Derainer, bundle, None, model=model, artifact=artifact)
            fingerprint = _compute_digest(*map(bundle.read, (*artifact.files, artifact.tables)))
            for camera in CAMERAS if model.kind == VIDEO else [None]:
                yield Candidate(name, runtime, False, macs, tables, derainer, fingerprint, camera)


def iter_baseline_candidates(
    cache: Path, tools_python: Path, calibration: Sequence[Pair], sizes: set[tuple[int, ...]]
) -> Iterator[Candidate]:
    """Yield UMFFNet-T from each baseline tool and `video` from one, converting unless cached.

    `tools_python` is the interpreter that has the tools. `sizes` has each frame's (height, width).
    """
    crops = _read_calibration_crops(calibration)

    def convert_model(weights: str, runtime: str, samples: list[Tensors]) -> Candidate:
        path = find_model(weights)
        checkpoint = Checkpoint.load(path)
        assert checkpoint.quantized is not None
        macs, tables = count_macs_per_pixel(checkpoint.quantized), get_tables(checkpoint, FLOAT)
        multiple = get_architecture(checkpoint.architecture).size_multiple
        padded = sorted({"x".join(str(side + -side % multiple) for side in size) for size in sizes})
        stacks = {  # each sample is a batch of one, in the network's units
            name: np.stack([sample[name][None] for sample in samples]) / np.float32(LEVELS_PER_UNIT)
            - 1
            for name in samples[0]
        }
        tensors = [*stacks.values(), *(tensor for _, tensor in sorted(checkpoint.weights.items()))]
        recipe = repr(padded).encode() + Path(convert.__file__).read_bytes()
        fingerprint = _compute_digest(*(tensor.tobytes() for tensor in tensors), recipe)
        name, tool, load = BASELINES.get(runtime, ("float", None, baselines.load_pytorch))
        model = cache / "stock" / fingerprint / tool if tool else path
        if tool and not model.exists():
            _run_converter(tools_python, tool, path, stacks, model, padded)

        def open_pipeline(threads: int) -> Pipeline:
            return baselines.BaselinePipeline(partial(load, model, threads), multiple, tables)

        return Candidate(name, runtime, True, macs, tables, open_pipeline, fingerprint)

    for runtime in "PyTorch", *BASELINES:
        yield convert_model(MODELS[TEACHER], runtime, [{FRAME: rainy} for rainy, _ in crops])
    samples = [_make_video_sample(clean) for _, clean in crops]
    video = convert_model(MODELS["video"], VIDEO_BASELINE_RUNTIME, samples)
    yield replace(video, name="video", tool=video.name, is_baseline=False, camera="fixed")


def _read_calibration_crops(pairs: Sequence[Pair]) -> list[list[np.ndarray]]:
    """Return a square rainy and clean crop of each of some evenly spaced pairs."""
    stride = max(len(pairs) // CALIBRATION_IMAGE_COUNT, 1)
    return [
        [image[:CALIBRATION_SIDE, :CALIBRATION_SIDE] for image in pair.read()]
        for pair in pairs[::stride][:CALIBRATION_IMAGE_COUNT]
    ]


def _make_video_sample(scene: np.ndarray) -> Tensors:
    """Return the video network's inputs for a fixed camera that sees `scene` in rain."""
    previous, frame, next_frame = islice(iter_rainy_frames(scene, is_moving=False), 3)
    neighbours = Neighbours(*map(rgb_to_luma, (scene, previous, next_frame)))
    return {FRAME: frame, CHANGES: compute_frame_differences(rgb_to_luma(frame), neighbours)}


def _run_converter(
    python: Path,
    tool: str,
    checkpoint: Path,
    samples: dict[str, Any],
    directory: Path,
    sizes: list[str],
) -> None:
    partial_directory = directory.with_suffix(".partial")
    partial_directory.mkdir(parents=True, exist_ok=True)
    calibration, log = partial_directory / "calibration.npz", partial_directory / "log.txt"
    np.savez(calibration, **samples)
    scripts = Path(__file__).resolve().parents[1]
    environment = {**os.environ, "PYTHONPATH": f"{scripts}{os.pathsep}{scripts.parent}"}
    command = [
        python,
        "-m",
        convert.__name__,
        tool,
        checkpoint,
        calibration,
        partial_directory,
        *sizes,
    ]
    print(f"Converting with {tool}", file=sys.stderr)
    with log.open("w") as output:
        completed = subprocess.run(
            [*map(str, command)], env=environment, stdout=output, stderr=output
        )
    if completed.returncode:
        raise SystemExit(f"{tool} failed. See {log}.")
    calibration.unlink()
    partial_directory.rename(directory)


def _compute_digest(*contents: bytes) -> str:
    return compute_sha256(b"".join(contents))[:12]
