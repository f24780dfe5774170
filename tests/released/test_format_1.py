"""Files written by release 0.1.0 must stay readable. Never regenerate the archive.

It is that release's `export --model realtime`, for the three CPU runtimes, with four small probe
pairs from the CC0 photograph calibration/photos/coffee.jpg.
Every release up to 0.5.0 wrote the same keys in the manifest, the probe and the limits.
"""

import json
import shutil
from pathlib import Path

import cv2
import pytest

from edge_derain import Derainer
from edge_derain.checkpoints import checkpoint as checkpoint_format
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.evaluation.predictors import make_float_predictor
from edge_derain.models.architectures import get_architecture
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.inference.bundle import Bundle

# Digests of the names and shapes of the weights in that release's own checkpoints.
RELEASED_SHAPES = {
    "balanced": "97d45fd906259c3d",
    "realtime": "171d665b4dc8c4ac",
    "umffnet-t": "1816e598a623e98f",
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(
        Path(__file__).with_name("bundle-format-1.tar.xz"), directory, filter="data"
    )
    return directory / "bundle"


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "litert"])
def test_bundle_format_1_matches_reference_outputs(cli, bundle, backend):
    assert cli("check", "--bundle", bundle, "--backend", backend).status == 0


def test_bundle_format_1_manifest_migrates_every_key(bundle, tmp_path):
    stored, opened = json.loads((bundle / "manifest.json").read_bytes()), Bundle.open(bundle)
    (tmp_path / "manifest.json").write_bytes(opened.to_manifest())
    assert Bundle.open(tmp_path).models == opened.models
    (model,) = json.loads(opened.to_manifest())["models"]
    assert stored["model"].items() <= model.items()
    assert (model["kind"], model["inputs"]) == ("image", {"frame": 3})
    for old, new in zip(stored["artifacts"], model["artifacts"], strict=True):
        assert old.items() <= new.items()


def test_bundle_format_1_derains_stream_frame_by_frame(bundle, rainy_pairs):
    derain, frames = Derainer(bundle), [rainy for rainy, _ in rainy_pairs[:3]]
    for frame, result in zip(frames, derain.stream(frames, always_on=True), strict=True):
        assert (result.image == derain(frame, always_on=True).image).all()


def test_bundle_format_1_supports_drift(cli, bundle, tmp_path):
    assert cli("drift", bundle, "--out", tmp_path).status == 0
    assert "realtime" in (tmp_path / "report.html").read_text()


def test_checkpoint_format_1_loads_and_saves_all_parts(bundle, rainy_pairs, tmp_path):
    Checkpoint.load(bundle / "checkpoint.safetensors").save(tmp_path / "again.safetensors")
    checkpoint = Checkpoint.load(tmp_path / "again.safetensors")
    assert checkpoint.quantized and checkpoint.calibration and checkpoint.get_data_terms()
    rainy, _ = rainy_pairs[0]
    image, _ = make_float_predictor(checkpoint)({"frame": rainy})
    assert (
        cv2.PSNR(image, Derainer(bundle)(rainy, always_on=True).image) > cv2.PSNR(image, rainy) + 6
    )


def test_checkpoint_format_1_supports_fine_tuning(cli, bundle, pairs_directory, tmp_path):
    options = "--data", pairs_directory, "--steps", 1, "--out", tmp_path
    assert cli("train", "--init", bundle / "checkpoint.safetensors", *options).status == 0
    assert Checkpoint.load(tmp_path / "model.safetensors").architecture == "realtime-1"


@pytest.mark.parametrize("name", RELEASED_SHAPES)
def test_checkpoint_format_1_architecture_names_keep_weight_shapes(name, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_format, "FORMAT_VERSION", 1)
        Checkpoint(name, {}, ()).save(tmp_path / "old.safetensors")
    network = get_architecture(Checkpoint.load(tmp_path / "old.safetensors").architecture).build()
    shapes = sorted((key, tuple(value.shape)) for key, value in network.state_dict().items())
    assert compute_sha256(str(shapes).encode()).startswith(RELEASED_SHAPES[name])
