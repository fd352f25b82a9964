"""Running an ncnn export. Its graph ends at the grids, so decoding and NMS happen here."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from eyolox.errors import CheckpointError, EyoloxError
from eyolox.inference.engines.protocol import Boxes, Thresholds
from eyolox.inference.metadata import ModelInfo
from eyolox.resource_limits import get_cpu_count

NCNN_HINT = 'Install the extra: pip install ".[ncnn]"'
_STRIDES = (8, 16, 32)


def read_ncnn_metadata(path: Path) -> ModelInfo:
    for file in (path, path.with_suffix(".bin"), metadata_path := path.with_suffix(".param.json")):
        if not file.is_file():
            raise CheckpointError(f"There is no {file}. Copy all three files of the export.")
    return ModelInfo.from_json(metadata_path.read_text("utf-8", "replace"), metadata_path)


class NcnnEngine:
    name, supports_dynamic_shapes, concurrency = "ncnn", False, 1

    def __init__(self, path: Path, weights_path: Path, precision: str | None) -> None:
        """Without a `precision`, ncnn uses fp16 where the CPU has it, as it will when deployed."""
        try:
            import ncnn
        except ModuleNotFoundError as error:
            raise EyoloxError(f"{path} needs ncnn. {NCNN_HINT}") from error
        self._path, self._make_input, self._net = path, ncnn.Mat, ncnn.Net()
        self.precision, options = precision or "ncnn's default", self._net.opt
        if precision == "fp32":
            options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = False
        options.num_threads = get_cpu_count()
        if self._net.load_param(str(path)) or self._net.load_model(str(weights_path)):
            raise CheckpointError(f"{path} or {weights_path} is damaged. Export it again.")

    def wait_for_compilation(self) -> None: ...

    def compute_grids(self, images: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """Float BGR (1, 3, height, width) → [(1, anchors, 5 + classes)]."""
        with self._net.create_extractor() as extractor:
            extractor.input("images", self._make_input(np.ascontiguousarray(images[0])).clone())
            status, grids = extractor.extract("output")
            if status:
                raise RuntimeError(f"ncnn returned status {status}")
            return [np.array(grids)[None]]

    def __call__(self, image: NDArray[np.uint8], thresholds: Thresholds) -> Boxes:
        grids = self.compute_grids(image.transpose(0, 3, 1, 2).astype(np.float32, "C"))[0][0]
        if np.isnan(grids).any():
            raise EyoloxError(f"{self._path} gives NaN. Try precision fp32, or export it again.")
        return _select_boxes(grids, image.shape[1], image.shape[2], thresholds)


def _select_boxes(grids: NDArray[Any], height: int, width: int, thresholds: Thresholds) -> Boxes:
    """As `graph.decode_outputs` and its NMS, which need torch."""
    class_ids = grids[:, 5:].argmax(1)
    scores = grids[:, 4] * grids[:, 5:].max(1)
    class_mask = thresholds.build_class_mask(grids.shape[1] - 5)
    rows = np.flatnonzero((scores > thresholds.conf) & class_mask[class_ids])
    cells = [np.indices((height // s, width // s)).reshape(2, -1)[::-1].T for s in _STRIDES]
    strides = np.repeat(_STRIDES, [*map(len, cells)])[rows, None]
    centers = (grids[rows, :2] + np.concatenate(cells)[rows]) * strides
    half_sizes = np.exp(grids[rows, 2:4].clip(max=20)) * strides / 2
    boxes = np.hstack([centers - half_sizes, centers + half_sizes]).clip(0, [width, height] * 2)
    boxes_xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    groups = class_ids[rows] * (not thresholds.agnostic_nms)
    kept_indices = cv2.dnn.NMSBoxesBatched(
        boxes_xywh.tolist(), scores[rows].tolist(), groups.tolist(), 0, thresholds.nms
    )
    kept = np.array(kept_indices, np.int64)[: thresholds.max_detections]
    return Boxes(
        boxes[kept].astype(np.float32), scores[rows[kept]], class_ids[rows[kept]], 0 * kept
    )
