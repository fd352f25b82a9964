"""Writes version_2.tar.xz. Run it in a checkout of commit dcea7bc, with that commit installed.

python make_version_2.py /tmp/version_2
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import torch

import eyolox
import eyolox.upstream

eyolox.upstream.activate()

from eyolox.training.loop.trainer import Trainer  # noqa: E402

from examples.shapes import write_shapes  # noqa: E402

root, tiny_settings = Path(sys.argv[1]), {"width": 1 / 16, "depthwise": True, "data_num_workers": 0}
options = {"size": 64, "batch_size": 4, "seed": 0, "overrides": tiny_settings}
data = write_shapes(root / "data", {"train": 12, "val": 8}, size_px=64)
unsplit_data = write_shapes(root / "unsplit_data", {"train": 20}, size_px=64, seed=2)

# It has no validation split, so that the checkpoint and its exports record held-out images.
large_data = write_shapes(root / "temporary/data", {"train": 240}, size_px=64, seed=1)
for name in ("yolox", "eyolox"):
    out = root / "temporary" / name
    run = eyolox.train(large_data, f"{name}-s", pretrained="none", epochs=8, out=out, **options)
    entries = torch.load(run.best)
    keys = ("model", "eyolox") if name == "eyolox" else ("model",)
    torch.save({key: entries[key] for key in keys}, root / f"{name}.pth")
scores = {}
for file in ("eyolox.pth", "eyolox.onnx", "eyolox.xml"):
    if file != "eyolox.pth":
        eyolox.export(root / "eyolox.pth", root / file)
    scores[file] = eyolox.evaluate(root / file, data, precision="fp32")["AP"]
(root / "scores.json").write_text(json.dumps(scores))


def train_until_step_3(stage_name, run_name, dataset, model):
    def request_stop(trainer):
        trainer.stop_requested = trainer.folder.name == stage_name and trainer.progress.step == 3

    Trainer.before_iter = request_stop
    with suppress(KeyboardInterrupt):
        weights = root / "yolox.pth"
        eyolox.train(dataset, model, pretrained=weights, epochs=2, out=root / run_name, **options)


train_until_step_3("teacher", "stopped_in_stage_1", data, "eyolox-s")
train_until_step_3("stopped_in_stage_2", "stopped_in_stage_2", data, "eyolox-s")
train_until_step_3("stopped_with_hold_out", "stopped_with_hold_out", unsplit_data, "yolox-s")

shutil.rmtree(root / "temporary")
(root / "stopped_in_stage_2/teacher/latest_ckpt.pth").unlink()  # to keep the archive small
for pattern in (
    "*_log.txt",
    "*.png",
    "batch.jpg",
    "predictions.jpg",
    "events.*",
    "last_*",
    ".lock",
):
    for file in root.glob(f"stopped*/**/{pattern}"):
        file.unlink()
shutil.make_archive(str(Path(__file__).with_name("version_2")), "xztar", root, owner="root")
