"""`check --footage` and `calibrate`, on noisy fixed-camera footage with known ground truth."""

import json
import re
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import faulty_models
from helpers.runner import CLEAN_SCENE
from lib.video_files import write_video

from edge_derain import Derainer, DerainError
from edge_derain.runtime.checks.api import check
from edge_derain.runtime.checks.calibrate import calibrate_on_footage
from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.footage.reader import open_footage
from edge_derain.runtime.checks.metrics import compute_calibration_metrics, compute_removal_metrics
from edge_derain.runtime.checks.probe import NamedPair
from edge_derain.runtime.checks.scoring import derain_clips
from edge_derain.runtime.errors import CheckFailedError
from edge_derain.runtime.inference.bundle import Bundle
from edge_derain.runtime.inference.site_calibration import SiteCalibration
from edge_derain.runtime.inference.tables import Tables
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.uncertainty.tabulation import build_tables


def render_clip(streak_count, max_level):
    rng, pairs = np.random.default_rng(0), []
    for index in range(135):
        dry = CLEAN_SCENE[100:196, 200:328] + rng.normal(0, 1.5, (96, 128, 1))
        rain = np.zeros((96, 128), np.float32)
        for level in np.geomspace(4, max_level, streak_count):  # real rain has faint streaks too
            x, y = rng.integers((0, -20), (128, 96)).tolist()
            cv2.line(rain, (x, y), (x + 3, y + 24), level)
        rainy = dry + cv2.GaussianBlur(rain, (0, 0), 0.7)[..., None]
        pairs.append(NamedPair(str(index), *np.rint([rainy, dry]).clip(0, 255).astype(np.uint8)))
    return pairs


@pytest.fixture(scope="module")
def clip():
    return render_clip(streak_count=24, max_level=110)


@pytest.fixture(scope="module")
def video(clip, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("footage") / "site.mkv", [p.rainy for p in clip])


def get_finding_values(result):
    return {f.name: f.estimate.value for verdict in result.verdicts for f in verdict.findings}


def get_verdict_statuses(result):
    return {verdict.name: verdict.status for verdict in result.verdicts}


@pytest.mark.parametrize("models", [["realtime"], ["realtime", "video"]])
def test_check_footage_metrics_match_exact_ground_truth(export_bundle, clip, video, models):
    result = check(export_bundle("x86", *models), footage=video, seconds=2.4)
    assert [model.name for model in result.models] == models[-1:]  # the one that `run` uses
    derainer = Derainer(export_bundle("x86", *models))
    exact_histogram, values = ErrorHistogram(), get_finding_values(result)
    # Like `check`, leave out the ends of the stream, where a frame lacks a neighbour.
    for scene, pair, derained in [*derain_clips(derainer.open_stream, [clip[:60]])][3:-1]:
        exact_histogram.add(pair.rainy, pair.clean, derained.image, derained.codes, scene)
    coverage = compute_calibration_metrics(
        exact_histogram, derainer.video_model.tables
    ).get_point_estimates()["coverage_90"]
    assert values["coverage_90"] == pytest.approx(coverage, abs=0.03)
    assert values["psnr_gain"] == pytest.approx(
        compute_removal_metrics(exact_histogram)["psnr_gain"][0], abs=1
    )
    assert get_verdict_statuses(result)["removal"] == "pass" and "untested" not in result.summary
    assert (result.footage.frames, result.footage.judged_frames) == (60, 32)


def test_check_evaluates_video_model_on_clips_only(export_bundle, clip, tmp_path):
    def get_uses_given_pairs(step):
        for side, index in ("rain", 1), ("clean", 2):
            (tmp_path / str(step) / side).mkdir(parents=True)
            for n, pair in enumerate(clip[:4]):
                cv2.imwrite(str(tmp_path / str(step) / side / f"{n * step}.png"), pair[index])
        result = check(bundle, data=tmp_path / str(step))
        assert {verdict.model for verdict in result.verdicts[1:]} == {"realtime", "video"}
        return ["given pairs" in model.judged_on for model in result.models]

    bundle = export_bundle("arm", "realtime", "video", evaluate=False)
    assert get_uses_given_pairs(step=1) == [True, True]
    assert get_uses_given_pairs(step=5) == [True, False]


def test_check_footage_fails_if_stream_detects_no_rain(export_bundle, video, monkeypatch, tmp_path):
    push, bundle = Stream.push, export_bundle()  # exported before the patch, since tests share it

    def push_without_detection(self, frame, seconds=None, payload=None):
        results = push(self, frame, seconds, payload)
        for result in results:
            result.image, result.rain = frame, 0.0
        return results

    monkeypatch.setattr(Stream, "push", push_without_detection)
    result = check(bundle, footage=video, seconds=1.8)
    assert not result.passed and get_verdict_statuses(result)["calibration"] != "pass"
    assert get_finding_values(result)["rain_removed"] == 0 and result.footage.dry_frames == 24
    assert "calibrate " not in result.summary and "`edge-derain train`" in result.summary
    with pytest.raises(CheckFailedError, match="finds no rain in 48 of 48"):
        calibrate_on_footage(Derainer(bundle), video, tmp_path / "site.npz", seconds=3.6)


@pytest.mark.parametrize(("brightness_change", "frame_count"), [(40, 23), (8, 23), (-40, 16)])
def test_check_footage_skips_frame_with_lighting_change(
    export_bundle, clip, tmp_path, brightness_change, frame_count
):
    """A brighter frame is skipped alone. A darker one makes its whole window unusable."""
    frames = [pair.rainy for pair in clip[:45]]
    frames[19] = cv2.add(frames[19], (brightness_change,) * 3)
    result = check(export_bundle(), footage=write_video(tmp_path / "lightning.mkv", frames))
    assert result.footage.judged_frames == frame_count
    assert get_finding_values(result)["rain_removed"] > 0.5


def test_calibrate_skips_frame_with_lightning(export_bundle, clip, tmp_path):
    frames = [pair.rainy for pair in clip[:90]]
    frames[22] = cv2.add(frames[22], (40,) * 3)
    video = write_video(tmp_path / "lightning.mkv", frames)
    result = calibrate_on_footage(Derainer(export_bundle()), video, tmp_path / "site.npz")
    assert (result.fitted_frames, result.later_frames) == (23, 24)


@pytest.mark.parametrize("is_rainy", [True, False])
def test_check_footage_fails_if_figures_are_erased_only_in_footage(
    export_bundle, clip, tmp_path, monkeypatch, is_rainy
):
    run_clip, empty_scene = Stream.run_clip, clip[0].clean

    def run_clip_erasing_figures(self, frames):
        results = run_clip(self, frames)
        for result in results:
            if result.image.shape == empty_scene.shape:
                result.image = empty_scene
        return results

    frames = [pair.rainy if is_rainy else pair.clean for pair in clip[:15]]
    bundle = export_bundle("x86", "video", evaluate=False)
    video = write_video(tmp_path / "site.mkv", frames)
    verdict = check(bundle, footage=video).verdicts[-1]
    assert verdict.status == "pass" and "composited into the footage" in verdict.reason
    monkeypatch.setattr(Stream, "run_clip", run_clip_erasing_figures)
    verdict = check(bundle, footage=video).verdicts[-1]
    assert verdict.status == "fail" and "pixels tall, in site.mkv" in verdict.reason


def test_check_footage_withholds_pass_if_figures_are_erased_only_behind_drip(
    export_bundle, clip, tmp_path, monkeypatch
):
    run_clip, rng = Stream.run_clip, np.random.default_rng(0)

    def run_clip_erasing_crops(self, frames):
        results = run_clip(self, frames)
        central_drips = np.ptp(np.array(frames)[:, np.r_[:16, -16:0], 28:37], axis=0) > 60
        for result in results:
            if result.image.shape[:2] == (64, 64) and central_drips.any():
                result.image = np.zeros_like(result.image)
        return results

    frames = [pair.clean.copy() for pair in clip[:45]]
    for frame in frames:
        top = rng.integers(5, 80)
        frame[top : top + 10, 90:93] += 90
    bundle = export_bundle("x86", "video", evaluate=False)
    monkeypatch.setattr(Stream, "run_clip", run_clip_erasing_crops)
    verdict = check(bundle, footage=write_video(tmp_path / "drip.mkv", frames)).verdicts[-1]
    x = int(re.search(r"x=(\d+), y=\d+ in drip.mkv", verdict.reason)[1])
    assert verdict.status == "not judged" and abs(x - 91) < 5


def test_check_footage_without_room_for_figures_does_not_judge_preservation(
    export_bundle, clip, tmp_path
):
    video = write_video(tmp_path / "strip.mkv", [pair.rainy[:32] for pair in clip[:15]])
    result = check(export_bundle(), footage=video)
    assert result.footage.frames == 15
    assert get_verdict_statuses(result)["preservation"] == "not judged"
    assert "it is not known whether the scene is preserved" in result.summary


def test_check_on_pairs_from_footage_counts_as_real_rain(
    cli, export_bundle, video, pairs_directory, tmp_path
):
    assert cli("pairs", video, "--seconds", 2.4, "--out", tmp_path / "site").status == 0
    assert "untested" not in check(export_bundle(), data=tmp_path / "site").summary
    assert "untested" in check(export_bundle(), data=pairs_directory).summary


def test_check_and_calibrate_report_rain_free_footage(cli, export_bundle, clip, tmp_path):
    dry = write_video(tmp_path / "dry.mkv", [pair.clean for pair in clip[:45]])
    options = "--bundle", export_bundle(), "--footage", dry
    outcome = cli("check", *options)
    assert outcome.status == 0 and outcome.out.count("NOT JUDGED  There is too little rain") == 2
    assert (
        "Not shown: realtime: it is not known whether rain is removed"
        in outcome.out.splitlines()[-1]
    )
    outcome = cli("calibrate", *options, "--out", tmp_path / "site.npz")
    assert outcome.status == 2 and "too little rain" in outcome.err
    assert [*tmp_path.iterdir()] == [dry]


def test_calibrate_corrects_narrow_tables(cli, export_bundle, tmp_path):
    # In lighter rain there are too few large errors to judge the fraction of confident ones.
    frames = [pair.rainy for pair in render_clip(streak_count=44, max_level=220)]
    video = write_video(tmp_path / "site.mkv", frames)
    original = export_bundle("x86", "video", evaluate=False)
    bundle = Bundle.open(shutil.copytree(original, tmp_path / "bundle"))
    name, site = bundle.models[0].artifacts[0].tables, tmp_path / "site.npz"
    tables = Tables.from_bytes(bundle.read(name))
    narrow = build_tables(tables.alpha / 4, tables.beta, tables.sigma / 4)
    faulty_models.rewrite_bundle_file(bundle, name, narrow.to_bytes())
    options = "--bundle", bundle.directory, "--footage", video

    def get_calibration_status(*extra_options):
        report = json.loads(cli("check", *options, "--json", *extra_options).out)
        return report["verdicts"][-2]["status"], report["footage"]["judged_frames"]

    assert get_calibration_status("--seconds", 1.8) == ("fail", 24)
    outcome = cli("calibrate", *options, "--out", site, "--json")
    result = json.loads(outcome.out)
    assert (outcome.status, result["fitted_frames"], result["later_frames"]) == (0, 48, 24)
    assert 0.88 < result["after"]["coverage_90"] < 0.92
    assert result["after"]["ence"] < result["before"]["ence"] / 4
    assert get_calibration_status("--calibration", site) == (
        "pass",
        24,
    )  # only held-out frames are evaluated

    # A fit that does no better than the tables in use is not written.
    faulty_models.rewrite_bundle_file(bundle, name, SiteCalibration.load(site).tables.to_bytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edge_derain.runtime.checks.calibrate.refit_tables", lambda *_: narrow)
        outcome = cli("calibrate", *options, "--out", tmp_path / "again.npz")
    assert outcome.status == 1 and "nothing was written" in outcome.out
    assert not (tmp_path / "again.npz").exists()


@pytest.fixture
def site(export_bundle):
    loaded = Derainer(export_bundle()).video_model
    wide = replace(loaded.tables, sigma=loaded.tables.sigma * 2)
    checkpoint = loaded.bundle.hashes["checkpoint.safetensors"]
    return SiteCalibration("realtime", checkpoint, "int8", wide, frozenset({2**64 - 1}))


def test_site_calibration_changes_sigma_and_skips_probe_evaluation(
    export_bundle, clip, site, tmp_path
):
    site.save(tmp_path / "site.npz")
    calibrated = Derainer(export_bundle(), calibration=tmp_path / "site.npz")
    frame = clip[0].rainy
    np.testing.assert_array_equal(
        calibrated(frame).sigma, 2 * Derainer(export_bundle())(frame).sigma
    )
    assert calibrated.calibration.fitted_windows == site.fitted_windows
    result = check(export_bundle(), calibration=tmp_path / "site.npz")
    assert result.passed and get_verdict_statuses(result)["calibration"] == "not judged"


def test_site_calibration_does_not_change_preservation_on_footage(
    export_bundle, video, site, tmp_path
):
    with open_footage(video, None) as footage:
        fitted_windows = frozenset({next(footage.windows).compute_fingerprint()})
    replace(site, fitted_windows=fitted_windows).save(tmp_path / "site.npz")
    plain, calibrated = (
        check(export_bundle(), footage=video, seconds=2.4, calibration=calibration)
        for calibration in (None, tmp_path / "site.npz")
    )
    assert calibrated.footage.judged_frames < plain.footage.judged_frames
    assert calibrated.verdicts[-1] == plain.verdicts[-1]


@pytest.mark.parametrize("change", [{"checkpoint_sha256": "0" * 64}, {"precision": "fp16"}])
def test_site_calibration_for_another_model_is_rejected(cli, export_bundle, site, tmp_path, change):
    replace(site, **change).save(tmp_path / "site.npz")
    outcome = cli("check", "--bundle", export_bundle(), "--calibration", tmp_path / "site.npz")
    assert outcome.status == 2 and "was made for realtime" in outcome.err


def test_site_calibration_neither_loads_nor_overwrites_other_files(
    cli, export_bundle, site, video, tmp_path
):
    path = tmp_path / "site.npz"
    site.save(path)
    valid_content = path.read_bytes()
    for content in (
        b"",
        b"notes",
        valid_content[:-50],
        valid_content[:9000] + bytes(99) + valid_content[9099:],
        site.tables.to_bytes(),
    ):
        path.write_bytes(content)
        with pytest.raises(
            DerainError, match="is corrupt, or is not a file that `calibrate` wrote"
        ):
            SiteCalibration.load(path)
    outcome = cli("calibrate", "--bundle", export_bundle(), "--footage", video, "--out", path)
    assert outcome.status == 2 and path.read_bytes() == content
    np.savez(path, format_version=2)
    with pytest.raises(DerainError, match="calibration format 2"):
        SiteCalibration.load(path)
