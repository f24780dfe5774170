import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.runner import CLEAN_SCENE, iter_rainy_scene_frames
from lib.video_files import write_video

from edge_derain import Derainer
from edge_derain.data.footage_pairs import SPLITS, write_pairs
from edge_derain.runtime.checks.dataset.clips import group_clips
from edge_derain.runtime.checks.dataset.discovery import find_pairs
from edge_derain.runtime.checks.footage.reader import open_footage
from edge_derain.runtime.checks.footage_errors import FootageRun
from edge_derain.runtime.inference.loaded_model import LoadedModel
from edge_derain.runtime.media.live import LiveSource


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(
        tmp_path_factory.mktemp("footage") / "site.mkv", [*iter_rainy_scene_frames(90)]
    )


@pytest.fixture
def camera():
    """The URL of an MJPEG camera that shows rain."""
    images = [
        cv2.imencode(".jpg", frame[:64, :96])[1].tobytes() for frame in iter_rainy_scene_frames(31)
    ]

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                for image in cycle(images):
                    header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(image)}"
                    self.wfile.write(header.encode() + b"\r\n\r\n" + image + b"\r\n")
                    time.sleep(0.003)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/video"
        server.shutdown()


def get_window_indices(directory, split):
    return {int(pair.clean.stem.split("-")[1]) for pair in find_pairs(directory, split)}


def test_pairs_writes_clips_split_by_time_with_gap(cli, video, tmp_path):
    assert cli("pairs", video, "--out", tmp_path).status == 0
    assert [get_window_indices(tmp_path, split) for split in SPLITS] == [{0, 1, 2}, {3}, {5}]
    clips = group_clips(find_pairs(tmp_path))
    assert [*map(len, clips)] == [8, 8]
    rainy, clean = clips[0][0].read()
    assert np.mean(rainy == 230) > 0.01 and np.mean(clean != CLEAN_SCENE[:128, :192]) < 0.0005


def test_write_pairs_excludes_tiles_with_motion(tmp_path):
    frames = [*iter_rainy_scene_frames(60)]
    for frame in frames[13::15]:  # also excludes the two previous frames
        frame[60:90, 250:280] = 0
    for frame in frames[52::15]:
        frame[60:90, 50:80] = 0
    written = write_pairs([write_video(tmp_path / "site.mkv", frames)], tmp_path / "site")
    assert [*map(len, group_clips(find_pairs(written.folder, "train")))] == [8, 7]
    assert (written.test, written.moving) == (7, 12)


def test_pairs_removes_staging_directory_of_killed_run(cli, video, tmp_path):
    leftover = tmp_path / ".site.staging" / "pairs" / "rain"
    leftover.mkdir(parents=True)
    (leftover / "0.png").touch()
    assert cli("pairs", video, "--out", tmp_path / "site").status == 0
    assert not [*tmp_path.rglob(".site*")] and not [*tmp_path.rglob("0.png")]


def test_pairs_accepts_working_directory_as_output(cli, video, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".DS_Store").touch()
    assert cli("pairs", video, "--out", ".").status == 0
    assert {path.name for path in Path().iterdir()} == {".DS_Store", *SPLITS}


@pytest.mark.parametrize(("max_pairs", "copies"), [(12, 1), (25, 1), (25, 2), (70, 1)])
def test_write_pairs_samples_footage_of_unknown_length_up_to_max_pairs(tmp_path, max_pairs, copies):
    frames = [frame[:48, :64] for frame in iter_rainy_scene_frames(300)]
    video = write_video(tmp_path / "site.mjpeg", frames, encoder="mjpeg")
    written = write_pairs([video] * copies, tmp_path / "site", max_pairs)
    clips = [group_clips(find_pairs(written.folder, split)) for split in SPLITS]
    counts = [sum(map(len, split_clips)) for split_clips in clips]
    assert counts == [written.train, written.val, written.test]
    assert 0.8 * max_pairs <= sum(counts) <= max_pairs
    assert min(len(clip) for split_clips in clips for clip in split_clips) >= 4
    assert min(get_window_indices(written.folder, "test")) >= 12


def test_pairs_reads_camera_for_given_seconds(cli, camera, tmp_path):
    outcome = cli("pairs", camera, "--out", tmp_path, "--seconds", 3, "--max-pairs", 25)
    assert outcome.status == 0, outcome.err
    assert 12 <= len([*tmp_path.glob("*/rain/*")]) <= 25


def test_footage_duration_excludes_network_compilation_time(camera, export_bundle, monkeypatch):
    compiling_seconds, now, run = [], LiveSource.get_current_timestamp, LoadedModel.run

    def run_with_slow_compilation(*arguments, **options):
        compiling_seconds[:] = [600]
        return run(*arguments, **options)

    monkeypatch.setattr(LoadedModel, "run", run_with_slow_compilation)
    monkeypatch.setattr(
        LiveSource, "get_current_timestamp", lambda source: now(source) + sum(compiling_seconds)
    )
    with open_footage(camera, seconds=300) as footage:
        windows = FootageRun(Derainer(export_bundle()).open_stream(), footage).iter_window_errors()
        assert [counts.image_count for _, counts in islice(windows, 3)] == [8, 8, 8]


@pytest.mark.parametrize(
    ("pan", "options", "reason"),
    [
        (1, (), "The camera moves"),
        (0, ("--seconds", 2), "distinct frames"),
        (0, ("--max-pairs", 11), "`max_pairs` must be at least 12, got 11"),
    ],
)
def test_pairs_rejects_unusable_footage_with_reason(cli, tmp_path, pan, options, reason):
    video = write_video(
        tmp_path / "site.mkv", [f[:64, :96] for f in iter_rainy_scene_frames(65, pan)]
    )
    outcome = cli("pairs", video, "--out", tmp_path / "site", *options)
    assert outcome.status == 2 and reason in outcome.err
    assert [*tmp_path.iterdir()] == [video]
