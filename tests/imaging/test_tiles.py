import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from eyolox.imaging.tiles import MAX_OBJECT_FRACTION, compute_levels

DIMENSIONS = st.integers(1, 9000)
TILES = st.integers(2, 20).map(lambda steps: 32 * steps)


@given(st.tuples(DIMENSIONS, DIMENSIONS), st.tuples(TILES, TILES), st.floats(0.05, 1))
def test_tiles_cover_level_with_sufficient_overlap(image_hw, tile_hw, scale):
    pyramid = compute_levels(image_hw, tile_hw, (scale, scale / 4, 0))
    for level in pyramid:
        corners = np.array(level.list_tile_origins(tile_hw))
        for offsets, length, tile in zip(corners.T, level.size_hw, tile_hw, strict=True):
            offsets = np.unique(offsets)
            assert (offsets[0], offsets[-1] + min(tile, length)) == (0, length)
            assert (tile - np.diff(offsets) > MAX_OBJECT_FRACTION * tile).all()
    assert pyramid[-1].list_tile_origins(tile_hw) == [(0, 0)]


def test_crop_resizes_to_level_and_clips_at_border():
    image = np.arange(8, dtype=np.uint8).repeat(2)[None, :, None] * np.ones((8, 1, 3), np.uint8)
    (level,) = compute_levels(image.shape, (2, 4), (0.5,))
    for source in (image, level.resize(image)):
        assert level.crop(source, 3, 5, (2, 4))[..., 0].tolist() == [[5, 6, 7]]
