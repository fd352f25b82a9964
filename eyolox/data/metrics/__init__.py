"""Detection metrics: COCO and VOC average precision."""
