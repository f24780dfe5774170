"""The verification of certificates, for cameras and servers on loopback."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers.ffmpeg import MediaInfo, run_ffmpeg
from helpers.http_camera import run_http_camera
from helpers.runner import make_offset_derainer
from lib.rtsp_server import LOW_LATENCY_H264, PASSWORD, RtspServer

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("mediamtx", "ffmpeg", "openssl"))),
    reason="needs mediamtx, ffmpeg and openssl",
)


def create_certificate(name, address="127.0.0.1"):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        f"-subj /CN={name} -addext subjectAltName=IP:{address} -keyout {name}.key -out {name}.pem"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    return Path(f"{name}.pem").absolute()


def assert_certificate_is_rejected(outcome, certificate):
    command = "openssl", "x509", "-noout", "-fingerprint", "-sha256", "-in", certificate
    fingerprint = subprocess.check_output(command, text=True).strip().partition("=")[2]
    assert outcome.status == 2 and fingerprint in outcome.err and "--ca-file" in outcome.err
    assert PASSWORD not in outcome.err


def send_video(handler):
    handler.send_mjpeg(itertools.repeat((200, 0, 0)), 0.02)


def test_https_camera_needs_trusted_certificate_or_insecure(run_with_derainer, monkeypatch):
    certificate, other_certificate = create_certificate("camera"), create_certificate("other")
    with run_http_camera(send_video, certificate) as server:

        def run(options):
            arguments = f"{server.url} --seconds 0.1 {options}"
            return run_with_derainer(make_offset_derainer(0), arguments)

        assert_certificate_is_rejected(run("--out a.mkv"), certificate)
        assert_certificate_is_rejected(
            run(f"--out a.mkv --ca-file {other_certificate}"), certificate
        )
        assert server.request_count == 0
        assert run(f"--out a.mkv --ca-file {certificate}").status == 0
        assert run("--out b.mkv --insecure").status == 0
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert run("--out c.mkv").status == 0


def test_https_camera_rejects_certificate_of_another_host(run_with_derainer):
    certificate = create_certificate("camera", "127.0.0.2")
    with run_http_camera(send_video, certificate) as server:
        arguments = f"{server.url} --out a.mkv --seconds 0.1 --ca-file {certificate}"
        outcome = run_with_derainer(make_offset_derainer(0), arguments)
    assert_certificate_is_rejected(outcome, certificate)
    assert "mismatch" in outcome.err and server.request_count == 0


@pytest.mark.slow
def test_rtsps_input_and_output_need_trusted_certificate_or_insecure(run_with_derainer, tmp_path):
    server = RtspServer(tmp_path, certificate := create_certificate("server"))
    video = f"-f lavfi -i testsrc=64x48:25 {LOW_LATENCY_H264} -g 5"
    clip = run_ffmpeg(f"{video} -t 0.2 clip.mkv")

    def read_and_publish(options, path):
        return [
            run_with_derainer(make_offset_derainer(0), f"{arguments} {options}")
            for arguments in (
                f"{server.get_tls_url('camera')} --out {path} --seconds 0.2",
                f"{clip} --out {server.get_tls_url('clean')}",
            )
        ]

    with server.run_server(), server.run_camera(f"-re {video}"):
        for outcome in read_and_publish("", "a.mkv"):
            assert_certificate_is_rejected(outcome, certificate)
        assert server.count_publications("clean") == 0
        for options, path in ((f"--ca-file {certificate}", "b.mkv"), ("--insecure", "c.mkv")):
            for outcome in read_and_publish(options, path):
                assert outcome.status == 0, outcome.err
            assert MediaInfo(path).frames
        assert server.count_publications("clean") == 2


def test_tls_options_are_rejected_if_unusable(run_with_derainer, capsys):
    outcome = run_with_derainer(make_offset_derainer(0), "- --size 8x8 --out a.mkv --insecure")
    assert outcome.status == 2 and "are for rtsps://" in outcome.err
    Path("text.pem").write_text("no certificate")
    with pytest.raises(SystemExit):
        run_with_derainer(make_offset_derainer(0), "- --out a.mkv --ca-file text.pem")
    assert "PEM certificates" in capsys.readouterr().err
