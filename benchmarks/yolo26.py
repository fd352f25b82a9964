"""Runs in the Ultralytics environment: one round of YOLO26 calls for each line of input."""

import json
import os
import sys

import numpy as np

image, call_count, settings = np.load(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])
reply_pipe = os.fdopen(os.dup(1), "wb", buffering=0)
os.dup2(2, 1)  # it logs to stdout

from ultralytics import YOLO  # noqa: E402

model, size = YOLO(f"{settings['model']}.yaml"), settings["size"]
if settings["exported"]:
    model = YOLO(model.export(format="openvino", imgsz=size), task="detect")
model(image, imgsz=size, verbose=False)  # the first call sets its number of threads
if settings["threads"]:
    sys.modules["torch"].set_num_threads(settings["threads"])
for _ in sys.stdin:
    for _ in range(call_count):
        model(image, imgsz=size, verbose=False)[0].boxes.cpu()
    reply_pipe.write(b"\n")
