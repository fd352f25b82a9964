"""Runs in the Ultralytics environment: one training run of YOLO26n."""

import json
import sys

from ultralytics import YOLO

YOLO("yolo26n.yaml").train(**json.loads(sys.argv[1]))
