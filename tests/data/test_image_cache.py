import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from eyolox.data import image_cache
from eyolox.data.dataset import ImageRecord
from eyolox.data.image_cache import ResizedImageCache
from eyolox.errors import EyoloxError
from eyolox.imaging.images import read_image, resize_to_fit
from tests.data.samples import write_noise_image


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path / "cache"))
    rotated_path = str(write_noise_image(tmp_path / "a.jpg", orientation=6))
    narrow_path = str(write_noise_image(tmp_path / "b.png", (1, 500)))
    return [
        ImageRecord(rotated_path, 200, 100, 1),
        ImageRecord(rotated_path, 100, 200, 2, False),
        ImageRecord(narrow_path, 500, 1, 3),
    ]


def assert_matches_files(cache, records, size_hw):
    for index, record in enumerate(records):
        image = read_image(record.path, apply_exif=record.apply_exif)
        assert np.array_equal(cache[index], resize_to_fit(image, size_hw)[0])


def test_cache_returns_writable_copies_and_is_built_once(records):
    cache = ResizedImageCache(records, (64, 96))
    cache[0][:] = 0
    assert_matches_files(cache, records, (64, 96))
    inode = cache.path.stat().st_ino
    assert ResizedImageCache(records, (64, 96)).path.stat().st_ino == inode


def test_cache_key_depends_on_order_size_and_content(records, tmp_path):
    ResizedImageCache(records, (64, 64))
    assert_matches_files(ResizedImageCache(records[::-1], (64, 64)), records[::-1], (64, 64))
    assert_matches_files(ResizedImageCache(records, (32, 32)), records, (32, 32))
    write_noise_image(tmp_path / "c.png", (1, 500)).replace(tmp_path / "b.png")
    os.utime(tmp_path / "b.png", (1, 1))
    assert_matches_files(ResizedImageCache(records, (64, 64)), records, (64, 64))


def test_pickled_cache_omits_pixels_and_rebuilds_after_eviction(records):
    cache = ResizedImageCache(records, (256, 256))
    pickle_bytes = pickle.dumps(cache)
    assert len(pickle_bytes) < 5000
    file, cache = cache.path, None  # Windows keeps a file that is mapped
    file.unlink()
    assert_matches_files(pickle.loads(pickle_bytes), records, (256, 256))


def test_concurrent_processes_build_one_file(records, tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for cache in pool.map(ResizedImageCache, [records * 30] * 2, [(64, 64)] * 2):
            assert_matches_files(cache, records, (64, 64))
    assert len(list(tmp_path.glob("cache/images/*.pixels"))) == 1


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 2), ("MAX_EVICTABLE_BYTES", 0)])
def test_least_recently_used_entry_is_evicted(records, monkeypatch, limit, value):
    monkeypatch.setattr(image_cache, limit, value)
    first_path, second_path = (
        ResizedImageCache(records, (size_px, size_px)).path for size_px in (8, 16)
    )
    os.utime(second_path, (1, 1))
    ResizedImageCache(records, (24, 24))
    assert first_path.exists() and not second_path.exists()


def test_insufficient_disk_space_is_reported(records, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(EyoloxError, match="EYOLOX_CACHE"):
        ResizedImageCache(records, (64, 64))


def test_failed_build_leaves_no_file(records, tmp_path):
    write_noise_image(tmp_path / "b.png", (9, 9))
    with pytest.raises(EyoloxError, match="size has changed"):
        ResizedImageCache(records, (64, 64))
    assert not list(tmp_path.glob("cache/images/*.pixels"))
