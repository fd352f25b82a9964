"""OpenVINO, NNCF and ONNX Runtime send usage data from the moment they are imported."""

import os
from importlib import import_module
from typing import Any


def import_without_telemetry(name: str) -> Any:
    """Import one of those packages with its telemetry disabled, for this process only."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # NNCF sends through the same package
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_module(name)
