"""A real RTSP server, camera and reader on loopback, for the tests and measurements of live runs.

They need `mediamtx` and `ffmpeg` on the PATH.
"""

from __future__ import annotations

import json
import shlex
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

PASSWORD = "hunter2"
TIMEOUT_SECONDS = 120  # generous: it only detects a hang
LOW_LATENCY_H264 = "-c:v libx264 -preset ultrafast -tune zerolatency -pix_fmt yuv420p -g 15"


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {TIMEOUT_SECONDS} s.")
        time.sleep(0.02)


@contextmanager
def spawn_process(*command: object, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command`, and kill it when the context exits."""
    options = {"stdin": subprocess.DEVNULL, **options}
    with subprocess.Popen([str(argument) for argument in command], **options) as child:
        try:
            yield child
        finally:
            child.kill()


def fetch_metrics_text(port: int) -> str:
    """Return a run's Prometheus metrics, or "" if `port` is not open yet."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read().decode()
    return ""


def fetch_metrics(port: int) -> dict[str, float]:
    """Return the values of `fetch_metrics_text`, by their names without the prefix."""
    lines = [line for line in fetch_metrics_text(port).splitlines() if line[:1] != "#"]
    values = {line.split("{")[0].split()[0]: float(line.split()[-1]) for line in lines}
    return {name.replace("edge_derain_", ""): value for name, value in values.items()}


class RtspServer:
    """MediaMTX on a free port, serving only RTSP over TCP, with password authentication.

    With `certificate`, whose key has the suffix .key, it also serves RTSPS on a second port.
    """

    def __init__(self, directory: Path, certificate: Path | None = None) -> None:
        self.port, self._tls_host = find_free_port(), f"127.0.0.1:{find_free_port()}"
        self.host = f"127.0.0.1:{self.port}"
        self._settings_path, self._log_path = (
            directory / f"{self.port}.{suffix}" for suffix in ("yml", "log")
        )
        permissions = [{"action": "publish"}, {"action": "read"}]
        settings = {
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
            "rtspAddress": self.host,
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": "admin", "pass": PASSWORD, "permissions": permissions}],
            "paths": {"camera": {}, "clean": {}},
        }
        if certificate:
            settings["rtspEncryption"], settings["rtspsAddress"] = "optional", self._tls_host
            settings["rtspServerCert"] = str(certificate)
            settings["rtspServerKey"] = str(certificate.with_suffix(".key"))
        self._settings_path.write_text(json.dumps(settings))

    def get_url(self, path: str, password: str = PASSWORD, proxy_port: int = 0) -> str:
        return f"rtsp://admin:{password}@127.0.0.1:{proxy_port or self.port}/{path}"

    def get_tls_url(self, path: str) -> str:
        return f"rtsps://admin:{PASSWORD}@{self._tls_host}/{path}"

    def count_publications(self, path: str) -> int:
        """Count the sessions that have published to `path` since the server started."""
        return self._log_path.read_text().count(f"is publishing to path '{path}'")

    @contextmanager
    def run_server(self) -> Iterator[None]:
        with self._log_path.open("w") as log, spawn_process(
            "mediamtx", self._settings_path, stdout=log
        ):
            wait_until(lambda: self.host in self._log_path.read_text())
            yield

    @contextmanager
    def run_camera(self, inputs: str, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        """Run ffmpeg with the arguments `inputs`, and publish its output to the path "camera"."""
        publication_count = self.count_publications("camera")
        output = f"-f rtsp -rtsp_transport tcp {self.get_url('camera')}"
        with spawn_process(
            *shlex.split(f"ffmpeg -v fatal {inputs} {output}"), **options
        ) as process:
            if "stdin" not in options:
                wait_until(lambda: self.count_publications("camera") > publication_count)
            yield process

    @contextmanager
    def run_reader(
        self, path: str, size: tuple[int, int], on_frame: Callable[[np.ndarray], object]
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Read `path` with ffmpeg, and call `on_frame` with each RGB frame once it is decoded."""
        width, height = size
        command = (
            "ffmpeg -v fatal -rtsp_transport tcp -flags low_delay -threads 1 -fpsprobesize 0 "
            f"-i {self.get_url(path)} -vsync 0 -s {width}x{height} -pix_fmt rgb24 -threads 1 "
            "-flush_packets 1 -f rawvideo -"
        )

        def read_frames(pipe: Any) -> None:
            while len(content := pipe.read(3 * width * height)) == 3 * width * height:
                on_frame(np.frombuffer(content, np.uint8).reshape(height, width, 3))

        with spawn_process(*command.split(), stdout=subprocess.PIPE) as process:
            reader_thread = threading.Thread(target=read_frames, args=(process.stdout,))
            reader_thread.start()
            try:
                yield process
            finally:
                process.kill()
                reader_thread.join()
