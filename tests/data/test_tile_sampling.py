from dataclasses import replace

import numpy as np
import pytest

from eyolox.data import tile_cache
from eyolox.data.dataset import ImageRecord
from eyolox.data.tile_sampling import TileSampler, count_tiles_per_epoch
from eyolox.imaging.images import write_image
from eyolox.imaging.tiles import compute_levels
from tests.evaluation.support import make_split
from tests.inference.support import make_blob_image, make_scene

TILE_HW, SCALES = (96, 128), (1, 0.25)
SMALL_BOX, LARGE_BOX = [500, 300, 514, 312], [40, 60, 280, 260]


def write_split(tmp_path, image, rows=()):
    write_image(tmp_path / "a.png", image)
    record = ImageRecord(str(tmp_path / "a.png"), *image.shape[:2], 1)
    return replace(make_split([rows]), images=(record,))


@pytest.mark.parametrize(("raw_bytes", "tolerance"), [(1 << 30, 0), (0, 2)], ids=["raw", "jpeg"])
@pytest.mark.parametrize("image_hw", [(515, 700), (40, 900), (50, 60)])
def test_cached_tile_equals_image_crop(tmp_path, monkeypatch, image_hw, raw_bytes, tolerance):
    monkeypatch.setattr(tile_cache, "MAX_RAW_BYTES", raw_bytes)
    image, rng = make_blob_image(image_hw), np.random.default_rng(0)
    cache = tile_cache.TileCache(write_split(tmp_path, image).images * 2, TILE_HW, SCALES)
    for level_index, level in enumerate(compute_levels(image_hw, TILE_HW, SCALES)):
        for top, left in rng.integers(0, np.subtract(level.size_hw, TILE_HW).clip(0) + 1, (20, 2)):
            expected = level.resize(image)[top : top + TILE_HW[0], left : left + TILE_HW[1]]
            assert (
                abs(cache.read_tile(1, level_index, top, left).astype(int) - expected).mean()
                <= tolerance
            )


@pytest.mark.parametrize("cache", [True, False])
def test_tile_labels_match_pixels_and_exclude_small_fragments(tmp_path, cache):
    split = write_split(
        tmp_path,
        make_scene((480, 640), red=SMALL_BOX, green=LARGE_BOX),
        [[*SMALL_BOX, 0], [*LARGE_BOX, 1]],
    )
    sampler, samples = TileSampler(split, TILE_HW, SCALES, cache), []
    np.random.seed(0)
    for _ in range(150):
        pixels, labels = sampler.sample_tile(0, split.get_label_rows(0))
        assert pixels.shape == (*TILE_HW, 3)
        for *box, class_id in labels:
            rows, columns = np.nonzero(pixels[..., 2 - int(class_id)] > 128)
            assert box == pytest.approx(
                [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1
            )
        samples.append({(int(c), round((x2 - x1) * (y2 - y1))) for x1, y1, x2, y2, c in labels})
        if (pixels[..., 2] > 250).sum() == 14 * 12:
            assert (0, 14 * 12) in samples[-1]
    full_small, full_large = (0, 14 * 12), (1, 60 * 50)
    for min_fraction, count in [
        (0.25, sum(full_small in tile for tile in samples)),
        (0.25, sum(full_large in tile for tile in samples)),
        (0.05, samples.count(set())),
    ]:
        assert count > min_fraction * len(samples)
    min_areas = {0: 0.3 * full_small[1], 1: 0.3 * full_large[1]}
    assert all(area >= min_areas[class_id] - 1 for tile in samples for class_id, area in tile)


def test_tiles_per_epoch_are_limited_by_box_count():
    split = make_split([[], [[*SMALL_BOX, 0]] * 2, [[*SMALL_BOX, 0]] * 500])
    assert count_tiles_per_epoch(split, (416, 416), (1,)) == [1, 3, 9]
