"""From images to boxes: the Detector, its engines, sources and outputs."""
