"""Shared by both command lines: dispatch, logging, and mapping errors to exit statuses.

A command is a module with `register(commands)`. It imports heavy libraries only when it runs.
"""

from __future__ import annotations

import argparse
import io
import logging
import os
import re
import signal
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator, NoReturn, Sequence

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.log_format import add_stderr_handler
from edge_derain.runtime.media.opencv_settings import (
    MAX_PIXELS,
    PIXEL_LIMIT_DESCRIPTION,
    configure_opencv,
)
from edge_derain.runtime.media.prefetch import INFERENCE_THREAD_NAME
from edge_derain.runtime.media.urls import redact_urls
from edge_derain.runtime.validation import MAX_NUMBER, describe_error, translate_os_errors
from edge_derain.runtime.version import VERSION

INTERNAL_ERROR, INTERRUPTED = 3, 130
_JOIN_TIMEOUT_SECONDS = 0.7


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_urls(message))  # the message quotes the rejected arguments


class Commands(ABC):
    """The subcommands of one program."""

    def __init__(self, program: str, description: str, example: str) -> None:
        self.parser = _Parser(
            program,
            description=description,
            epilog=f"example:\n  {program} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.parser.add_argument("--version", action="version", version=f"edge-derain {VERSION}")
        self._subparsers = self.parser.add_subparsers(metavar="COMMAND", required=True)

    def add(
        self,
        name: str,
        execute: Callable[[argparse.Namespace], int | None],
        help: str,
        example: str,
    ) -> argparse.ArgumentParser:
        """Add a command. `execute` returns the exit status, or None for success."""
        parser = self._subparsers.add_parser(
            name,
            help=help,
            description=f"{help[0].upper()}{help[1:]}.",
            epilog=f"example:\n  {self.parser.prog} {name} {example}".rstrip(),
            formatter_class=self.parser.formatter_class,
        )
        parser.set_defaults(execute=execute)
        return parser

    @abstractmethod
    def add_bundle_option(self, parser: argparse.ArgumentParser) -> None:
        """Add `--bundle`."""

    @abstractmethod
    def find_bundle(self, options: argparse.Namespace) -> Path:
        """Return the bundle directory that the parsed `--bundle` and `--model` refer to."""

    def run(self, arguments: Sequence[str] | None) -> int:
        options = self.parser.parse_args(arguments)
        configure_opencv()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="surrogateescape")  # file names need not be UTF-8
        log_handler = add_stderr_handler()
        try:
            with translate_os_errors():
                return options.execute(options) or 0
        except DerainError as error:
            _join_inference_threads(None)  # exiting during inference may crash
            return _print_error(str(error), error.exit_status)
        except ImportError as error:
            return _print_error(f"{error}. `doctor` says what to install.", DerainError.exit_status)
        except MemoryError as error:
            return _print_error(describe_error(error), DerainError.exit_status)
        except KeyboardInterrupt:
            _print_error("Interrupted.", INTERRUPTED)
            _exit_if_inference_is_running(INTERRUPTED)
            return INTERRUPTED
        except Exception:
            # Each entry is redacted separately, because a redaction extends to the last `@`.
            sys.stderr.writelines(map(redact_urls, traceback.format_exception(*sys.exc_info())))
            _print_error(
                f"Internal error in edge-derain {VERSION}. Please report it, with the command, "
                "the traceback above and the output of `doctor`.",
                INTERNAL_ERROR,
            )
            _exit_if_inference_is_running(INTERNAL_ERROR)
            return INTERNAL_ERROR
        finally:
            logging.getLogger("edge_derain").removeHandler(log_handler)


def _print_error(message: str, status: int) -> int:
    print(f"error: {redact_urls(message)}", file=sys.stderr)
    return status


def _join_inference_threads(timeout: float | None) -> bool:
    """Join each inference thread for up to `timeout` seconds, and return whether all ended."""
    threads = [
        thread for thread in threading.enumerate() if thread.name.startswith(INFERENCE_THREAD_NAME)
    ]
    for thread in threads:
        thread.join(timeout)
    return not any(thread.is_alive() for thread in threads)


def _exit_if_inference_is_running(status: int) -> None:
    """Exit immediately if inference does not end in time. An engine build cannot be cancelled."""
    if not _join_inference_threads(_JOIN_TIMEOUT_SECONDS):
        sys.stdout.flush()
        os._exit(status)


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Treat SIGTERM and a closed terminal like Ctrl-C, so that files get finished or removed."""
    signals = [
        signal_number
        for signal_number in signal.Signals
        if signal_number.name in ("SIGTERM", "SIGHUP")
    ]
    default_signals = [
        signal_number
        for signal_number in signals
        if signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    for signal_number in default_signals:
        signal.signal(signal_number, signal.default_int_handler)
    try:
        yield
    finally:
        for signal_number in default_signals:
            signal.signal(signal_number, signal.SIG_DFL)


def parse_frame_size(text: str) -> tuple[int, int]:
    """Parse a width and a height, as an argparse type."""
    match = re.fullmatch(r"(\d+)x(\d+)", text.lower())
    if not match or not 0 < int(match[1]) * int(match[2]) <= MAX_PIXELS:
        raise argparse.ArgumentTypeError(
            f"must be like 1280x720, within {PIXEL_LIMIT_DESCRIPTION}, not {text}"
        )
    return int(match[1]), int(match[2])


def make_positive_parser(number_type: Callable[[str], Any]) -> Callable[[str], Any]:
    """Make an argparse type for numbers above zero."""

    def parse_positive_number(text: str) -> Any:
        value = number_type(text)
        if not 0 < value <= MAX_NUMBER:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most a billion, not {text}")
        return value

    return parse_positive_number
