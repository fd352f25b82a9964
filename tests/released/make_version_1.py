"""Writes version_1.tar.xz. Run it in a checkout of commit 208aad2, with that commit installed.

python make_version_1.py SCRATCH_DIRECTORY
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

from examples.shapes import write_shapes  # noqa: E402
from eyolox.training.trainer import Trainer  # noqa: E402

directory, tiny_settings = (
    Path(sys.argv[1]),
    {"width": 1 / 16, "depthwise": True, "data_num_workers": 0},
)
options = {"size": 64, "batch_size": 4, "seed": 0, "overrides": tiny_settings}
data = write_shapes(directory / "data", {"train": 12, "val": 8}, size_px=64)

large_dataset = write_shapes(
    directory / "scratch/data", {"train": 200, "val": 8}, size_px=64, seed=1
)
for name in ("yolox", "eyolox"):
    out = directory / "scratch" / name
    run = eyolox.train(large_dataset, f"{name}-s", pretrained="none", epochs=8, out=out, **options)
    entries = torch.load(run.best)
    kept_keys = ("model", "eyolox") if name == "eyolox" else ("model",)
    torch.save({key: entries[key] for key in kept_keys}, directory / f"{name}.pth")
scores = {}
for file in ("eyolox.pth", "eyolox.onnx", "eyolox.xml"):
    if file != "eyolox.pth":
        eyolox.export(directory / "eyolox.pth", directory / file)
    scores[file] = eyolox.evaluate(directory / file, data)["AP"]
(directory / "scores.json").write_text(json.dumps(scores))

for stage, name in enumerate(("teacher", "stopped_in_stage_2"), 1):

    def stop(trainer, name=name):
        trainer.stop_requested = trainer.directory.name == name and trainer.progress.step == 3

    Trainer.before_iter = stop
    with suppress(KeyboardInterrupt):
        out = directory / f"stopped_in_stage_{stage}"
        eyolox.train(data, pretrained=directory / "yolox.pth", epochs=2, out=out, **options)

shutil.rmtree(directory / "scratch")
(directory / "stopped_in_stage_2/teacher/latest_ckpt.pth").unlink()  # to keep the archive small
for pattern in ("*.txt", "*.png", "batch.jpg", "predictions.jpg", "events.*", "last_*", ".lock"):
    for file in directory.glob(f"stopped*/**/{pattern}"):
        file.unlink()
shutil.make_archive(str(Path(__file__).with_name("version_1")), "xztar", directory, owner="root")
