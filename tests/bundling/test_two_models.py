"""Bundles that hold an image model and a video model."""

import shutil

import cv2
import numpy as np
import pytest
import skimage.data

import edge_derain
from edge_derain.api.defaults import DEFAULT_MODELS
from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.evaluation.comparison import load_bundled_checkpoint
from edge_derain.models.architectures import get_architecture
from edge_derain.runtime.checks.probe import Probe
from edge_derain.runtime.inference.bundle import Bundle

FRAME_COUNT = 8


@pytest.fixture(scope="module")
def two_model_bundle(export_bundle):
    return export_bundle("x86", "realtime", "video")


@pytest.fixture(scope="module")
def clips_directory(tmp_path_factory):
    """Three clips of a still scene under streaks that last one frame."""
    directory, rng = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    for index, split in enumerate(("train", "val", "test")):
        clean = skimage.data.coffee()[100 * index :, 100:][:64, :80] // 2
        for frame in range(FRAME_COUNT):
            rainy = clean.copy()
            for row, column in rng.integers((50, 78), size=(20, 2)):
                rainy[row : row + 14, column : column + 2] += 50
            for subdirectory, image in ("rain", rainy), ("clean", clean):
                (directory / split / subdirectory).mkdir(parents=True, exist_ok=True)
                cv2.imwrite(
                    str(directory / split / subdirectory / f"{frame}.png"), image[..., ::-1]
                )
    return directory


def test_default_models_are_one_image_and_one_video_model():
    kinds = [get_architecture(load_model(name).architecture).kind for name in DEFAULT_MODELS]
    assert kinds == ["image", "video"]


def test_two_model_bundle_has_probe_per_model_and_passes_check(two_model_bundle):
    bundle = Bundle.open(two_model_bundle)
    images, video = (Probe.from_bundle(bundle, model) for model in bundle.models)
    assert set(images.clips) == {1} and min(video.clips) > 2
    checked = edge_derain.check(two_model_bundle)
    assert checked.passed and [model.name for model in checked.models] == ["realtime", "video"]


def test_evaluate_passes_neighbouring_frames_to_video_model(
    two_model_bundle, clips_directory, tmp_path
):
    non_consecutive_directory = shutil.copytree(clips_directory / "test", tmp_path / "apart")
    for path in [*non_consecutive_directory.glob("*/*.png")]:
        path.rename(path.with_stem(f"{path.stem}00"))
    consecutive, non_consecutive = (
        edge_derain.evaluate(two_model_bundle, data=d).results
        for d in (clips_directory, non_consecutive_directory)
    )

    image, video = "openvino-int8 on openvino", "video: openvino-int8 on openvino"
    assert consecutive[image].psnr_y == pytest.approx(non_consecutive[image].psnr_y)
    assert consecutive[video].psnr_y > non_consecutive[video].psnr_y + 1
    simulated = edge_derain.evaluate("video", data=clips_directory).results["INT8, simulated"]
    # ONNX Runtime rounds as the simulation does, while OpenVINO fuses some roundings.
    exported = consecutive["video: onnxruntime-int8 on onnxruntime"]
    assert simulated.psnr_y == pytest.approx(exported.psnr_y, abs=0.5)


def test_drift_evaluates_video_model_only_on_clips(
    export_bundle, clips_directory, pairs_directory, tmp_path
):
    bundle = export_bundle("arm", "realtime", "video", evaluate=False)

    def list_probe_usage(data):
        report = edge_derain.drift(bundle, data=data, out=tmp_path)
        return [(model.model, "probe" in model.data) for model in report.bundles]

    assert list_probe_usage(clips_directory) == [("realtime", False), ("video", False)]
    assert list_probe_usage(pairs_directory) == [("realtime", False), ("video", True)]


def test_export_calibrates_video_model_only_on_clips(
    clips_directory, pairs_directory, small_probe, tmp_path
):
    def export_with_data(data):
        directory = edge_derain.export(
            "x86", model="video", data=data, out=tmp_path / "b", report=False
        )
        bundle = Bundle.open(directory)
        (model,) = bundle.models
        checkpoint = load_bundled_checkpoint(bundle, model)
        return checkpoint.calibration["int8/sigma"], Probe.from_bundle(bundle, model)

    shipped = load_model("video").calibration["int8/sigma"]
    sigma, probe = export_with_data(clips_directory)
    assert (sigma != shipped).any() and probe.clips == [FRAME_COUNT // 2] * 2
    sigma, probe = export_with_data(pairs_directory)
    assert (sigma == shipped).all() and "built-in" in probe.description
