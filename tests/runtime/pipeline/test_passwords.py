"""Passwords in mistyped URLs never appear in output, logs, metrics or file names."""

import re
from pathlib import Path

import pytest
from helpers.ffmpeg import run_ffmpeg
from helpers.runner import make_offset_derainer
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media import camera, publisher
from edge_derain.runtime.media.urls import expand_env_reference, redact_urls

SECRET = "hunter2"
SCHEMES = [
    *("rtsp://", "RTSPS://", "http://", "https://", "rtmp://", "rstp://", " rtsp://", "'rtsp://"),
    *("", "//", "://", "/", "rtsp:", "rtsp:/", "rtsp//", "rtsp;//", "rtsp:\\\\", "rtsp:///"),
    *("rtsp://rtsp://", "CAMERA=rtsp://", "env:", "env:rtsp://"),
]
LAYOUTS = [
    "admin:{password}@{host}/stream1",
    "admin:{password}@{host}",
    ":{password}@{host}/a.mkv",
    "admin@{host}:{password}@{host}/a.mp4",
    "{host}/live?user=admin&password={password}",
    "{host}/videostream.cgi?loginuse=admin&loginpas={password}",
    "{host}/user=admin_password={password}_channel=1.sdp",
]
HOSTS = ["127.0.0.1", "127.0.0.1:554", "127.0.0.1:99999", "127.0.0.1:", "[::1]", "[::1", ""]
mistyped_urls = st.builds(
    lambda scheme, layout, host, infix: (
        scheme + layout.format(password=SECRET + infix + SECRET, host=host)
    ),
    st.sampled_from(SCHEMES),
    st.sampled_from(LAYOUTS),
    st.sampled_from(HOSTS),
    st.text(" /?#@:;'\"%&=\\[]$.\né", max_size=3),
)


@pytest.fixture
def run_offline(cli, monkeypatch, capsys):
    """Return a function that runs a command whose connections fail before any name is resolved."""

    def refuse_connection(url, _):
        raise ConnectionRefusedError(111, "Connection refused", url)

    monkeypatch.setattr(camera, "prepare_tls", refuse_connection)
    monkeypatch.setattr(publisher, "prepare_tls", refuse_connection)
    monkeypatch.setattr(
        "edge_derain.runtime.commands.run.open_derainer", lambda *_: make_offset_derainer(0)
    )
    run_ffmpeg("-f lavfi -i color=red:16x16 -frames:v 1 clip.mkv")

    def run(*arguments):
        try:
            return cli(*arguments)
        except SystemExit as error:
            return error.code, *capsys.readouterr()

    return run


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(url=mistyped_urls, is_output=st.booleans(), is_variable=st.booleans())
@example(url=f"admin:{SECRET}@127.0.0.1/stream1", is_output=False, is_variable=True)
@example(url=f"admin:{SECRET}@127.0.0.1/stream1", is_output=True, is_variable=True)
@example(url=f"127.0.0.1/{SECRET}/a.mkv", is_output=True, is_variable=True)
@example(url=f"admin@{SECRET}@127.0.0.1/a.mkv", is_output=True, is_variable=True)
@example(url=f"127.0.0.1/live?key={SECRET}", is_output=True, is_variable=False)
@example(url=f"rtsp://admin:{SECRET}", is_output=False, is_variable=False)
def test_run_never_reveals_password(run_offline, monkeypatch, url, is_output, is_variable):
    monkeypatch.setenv("CAMERA", url)
    name = "env:CAMERA" if is_variable else url
    source, output = ("clip.mkv", name) if is_output else (name, "a.mkv")
    status, out, err = run_offline("run", source, f"--out={output}")
    assert status == 2 and "error:" in err and SECRET not in out + err
    assert [*Path().iterdir()] == [Path("clip.mkv")]


@given(url=mistyped_urls)
def test_redact_urls_removes_password_from_message(url):
    if not re.search(r"\s", url):  # a shell splits such an argument
        assert SECRET not in redact_urls(f"unrecognized arguments: {url}")
        assert SECRET not in redact_urls(f"invalid value: {url!r}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Lost rtsp://a:b@camera:554/x?pwd=c: timeout.", "Lost rtsp://camera:554: timeout."),
        ("Cannot open 'http://a:b@c@[::1]/d' now", "Cannot open 'http://[::1]' now"),
        ("photo@2x.png: see rtsps:// URLs at 12:30", "photo@2x.png: see rtsps:// URLs at 12:30"),
    ],
)
def test_redact_urls_keeps_scheme_host_and_other_text(text, expected):
    assert redact_urls(text) == expected


@pytest.mark.parametrize("is_variable", [False, True])
def test_ordinary_paths_are_not_mistaken_for_urls(tmp_path, monkeypatch, is_variable):
    Path("12:30@gate").mkdir()
    paths = ["yard.mkv", "new/yard.mkv", "12:30@gate/a.mkv", "./a:b@c.mkv", "0", "-"]
    for path in [*paths, "/dev/v4l/by-path/pci-0:1@2", f"{tmp_path}/new/photo@2x.png"]:
        monkeypatch.setenv("OUT", path)
        assert expand_env_reference("env:OUT" if is_variable else path) == path
    with pytest.raises(DerainError, match=r"start it with \./"):
        expand_env_reference("a:b@c.mkv")
