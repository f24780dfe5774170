"""`run` between a real RTSP camera, server and reader, all on loopback."""

import os
import shutil
import signal
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from helpers.ffmpeg import MediaInfo, decode_frames, find_loud_timestamps, run_ffmpeg
from helpers.runner import TIMEOUT_SECONDS, make_offset_derainer, start_runner
from lib.bursty_link import run_bursty_link
from lib.rtsp_server import (
    LOW_LATENCY_H264,
    PASSWORD,
    RtspServer,
    fetch_metrics,
    fetch_metrics_text,
    find_free_port,
    wait_until,
)

from edge_derain.runtime.media import camera

RED, GREEN, PLACEHOLDER_COLOUR = (200, 30, 30), (30, 200, 30), (0, 0, 128)

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("mediamtx", "ffmpeg"))), reason="needs mediamtx and ffmpeg"
)


def build_camera_arguments(colour=RED, size="64x48", audio_options="-c:a pcm_alaw -ar 8000"):
    video_input = "-re -f lavfi -i color=0x{:02x}{:02x}{:02x}".format(*colour) + f":{size}:25"
    return f"{video_input} -re -f lavfi -i sine {LOW_LATENCY_H264} -g 5 {audio_options}"


def has_last_frame_colour(frames, colour):
    return bool(frames) and np.abs(frames[-1][0, 0] - np.array(colour)).max() < 15


def get_health_status(port, method="GET"):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return direct.open(
            urllib.request.Request(f"http://127.0.0.1:{port}/health", method=method)
        ).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.fixture
def server(tmp_path):
    return RtspServer(tmp_path)


def test_publishing_recovers_from_camera_and_server_outages(export_bundle, server):
    port, log, received_frames = find_free_port(), Path("log"), []
    environment = {**os.environ, "IN": server.get_url("camera"), "OUT": server.get_url("clean")}
    arguments = "env:IN", "--out", "env:OUT", "--metrics", port
    with ExitStack() as stack:
        streams = {"stdout": stack.enter_context(log.open("w")), "stderr": subprocess.STDOUT}
        runner = stack.enter_context(
            start_runner(export_bundle(), *arguments, env=environment, **streams)
        )
        stack.callback(runner.kill)
        wait_until(lambda: "Waiting for" in log.read_text() and fetch_metrics(port))
        assert get_health_status(port) == get_health_status(port, "HEAD") == 503

        with server.run_server(), ExitStack() as reading:
            with server.run_camera(build_camera_arguments()):
                wait_until(lambda: server.count_publications("clean"))
                reader = reading.enter_context(
                    server.run_reader("clean", (64, 48), received_frames.append)
                )
                wait_until(lambda: has_last_frame_colour(received_frames, RED))
                assert get_health_status(port) == get_health_status(port, "HEAD") == 200
            wait_until(lambda: has_last_frame_colour(received_frames, PLACEHOLDER_COLOUR))
            with server.run_camera(build_camera_arguments(GREEN, "128x72", "-c:a aac")):
                wait_until(lambda: has_last_frame_colour(received_frames, GREEN))
            assert reader.poll() is None and server.count_publications("clean") == 1

        wait_until(lambda: "Lost the server" in log.read_text())
        assert get_health_status(port) == get_health_status(port, "HEAD") == 503
        with server.run_server(), server.run_camera(build_camera_arguments(size="96x96")):
            wait_until(lambda: fetch_metrics(port)["reconnections_total"] == 2)
            wait_until(lambda: server.count_publications("clean"))
            copy = f"-v error -rtsp_transport tcp -i {server.get_url('clean')} -t 1.5 -c copy a.mkv"
            subprocess.run(["ffmpeg", *copy.split()], check=True, stdin=subprocess.DEVNULL)
            metrics, metrics_text = fetch_metrics(port), fetch_metrics_text(port)
            runner.terminate()
            assert runner.wait(TIMEOUT_SECONDS) == 0

    video = MediaInfo("a.mkv").video
    assert (video["codec_name"], video["width"], video["height"]) == ("h264", 64, 48)
    assert len(find_loud_timestamps("a.mkv")) > 1000
    assert metrics["output_reconnections_total"] == 1 and metrics["no_signal_frames_total"] > 0
    assert PASSWORD not in metrics_text and f'camera="rtsp://{server.host}"' in metrics_text
    assert metrics["frames_in_total"] >= metrics["frames_out_total"] > 0
    assert metrics["mean_sigma"] > 0 and metrics["latency_seconds"] > 0 and metrics["info"] == 1
    assert f"Lost rtsp://{server.host}" in log.read_text() and PASSWORD not in log.read_text()


def test_recording_continues_after_camera_read_timeout(run_with_derainer, server, monkeypatch):
    monkeypatch.setattr(camera, "READ_TIMEOUT_SECONDS", 1)
    open_input = camera.open_input

    def open_with_generous_timeout(url, format_name, timeouts, *arguments, **options):
        """Probing the first connection can outlast the shortened timeout on a busy machine."""
        monkeypatch.setattr(camera, "open_input", open_input)
        return open_input(url, format_name, (TIMEOUT_SECONDS, timeouts[1]), *arguments, **options)

    monkeypatch.setattr(camera, "open_input", open_with_generous_timeout)
    model = make_offset_derainer(0)
    push = model.push
    with server.run_server(), server.run_camera(build_camera_arguments()) as camera_process:

        def push_and_stop_camera(frame, seconds, payload=None):
            # The first frames can all precede the first audio packet.
            if model.timestamps and seconds > model.timestamps[0] + 1:
                camera_process.send_signal(signal.SIGSTOP)
            return push(frame, seconds, payload)

        model.push = push_and_stop_camera
        outcome = run_with_derainer(model, f"{server.get_url('camera')} --out a.mp4 --seconds 6.5")
    assert outcome.status == 0 and f"Lost rtsp://{server.host}: it " in outcome.err
    frames = list(decode_frames("a.mp4"))
    assert has_last_frame_colour(frames[:1], RED) and has_last_frame_colour(
        frames, PLACEHOLDER_COLOUR
    )
    assert MediaInfo("a.mp4").duration == pytest.approx(6.5, abs=0.2) and len(
        find_loud_timestamps("a.mp4")
    )


def test_run_fails_immediately_for_wrong_password_or_offline_camera(run_with_derainer, server):
    valid_url, wrong_password_url = (
        server.get_url("camera"),
        server.get_url("camera", f"{PASSWORD}%40"),
    )
    with server.run_server():
        outcomes = {
            "Check its URL": run_with_derainer(make_offset_derainer(0), f"{valid_url} --out a.mkv")
        }
        with server.run_camera(build_camera_arguments()):
            for hint, arguments in {
                "Check its user name": f"{wrong_password_url} --out {server.get_url('clean')}",
                "Check the password": f"{valid_url} --out {server.get_url('clean', PASSWORD * 2)}",
            }.items():
                outcomes[hint] = run_with_derainer(make_offset_derainer(0), arguments)
    for hint, outcome in outcomes.items():
        assert outcome.status == 2 and hint in outcome.err and PASSWORD not in outcome.err
    assert not Path("a.mkv").exists()


@pytest.mark.slow
def test_recording_keeps_every_frame_and_interval_through_bursts(run_with_derainer, server):
    arguments = f"-re -f lavfi -i testsrc=64x48:25 {LOW_LATENCY_H264} -g 5"
    with server.run_server(), server.run_camera(arguments), run_bursty_link(server.port, 2) as port:
        url = server.get_url("camera", proxy_port=port)
        outcome = run_with_derainer(make_offset_derainer(0), f"{url} --out a.mkv --seconds 4.99")
    assert outcome.status == 0, outcome.err
    assert np.diff(MediaInfo("a.mkv").timestamps) == pytest.approx([0.04] * 124, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["libx264", "libx265 -x265-params log-level=none"])
def test_recording_waits_for_first_key_frame_beyond_read_timeout(
    run_with_derainer, server, monkeypatch, encoder
):
    monkeypatch.setattr(camera, "READ_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(camera, "_KEY_FRAME_NOTICE_SECONDS", 0)
    clip = run_ffmpeg(
        f"-f lavfi -i color=0xc81e1e:64x48:10 -t 5 -c:v {encoder} -preset ultrafast "
        "-tune zerolatency -pix_fmt yuv420p -g 50 clip.mp4"
    )
    with server.run_server(), server.run_camera(f"-re -stream_loop -1 -i {clip} -c copy"):
        time.sleep(0.3)  # past the first key frame
        arguments = f"{server.get_url('camera')} --out a.mkv --seconds 0.3"
        outcome = run_with_derainer(make_offset_derainer(0), arguments)
    assert outcome.status == 0 and "Waiting for a key frame" in outcome.err
    assert has_last_frame_colour(list(decode_frames("a.mkv"))[:1], RED)
