"""Classify connection failures, log them, and decide when to connect again."""

from __future__ import annotations

import errno
import logging
import socket
import ssl
from typing import NamedTuple

import av

from edge_derain.runtime.media.connection import ConnectionOptions
from edge_derain.runtime.media.tls import find_certificate_error
from edge_derain.runtime.media.urls import redact_urls

log = logging.getLogger(__name__)

# Cameras lock out a client after a few rejected logins.
MIN_LOGIN_BACKOFF_SECONDS, MAX_LOGIN_BACKOFF_SECONDS = 120.0, 1800.0
_LOGIN_ERRORS = (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError)
_CERTIFICATE_ADVICE = (
    "Give `run` the certificate with --ca-file, or skip verification with --insecure. "
    "Other commands read the file from SSL_CERT_FILE."
)


class ConnectionFailure(NamedTuple):
    reason: str
    """It contains no password."""
    advice: str = ""
    """Set if only the user can correct the failure."""
    is_login_rejected: bool = False


def diagnose_failure(error: Exception, url: str, options: ConnectionOptions) -> ConnectionFailure:
    if isinstance(error, (av.error.ExitError, TimeoutError, socket.timeout)):
        return ConnectionFailure("it timed out")
    # `str(error)` of PyAV's errors includes the URL.
    reason = redact_urls(getattr(error, "strerror", None) or str(error))
    if isinstance(error, _LOGIN_ERRORS):
        return ConnectionFailure(reason, "Check its user name and password.", True)
    is_io_error = isinstance(error, ssl.SSLError) or getattr(error, "errno", None) == errno.EIO
    if is_io_error and (certificate_error := find_certificate_error(url, options)):
        return ConnectionFailure(certificate_error, _CERTIFICATE_ADVICE)
    return ConnectionFailure(reason)


class Backoff:
    """Exponential backoff from `min_seconds` to `max_seconds`, or for minutes after a bad login."""

    def __init__(self, min_seconds: float, max_seconds: float) -> None:
        self._min_seconds, self._max_seconds = min_seconds, max_seconds
        self.reset()

    def reset(self) -> None:
        self._delay, self._login_delay = self._min_seconds, MIN_LOGIN_BACKOFF_SECONDS
        self._logged_reasons: set[str] = set()

    def record_failure(self, subject: str, failure: ConnectionFailure) -> float:
        """Log `failure` unless it is a repetition, and return the seconds to wait."""
        message = f"{subject}: {failure.reason}. {failure.advice}".rstrip()
        if failure.is_login_rejected:
            delay = self._login_delay
            self._login_delay = min(2 * delay, MAX_LOGIN_BACKOFF_SECONDS)
            log.warning("%s The next login is in %.0f minutes.", message, delay / 60)
            return delay
        if failure.reason not in self._logged_reasons:
            self._logged_reasons.add(failure.reason)
            log.warning("%s", message)
        delay, self._delay = self._delay, min(2 * self._delay, self._max_seconds)
        return delay
