"""A program that relays one loopback connection to a TLS server, whose certificate it verifies.

Its arguments are HOST, PORT and optionally CA_FILE. It prints the loopback port. It is a process,
not a thread, because older PyAV holds the GIL while it waits for a server's reply.
"""

from __future__ import annotations

import select
import socket
import ssl
import sys
from contextlib import suppress

_TIMEOUT_SECONDS = 10.0
_CHUNK_BYTES = 2**16


def connect_with_tls(
    host: str, port: int, ca_file: str | None = None, verify: bool = True
) -> ssl.SSLSocket:
    # `create_default_context` applies stricter rules from Python 3.13 on.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif ca_file:
        context.load_verify_locations(ca_file)
    else:
        context.load_default_certs()
    with socket.create_connection((host, port), _TIMEOUT_SECONDS) as connection:
        return context.wrap_socket(connection, server_hostname=host)


def run_relay(host: str, port: str, ca_file: str | None = None) -> None:
    with connect_with_tls(host, int(port), ca_file) as remote:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(_TIMEOUT_SECONDS)
            print(listener.getsockname()[1], flush=True)
            local, _ = listener.accept()
        with local:
            _copy_until_closed(local, remote)


def _copy_until_closed(local: socket.socket, remote: ssl.SSLSocket) -> None:
    """Copy in both directions from one thread, because an `SSLSocket` is not thread-safe."""
    peers = {local: remote, remote: local}
    for connection in peers:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        for source in [remote] if remote.pending() else select.select([*peers], [], [])[0]:
            source.setblocking(False)
            with suppress(ssl.SSLWantReadError):  # an incomplete record, or a session ticket
                if not (chunk := source.recv(_CHUNK_BYTES)):
                    return
                peers[source].settimeout(_TIMEOUT_SECONDS)
                peers[source].sendall(chunk)


if __name__ == "__main__":
    with suppress(OSError):  # the client reports the closed connection
        run_relay(*sys.argv[1:])
