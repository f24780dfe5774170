"""`run` on HTTP cameras on loopback."""

import itertools
import shlex
import subprocess
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers.ffmpeg import MediaInfo, run_ffmpeg
from helpers.http_camera import encode_jpeg, run_http_camera
from helpers.runner import make_offset_derainer, wait_until
from lib.rtsp_server import LOW_LATENCY_H264

from edge_derain.runtime.media import camera, live, raw, reconnection
from edge_derain.runtime.media.connection import ConnectionOptions

RED, GREEN = (200, 0, 0), (0, 200, 0)
TEST_VIDEO = f"-f lavfi -i testsrc=64x48:25 {LOW_LATENCY_H264} -g 5"


@pytest.mark.filterwarnings("error:.*did not use these options")
def test_http_camera_keeps_initial_size_after_reconnection(run_with_derainer, monkeypatch):
    written = []

    def respond(handler):
        if handler.server.request_count == 1:
            handler.send_mjpeg([RED] * 10, 0.01)
        else:
            handler.send_mjpeg(itertools.repeat(GREEN), 0.01, (32, 32))

    def read_until_green(frame):
        written.append(frame)
        if frame[0, 0, 1] > 150:
            raise KeyboardInterrupt

    monkeypatch.setattr(raw, "write_raw_frame", read_until_green)
    with run_http_camera(respond) as server:
        outcome = run_with_derainer(make_offset_derainer(0), f"{server.url} --out -")
    assert outcome.status == 0 and "Lost http://127.0.0.1" in outcome.err
    assert {frame.shape for frame in written} == {(48, 64, 3)}
    assert written[0][0, 0] == pytest.approx(RED, abs=3)


def test_slow_mjpeg_camera_gets_no_placeholder_frames(run_with_derainer, monkeypatch):
    """The timeouts are scaled down, as if the camera sent one frame in 6 s."""
    monkeypatch.setattr(live, "_MIN_OUTAGE_SECONDS", 0.3)
    monkeypatch.setattr(camera, "STALL_TIMEOUT_SECONDS", 0.6)
    written = []
    monkeypatch.setattr(raw, "write_raw_frame", written.append)
    with run_http_camera(lambda handler: handler.send_mjpeg([RED] * 9, 1)) as server:
        run_with_derainer(make_offset_derainer(0), f"{server.url} --out - --seconds 1.5")
    assert np.abs(np.array(written, int)[:, 0, 0] - RED).max() < 10


def test_recording_keeps_backlog_of_connection_that_stalls(run_identity_model, monkeypatch):
    """The timeouts are scaled down, as if the link stalled for 8 s."""
    monkeypatch.setattr(live, "_MIN_OUTAGE_SECONDS", 0.25)
    monkeypatch.setattr(camera, "STALL_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(camera, "_HTTP_OPTIONS", {"analyzeduration": "1", "fpsprobesize": "0"})
    source = run_ffmpeg(f"{TEST_VIDEO} -t 3 -flvflags no_duration_filesize stream.flv")
    content, stall_offset = source.read_bytes(), int(MediaInfo(source).frames[20]["pkt_pos"])

    def respond(handler):
        handler.send_headers("video/x-flv")
        handler.wfile.write(content[:stall_offset])
        time.sleep(2)
        handler.wfile.write(content[stall_offset:])
        handler.server.stopped.wait(3)

    with run_http_camera(respond) as server:
        run_identity_model(server.url, "a.mkv", "--seconds 1.99")
    assert MediaInfo("a.mkv").timestamps == pytest.approx(np.arange(50) / 25, abs=0.002)


@pytest.mark.parametrize("accepted_count", [0, 1])
def test_rejected_login_is_logged_and_not_repeated(caplog, monkeypatch, accepted_count):
    def respond(handler):
        if handler.server.request_count <= accepted_count:
            handler.send_mjpeg([RED] * 3, 0.01)
        else:
            handler.send_headers("text/plain", 401, 0)

    monkeypatch.setattr(reconnection.log, "handlers", [caplog.handler])
    connection = ConnectionOptions(retry=not accepted_count)
    with run_http_camera(respond) as server, closing(
        camera.Camera(server.url, connection=connection)
    ):
        wait_until(lambda: "401 Unauthorized" in caplog.text)
        time.sleep(0.7)  # longer than the backoff after any other failure
    assert server.request_count == accepted_count + 1 and "in 2 minutes" in caplog.text


def test_login_backoff_doubles_up_to_30_minutes():
    backoff, failure = reconnection.Backoff(1, 2), reconnection.ConnectionFailure("401", "", True)
    minutes = [backoff.record_failure("Lost", failure) / 60 for _ in range(6)]
    assert minutes == [2, 4, 8, 16, 30, 30]


@pytest.mark.parametrize(
    "muxer", ["mp4 -movflags frag_keyframe+empty_moov", "avi", "matroska -t 3600", "flv -t 3600"]
)
def test_endless_stream_in_file_container_is_read(run_identity_model, muxer):
    content = subprocess.Popen(
        shlex.split(f"ffmpeg -v fatal {TEST_VIDEO} -f {muxer} -"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )
    with content:
        first_seconds = content.stdout.read(100_000)
        content.kill()

    def respond(handler):
        handler.send_headers("application/octet-stream")
        handler.wfile.write(first_seconds)
        handler.server.stopped.wait(3)

    with run_http_camera(respond) as server:
        run_identity_model(server.url, "a.mkv", "--seconds 0.99")
    assert MediaInfo("a.mkv").timestamps == pytest.approx(np.arange(25) / 25, abs=0.002)


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize("expected_message", ["is a file", "snapshot URL"])
def test_file_or_snapshot_url_is_rejected(run_with_derainer, has_length, expected_message):
    content = encode_jpeg(RED)
    if expected_message == "is a file":
        content = run_ffmpeg(f"{TEST_VIDEO} -t 1 file.mkv").read_bytes()

    def respond(handler):
        handler.send_headers("image/jpeg", content_length=len(content) if has_length else None)
        handler.wfile.write(content)

    with run_http_camera(respond) as server:
        outcome = run_with_derainer(make_offset_derainer(0), f"{server.url} --out a.mkv")
    assert outcome.status == 2 and expected_message in outcome.err
    assert server.request_count == 1
    if expected_message == "snapshot URL":
        assert "--live" in outcome.err and not Path("a.mkv").exists()
