"""Files written by release 0.6.0 must stay readable. Never regenerate them.

- bundle-format-2.tar.xz: `export` of `realtime` and `video` for `arm`, with no report and a probe
  of 64 x 64 crops of calibration/photos. Its two checkpoints have format 3.
- site-calibration-format-1.npz: `calibrate` with that bundle, on 91 frames of synthetic rain.
- release-0.6.0-results.npz: four input frames, and that release's results for them, with its
  stream's alignment and guard switched off.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from edge_derain import Derainer
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.evaluation.predictors import make_float_stream_factory
from edge_derain.runtime.inference.bundle import Bundle
from edge_derain.runtime.inference.site_calibration import SiteCalibration
from edge_derain.runtime.inference.temporal import stream as stream_module

DIRECTORY = Path(__file__).parent
SITE_CALIBRATION = DIRECTORY / "site-calibration-format-1.npz"
CHECKPOINTS = {"realtime": "checkpoint.safetensors", "video": "video/checkpoint.safetensors"}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(DIRECTORY / "bundle-format-2.tar.xz", directory, filter="data")
    return directory / "bundle"


@pytest.fixture(scope="module")
def recorded():
    with np.load(DIRECTORY / "release-0.6.0-results.npz") as arrays:
        return dict(arrays)


@pytest.fixture
def without_guard_or_alignment(monkeypatch):
    """These change between releases, and are no part of a stored file."""
    monkeypatch.setattr(stream_module, "find_protected_mask", lambda *_: None)
    monkeypatch.setattr(stream_module, "Aligner", lambda: None)


def assert_matches_recorded(results, recorded, name):
    """Compare by mean error, because another CPU may round a few values differently."""
    images, sigmas = map(np.array, zip(*((r.image, r.sigma) for r in results), strict=True))
    expected_images, expected_sigmas = recorded[f"{name}/image"], recorded[f"{name}/sigma"]
    assert images.shape == expected_images.shape
    assert np.abs(images - expected_images.astype(int)).mean() < 0.1
    assert np.abs(sigmas / expected_sigmas - 1).mean() < 0.02


def assert_contains(actual, expected):
    """Assert that two JSON values are equal, except for additional keys in `actual`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_bundle_format_2_manifest_keeps_every_key(bundle):
    stored = json.loads((bundle / "manifest.json").read_bytes())
    assert (stored.pop("format_version"), stored.pop("edge_derain")) == (2, "0.6.0")
    assert_contains(json.loads(Bundle.open(bundle).to_manifest()), stored)


def test_bundle_format_2_passes_check_for_both_models(cli, bundle):
    result = cli("check", "--bundle", bundle, "--json")
    assert result.status == 0
    assert [model["name"] for model in json.loads(result.out)["models"]] == [*CHECKPOINTS]
    outputs = [v["status"] for v in json.loads(result.out)["verdicts"] if v["name"] == "outputs"]
    assert outputs == ["pass", "not judged"]


@pytest.mark.usefixtures("without_guard_or_alignment")
def test_bundle_format_2_gives_recorded_results(bundle, recorded):
    derain, frames = Derainer(bundle), recorded["frames"]
    assert_matches_recorded(
        (derain(frame, always_on=True) for frame in frames), recorded, "bundle/realtime"
    )
    assert_matches_recorded(derain.stream(frames, always_on=True), recorded, "bundle/video")


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_format_3_keeps_every_array_when_saved_again(bundle, name):
    path = bundle / CHECKPOINTS[name]
    checkpoint, stored = Checkpoint.load(path), safetensors.numpy.load_file(path)
    saved = safetensors.numpy.load(checkpoint.to_bytes())
    for key in stored.keys() - {"sha256"}:
        np.testing.assert_array_equal(saved[key], stored[key], key, strict=True)
    models = json.loads((bundle / "manifest.json").read_bytes())["models"]
    (provenance,) = (model["provenance"] for model in models if model["name"] == name)
    assert_contains(checkpoint.provenance, provenance)


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.usefixtures("without_guard_or_alignment")
def test_checkpoint_format_3_gives_recorded_results(bundle, recorded, name):
    stream = make_float_stream_factory(Checkpoint.load(bundle / CHECKPOINTS[name]))()
    results = [result for frame in recorded["frames"] for result in stream.push(frame)]
    assert_matches_recorded([*results, *stream.flush()], recorded, f"float/{name}")


def test_site_calibration_format_1_keeps_every_array_when_saved_again(tmp_path):
    SiteCalibration.load(SITE_CALIBRATION).save(tmp_path / "saved.npz")
    with np.load(SITE_CALIBRATION) as stored, np.load(tmp_path / "saved.npz") as saved:
        for key in stored.keys() - {"format_version"}:
            np.testing.assert_array_equal(saved[key], stored[key], key)


@pytest.mark.usefixtures("without_guard_or_alignment")
def test_site_calibration_format_1_gives_recorded_results(bundle, recorded):
    derain = Derainer(bundle, calibration=SITE_CALIBRATION)
    results = derain.stream(recorded["frames"], always_on=True)
    assert_matches_recorded(results, recorded, "site/video")
