"""Exceptions that are reported to the user without a traceback."""


class DerainError(Exception):
    """Invalid usage or input. The message states the problem and how to fix it."""

    exit_status = 2


class CheckFailedError(DerainError):
    """The input was valid, but a result failed its check."""

    exit_status = 1
