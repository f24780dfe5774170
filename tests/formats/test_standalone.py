"""The standalone models in their real runtimes, against the runner."""

import copy
import functools

import cv2
import numpy as np
import onnx
import pytest
import skimage.data
from hypothesis import given, settings
from hypothesis import strategies as st
from lib.bundles import write_benchmark_bundle

from edge_derain import Derainer
from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.data.synthetic.rain import render_rainy_clip
from edge_derain.data.synthetic.rain_presets import MIDDLE, NEAR, RainPreset
from edge_derain.formats import standalone_guard
from edge_derain.formats.standalone import write_standalone
from edge_derain.runtime.checks.preservation.scenes import render_built_in_scenes
from edge_derain.runtime.checks.standalone import (
    FIXED_LIMITS,
    build_video_frames,
    measure_standalone,
    run_like_standalone,
)
from edge_derain.runtime.inference.backends.imports import import_onnxruntime, import_openvino
from edge_derain.runtime.inference.backends.openvino import get_compile_options
from edge_derain.runtime.inference.standalone import OnnxSession, run_standalone

MAX_WINDOW_RMS = FIXED_LIMITS["standalone_window"].max
SESSION_FACTORIES = {
    "onnxruntime": OnnxSession.from_onnxruntime,
    "openvino": OnnxSession.from_openvino,
}


@pytest.fixture(scope="module")
def load_runner(tmp_path_factory):
    """A function of a shipped model's name that returns its `LoadedModel` in ONNX Runtime."""

    @functools.cache
    def load(name):
        bundle = write_benchmark_bundle(load_model(name), name, tmp_path_factory.mktemp(name))
        return Derainer(bundle, "onnxruntime", threads=1).image_model

    return load


def write_model(loaded, size, for_tensorrt=False):
    graph = load_model(loaded.model.name).quantized
    return write_standalone(graph, loaded.model, loaded.tables, size, {}, for_tensorrt)


def render_clip(size, frame_count):
    scene = cv2.convertScaleAbs(skimage.data.coffee()[100:, 100:], alpha=0.7)[: size[1], : size[0]]
    scenes, preset = np.stack([scene] * frame_count), RainPreset((MIDDLE, NEAR), edited=True)
    return [*render_rainy_clip(scenes, preset, np.random.default_rng(0))[0]]


def assert_identical_to_runner(loaded, frames):
    height, width, _ = frames[0].shape
    session = OnnxSession.from_onnxruntime(write_model(loaded, (width, height)), threads=1)
    results = [*run_standalone(session, frames)]
    expected_results = run_like_standalone(loaded, frames)
    for frame, (image, sigma), expected in zip(frames, results, expected_results, strict=True):
        np.testing.assert_array_equal(image, expected.image)
        # Where the guard withholds the residual, the two round its luma differently.
        is_derained = (image != frame).any(axis=2) | (loaded.kind == "image")
        np.testing.assert_array_equal(sigma[is_derained], expected.sigma[is_derained])
        assert sigma.mean() == pytest.approx(expected.sigma.mean(), rel=0.01)
    return [image for image, _ in results]


@settings(max_examples=5)
@given(st.integers(1, 70), st.integers(1, 70))
def test_image_model_is_identical_to_runner_at_any_size(load_runner, width, height):
    frame = render_clip((70, 70), 1)[0][:height, :width].copy()
    assert_identical_to_runner(load_runner("realtime"), [frame])


@pytest.mark.parametrize("frame_count", [1, 2, 12])
def test_video_model_is_identical_to_runner_without_padding(load_runner, frame_count):
    frames = render_clip((96, 64), frame_count)
    images = assert_identical_to_runner(load_runner("video"), frames)
    assert frame_count < 3 or cv2.PSNR(images[-2], frames[-2]) < 35


def test_video_model_restores_large_object_like_runner(load_runner):
    frames = render_clip((128, 64), 6)
    frames[3][20:44, 40:100] += np.minimum(255 - frames[3][20:44, 40:100], 90)
    images = assert_identical_to_runner(load_runner("video"), frames)
    assert cv2.PSNR(images[3][24:40, 44:96], frames[3][24:40, 44:96]) > 30


def test_video_model_derains_duplicate_frames_against_same_history(load_runner):
    loaded, frames = load_runner("video"), render_clip((96, 64), 6)
    session = OnnxSession.from_onnxruntime(write_model(loaded, (96, 64)), threads=1)
    expected = [image for image, _ in run_standalone(session, frames)]
    duplicated = [frame for frame in frames for _ in range(3)]
    actual = [image for image, _ in run_standalone(session, duplicated)]
    np.testing.assert_array_equal(actual[2::3], expected)


def test_video_model_forgets_history_in_long_static_scene(load_runner):
    """After MAX_REPEAT_COUNT duplicates, the unchanged content is the scene."""
    loaded, frames = load_runner("video"), render_clip((96, 64), 3)
    session = OnnxSession.from_onnxruntime(write_model(loaded, (96, 64)), threads=1)
    images = [image for image, _ in run_standalone(session, frames + [frames[-1]] * 14)]
    assert cv2.PSNR(images[-2], frames[-1]) > cv2.PSNR(images[2], frames[-1]) + 10


@pytest.mark.parametrize("name", ["realtime", "video"])
@pytest.mark.parametrize(
    ("runtime", "for_tensorrt"),
    [("openvino", False), ("onnxruntime", False), ("onnxruntime", True)],
)
def test_standalone_model_is_close_to_runner_at_odd_size(load_runner, name, runtime, for_tensorrt):
    loaded, frames = load_runner(name), render_clip((101, 67), 4)
    content = write_model(loaded, (101, 67), for_tensorrt)
    onnx.checker.check_model(content, full_check=True)
    results = [*run_standalone(SESSION_FACTORIES[runtime](content, 1), frames)]
    differences = measure_standalone(loaded, frames, results)
    assert differences["reference_image"] < 1
    assert differences["standalone_window"] <= MAX_WINDOW_RMS
    assert differences["standalone_sigma_ratio"] == pytest.approx(1, abs=0.05)


def run_video_scenes(loaded):
    """Return the check's frames, with figures and vehicles, and the results in OpenVINO."""
    frames = build_video_frames(251, 333)
    session = OnnxSession.from_openvino(write_model(loaded, (333, 251)), threads=1)
    return frames, [*run_standalone(session, frames)]


@pytest.fixture(scope="module")
def video_scene_run(load_runner):
    return run_video_scenes(load_runner("video"))


def keep_image(image):
    pass


def erase_smallest_figure(image):
    """Subtract a pale figure 12 pixels tall from the scene's frame 6, which is the last result."""
    instance = render_built_in_scenes("video")[0].clean_frames[6].instances[0]
    image[instance.box] = (image[instance.box] - instance.contrast).clip(0, 255)


def zero_last_column(image):
    image[:, -1] = 0


def darken_first_row(image):
    image[0] -= np.minimum(image[0], 50)


@pytest.mark.parametrize(
    "corrupt", [keep_image, erase_smallest_figure, zero_last_column, darken_first_row]
)
def test_window_metric_detects_local_error_in_one_frame(load_runner, video_scene_run, corrupt):
    frames, results = copy.deepcopy(video_scene_run)
    corrupt(results[-1][0])
    window_rms = measure_standalone(load_runner("video"), frames, results)["standalone_window"]
    assert (window_rms <= MAX_WINDOW_RMS) == (corrupt is keep_image)


def test_window_metric_detects_disabled_motion_guard(load_runner, monkeypatch):
    loaded = load_runner("video")
    # The shipped model is sure enough of these scenes that the default guard never acts.
    monkeypatch.setattr(standalone_guard.guard, "MAX_MEAN_SIGMA", 3)
    with monkeypatch.context() as patch:
        patch.setattr(standalone_guard.guard, "MAX_UNEXPLAINED", 255)
        frames, results = run_video_scenes(loaded)
    assert measure_standalone(loaded, frames, results)["standalone_window"] > MAX_WINDOW_RMS


@pytest.mark.parametrize("name", ["umffnet-t", "realtime", "video"])
def test_standalone_convolutions_are_int8_in_both_runtimes(load_runner, name, tmp_path):
    content = write_model(load_runner(name), (45, 37))
    core = import_openvino().Core()
    compiled = core.compile_model(core.read_model(content), "CPU", get_compile_options(1))
    layers = [layer.get_rt_info() for layer in compiled.get_runtime_model().get_ordered_ops()]
    precisions = {
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) == "Convolution"
    }
    assert precisions and precisions <= {"u8", "i8"}

    options = import_onnxruntime().SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    import_onnxruntime().InferenceSession(content, options)
    op_types = {node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node}
    assert {op_type for op_type in op_types if "Conv" in op_type} == {"QLinearConv"}
