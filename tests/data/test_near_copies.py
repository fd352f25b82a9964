import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest

from eyolox.cli.main import main
from eyolox.data import thumbnails
from eyolox.data.duplicates import SimilarityGraph
from eyolox.data.thumbnails import read_thumbnails
from tests.data.scenes import AUGMENTATIONS, make_scene, write_images


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_copies_are_grouped_and_other_images_are_not(tmp_path, name):
    originals = [make_scene(seed) for seed in range(12)]
    paths = write_images(tmp_path, [*originals, *map(AUGMENTATIONS[name], originals)])
    assert sorted(SimilarityGraph(paths).find_groups()) == [[i, i + 12] for i in range(12)]


def test_padding_does_not_group_images(tmp_path):
    images = [np.pad(make_scene(seed), [(20, 20), (0, 0), (0, 0)]) for seed in range(20)]
    assert len(SimilarityGraph(write_images(tmp_path, images)).find_groups()) == 20


def test_many_identical_files_are_grouped_with_their_copy(tmp_path):
    images = [make_scene(0)] * 12 + [make_scene(0)[:, ::-1]] * 12 + [np.zeros((9, 9, 3), np.uint8)]
    groups = SimilarityGraph(write_images(tmp_path, images)).find_groups()
    assert sorted(groups) == [list(range(24)), [24]]


def test_real_photos_are_distinct(shared_directory):
    paths = list(map(str, (shared_directory / "data/coco206").rglob("*.jpg")))
    assert len(SimilarityGraph(paths).find_groups()) == 206


def test_thumbnails_are_cached_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path / "cache"))
    paths = write_images(tmp_path / "[set]", map(make_scene, range(3)))
    expected = read_thumbnails(paths)
    decoded_paths, read_image = [], thumbnails.read_image_reduced
    monkeypatch.setattr(
        thumbnails, "read_image_reduced", lambda p, hw: decoded_paths.append(p) or read_image(p, hw)
    )
    os.replace(paths[2], paths[0])
    assert np.array_equal(read_thumbnails(paths[:2]), expected[[2, 1]])
    assert decoded_paths == paths[:1]
    for cache_file in tmp_path.glob("cache/thumbnails/*"):
        cache_file.write_bytes(cache_file.read_bytes()[:200])
    assert np.array_equal(read_thumbnails(paths[:2]), expected[[2, 1]])


def test_check_counts_near_copies_and_keeps_the_splits(tmp_path, capsys):
    write_images(tmp_path / "train", map(make_scene, range(6)))
    paths = write_images(tmp_path / "valid", [make_scene(0)[:, ::-1], make_scene(7)])
    cv2.imwrite(str(tmp_path / "valid/unlabelled.jpg"), make_scene(1) // 2)
    assert main(["check", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["near_copies"], report["splits"]["val"]["images"]) == ({"val": 2}, 3)
    assert any(Path(paths[0]).name in problem["cause"] for problem in report["problems"])
