import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import faulty_models
from helpers.report_page import ParsedPage
from helpers.runner import iter_rainy_scene_frames
from lib.video_files import write_video

import edge_derain
from edge_derain.report.devices import DeviceFile
from edge_derain.report.drift_report import DriftReport
from edge_derain.report.glossary import CALIBRATION_ROWS, EXPLANATIONS
from edge_derain.report.output import read_report
from edge_derain.report.sections import Member, Section
from edge_derain.runtime.checks.footage_errors import FootageSummary
from edge_derain.runtime.checks.result import CheckedModel, CheckResult
from edge_derain.runtime.checks.verdicts import METRIC_FORMATS, Verdict
from edge_derain.runtime.inference.bundle import Bundle

MARKUP = "<script>alert(1)"


def test_export_report_matches_check_metrics(cli, export_bundle):
    bundle = Bundle.open(export_bundle("arm"))
    (artifact,) = json.loads(bundle.read("report.json"))["bundles"][0]["artifacts"]
    checked = json.loads(cli("check", "--bundle", bundle.directory, "--json").out)

    def get_finding_values(verdicts):
        return {f["name"]: f["estimate"]["value"] for v in verdicts for f in v["findings"]}

    assert get_finding_values(artifact["verdicts"]) == pytest.approx(
        get_finding_values(checked["verdicts"][2:])
    )
    page = ParsedPage(bundle.directory / "report.html")
    assert len(page.links) > 15 and all(link.startswith(("data:", "#")) for link in page.links)


def test_report_names_faulty_layer_and_escapes_markup(cli, pairs_directory, tmp_path):
    model, bundle, output_path = (
        tmp_path / f"{MARKUP}.safetensors",
        tmp_path / "bundle",
        tmp_path / "out",
    )
    faulty_models.make_coarse_layer_checkpoint().save(model)
    result = cli("export", "--target", "arm", "--model", model, "--out", bundle)
    assert result.status == 1 and "FAIL" in result.out and "copy the directory" not in result.out
    assert "do not deploy" in result.err
    for subdirectory in "rain", "clean":
        (tmp_path / "pairs" / subdirectory).mkdir(parents=True)
        shutil.copy(
            pairs_directory / subdirectory / "0.png",
            tmp_path / "pairs" / subdirectory / f"{MARKUP}.png",
        )
    device = tmp_path / f"{MARKUP}.json"
    device.write_text(cli("check", "--bundle", bundle, "--json").out, "utf-16")  # as PowerShell

    result = cli(
        "drift", bundle, "--data", tmp_path / "pairs", "--device", device, "--out", output_path
    )
    assert result.status == 1 and "does not match the float model" in result.out
    layers = json.loads((output_path / "report.json").read_text())["bundles"][0]["lossiest_layers"]
    assert layers[0]["name"] == faulty_models.COARSE_LAYER
    page = ParsedPage(output_path / "report.html")
    assert "script" not in page.tags
    for text in f"{MARKUP} for arm", f"{MARKUP}.png", f"{MARKUP}.json", layers[0]["name"]:
        assert text in page.text


def test_drift_combines_bundles_and_fails_on_exceeded_latency_budget(
    cli, export_bundle, pairs_directory, tmp_path
):
    bench = "--size", "32x32", "--seconds", 0.01, "--budget-ms", 1e-6, "--json"
    (tmp_path / "bench.json").write_text(cli("bench", "--bundle", export_bundle("arm"), *bench).out)
    limits = tmp_path / "limits.toml"
    drift = "psnr_loss", "coverage_shift", "area_increase", "sigma_ratio", "ause_ratio"
    limits.write_text("".join(f"{name} = {{}}\n" for name in drift))
    shutil.copy(export_bundle("arm") / "report.json", tmp_path)  # an earlier report is replaced
    options = "--data", pairs_directory, "--limits", limits, "--device", tmp_path / "bench.json"

    result = cli(
        "drift", export_bundle("jetson"), export_bundle("arm"), *options, "--out", tmp_path
    )
    report = json.loads((tmp_path / "report.json").read_text())
    names = [artifact["name"] for bundle in report["bundles"] for artifact in bundle["artifacts"]]
    assert names == ["tensorrt-int8", "onnx-fp16", "tflite-int8"]
    assert result.status == 1 and "on a device" in report["summary"]
    assert "over the budget" in ParsedPage(tmp_path / "report.html").text


@pytest.mark.parametrize("content", ["", "[]", '{"verdicts": []}'])
def test_drift_rejects_invalid_device_file(cli, export_bundle, tmp_path, content):
    (tmp_path / "other.json").write_text(content)
    options = "--device", tmp_path / "other.json", "--out", tmp_path / "out"
    result = cli("drift", export_bundle("arm"), *options)
    assert result.status == 2 and "other.json is not the output" in result.err
    assert not (tmp_path / "out").exists()


def test_drift_overwrites_only_existing_report(cli, export_bundle, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    for output_path in tmp_path, export_bundle("arm"), export_bundle("arm") / "report":
        result = cli("drift", export_bundle("arm"), "--out", output_path)
        assert result.status == 2 and "Choose another `out`" in result.err
    assert (tmp_path / "report.html").read_text() == "mine"


def test_report_lists_untested_claims_and_explains_each_metric(export_bundle):
    directory = export_bundle("x86")
    report, page = read_report(directory), ParsedPage(directory / "report.html")
    assert "INT8 matches the float model" in report.shown[0] and "synthetic" in report.shown[0]
    assert "check --footage" in report.not_shown[-1] and "check --footage" in page.text
    assert report.date in page.text and f"{report.bundles[0].input_pooled_psnr_y:.2f}" in page.text
    assert {*METRIC_FORMATS, *CALIBRATION_ROWS} == {*EXPLANATIONS} and EXPLANATIONS[
        "ence"
    ] in page.text


def test_section_matches_only_equivalent_artifacts(export_bundle):
    (model,) = read_report(export_bundle("x86")).bundles
    first = model.artifacts[0]
    section = Section(model, [Member("x86", first)], {}, None, {}, [])
    assert section.matches_artifact(
        model, replace(first, name="other", pooled_psnr_y=first.pooled_psnr_y + 0.05)
    )
    assert not section.matches_artifact(
        model, replace(first, pooled_psnr_y=first.pooled_psnr_y - 0.2)
    )
    assert not section.matches_artifact(replace(model, checkpoint_sha256="0"), first)
    drift, *others = first.verdicts
    failing = replace(drift, findings=[replace(f, status="fail") for f in drift.findings])
    assert not section.matches_artifact(model, replace(first, verdicts=[failing, *others]))


def test_report_uses_device_footage_only_for_same_checkpoint(cli, export_bundle, tmp_path):
    bundle, file = export_bundle("arm"), tmp_path / "gate.json"
    video = write_video(tmp_path / "gate.mkv", [*iter_rainy_scene_frames(61)])
    file.write_text(cli("check", "--bundle", bundle, "--footage", video, "--json").out)
    report = edge_derain.drift(bundle, device=file, out=tmp_path / "out")
    assert "on the footage of gate.json" in report.summary and "untested" not in report.summary
    assert "footage from" in ParsedPage(tmp_path / "out/report.html").text

    others = [replace(model, checkpoint_sha256="0") for model in report.bundles]
    summary = DriftReport.from_models(others, report.devices).summary
    assert "on the footage" not in summary and "untested" in summary


@pytest.mark.parametrize(
    ("status", "claim"), [("fail", "erased or damaged"), ("pass", "the scene is preserved")]
)
def test_report_states_preservation_on_rain_free_device_footage(export_bundle, status, claim):
    (model,) = read_report(export_bundle("arm")).bundles
    statuses = {"removal": "not judged", "calibration": "not judged", "preservation": status}
    check = CheckResult(
        "arm",
        [CheckedModel(model.model, model.kind, model.checkpoint_sha256)],
        [Verdict(*entry, reason="") for entry in statuses.items()],
        FootageSummary("dry.mkv", 128, 96, 45, 0, 0, 0.0, 0.0, site_calibration=False),
    )
    summary = DriftReport.from_models([model], [DeviceFile("dry.json", check, None)]).summary
    assert f"{claim}, on the footage of dry.json" in summary and "untested" in summary


def test_export_with_failing_report_keeps_existing_bundle(
    cli, export_bundle, small_probe, tmp_path
):
    bundle = shutil.copytree(export_bundle("arm"), tmp_path / "bundle")
    original_hashes = Bundle.open(bundle).hashes
    options = "--target", "arm", "--model", "realtime", "--limit", "psnr_gain=90:"
    result = cli("export", *options, "--out", bundle)
    assert result.status == 1 and "bundle.failed" in result.err
    assert Bundle.open(bundle).hashes == original_hashes
    assert json.loads((tmp_path / "bundle.failed" / "report.json").read_text())["failures"]


def test_page_opens_with_verdict_table_and_images_before_collapsed_details(export_bundle):
    directory = export_bundle("jetson")
    page = ParsedPage(directory / "report.html")
    assert page.visible_tags.count("table") == 1 and "details" in page.tags
    assert page.visible_tags.index("table") < page.visible_tags.index("img")
    words = page.visible_text.split()
    assert {"before", "after", "sigma", "expected"} <= {*words}
    for artifact in read_report(directory).bundles[0].artifacts:
        names = [verdict.name for verdict in artifact.verdicts]
        assert names == ["drift", "removal", "calibration", "preservation"]
        assert {*map(str.capitalize, names)} <= {*words}
        row = (
            f"{artifact.name} for jetson pass pass pass pass "
            f"{artifact.size_bytes / 1e6:.2f} MB {artifact.pooled_psnr_y:.1f} dB"
        )
        assert row in " ".join(words)


def test_report_on_pairs_from_footage_does_not_call_real_rain_untested(export_bundle, tmp_path):
    video = write_video(tmp_path / "site.mkv", [*iter_rainy_scene_frames(61)])
    site = edge_derain.pairs(video, out=tmp_path / "site", max_pairs=24).folder
    assert "untested" not in edge_derain.drift(export_bundle("arm"), data=site).summary


def test_drift_skips_preservation_verdict_of_bundle_that_predates_it(tmp_path):
    archive = Path(__file__).parents[1] / "released/bundle-format-2.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    report = edge_derain.drift(tmp_path / "bundle", out=tmp_path / "report")
    verdicts = [model.artifacts[0].verdicts[-1] for model in report.bundles]
    assert [(v.name, v.status) for v in verdicts] == [("preservation", "not judged")] * 2
    assert report.passed and not DriftReport.from_models(report.bundles, strict=True).passed
