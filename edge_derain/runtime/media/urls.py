"""Classify and validate source names, and redact credentials from URLs."""

from __future__ import annotations

import os
import re
from pathlib import Path

from edge_derain.runtime.errors import DerainError

_HOST_AND_PORT = r"(?P<host>\[[\w:.%]+\]|[\w.-]+)(?::(?P<port>\d+))?"
_VALID_URL = re.compile(
    rf"(?P<scheme>\w+)://(?P<user>[^\s/?#]*@)?{_HOST_AND_PORT}(?P<path>[/?][^\s@]*)?"
)
_SCHEME = r"(?:rtsp|https?|rtmp)s?"
_PASSWORD_PARAMETER = r"(?:pass(?:w(?:or)?d)?|pwd|token|[?&]\w*(?:pas|pw|secret|auth|key)\w*)="
# A misspelt or missing scheme: `rtsp:/`, `rtsp//`, `rtsp;//`, `user:password@`, `?password=`.
_MISTYPED_URL = re.compile(
    rf"^\W*{_SCHEME}(?:[:;]|//)|:.*@|{_PASSWORD_PARAMETER}", re.IGNORECASE | re.DOTALL
)
# A variable is meant to hold a secret, so any separator of a URL or a leading host name suffices.
_MISTYPED_URL_IN_VARIABLE = re.compile(r"[:;@?&=]|^\w[^/]*\.[^/]*/")
# Matches up to the last `@` of the text, because a password can contain spaces and slashes.
_URL_IN_TEXT = re.compile(
    rf"(?P<scheme>{_SCHEME}[:;]?/[/\\]+|{_SCHEME}[:;][/\\]*(?=\S)|\w://)"
    r"(?P<user>.*@)?(?P<rest>\S*)",
    re.IGNORECASE | re.DOTALL,
)
_HOST_IN_TEXT = re.compile(rf"{_HOST_AND_PORT}(?=[/?#'\"]|[:,.]?$)")
_PUNCTUATION_AFTER_URL = re.compile(r"['\":,.]*$")
_CREDENTIALS_IN_TEXT = re.compile(
    rf"[^\s'\":]*:(?!//)\S*@\S*|[^\s'\"]*{_PASSWORD_PARAMETER}\S*", re.IGNORECASE
)
_ENVIRONMENT_PREFIX = "env:"
_DEFAULT_TLS_PORTS = {"rtsps": 322, "https": 443}


def expand_env_reference(name: str) -> str:
    """Expand `env:NAME`, which keeps a password out of the process list.

    Raises `DerainError`, without quoting the value, if it resembles a mistyped URL. Such a value
    would otherwise be used as a path, and appear in messages and file names.
    """
    if not name.startswith(_ENVIRONMENT_PREFIX):
        _reject_mistyped_url(name, "An argument", is_variable=False)
        return name
    variable = name[len(_ENVIRONMENT_PREFIX) :]
    if not re.fullmatch(r"[\w-]+", variable):
        raise DerainError("`env:` must be followed by the name of a variable, not by its value.")
    if not (value := os.environ.get(variable)):
        raise DerainError(f"Set the environment variable {variable} to the stream's URL.")
    _reject_mistyped_url(value, f"The variable {variable}", is_variable=True)
    return value


def _reject_mistyped_url(name: str, subject: str, is_variable: bool) -> None:
    if is_url(name):
        _match_url(name, ("rtsp", "rtsps", "http", "https"))
        return
    if is_device(name) or name.startswith("./"):
        return
    new_part = _strip_existing_prefix(name)
    is_relative_variable = is_variable and (name.startswith("//") or not Path(name).is_absolute())
    if _MISTYPED_URL.search(new_part) or (
        is_relative_variable and _MISTYPED_URL_IN_VARIABLE.search(new_part)
    ):
        raise DerainError(
            f"{subject} resembles a URL but does not start with a scheme (rtsp, rtsps, http or "
            "https) and ://. It is not shown, because it may contain a password. If it is a path, "
            "start it with ./"
        )


def _strip_existing_prefix(path: str) -> str:
    """Return the part of `path` below the longest prefix that exists."""
    prefix = path
    while prefix != os.path.dirname(prefix) and not os.path.lexists(prefix):  # noqa: PTH120
        prefix = os.path.dirname(prefix)  # noqa: PTH120 (`Path` would normalize the slashes)
    return path[len(prefix) :]


def is_url(name: str) -> bool:
    return "://" in name


def is_device(name: str) -> bool:
    """Return whether `name` is a V4L2 device path, or a device index that is not a file name."""
    if name.isdecimal() and len(name) <= 2:
        return not Path(name).exists()
    return name.startswith(("/dev/video", "/dev/v4l/"))


def is_camera(name: str) -> bool:
    """Return whether `name` is a V4L2 device or a URL."""
    return is_url(name) or is_device(name)


def may_use_tls(name: str) -> bool:
    """Return whether `name` is a TLS URL, or an http:// URL, which can redirect to one."""
    return name.lower().startswith(("rtsps://", "https://", "http://"))


def validate_url(url: str, schemes: tuple[str, ...]) -> str:
    """Return `url` with a lowercase scheme, or raise `DerainError` if it is malformed.

    FFmpeg would parse part of an unencoded password as the host name and send it to DNS.
    """
    scheme = _match_url(url, schemes)["scheme"]
    return scheme.lower() + url[len(scheme) :]


def get_tls_address(url: str) -> tuple[str, int]:
    """Return the host and the port of an rtsps:// or https:// URL."""
    match = _match_url(url, tuple(_DEFAULT_TLS_PORTS))
    return match["host"].strip("[]"), int(match["port"] or _DEFAULT_TLS_PORTS[match["scheme"]])


def replace_origin(url: str, scheme: str, host_and_port: str) -> str:
    """Return a TLS `url` with another scheme, host and port, and the same credentials and path."""
    match = _match_url(url, tuple(_DEFAULT_TLS_PORTS))
    return f"{scheme}://{match['user'] or ''}{host_and_port}{match['path'] or ''}"


def _match_url(url: str, schemes: tuple[str, ...]) -> re.Match[str]:
    match = _VALID_URL.fullmatch(url)
    if not (match and match["scheme"].lower() in schemes and 0 < int(match["port"] or 1) < 2**16):
        raise DerainError(
            f"This is not a valid {' or '.join(schemes)} URL. Percent-encode any space, /, ?, "
            "# or @ in its password. For another protocol, pipe raw frames through ffmpeg."
        )
    return match


def redact_urls(text: str) -> str:
    """Reduce each URL in `text` to its scheme and host. Paths can contain passwords too."""
    return _CREDENTIALS_IN_TEXT.sub("***", _URL_IN_TEXT.sub(_redact_url, text))


def _redact_url(url: re.Match[str]) -> str:
    punctuation = _PUNCTUATION_AFTER_URL.search(url["rest"])
    assert punctuation
    address = url["rest"][: punctuation.start()]
    host = _HOST_IN_TEXT.match(address)
    # If the `@` is in the path or the query, the text after it belongs to a password.
    is_host_certain = url["scheme"].endswith("://") and not re.search("[/?]", url["user"] or "")
    visible = host[0] if host and is_host_certain else "***" * bool(address or url["user"])
    return url["scheme"] + visible + punctuation[0]
