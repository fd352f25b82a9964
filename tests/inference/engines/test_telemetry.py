import os
import subprocess
import sys

from tests.inference import color_detector

# The hook rejects every connection, so nothing is sent even if the test fails.
# It cannot audit ONNX Runtime's native sockets, so it blocks that import unless telemetry is off.
GUARDED_SCRIPT = """
import os, socket, sys

def audit_event(event, args):
    is_native = event == "import" and args[0].startswith("onnxruntime")
    if is_native and os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
        os._exit(3)
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        os.write(1, f"attempt {args}\\n".encode())
        raise PermissionError(event)

sys.addaudithook(audit_event)
try:
    socket.getaddrinfo("127.0.0.1", 0)
except PermissionError:
    pass

import numpy, eyolox
checkpoint, exp = sys.argv[1:]
for name in ("raw.onnx", "model.xml"):
    eyolox.export(checkpoint, name, model=exp, raw=name == "raw.onnx")
eyolox.Detector("model.xml")(numpy.zeros((64, 64, 3), "uint8"))

from eyolox.exporters.quantization import quantize_graph, opset
from eyolox.inference.engines.openvino_engine import ov
pixels, weights = opset.parameter([1, 3, 4, 4]), numpy.ones((2, 3, 1, 1), "float32")
layer = opset.convolution(pixels, weights, [1, 1], [0, 0], [0, 0], [1, 1])
quantize_graph(ov.Model([layer], [pixels]), [numpy.ones((1, 3, 4, 4), "float32")], [])
assert {"openvino_telemetry", "onnxruntime", "nncf"} <= set(sys.modules)
"""
OPT_OUT_VARIABLES = (
    "CI",
    "TF_BUILD",
    "JENKINS_URL",
    "OPENVINO_TELEMETRY_OPTOUT",
    "ORT_DISABLE_TELEMETRY",
)


def test_no_telemetry_is_sent_and_no_setting_is_written(color_checkpoint, tmp_path):
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    env = {name: value for name, value in os.environ.items() if name not in OPT_OUT_VARIABLES}
    process = subprocess.run(
        [sys.executable, "-c", GUARDED_SCRIPT, color_checkpoint, color_detector.__file__],
        cwd=tmp_path,
        env=env | {"HOME": str(home_directory)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    (probe_line,) = process.stdout.splitlines()
    assert "127.0.0.1" in probe_line
    assert not (home_directory / "intel").exists()  # where OpenVINO keeps the id that it sends
