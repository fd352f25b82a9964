"""Upstream's COCO evaluator, on the detections that `Detector` would give: full or tiled."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from tqdm import tqdm
from yolox.evaluators import COCOEvaluator
from yolox.models import YOLOX
from yolox.utils import gather, get_rank, get_world_size, is_main_process

from eyolox.concurrency import prefetch_map
from eyolox.data.dataset import ImageRecord
from eyolox.data.metrics.coco_ap import get_max_detections
from eyolox.data.metrics.predictions import to_results
from eyolox.imaging.images import ImageBGR, read_image, read_image_reduced
from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.engines.torch_engine import TorchEngine
from eyolox.inference.tiling import detect_at_scales


class DetectorEvaluator(COCOEvaluator):
    def __init__(self, *args: Any, tile_scales: Sequence[float]) -> None:
        super().__init__(*args)
        self.tile_scales = tile_scales

    def evaluate(
        self, model: YOLOX, distributed: bool = False, half: bool = False, **_: Any
    ) -> tuple[float, float, str]:
        """Detects as `Detector` does. Each rank takes a subset of the images."""
        split, device = self.dataloader.dataset.split, str(next(model.parameters()).device)
        thresholds = Thresholds(self.confthre, self.nmsthre, get_max_detections([split]))
        engine = TorchEngine(model.eval(), self.img_size, device, None if half else "fp32")
        local_split = split.select_subset(
            range(get_rank(), len(split), get_world_size()), split.name
        )
        detections = []
        images = prefetch_map(self._read_record, local_split.images)
        hide_progress = not is_main_process() or None
        for image in tqdm(images, total=len(local_split), leave=False, disable=hide_progress):
            rows = detect_at_scales(engine, thresholds, self.img_size, self.tile_scales, *image)
            detections.append(rows[: thresholds.max_detections].astype(float))
        results = to_results(local_split, detections)
        results = list(chain(*gather(results))) if distributed else results
        ap, ap50, summary = self.evaluate_prediction(results, torch.ones(3))
        return ap, ap50, summary and summary.partition("\n")[2]  # without its line of times

    def _read_record(self, record: ImageRecord) -> tuple[ImageBGR, tuple[int, int] | None]:
        """Decode as `eyolox eval` does: a large JPEG at a reduced size."""
        if not record.apply_exif:
            return read_image(record.path, apply_exif=False), None
        return read_image_reduced(record.path, None if self.tile_scales else self.img_size)
