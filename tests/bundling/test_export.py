import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from edge_derain import Derainer
from edge_derain.bundling.profiles import load_profile
from edge_derain.bundling.staging import staging_directory
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.shipped import find_model
from edge_derain.formats.table import FORMATS
from edge_derain.quantization.ranges import with_residual_offset
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import Bundle

TARGETS = "jetson", "x86", "arm"
PROFILE = 'name = "kiosk"\nformats = ["{}"]\nbackends = ["onnxruntime"]\nrequirements = ["numpy"]\n'


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


@pytest.fixture
def run_export(cli, tmp_path):
    def run_command(*options, target="arm", model="realtime"):
        return cli(
            "export", "--target", target, "--model", model, "--out", tmp_path / "out", *options
        )

    return run_command


@pytest.fixture
def existing_bundle(export_bundle, tmp_path):
    return shutil.copytree(export_bundle("x86"), tmp_path / "out")


@pytest.fixture
def float_model(tmp_path):
    checkpoint = Checkpoint.load(find_model("realtime"))
    path = tmp_path / "float.safetensors"
    Checkpoint(checkpoint.architecture, checkpoint.weights, checkpoint.float_provenance).save(path)
    return path


@pytest.mark.parametrize("model", ["umffnet-t", "realtime"])
def test_exported_artifacts_have_similar_psnr(cli, export_bundle, pairs_directory, model):
    scores = {}
    for target in TARGETS:
        # scripts/demo.sh evaluates UMFFNet-T for Jetson, which is slow in the CPU fallback.
        bundle = export_bundle(target, model, evaluate=(target, model) != ("jetson", "umffnet-t"))
        result = cli("evaluate", bundle, "--data", pairs_directory, "--json")
        scores |= {
            name: metrics["psnr_y"] for name, metrics in json.loads(result.out)["results"].items()
        }
    rainy = scores.pop("rainy input")
    assert len(scores) == len(FORMATS)
    assert min(scores.values()) > rainy + 4
    assert np.ptp([score for name, score in scores.items() if "int8" in name]) < 0.1


@pytest.mark.parametrize("target", TARGETS)
def test_bundle_accepts_any_frame_size(export_bundle, target):
    derain = Derainer(export_bundle(target))
    for size in (1, 1), (3, 70), (65, 2), (50, 51):
        result = derain(np.full((*size, 3), 90, np.uint8))
        assert result.image.shape == (*size, 3) and result.sigma.shape == size
        assert np.abs(result.image - 90.0).mean() < 2


def test_manifest_records_fallback_verification_backend(export_bundle):
    for target in TARGETS:
        for artifact in Bundle.open(export_bundle(target)).models[0].artifacts:
            assert artifact.verified["stand_in"] == (target == "jetson")


def test_runner_works_without_training_dependencies(export_bundle, rainy_pairs, tmp_path):
    bundle, rainy = export_bundle("arm"), rainy_pairs[0][0]
    cv2.imwrite(str(tmp_path / "in.png"), rainy[..., ::-1])
    for name in "torch", "scipy", "onnx", "pydantic":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    command = [sys.executable, bundle / "run.pyz", "run", "in.png", "--out", "out.png"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    written = cv2.imread(str(tmp_path / "out.png"))[..., ::-1]
    np.testing.assert_array_equal(written, Derainer(bundle)(rainy).image)
    assert (bundle / "run.pyz").stat().st_size < 300_000


def test_run_builds_default_bundle_once(cli, pairs_directory, small_probe, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_DERAIN_CACHE", str(tmp_path / "cache"))
    first, second = (
        cli("run", pairs_directory / "rain/0.png", "--model", "realtime", "--out", tmp_path / name)
        for name in ("1.png", "2.png")
    )
    assert "Building" in first.err and "Building" not in second.err
    assert (tmp_path / "1.png").read_bytes() == (tmp_path / "2.png").read_bytes()


def test_export_of_float_checkpoint_requires_data_and_quantizes(
    run_export, float_model, pairs_directory
):
    rejected = run_export(model=float_model)
    assert rejected.status == 2 and "edge-derain quantize" in rejected.err
    # After three steps and a fit on two small images, float and INT8 differ in coverage.
    limits = "--limit", "coverage_shift=-0.2:0.2", "--limit", "area_increase=:0.2"
    accepted = run_export("--data", pairs_directory, "--steps", 3, *limits, model=float_model)
    assert accepted.status == 0 and "model-int8.tflite" in accepted.out and "MB" in accepted.out


def test_export_rejects_corrupt_test_image_before_quantizing(
    run_export, float_model, pairs_directory, tmp_path
):
    for split in "train", "test":
        shutil.copytree(pairs_directory, tmp_path / "data" / split)
    (tmp_path / "data/test/rain/3.png").write_text("")
    result = run_export("--data", tmp_path / "data", "--steps", 1, model=float_model)
    assert result.status == 2 and "3.png" in result.err and "Training" not in result.err


@pytest.mark.parametrize("name", ["onnxruntime-int8", "onnx-fp16"])
def test_export_reads_profile_with_bom_and_crlf(
    run_export, float_model, small_probe, tmp_path, name
):
    (tmp_path / "p.toml").write_text(PROFILE.format(name), "utf-8-sig", newline="\r\n")
    model = float_model if name == "onnx-fp16" else "realtime"
    assert run_export(target=tmp_path / "p.toml", model=model).status == 0
    bundle = Bundle.open(tmp_path / "out")
    assert (bundle.target, [artifact.format for artifact in bundle.models[0].artifacts]) == (
        "kiosk",
        [name],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PROFILE.format("onnx-fp16").replace("formats", "formts").encode(), "formts"),
        (PROFILE.format("onnx-fp16").replace("kiosk", "../up").encode(), "name"),
        (PROFILE.format("coreml").encode(), "the formats are"),
        (PROFILE.format("tflite-int8").encode(), "needs 'litert'"),
        (b"# K\xf6ln", "Save it as UTF-8"),
        (b"name = ", "not valid TOML"),
    ],
)
def test_load_profile_error_names_invalid_field(tmp_path, content, message):
    (tmp_path / "p.toml").write_bytes(content)
    with pytest.raises(DerainError, match=message):
        load_profile(str(tmp_path / "p.toml"))


def test_export_with_unknown_target_lists_built_in_targets(run_export):
    result = run_export(target="toaster")
    assert result.status == 2 and "arm, jetson, x86" in result.err


def test_export_rejects_incorrect_artifact_and_keeps_existing_bundle(
    run_export, existing_bundle, monkeypatch
):
    before, artifact_format = read_files(existing_bundle), FORMATS["tflite-int8"]

    def write_with_wrong_offset(graph, options):
        return artifact_format.write(
            with_residual_offset(graph, graph.residual_offset + 3), options
        )

    monkeypatch.setitem(
        FORMATS, "tflite-int8", replace(artifact_format, write=write_with_wrong_offset)
    )
    result = run_export()
    assert result.status == 1 and "differs from the simulation" in result.err
    assert read_files(existing_bundle) == before


def test_staging_restores_bundle_after_interrupt_between_renames(existing_bundle, monkeypatch):
    before, rename = read_files(existing_bundle), Path.rename

    def rename_or_interrupt(path, target):
        if path.name.endswith(".new"):
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_or_interrupt)
    with pytest.raises(KeyboardInterrupt), staging_directory(existing_bundle):
        pass
    assert read_files(existing_bundle) == before


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_export_does_not_replace_non_bundle_directory(run_export, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"name": "mine"}')
    result = run_export()
    assert result.status == 2 and "is not a bundle" in result.err
    assert [*read_files(tmp_path / "out")] == [Path(name)]


def test_export_does_not_replace_working_directory(run_export, existing_bundle, monkeypatch):
    monkeypatch.chdir(existing_bundle)
    result = run_export()
    assert result.status == 2 and "working directory" in result.err


def test_export_does_not_delete_user_file_inside_bundle(run_export, existing_bundle):
    (existing_bundle / "clean.png").write_text("mine")
    result = run_export()
    assert result.status == 2 and "clean.png" in result.err
    assert (existing_bundle / "clean.png").exists()


def test_export_warns_about_non_commercial_weights(
    run_export, export_bundle, small_probe, tmp_path
):
    assert "non-commercial" in run_export(model="realtime-rain100l").err
    assert "non-commercial" in (tmp_path / "out/README.md").read_text()
    assert "non-commercial" not in (export_bundle("arm") / "README.md").read_text()
