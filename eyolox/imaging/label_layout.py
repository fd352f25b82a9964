"""Placement of text on an image with minimal occlusion of its objects."""

import numpy as np

from eyolox.imaging.images import ImageBGR

_GRID_SIZE = 240  # along the longer side: sufficient for text, and independent of resolution
_MAX_OCCLUSION = 0.15  # in objects, regardless of their size


class OccupancyGrid:
    """A coarse grid of objects and text. Each object distributes a weight of 1 over its cells."""

    def __init__(self, size_hw: tuple[int, int], boxes_xyxy: list[list[int]]) -> None:
        self.height, self.width = size_hw
        self.cell_px = max(1, max(size_hw) // _GRID_SIZE)
        self.weights = np.zeros([length // self.cell_px + 2 for length in size_hw], np.float32)
        for box in boxes_xyxy:
            cells = self._get_cells(*box)
            cells += 1 / cells.size

    def reserve_position(self, box_xyxy: list[int], patch: ImageBGR) -> tuple[int, int] | None:
        """Reserve space above the box, inside its top, or below it, and return the top left."""
        height, width = patch.shape[:2]
        left, top, _, bottom = box_xyxy
        x = max(0, min(left, self.width - width))
        for y in (top - height, top, bottom):
            if 0 <= y <= self.height - height:
                cells = self._get_cells(x, y, x + width, y + height)
                if cells.sum() <= _MAX_OCCLUSION:
                    cells += 1  # full weight in each cell, because text must not be occluded
                    return x, y
        return None

    def find_least_occupied_corner(self, patch: ImageBGR) -> tuple[int, int]:
        """Return the top left of `patch` in the image corner where it occludes least."""
        height, width = patch.shape[:2]
        right, bottom = max(0, self.width - width), max(0, self.height - height)
        corners = [(0, bottom), (right, bottom), (0, 0), (right, 0)]
        return min(corners, key=lambda p: self._get_cells(*p, p[0] + width, p[1] + height).sum())

    def _get_cells(self, *box_xyxy: int) -> np.ndarray:
        x1, y1, x2, y2 = (round(edge / self.cell_px) for edge in box_xyxy)
        return self.weights[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)]
