"""An HTTP camera on loopback."""

import io
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

MJPEG_TYPE = "multipart/x-mixed-replace; boundary=frame"


def encode_jpeg(colour, size=(64, 48)):
    """Return a JPEG above 2048 bytes, so that FFmpeg's format probe needs only one."""
    jpeg = io.BytesIO()
    Image.new("RGB", size, colour).save(jpeg, "JPEG", comment=b"x" * 2048)
    return jpeg.getvalue()


class CameraHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        self.server.respond(self)

    def send_headers(self, content_type, status=200, content_length=None):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        if content_length is not None:
            self.send_header("Content-Length", content_length)
        self.end_headers()

    def send_mjpeg(self, colours, interval, size=(64, 48)):
        self.send_headers(MJPEG_TYPE)
        for colour in colours:
            jpeg = encode_jpeg(colour, size)
            header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
            self.wfile.write(header % len(jpeg) + jpeg + b"\r\n")
            if self.server.stopped.wait(interval):
                break

    def log_message(self, *_):
        pass


@contextmanager
def run_http_camera(respond, certificate=None):
    """Yield a server that calls `respond(handler)` for each request. It has the attribute `url`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        scheme = "https" if certificate else "http"
        server.url = f"{scheme}://127.0.0.1:{server.server_port}/stream"
        server.respond, server.request_count, server.stopped = respond, 0, threading.Event()
        server.handle_error = lambda *_: None  # the client disconnects
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()
