from dataclasses import replace

import pytest

from eyolox.data.dataset import ImageRecord
from eyolox.data.input_size import Scale, describe_scale, select_scale
from tests.evaluation.support import make_split

NANO_HW = (416, 416)


def make_square_split(image_px, *box_px):
    split = make_split([[[0, 0, size_px, size_px, 0] for size_px in box_px]])
    return replace(split, images=(ImageRecord("a.jpg", image_px, image_px, 1),))


@pytest.mark.parametrize(
    ("image_px", "box_px", "size", "tile_scales"),
    [
        (640, [60], 416, ()),
        (1000, [32], 512, ()),  # 13 px at 416, and 16 at 500
        (4000, [90], 640, ()),  # 14 px at the largest size: above the tiling threshold
        (500, [6], 512, ()),  # neither a larger input nor tiles would add any detail
        (4000, [200] * 19 + [5], 416, ()),  # 5% of tiny boxes are ignored
        (4000, [12], 416, (1.0,)),
        (4000, [32], 416, (0.5,)),
        (8000, [12] * 9 + [100], 416, (1.0, 0.25)),
        (8000, [12] * 9 + [5000], 416, (1.0, 0.25, 0.0625, 0.015625)),
    ],
)
def test_smallest_sufficient_scale_is_selected(image_px, box_px, size, tile_scales):
    assert select_scale(make_square_split(image_px, *box_px), NANO_HW) == Scale(
        (size, size), tile_scales
    )


def test_explicit_size_and_tile_take_precedence():
    tiny_split, large_split = make_square_split(4000, 12), make_square_split(1000, 60)
    assert select_scale(tiny_split, NANO_HW, tile=False) == Scale((640, 640))
    assert select_scale(make_square_split(20000, 5), NANO_HW, tile=False) == Scale((640, 640))
    assert select_scale(tiny_split, NANO_HW, (256, 320)) == Scale((256, 320), (1.0,))
    assert select_scale(tiny_split, NANO_HW, (4000, 4000)) == Scale((4000, 4000))
    assert select_scale(large_split, NANO_HW, tile=True) == Scale(NANO_HW, (1.0,))
    assert select_scale(large_split, NANO_HW, (64, 64)) == Scale((64, 64))


def test_description_includes_box_sizes_and_cost():
    assert describe_scale(Scale(NANO_HW, (0.5,)), make_square_split(2000, 32), NANO_HW) == (
        "tiles of 416 px at 50% resolution. 90% of the boxes are at least 16 px across, against "
        "7 px in full images at 416 px. Inference costs about 14.0 times as much."
    )


@pytest.mark.parametrize(("image_count", "is_tiled"), [(12, True), (3, False)])
def test_class_of_small_objects_sets_the_scale_or_is_named(image_count, is_tiled):
    boxes = [[0, 0, 50, 120, 0]] * 12 + [[0, 0, 6, 6, 1]]
    split = make_split([boxes] * image_count, ("player", "ball"))
    split = replace(split, images=tuple(replace(i, width=1200) for i in split.images))
    scale = select_scale(split, (416, 416))
    assert bool(scale.tile_scales) == is_tiled
    assert ("ball (2 px)" in describe_scale(scale, split, (416, 416))) != is_tiled
