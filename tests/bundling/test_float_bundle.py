"""A network with no INT8 form, from its checkpoint to a checked bundle."""

import json

import numpy as np
import pytest
from helpers.pairs import write_pairs
from helpers.probes import use_small_probe

from edge_derain import Derainer, export
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.evaluation import recalibration
from edge_derain.evaluation.predictors import make_float_predictor
from edge_derain.runtime.inference.bundle import Bundle


@pytest.fixture(scope="module")
def float_bundle(udr_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("float") / "x86"
    limit = "image_dry_psnr=:"  # the untrained network changes every pixel
    with use_small_probe():  # each pair costs a whole tile
        return export("x86", model=udr_model, out=directory, limit=limit, report=False)


def test_float_bundle_matches_pytorch_at_any_frame_size(float_bundle, udr_model, rainy_pairs):
    bundle, predict = Bundle.open(float_bundle), make_float_predictor(Checkpoint.load(udr_model))
    assert [a.format for a in bundle.models[0].artifacts] == ["openvino-fp32", "onnxruntime-fp32"]
    rainy = rainy_pairs[0][0]
    for artifact in bundle.models[0].artifacts:
        derain = Derainer(bundle, artifact=artifact)
        for frame in rainy[:5, :3], np.tile(rainy, (3, 3, 1))[:270, :301]:
            result, (image, codes) = derain(frame, always_on=True), predict({"frame": frame})
            assert np.abs(image - frame.astype(int)).mean() > 1
            assert np.abs(result.image - image.astype(int)).mean() < 0.05
            assert np.abs(result.codes - codes.astype(int)).mean() < 0.05


def test_check_and_drift_evaluate_float_bundle(cli, float_bundle, rainy_pairs, tmp_path):
    verdicts = json.loads(cli("check", "--bundle", float_bundle, "--json").out)["verdicts"]
    assert [verdict["status"] for verdict in verdicts] == ["pass"] * 3 + ["not judged"] * 2 + [
        "pass"
    ]

    data = write_pairs(tmp_path / "pairs", rainy_pairs[:3])
    assert cli("drift", float_bundle, "--data", data, "--out", tmp_path / "out").status == 1
    (report,) = json.loads((tmp_path / "out/report.json").read_text())["bundles"]
    for artifact in report["artifacts"]:  # it is untrained, so it removes no rain
        assert [verdict["status"] for verdict in artifact["verdicts"][:2]] == ["pass", "fail"]


@pytest.mark.parametrize("command", [("export", "--target", "arm", "--model"), ("quantize",)])
def test_int8_export_of_float_only_model_fails_and_suggests_teacher_option(
    cli, udr_model, pairs_directory, tmp_path, command
):
    result = cli(*command, udr_model, "--data", pairs_directory, "--out", tmp_path / "out")
    assert result.status == 2 and "--teacher" in result.err
    assert not [*tmp_path.iterdir()]


def test_export_calibrates_float_bundle_on_clean_images(
    cli, udr_model, pairs_directory, small_probe, tmp_path, monkeypatch
):
    monkeypatch.setitem(recalibration.RAIN_SAMPLES_PER_IMAGE, "image", 2)
    options = "--target", "jetson", "--clean", pairs_directory / "clean", "--out", tmp_path
    assert "too little rain is removed" in cli("export", "--model", udr_model, *options).err
    assert [artifact.format for artifact in Bundle.open(tmp_path).models[0].artifacts] == [
        "tensorrt-fp32"
    ]
    assert json.loads((tmp_path / "probe/probe.json").read_text())["unfit"] is None
