import json
import shutil
from dataclasses import replace

import pytest
from helpers import faulty_models

from edge_derain.api.export import export
from edge_derain.checkpoints.shipped import list_shipped_models
from edge_derain.formats.tflite import write_tflite
from edge_derain.runtime.inference.bundle import LIMITS, Bundle
from edge_derain.runtime.inference.tables import Tables
from edge_derain.uncertainty.tabulation import build_tables


@pytest.fixture
def run_check(cli):
    """Return a function that runs `check` and returns (status, verdicts, failed metric names)."""

    def run_command(*options):
        outcome = cli("check", "--json", *options)
        verdicts = {verdict["name"]: verdict for verdict in json.loads(outcome.out)["verdicts"]}
        findings = [finding for verdict in verdicts.values() for finding in verdict["findings"]]
        return outcome.status, verdicts, {f["name"] for f in findings if f["status"] == "fail"}

    return run_command


@pytest.fixture
def bundle_copy(export_bundle, tmp_path):
    return Bundle.open(shutil.copytree(export_bundle("arm"), tmp_path / "bundle"))


def export_checkpoint(checkpoint, directory):
    checkpoint.save(directory / "faulty.safetensors")
    return Bundle.open(
        export("arm", model=directory / "faulty.safetensors", out=directory / "out", report=False)
    )


@pytest.mark.parametrize("model", list_shipped_models())
def test_check_passes_every_shipped_model(run_check, export_bundle, model):
    is_exported = model in ("umffnet-t", "balanced", "realtime", "video")  # for tests/quality
    options = ("--bundle", export_bundle("x86", model)) if is_exported else ("--model", model)
    status, verdicts, failures = run_check(*options)
    assert (status, failures) == (0, set())
    for name in "files", "outputs", "drift", "preservation":
        assert verdicts[name]["status"] == "pass"
    assert "synthetic" in verdicts["calibration"]["reason"]
    if model.endswith("-rain100l"):
        assert verdicts["calibration"]["status"] == "not judged"
    else:
        assert verdicts["removal"]["status"] == "pass"


def test_strict_check_fails_model_whose_tables_were_fitted_on_other_rain(run_check):
    status, _, failures = run_check("--model", "realtime-rain100l", "--strict")
    assert (status, failures) == (1, set())


def test_check_summary_lists_shown_and_untested_claims(cli, export_bundle):
    outcome = cli("check", "--bundle", export_bundle("arm"), "--size", "501x700", "--size", "9x5")
    assert outcome.status == 0 and outcome.out.count("size         PASS") == 2
    last_line = outcome.out.splitlines()[-1]
    assert last_line.startswith(
        "No check failed. Shown: realtime: INT8 matches the float model, on the probe. "
        "realtime: rain"
    )
    assert (
        "synthetic" in last_line
        and "Real rain on your camera is untested" in last_line
        and "check --footage" in last_line
    )


def test_check_names_corrupt_file(cli, bundle_copy):
    model = bundle_copy.directory / bundle_copy.models[0].artifacts[0].files[0]
    content = bytearray(model.read_bytes())
    content[len(content) // 2] ^= 1
    model.write_bytes(content)
    outcome = cli("check", "--bundle", bundle_copy.directory)
    assert outcome.status == 1 and f"{model} has changed" in outcome.out
    assert "PASS" not in outcome.out


@pytest.mark.parametrize("factor", [0.5, 2])
def test_check_detects_tables_modified_after_export(run_check, bundle_copy, factor):
    name = bundle_copy.models[0].artifacts[0].tables
    tables = Tables.from_bytes(bundle_copy.read(name))
    faulty_models.rewrite_bundle_file(
        bundle_copy, name, build_tables(tables.alpha * factor, tables.beta, tables.sigma).to_bytes()
    )
    status, verdicts, failures = run_check("--bundle", bundle_copy.directory)
    assert (status, verdicts["files"]["status"]) == (1, "pass")
    assert "reference_width_ratio" in failures


def test_check_uses_built_in_scenes_with_user_pairs(run_check, export_bundle, pairs_directory):
    options = "--bundle", export_bundle("arm"), "--data", pairs_directory
    status, verdicts, failures = run_check(*options, "--limit=image_figure_contrast=0.99:")
    assert (status, failures) == (1, {"image_figure_contrast"})
    assert "The worst case is a" in verdicts["preservation"]["reason"]


def test_check_does_not_judge_preservation_of_older_bundle(run_check, bundle_copy):
    limits = json.loads(bundle_copy.read(LIMITS))
    older = {k: v for k, v in limits.items() if not k.startswith(("image_", "video_", "confident"))}
    faulty_models.rewrite_bundle_file(bundle_copy, LIMITS, json.dumps(older).encode())
    status, verdicts, _ = run_check("--bundle", bundle_copy.directory)
    assert (status, verdicts["calibration"]["status"]) == (0, "pass")
    assert verdicts["preservation"]["status"] == "not judged"
    assert "Export it again" in verdicts["preservation"]["reason"]
    assert run_check("--bundle", bundle_copy.directory, "--strict")[0] == 1


def test_check_detects_replaced_network(run_check, bundle_copy):
    (model,) = write_tflite(faulty_models.make_coarse_layer_checkpoint().quantized)
    faulty_models.rewrite_bundle_file(
        bundle_copy, bundle_copy.models[0].artifacts[0].files[0], model
    )
    status, _, failures = run_check("--bundle", bundle_copy.directory)
    assert status == 1 and "reference_image" in failures


@pytest.mark.parametrize(
    ("make_checkpoint", "cause"),
    [
        (lambda: faulty_models.make_scaled_width_checkpoint(0.5), "sigma_ratio"),
        (lambda: faulty_models.make_scaled_width_checkpoint(2), "sigma_ratio"),
        (faulty_models.make_constant_codes_checkpoint, "ause_ratio"),
        (faulty_models.make_coarse_layer_checkpoint, "psnr_loss"),
    ],
    ids=["halved", "doubled", "constant", "coarse"],
)
def test_check_reports_pre_export_fault_as_drift(run_check, tmp_path, make_checkpoint, cause):
    checkpoint = make_checkpoint()
    # Treat it as a model for non-synthetic rain, whose calibration the probe cannot evaluate.
    fitted = {k: v for k, v in checkpoint.calibration.items() if k != "only_synthetic_rain"}
    bundle = export_checkpoint(replace(checkpoint, calibration=fitted), tmp_path)
    status, verdicts, failures = run_check("--bundle", bundle.directory)
    assert [v["status"] for v in verdicts.values()][:5] == [
        "pass",
        "pass",
        "fail",
        *["not judged"] * 2,
    ]
    assert status == 1 and cause in failures


def test_check_evaluates_removal_and_calibration_on_user_pairs(
    run_check, export_bundle, pairs_directory
):
    options = "--bundle", export_bundle("arm"), "--data", pairs_directory
    status, verdicts, _ = run_check(*options)
    assert (status, verdicts["outputs"]["status"]) == (0, "pass")
    assert "on the given pairs" in verdicts["removal"]["reason"]
    assert verdicts["calibration"]["status"] == "not judged"
    assert "10 of the 20" in verdicts["calibration"]["reason"]
    assert run_check(*options, "--strict")[0] == 1

    limits = "--limit=pictures=10:", "--limit=coverage_90=:0.1", "--limit=psnr_gain=40:"
    status, _, failures = run_check(*options, *limits)
    assert status == 1 and {"coverage_90", "psnr_gain"} <= failures
