"""Verify the certificates of rtsps:// and https:// URLs, in the same way on every PyAV."""

from __future__ import annotations

import hashlib
import os
import ssl
import subprocess
import sys
import threading
from contextlib import suppress

import av

from edge_derain.runtime.media import tls_relay
from edge_derain.runtime.media.connection import ConnectionOptions
from edge_derain.runtime.media.urls import get_tls_address, may_use_tls, replace_origin

_TLS_SCHEMES = ("rtsps:", "https:")
# Older RTSP clients in FFmpeg ignore `tls_verify` and `ca_file`, and accept any certificate.
_CAN_FFMPEG_VERIFY_RTSPS = av.library_versions["libavformat"] >= (63,)


def prepare_tls(url: str, options: ConnectionOptions) -> tuple[str, dict[str, str]]:
    """Return the URL and the FFmpeg options for one connection to `url`. May raise `OSError`."""
    # An http:// URL uses TLS only after a redirect, and PyAV warns about unused options.
    has_tls_option = options.ca_file or options.insecure
    if not (url.startswith(_TLS_SCHEMES) or (has_tls_option and may_use_tls(url))):
        return url, {}
    if url.startswith("rtsps:") and not _CAN_FFMPEG_VERIFY_RTSPS:
        if options.insecure:
            return url, {}
        port = _start_relay(url, options)
        return replace_origin(url, "rtsp", f"127.0.0.1:{port}"), {"rtsp_transport": "tcp"}
    ffmpeg_options = {"tls_verify": str(int(not options.insecure))}
    # The default path that is compiled into PyAV's wheels exists only on some distributions.
    if ca_file := options.ca_file or ssl.get_default_verify_paths().cafile:
        ffmpeg_options["ca_file"] = str(ca_file)
    return url, ffmpeg_options


def find_certificate_error(url: str, options: ConnectionOptions) -> str:
    """Return why the certificate of `url` fails verification, or "" if it does not.

    FFmpeg reports such a failure only as an I/O error. No credentials are sent.
    """
    if options.insecure or not url.startswith(_TLS_SCHEMES):
        return ""
    with suppress(OSError):
        try:
            _connect_with_tls(url, options).close()
        except ssl.SSLCertVerificationError as error:
            with _connect_with_tls(url, ConnectionOptions(insecure=True)) as connection:
                fingerprint = hashlib.sha256(connection.getpeercert(True) or b"").digest()
            return (
                f"its TLS certificate (SHA-256 {fingerprint.hex(':').upper()}) failed "
                f"verification: {error.verify_message.rstrip('.')}"
            )
    return ""


def _connect_with_tls(url: str, options: ConnectionOptions) -> ssl.SSLSocket:
    ca_file = str(options.ca_file or "")
    return tls_relay.connect_with_tls(*get_tls_address(url), ca_file, verify=not options.insecure)


def _start_relay(url: str, options: ConnectionOptions) -> int:
    """Start a relay to the server of `url`, and return its port. It exits with its connection."""
    _connect_with_tls(url, options).close()  # raises the error, and spares a process in an outage
    host, port = get_tls_address(url)
    arguments = host, str(port), os.path.realpath(options.ca_file) if options.ca_file else ""
    relay = subprocess.Popen(
        [sys.executable, "-m", tls_relay.__name__, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.realpath, sys.path))},
        cwd=os.sep,  # `-m` imports from the working directory
        start_new_session=True,  # it must outlive Ctrl-C, until the last frames are sent
    )
    threading.Thread(target=relay.wait, daemon=True).start()
    assert relay.stdout
    with relay.stdout:
        if not (relay_port := relay.stdout.readline()):
            raise ConnectionError("the TLS connection failed")
    return int(relay_port)
