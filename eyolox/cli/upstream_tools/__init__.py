"""Upstream's `tools/demo.py` and `tools/export_onnx.py`, with their flags."""

TENSORRT_HELP = """\
--trt needs torch2trt's engine file, which EYOLOX does not build. TensorRT builds one from ONNX:

    eyolox export -c CKPT --format yolox-onnx --out model.onnx
    python -m modelopt.onnx.autocast --onnx_path model.onnx --output_path model_fp16.onnx
    trtexec --onnx=model_fp16.onnx --saveEngine=model.engine

Before TensorRT 11, give trtexec model.onnx and --fp16 instead. The engine takes float BGR images,
0 to 255, and returns undecoded grids. Decode them in fp32. To run on the GPU here, omit --trt."""
