"""Comparison of a bundle's standalone model with the runner."""

from __future__ import annotations

import cv2
import numpy as np

from edge_derain.runtime.checks.frame_sizes import tile_to_shape
from edge_derain.runtime.checks.limits import Limit
from edge_derain.runtime.checks.preservation.scenes import render_built_in_scenes
from edge_derain.runtime.checks.probe import Probe
from edge_derain.runtime.checks.scoring import open_stream_like_standalone
from edge_derain.runtime.checks.standalone_reference import compute_video_reference
from edge_derain.runtime.checks.verdicts import NOT_JUDGED, Verdict, check_comparison
from edge_derain.runtime.inference.bundle import FRAME, VIDEO
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import LoadedModel
from edge_derain.runtime.inference.standalone import (
    OnnxSession,
    get_standalone_file_name,
    run_standalone,
)

_NAME = "standalone"
# Five frames fill the history, and these include the one in which objects appear.
_VIDEO_FRAME_SLICE = slice(2, 7)
_WINDOW = 5, 5  # pixels; about the width of the smallest figure
FIXED_LIMITS = {
    # The RMS difference of a whole frame hides an erased object or a wrong border.
    "standalone_window": Limit(max=16),
    "standalone_sigma_ratio": Limit(min=0.95, max=1.05),
    # Runtimes round differently, and one step of the scale code is 3% of sigma.
    "standalone_sigma_error": Limit(max=0.25),
}


def check_standalone(loaded: LoadedModel) -> list[Verdict]:
    """Return the verdict on the standalone form of `loaded`, or none if the bundle has none.

    Both derain a probe image or the built-in video scenes, tiled to the standalone model's size. It
    runs in OpenVINO if `loaded` does, and otherwise in ONNX Runtime, on the CPU.
    """
    bundle, backend = loaded.bundle, loaded.backend
    file_name = get_standalone_file_name(loaded.kind)
    if file_name not in bundle.hashes:
        return []
    if backend.artifact.precision != "int8":
        return [Verdict(_NAME, NOT_JUDGED, f"{file_name} is compared only with an INT8 artifact.")]
    uses_openvino = backend.name == "openvino"
    open_session = OnnxSession.from_openvino if uses_openvino else OnnxSession.from_onnxruntime
    try:
        session = open_session(bundle.read(file_name), backend.threads)
    except ImportError:
        return [Verdict(_NAME, NOT_JUDGED, f"To run {file_name}, `pip install onnxruntime`.")]

    _, height, width, _ = session.input_shapes[FRAME]
    probe = Probe.from_bundle(bundle, loaded.model)
    if loaded.kind == VIDEO:
        frames = build_video_frames(height, width)
    else:
        pair = next(probe.read_pairs(bundle, loaded.model))
        frames = [tile_to_shape(pair.rainy, (height, width))]
    results = [*run_standalone(session, frames)]
    del session  # frees its memory for the runner
    samples = measure_standalone(loaded, frames, results)
    tolerance = probe.references[backend.artifact.format]["tolerances"]["reference_image"]
    limits = {"reference_image": Limit(max=tolerance), **FIXED_LIMITS}
    pass_reason = f"{file_name} matches the runner at {width}x{height}."
    return [check_comparison(_NAME, samples, limits, pass_reason)]


def run_like_standalone(loaded: LoadedModel, frames: list[np.ndarray]) -> list[Derained]:
    """Derain `frames` in the runner, without the rain detection and the optical flow."""
    if loaded.kind == VIDEO:
        return open_stream_like_standalone(loaded).run_clip(frames)
    return [loaded.run({FRAME: frame}) for frame in frames]


def compare_with_runner(
    results: list[tuple[np.ndarray, np.ndarray]], expected: list[Derained]
) -> dict[str, float]:
    """Return the differences between a standalone model's images and sigmas and the runner's."""
    images, sigmas = map(np.concatenate, zip(*results))
    expected_images = np.concatenate([result.image for result in expected])
    expected_sigmas = np.concatenate([result.sigma for result in expected])
    mean_sigma = expected_sigmas.mean()
    return {
        "reference_image": cv2.norm(images, expected_images) / images.size**0.5,
        "standalone_sigma_ratio": float(sigmas.mean() / mean_sigma),
        "standalone_sigma_error": float(np.abs(sigmas - expected_sigmas).mean() / mean_sigma),
    }


def measure_standalone(
    loaded: LoadedModel, frames: list[np.ndarray], results: list[tuple[np.ndarray, np.ndarray]]
) -> dict[str, float]:
    """Return the metrics of the verdict, given a standalone model's `results` on `frames`."""
    images = [image for image, _ in results]
    if loaded.kind == VIDEO:
        expected = compute_video_reference(loaded, frames, images)
    else:
        expected = run_like_standalone(loaded, frames)
    window_rms = map(_compute_max_window_rms, images, (result.image for result in expected))
    return {**compare_with_runner(results, expected), "standalone_window": max(window_rms)}


def build_video_frames(height: int, width: int) -> list[np.ndarray]:
    """Return the rainy built-in scenes as one clip. They have a fixed camera and small objects."""
    clips = (scene.inputs for scene in render_built_in_scenes(VIDEO) if not scene.is_rain_free)
    mosaics = [np.vstack(frames) for frames in zip(*clips)]
    return [tile_to_shape(mosaic, (height, width)) for mosaic in mosaics[_VIDEO_FRAME_SLICE]]


def _compute_max_window_rms(image: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest RMS difference of any channel in any window."""
    mean_squares = cv2.sqrBoxFilter(cv2.absdiff(image, expected), cv2.CV_32F, _WINDOW)
    return float(mean_squares.max()) ** 0.5
