"""`bench --footage`."""

import json

import pytest
from helpers.runner import iter_rainy_scene_frames
from lib.video_files import write_video

from edge_derain.runtime import system_info
from edge_derain.runtime.benchmark.footage import STAGES, count_cameras


@pytest.fixture
def run_bench(export_bundle, cli, tmp_path):
    def run(frame_count, *options):
        frames = iter_rainy_scene_frames(frame_count)
        clip = write_video(tmp_path / "clip.mp4", frames, fps=25, encoder="libx264")
        return cli("bench", "--bundle", export_bundle("x86", "video"), "--footage", clip, *options)

    return run


def test_count_cameras_is_limited_by_the_cores_or_the_accelerator():
    assert count_cameras(0.010, 0, frame_rate=25, core_count=2) == 8
    assert count_cameras(0.010, 0.015, frame_rate=25, core_count=2) == 2.6


def test_bench_footage_times_both_kinds_of_weather_on_a_rainy_clip(run_bench, monkeypatch):
    monkeypatch.setattr(system_info, "count_usable_cores", lambda: 4)
    status, stdout, _ = run_bench(33, "--json", "--seconds", "100", "--scale", "192x64")
    report = json.loads(stdout)
    assert status == 0 and (report["width"], report["height"], report["threads"]) == (192, 64, 1)
    assert report["rain"]["network_runs"] == report["rain"]["frames"] == 30
    assert 0 < report["dry"]["network_runs"] <= 4
    for timing in report["dry"], report["rain"]:
        assert tuple(timing["cpu_ms"]) == STAGES and min(timing["cpu_ms"].values()) > 0
        capacity = 4 * 1000 / 25 / sum(timing["cpu_ms"].values())
        assert timing["cameras"] == pytest.approx(capacity, rel=0.1)


def test_bench_footage_prints_the_camera_count(run_bench):
    status, stdout, _ = run_bench(6)
    assert status == 0 and "384x128 at 25 frames a second" in stdout and "such cameras" in stdout


@pytest.mark.parametrize(
    ("frame_count", "options", "message"),
    [(3, [], "too short"), (6, ["--compare"], "--compare conflicts with --footage")],
)
def test_bench_footage_rejects_invalid_use(run_bench, frame_count, options, message):
    status, _, stderr = run_bench(frame_count, *options)
    assert status == 2 and message in stderr


def test_bench_rejects_pipeline_options_without_footage(cli):
    status, _, stderr = cli("bench", "--scale", "640x360")
    assert status == 2 and "--scale needs --footage" in stderr
