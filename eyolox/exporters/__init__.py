"""Writing models as ONNX, OpenVINO or ncnn files."""
