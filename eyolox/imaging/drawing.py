"""Drawing of boxes, labels and image grids."""

import colorsys
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from eyolox.imaging.images import ImageBGR
from eyolox.imaging.label_layout import OccupancyGrid
from eyolox.imaging.sizes import compute_resized_shape
from eyolox.imaging.text import Color, render_text

CELL_PX = 480
_HUE_STEP = 0.61803398875  # the golden ratio, which separates the hues of consecutive ids
_SHADES = ((0.8, 1.0), (0.4, 1.0), (1.0, 0.75))  # saturation and value: hues recur after 8 ids
_BACKGROUND = (40, 40, 40)
_CAPTION_PX = 14
_MAX_TEXT_FRACTION = 0.05
_LABEL_SEPARATOR = re.compile(r" (?=#\d+(?: \d\.\d+)?$|\d\.\d+$)")  # in "car #12 0.91"


def get_class_color(color_id: int) -> Color:
    """Return the BGR colour that `draw_boxes` uses for `color_id`."""
    shade = _SHADES[color_id // 8 % len(_SHADES)]
    red, green, blue = colorsys.hsv_to_rgb(color_id * _HUE_STEP % 1, *shade)
    return round(255 * blue), round(255 * green), round(255 * red)


def draw_boxes(
    image_bgr: ImageBGR, boxes_xyxy: ArrayLike, labels: Sequence[str], color_ids: ArrayLike
) -> ImageBGR:
    """Return a copy of the image with the boxes and their non-empty `labels` drawn.

    A label is a name, optionally followed by a track's `#id` and a score. Later boxes have
    priority. A label that does not fit is reduced to its first number or omitted, and a legend
    in a corner then shows its name's colour.
    """
    canvas = image_bgr.copy()
    height, width = canvas.shape[:2]
    thickness = math.ceil(max(height, width) / 450)
    boxes = np.nan_to_num(np.asarray(boxes_xyxy, np.float64)).reshape(-1, 4)
    corners = boxes.clip(0, [width - 1, height - 1] * 2).round().astype(int).tolist()
    colors = [get_class_color(color_id) for color_id in np.asarray(color_ids, int).tolist()]
    for (x1, y1, x2, y2), color in zip(corners, colors, strict=True):
        # The outline grows outwards, is thinner for small boxes, and ends in black for contrast.
        ring_colors = [color] * min(thickness, 1 + (x2 - x1 + y2 - y1) // 32)
        for step, ring_color in enumerate([*ring_colors, (0, 0, 0)]):
            cv2.rectangle(canvas, (x1 - step, y1 - step), (x2 + step, y2 + step), ring_color)
    labelled_boxes = [item for item in zip(corners, labels, colors, strict=True) if item[1]]
    _draw_labels(canvas, labelled_boxes[::-1], OccupancyGrid((height, width), corners))
    return canvas


def _draw_labels(
    canvas: ImageBGR, labelled_boxes: list[tuple[list[int], str, Color]], grid: OccupancyGrid
) -> None:
    text_px = max(11, round(max(canvas.shape[:2]) / 60))
    # Dense text occludes the scene, so oversized and repeated labels are then omitted.
    text_area = sum(len(label) for _, label, _ in labelled_boxes) * text_px**2
    is_dense = text_area > _MAX_TEXT_FRACTION * grid.height * grid.width
    draw_counts: Counter[tuple[str, Color]] = Counter()

    def draw_label(text: str, box: list[int], color: Color) -> bool:
        patch = render_text(text, text_px, color)
        is_oversized = patch[..., 0].size > 2 * (box[2] - box[0]) * (box[3] - box[1])
        is_repeated = draw_counts[text, color] >= 3
        is_omitted = is_dense and (is_oversized or is_repeated)
        if is_omitted or not (position := grid.reserve_position(box, patch)):
            return False
        _paste_patch(canvas, patch, *position)
        draw_counts[text, color] += 1
        return True

    legend_colors = defaultdict(set)
    for box, label, color in labelled_boxes:
        if not draw_label(label, box, color):
            name, *numbers = _LABEL_SEPARATOR.split(label)
            legend_colors[name].add(color)
            if numbers:
                draw_label(numbers[0], box, color)
    if legend_colors:
        legend = _render_legend(legend_colors, text_px, canvas.shape[1])
        _paste_patch(canvas, legend, *grid.find_least_occupied_corner(legend))


def _render_legend(colors: Mapping[str, set[Color]], text_px: int, max_width: int) -> ImageBGR:
    """Render each name after a colour swatch, which is striped if the name has several tracks."""
    entries, x, y = [], 0, 0
    for name in sorted(colors):
        stripes = np.array(sorted(colors[name]), np.uint8)
        text = render_text(name, text_px, _BACKGROUND)
        swatch = stripes[np.arange(text_px) * len(stripes) // text_px]
        entry = np.hstack([np.tile(swatch, (len(text), 1, 1)), text])
        if x and x + entry.shape[1] > max_width:
            x, y = 0, y + entry.shape[0]
        entries.append((entry, x, y))
        x += entry.shape[1]
    width = max(x + entry.shape[1] for entry, x, _ in entries)
    legend = np.full((y + entry.shape[0], width, 3), _BACKGROUND, np.uint8)
    for entry, x, y in entries:
        _paste_patch(legend, entry, x, y)
    return legend


def make_image_grid(
    images: Sequence[ImageBGR],
    captions: Sequence[str] | None = None,
    *,
    cell_px: int = CELL_PX,
    columns: int | None = None,
) -> ImageBGR:
    """Arrange `images`, each at most `cell_px` and above its caption, in a near-square grid."""
    gap_px = 4
    tiles = [_downscale_image(image, cell_px) for image in images]
    patches = [render_text(caption, _CAPTION_PX, _BACKGROUND) for caption in captions or ()]
    image_height = max((tile.shape[0] for tile in tiles), default=0)
    cell_height = image_height + (patches[0].shape[0] if patches else 0) + gap_px
    caption_width = min(cell_px, max((patch.shape[1] for patch in patches), default=0))
    cell_width = max([caption_width, *(tile.shape[1] for tile in tiles)]) + gap_px
    columns = columns or max(1, math.ceil(math.sqrt(len(tiles))))
    rows = math.ceil(len(tiles) / columns)
    shape = rows * cell_height + gap_px, columns * cell_width + gap_px, 3
    canvas = np.full(shape, _BACKGROUND, np.uint8)
    for index, tile in enumerate(tiles):
        x, y = gap_px + index % columns * cell_width, gap_px + index // columns * cell_height
        _paste_patch(canvas, tile, x, y)
        if patches:
            _paste_patch(canvas, patches[index][:, : cell_width - gap_px], x, y + tile.shape[0])
    return canvas


def _downscale_image(image: ImageBGR, max_size: int) -> ImageBGR:
    if max(image.shape[:2]) <= max_size:
        return image
    height, width = compute_resized_shape(image.shape, (max_size, max_size))
    return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def _paste_patch(canvas: ImageBGR, patch: ImageBGR, x: int, y: int) -> None:
    target = canvas[y : y + patch.shape[0], x : x + patch.shape[1]]
    target[:] = patch[: target.shape[0], : target.shape[1]]
