"""The command-line options for connecting to a camera or a server."""

from __future__ import annotations

import argparse
from pathlib import Path

from edge_derain.runtime.media.connection import ConnectionOptions


def add_connection_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("connections")
    add_tls_option = group.add_mutually_exclusive_group().add_argument
    add_tls_option(
        "--ca-file",
        type=_parse_ca_file,
        metavar="FILE",
        help="trust these PEM certificates, instead of the system's",
    )
    add_tls_option("--insecure", action="store_true", help="do not verify TLS certificates")
    group.add_argument(
        "--retry",
        action="store_true",
        help="for a service: also retry when the first connection or login fails",
    )


def build_connection_options(options: argparse.Namespace) -> ConnectionOptions:
    return ConnectionOptions(options.ca_file, options.insecure, options.retry)


def _parse_ca_file(text: str) -> Path:
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(text)
    except OSError:
        raise argparse.ArgumentTypeError(
            f"must be a readable file of PEM certificates, not {text}"
        ) from None
    return Path(text)
