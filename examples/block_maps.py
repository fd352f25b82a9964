"""Draw what EYOLOX's blocks do on a photo: Focus attention, SimASFF's α and β, and CBAM's gates."""

import argparse
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import eyolox
from eyolox.errors import EyoloxError
from eyolox.evaluation.plots import create_figure
from eyolox.imaging.images import ImageBGR, read_image
from eyolox.imaging.sizes import compute_resize_ratio
from eyolox.inference.letterbox import letterbox
from eyolox.models.attention import FocusAttention
from eyolox.models.cspd import CBAM
from eyolox.models.simasff import SimASFF

STRIDES = (8, 16, 32)


@torch.no_grad()
def capture_layer_outputs(model: nn.Module, image: ImageBGR) -> dict[nn.Module, list[Tensor]]:
    """Return the output of each call of each `Conv2d` and `Sequential` for `image`."""
    outputs = defaultdict(list)
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Sequential):
                hooks.enter_context(
                    layer.register_forward_hook(
                        lambda module, _, out: outputs[module].append(out[0])
                    )
                )
        model(torch.from_numpy(image).permute(2, 0, 1)[None].float())
    return outputs


def compute_attention_weights(query: Tensor, key: Tensor, row: int, column: int) -> Tensor:
    """One pixel's weights, (height / 2, width / 2): it attends to every second row and column."""
    keys = key[:, row % 2 :: 2, column % 2 :: 2]
    scores = torch.einsum("c,chw->hw", query[:, row, column], keys) / math.sqrt(len(query))
    return scores.flatten().softmax(0).view_as(scores)


def compute_block_maps(
    model: nn.Module, image: ImageBGR, pixel_xy: Sequence[float]
) -> dict[str, Tensor]:
    """Return the attention and gate maps by title. `image` is the network's input."""
    outputs, maps = capture_layer_outputs(model, image), {}
    for block in model.modules():
        if isinstance(block, FocusAttention):
            (query,), (key,) = outputs[block.query], outputs[block.key]
            stride = len(image) // query.shape[1]
            column, row = (int(coordinate // stride) for coordinate in pixel_xy)
            maps[f"Focus attention, stride {stride}"] = compute_attention_weights(
                query, key, row, column
            )
        elif isinstance(block, SimASFF):
            (scores,) = outputs[block.weigh]
            for name, source_level, weights in zip(
                "αβ", block.others, scores.softmax(0), strict=True
            ):
                title = (
                    f"SimASFF {name}, stride {STRIDES[source_level]} into {STRIDES[block.level]}"
                )
                maps[title] = weights
        elif isinstance(block, CBAM):
            mean_logits, max_logits = outputs[block.channel_gate]
            maps["CBAM channel gate"] = (mean_logits + max_logits).sigmoid().flatten()
            maps["CBAM pixel gate"] = outputs[block.pixel_gate][0][0].sigmoid()
    return maps


def draw_maps(
    maps: dict[str, Tensor], image: ImageBGR, pixel_xy: Sequence[float], path: Path
) -> None:
    height, width = image.shape[:2]
    rows, extent = math.ceil(len(maps) / 4), (0, width, height, 0)
    with create_figure(path, (17, rows * (0.6 + 3.4 * min(height / width, 1.4)))) as figure:
        for number, (title, weights) in enumerate(maps.items(), 1):
            axes = figure.add_subplot(rows, 4, number, title=title)
            if weights.ndim == 1:
                axes.bar(range(len(weights)), weights.tolist(), width=1)
                axes.set(xlabel="channel", ylim=(0, 1))
            else:
                axes.imshow(image.mean(2), cmap="gray", extent=extent)
                figure.colorbar(axes.imshow(weights, cmap="inferno", alpha=0.5, extent=extent))
                axes.set_axis_off()
            if title.startswith("Focus"):
                axes.plot(*pixel_xy, "+", color="lime", markersize=14, markeredgewidth=2)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("photo")
    parser.add_argument("-f", "--exp-file", help="for a model with blocks of your own")
    parser.add_argument("--pixel", type=int, nargs=2, metavar=("X", "Y"), help="default: centre")
    parser.add_argument("--out", type=Path, default="block_maps.png")
    args = parser.parse_args(argv)
    try:
        input_image = read_image(args.photo)
        model: Any = eyolox.load_model(args.checkpoint, args.exp_file)
    except EyoloxError as error:
        parser.error(str(error))
    height, width = input_image.shape[:2]
    x, y = args.pixel or (width // 2, height // 2)
    if not (0 <= x < width and 0 <= y < height):
        parser.error(f"The pixel {x} {y} is outside the photo, which is {width}×{height}.")
    image = letterbox(input_image, (height, width), model.input_size, pad_to_stride=True)
    ratio = compute_resize_ratio((height, width), model.input_size)
    pixel_xy = min(x * ratio, image.shape[1] - 1), min(y * ratio, image.shape[0] - 1)
    if not (maps := compute_block_maps(model, image, pixel_xy)):
        parser.error(f"{args.checkpoint} has none of EYOLOX's blocks. Is it a plain YOLOX?")
    draw_maps(maps, image, pixel_xy, args.out)
    print(args.out)


if __name__ == "__main__":
    main()
