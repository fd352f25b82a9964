"""Cameras on loopback: a real RTSP server with a publisher, and an HTTP server."""

import base64
import itertools
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import cv2
import pytest
import yaml

from tests.prediction.test_predict import make_moving_scene

PASSWORD = "s3cret@pw"
CREDENTIALS = f"admin:{PASSWORD}@"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_rtsp_server(directory, port):
    if not shutil.which("mediamtx"):
        fail_or_skip = pytest.fail if os.environ.get("EYOLOX_REQUIRE_TEST_DATA") else pytest.skip
        fail_or_skip("mediamtx is not on the PATH")
    actions = [{"action": "read"}, {"action": "publish"}]
    settings = {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [{"user": "admin", "pass": PASSWORD, "permissions": actions}],
        "paths": {"all_others": None},
        **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
    }
    (directory / "mediamtx.yml").write_text(yaml.safe_dump(settings))
    with subprocess.Popen(["mediamtx"], cwd=directory, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("[RTSP]" in line for line in server.stdout), "mediamtx did not start"
            yield f"rtsp://{CREDENTIALS}127.0.0.1:{port}/camera"
        finally:
            server.kill()


@contextmanager
def publish_video(url, video):
    """Send the packets of `video` in real time, in a loop."""
    stop_event, started_event = threading.Event(), threading.Event()

    def send_packets():
        with av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as target:
            with av.open(str(video)) as file:
                stream = target.add_stream_from_template(file.streams.video[0])
                duration = file.streams.video[0].duration
            start_time = time.monotonic()
            for offset in itertools.count(0, duration):
                with av.open(str(video)) as file:
                    for packet in filter(lambda packet: packet.size, file.demux(video=0)):
                        packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                        if stop_event.wait(
                            start_time + packet.dts * packet.time_base - time.monotonic()
                        ):
                            return
                        packet.stream = stream
                        target.mux(packet)
                        started_event.set()

    thread = threading.Thread(target=send_packets)
    thread.start()
    try:
        assert started_event.wait(10)
        yield
    finally:
        stop_event.set()
        thread.join()


class CameraRequestHandler(SimpleHTTPRequestHandler):
    """Serves its directory, and MJPEG at /live. /live?N stalls after N frames.

    With ?unsized, a file is sent without Content-Length.
    """

    def do_GET(self):
        encoded_credentials = base64.b64encode(CREDENTIALS[:-1].encode()).decode()
        if self.headers["Authorization"] != f"Basic {encoded_credentials}":
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            return self.end_headers()
        with suppress(OSError):
            return self.send_mjpeg_stream() if self.path.startswith("/live") else super().do_GET()

    def send_header(self, keyword, value):
        if not (keyword == "Content-Length" and self.path.endswith("?unsized")):
            super().send_header(keyword, value)

    def send_mjpeg_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
        self.end_headers()
        self.server.clients.append(self)
        try:
            for index in range(int(self.path.partition("?")[2] or 10**6)):
                jpeg = cv2.imencode(".jpg", make_moving_scene(index))[1].tobytes()
                part_header = (
                    f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                )
                self.wfile.write(part_header.encode() + jpeg + b"\r\n")
                time.sleep(0.02)
            self.rfile.read(1)
        finally:
            self.server.clients.remove(self)

    def log_message(self, *_):
        pass


@contextmanager
def run_http_server(directory, tls_context=None):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(CameraRequestHandler, directory=directory)
    ) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.clients = []
        server.url = f"http{'s' * bool(tls_context)}://{CREDENTIALS}127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
