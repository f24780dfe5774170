"""`export` as a gate for CI: preservation, several targets, `strict`, JSON output and `threads`."""

import inspect
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from helpers import faulty_models
from helpers.report_page import ParsedPage

import edge_derain
from edge_derain.api import export as export_module
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.report.output import read_report
from edge_derain.runtime.inference.backends.base import Backend
from edge_derain.runtime.inference.bundle import CHECKPOINT, Bundle
from edge_derain.training import qat


@pytest.fixture
def export_erasing_model(cli, small_probe, tmp_path):
    """Exports a harmful model with a small probe, and returns the result and its verdicts."""

    def export_model(target, only_int8):
        model, bundle = tmp_path / "harmful.safetensors", tmp_path / "bundle"
        faulty_models.make_erasing_checkpoint(only_int8=only_int8).save(model)
        result = cli("export", "--target", target, "--model", model, "--out", bundle)
        return result, {
            artifact.name: next(v for v in artifact.verdicts if v.name == "preservation")
            for artifact in read_report(bundle).bundles[0].artifacts
        }

    return export_model


def test_export_fails_preservation_of_model_that_erases_figures(export_erasing_model, tmp_path):
    result, verdicts = export_erasing_model("arm", only_int8=False)
    assert result.status == 1 and "preservation fails for harmful (tflite-int8)" in result.err
    verdict = verdicts["tflite-int8"]
    assert {f.name: f.status for f in verdict.findings}["video_figure_contrast"] == "fail"
    assert "training is the cause" in verdict.reason and "Next:" not in result.out
    page = ParsedPage(tmp_path / "bundle/report.html")
    assert "The worst case of preservation" in page.text and "is erased or damaged" in page.text
    assert "Do not deploy this yet" in page.text and "trained or quantized again" in page.text


@pytest.mark.slow
def test_export_fails_preservation_if_only_int8_artifact_erases_figures(export_erasing_model):
    result, verdicts = export_erasing_model("jetson", only_int8=True)
    assert result.status == 1 and "preservation fails for harmful (tensorrt-int8)" in result.err
    assert verdicts["onnx-fp16"].status == "pass"
    assert "the conversion is the cause" in verdicts["tensorrt-int8"].reason


@pytest.mark.slow
def test_export_quantizes_once_for_several_targets(
    pairs_directory, small_probe, tmp_path, monkeypatch
):
    checkpoint, model = faulty_models.load_valid_checkpoint(), tmp_path / "float.safetensors"
    Checkpoint(checkpoint.architecture, checkpoint.weights, checkpoint.float_provenance).save(model)
    monkeypatch.setattr(qat, "CALIBRATION_BATCH_COUNT", 2)
    quantize, calls = qat.quantize, []
    monkeypatch.setattr(qat, "quantize", lambda *args: calls.append(args) or quantize(*args))

    directories = edge_derain.export(
        ["x86", "arm"], model=model, data=pairs_directory, steps=1, out=tmp_path, report=False
    )
    assert directories == [tmp_path / "x86", tmp_path / "arm"] and len(calls) == 1
    x86, arm = map(Bundle.open, directories)
    assert (x86.target, arm.target) == ("x86", "arm")
    assert x86.hashes[CHECKPOINT] == arm.hashes[CHECKPOINT]
    calibration = Checkpoint.load(arm.directory / CHECKPOINT).calibration
    assert "tflite-int8/sigma" in calibration


def test_export_limits_threads_of_runtime_and_restores_pytorch(small_probe, tmp_path, monkeypatch):
    run, thread_counts, initial_count = Backend.run, set(), torch.get_num_threads()

    def record_thread_counts(backend, *args, **kwargs):
        thread_counts.update([backend.threads, torch.get_num_threads()])
        return run(backend, *args, **kwargs)

    monkeypatch.setattr(Backend, "run", record_thread_counts)
    directory = edge_derain.export("arm", model="realtime", out=tmp_path, threads=3, report=False)
    assert directory == tmp_path
    assert thread_counts == {3} and torch.get_num_threads() == initial_count


@pytest.mark.slow
def test_strict_export_fails_on_unjudged_verdict_and_prints_only_json(
    cli, export_bundle, pairs_directory, tmp_path
):
    existing = shutil.copytree(export_bundle("arm"), tmp_path / "arm")
    original_hashes = Bundle.open(existing).hashes
    options = "--model", "realtime", "--data", pairs_directory, "--out", tmp_path
    result = cli("export", "--target", "x86", "--target", "arm", *options, "--strict", "--json")

    assert result.status == 1 and "calibration is not judged for realtime" in result.err
    output = json.loads(result.out)
    assert not output["passed"]
    assert [bundle["directory"] for bundle in output["bundles"]] == [
        str(tmp_path / "x86"),
        str(tmp_path / "arm.failed"),
    ]
    (artifact,) = output["bundles"][1]["artifacts"]
    assert {verdict["status"] for verdict in artifact["verdicts"]} == {"pass", "not judged"}
    assert artifact["size_bytes"] == (existing / "model-int8.tflite").stat().st_size
    assert Bundle.open(existing).hashes == original_hashes


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([], {}, "at least one `target`"),
        (["arm", "arm"], {}, "Two targets are named arm"),
        (["arm", "toaster"], {}, "Unknown target"),
        ("arm", {"threads": 0}, "threads must be"),
        ("arm", {"size": (8, 8)}, "`size` must be"),
        ("arm", {"strict": True, "report": False}, "`report` must be true"),
    ],
)
def test_export_rejects_invalid_arguments_before_writing(tmp_path, target, options, message):
    with pytest.raises(edge_derain.DerainError, match=message):
        edge_derain.export(target, out=tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_export_of_several_targets_rejects_bundle_as_parent(export_bundle):
    with pytest.raises(edge_derain.DerainError, match="must not be modified"):
        edge_derain.export(["x86", "arm"], out=export_bundle("arm"))


@pytest.fixture
def export_over_existing_bundles(export_bundle, tmp_path, monkeypatch):
    """Replaces two bundles in `tmp_path`. `make_report(target)` stands in for the evaluation."""
    for target in "arm", "x86":
        shutil.copytree(export_bundle("arm"), tmp_path / target)

    def export_targets(make_report):
        def write_marker(models, profile, directory, *_, **__):
            (directory / "new").touch()
            return make_report(profile.name)

        monkeypatch.setattr(export_module, "write_bundle", write_marker)
        edge_derain.export(["arm", "x86"], model="realtime", out=tmp_path)

    return export_targets


def test_export_replaces_no_bundle_if_last_target_raises(export_over_existing_bundles, tmp_path):
    def make_report(target):
        if target == "x86":
            raise edge_derain.CheckFailedError("wrong results")

    with pytest.raises(edge_derain.CheckFailedError, match="wrong results"):
        export_over_existing_bundles(make_report)
    assert not any(tmp_path.rglob("new"))
    for target in "arm", "x86":
        Bundle.open(tmp_path / target).verify()


@pytest.mark.parametrize(("failing", "passing"), [("arm", "x86"), ("x86", "arm")])
def test_export_installs_passing_bundle_if_failed_directory_is_occupied(
    export_over_existing_bundles, tmp_path, failing, passing
):
    notes = tmp_path / f"{failing}.failed/notes.txt"
    notes.parent.mkdir()
    notes.touch()
    with pytest.raises(edge_derain.DerainError, match=f"{failing}.failed exists"):
        export_over_existing_bundles(lambda target: SimpleNamespace(passed=target == passing))
    assert [*tmp_path.rglob("new")] == [tmp_path / passing / "new"] and notes.exists()
    Bundle.open(tmp_path / failing).verify()


def test_export_overloads_declare_every_keyword_parameter():
    _, *parameters = inspect.signature(edge_derain.export).parameters.values()
    expected = {parameter.name: parameter.annotation for parameter in parameters}
    assert export_module._ExportOptions.__annotations__ == expected
