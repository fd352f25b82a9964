import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import cv2
import numpy as np
import psutil

from eyolox.cli.main import main
from tests.prediction.test_predict import write_photo

CHECKOUT = Path(__file__).parents[2]


def post_body(port, body):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        with suppress(BrokenPipeError, ConnectionResetError):  # the server has already answered
            connection.request("POST", "/detect", body)
        response = connection.getresponse()
        return response.status, json.load(response)


def list_listening_addresses(process):
    connections = psutil.Process(process.pid).net_connections()
    return [tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN]


def test_server_returns_the_json_of_predict_and_limits_uploads(color_export, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "examples.server", color_export, "--port", str(port)]
    with subprocess.Popen(command, cwd=CHECKOUT) as process:
        try:
            write_photo(path := tmp_path / "a.png")
            assert main(["predict", "-c", str(color_export), str(path), "--json"]) == 0
            expected = json.loads(capsys.readouterr().out) | {"source": "upload"}
            while process.poll() is None and not list_listening_addresses(process):
                time.sleep(0.05)
            assert list_listening_addresses(process) == [("127.0.0.1", port)]
            assert post_body(port, path.read_bytes()) == (200, expected) and expected["detections"]
            for body in (b"", str(path).encode(), path.read_bytes()[:200]):
                assert post_body(port, body)[0] == 400
            large_image = cv2.imencode(".png", np.zeros((7500, 7500), np.uint8))[1].tobytes()
            for body in (large_image, iter([bytes(1 << 20)] * 21)):  # the second has no length
                assert post_body(port, body)[0] == 413
        finally:
            process.terminate()
