"""Serving a live run's Prometheus metrics at /metrics, and its health at /health."""

from __future__ import annotations

import io
import logging
import socket
import threading
from contextlib import contextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any, Iterator

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.loaded_model import LoadedModel
from edge_derain.runtime.media.live import LiveSource
from edge_derain.runtime.pipeline.status import RunStatus
from edge_derain.runtime.version import VERSION

log = logging.getLogger(__name__)

_CLIENT_TIMEOUT_SECONDS = 10


class _RunCollector(Collector):
    def __init__(self, status: RunStatus, source: LiveSource, loaded: LoadedModel) -> None:
        self._status, self._source, self._loaded = status, source, loaded

    def collect(self) -> Iterator[Any]:
        status, source, publisher = self._status, self._source, self._status.publisher
        counters = {
            "frames_in": (source.received_frame_count, "Frames received from the camera."),
            "frames_out": (status.frame_count, "Derained frames written to the output."),
            "frames_dropped": (source.dropped_frame_count, "Frames dropped by backpressure."),
            "no_signal_frames": (
                status.placeholder_count,
                "Placeholder frames written in outages.",
            ),
            "network_runs": (status.stream.network_runs, "Frames on which the network ran."),
            "reconnections": (source.reconnection_count, "Reconnections to the camera."),
        }
        if publisher:
            counters["output_reconnections"] = (
                publisher.reconnection_count,
                "Reconnections to the server.",
            )
            counters["frames_unsent"] = (
                publisher.dropped_frame_count,
                "Frames dropped in server outages.",
            )
        gauges = {
            "healthy": (not status.get_health_error(), "1 while /health answers 200."),
            "latency_seconds": (status.latency, "From arrival to output, over recent frames."),
            "seconds_since_last_frame": (
                source.get_seconds_since_frame(),
                "Time since the last camera frame.",
            ),
            "rain": (status.rain, "Fraction of the last frame with rain, from 0 to 1."),
            "mean_sigma": (status.mean_sigma, "Mean sigma of the last frame, in 8-bit levels."),
        }
        for family, metrics in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            for name, (value, description) in metrics.items():
                metric = family(f"edge_derain_{name}", description, labels=["camera"])
                metric.add_metric([source.name], value)
                yield metric
        backend = self._loaded.backend
        labels = {"camera": source.name, "version": VERSION, "model": self._loaded.model.name}
        labels.update(backend=backend.name, precision=backend.artifact.precision)
        yield InfoMetricFamily("edge_derain", "Version, model and backend.", labels)


@contextmanager
def serve_metrics(
    address: tuple[str, int], status: RunStatus, source: LiveSource, loaded: LoadedModel
) -> Iterator[None]:
    """Serve from a thread until the block ends."""
    host, port = address
    run_registry = CollectorRegistry()
    run_registry.register(_RunCollector(status, source, loaded))
    ProcessCollector(registry=run_registry)

    class Handler(MetricsHandler):
        registry, timeout = run_registry, _CLIENT_TIMEOUT_SECONDS

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif path in ("/health", "/healthz"):
                health_error = status.get_health_error()
                self.send_response(
                    HTTPStatus.SERVICE_UNAVAILABLE if health_error else HTTPStatus.OK
                )
                self.send_header("Content-Type", "text/plain")
                self.end_headers()
                self.wfile.write(f"{health_error or 'ok'}\n".encode())
            else:
                self.send_error(HTTPStatus.NOT_FOUND, "Try /metrics or /health")

        def do_HEAD(self) -> None:
            client, response = self.wfile, io.BytesIO()
            self.wfile = response
            self.do_GET()
            self.wfile = client
            client.write(b"".join(response.getvalue().partition(b"\r\n\r\n")[:2]))

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: Any) -> None:
            log.debug("A request for metrics failed.", exc_info=True)

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise DerainError(
            f"Cannot serve metrics on {host}:{port}: {error.strerror}. Choose another --metrics."
        ) from None
    threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
    log.info("Metrics are at http://%s:%d/metrics.", f"[{host}]" if ":" in host else host, port)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
