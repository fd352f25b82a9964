"""Upstream's `tools/export_onnx.py`, with the same flags."""

from eyolox.cli.main import run_command

if __name__ == "__main__":
    raise SystemExit(run_command("upstream_tools.export_onnx"))
