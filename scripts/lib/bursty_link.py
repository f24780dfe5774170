"""A lossless TCP proxy on loopback that delivers in bursts, like a congested radio link."""

from __future__ import annotations

import select
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SETUP_REQUESTS = (b"OPTIONS ", b"DESCRIBE ", b"SETUP ")


@contextmanager
def run_bursty_link(server_port: int, interval: float) -> Iterator[int]:
    """Yield the port of a proxy that releases the server's bytes every `interval` seconds.

    The replies to RTSP's setup requests are not delayed, which only shortens the connection time.
    """

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", server_port)) as server:
                _relay_in_bursts(self.request, server, interval)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


def _relay_in_bursts(client: socket.socket, server: socket.socket, interval: float) -> None:
    pending, release_time, is_in_setup = bytearray(), time.monotonic() + interval, False
    while True:
        timeout = max(release_time - time.monotonic(), 0)
        for source in select.select([client, server], [], [], timeout)[0]:
            if not (chunk := source.recv(2**16)):
                client.sendall(pending)
                return
            if source is client:
                is_in_setup = chunk.startswith(_SETUP_REQUESTS)
                server.sendall(chunk)
            else:
                pending += chunk
        is_due = time.monotonic() >= release_time
        if is_due or is_in_setup:
            client.sendall(pending)
            pending.clear()
        release_time += interval * is_due
