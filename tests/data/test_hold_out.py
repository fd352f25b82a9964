import os
import shutil
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from eyolox.data.duplicates import find_leaked_images
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.hold_out import describe_unvalidated_classes, ensure_validation
from eyolox.data.load import load_dataset
from eyolox.data.metrics.bootstrap import Bootstrap
from eyolox.data.splits import select_evaluation_split
from tests.data.scenes import AUGMENTATIONS, make_scene, split_dataset, write_images


def get_indices(split, paths):
    return sorted(map(paths.index, split.paths))


def make_fixed_camera_images(count, seed=0):
    """A ring or a disc, at a random position on one background."""
    positions = np.random.default_rng(seed).integers(15, 105, (count, 2)).tolist()
    return [
        cv2.circle(make_scene(0), xy, 7, (255, 255, 255), -1 if index >= count / 2 else 2)
        for index, xy in enumerate(positions)
    ]


def save_again(path):
    cv2.imwrite(path, cv2.imread(path), [cv2.IMWRITE_JPEG_QUALITY, 60])


def test_copies_share_a_side_whatever_their_names(tmp_path):
    functions = [AUGMENTATIONS[name] for name in ("brightened", "mirrored", "cropped")]
    images = [function(make_scene(seed)) for seed in range(20) for function in functions]
    results = []
    for salt in "ab":
        paths = write_images(tmp_path / salt, images, salt=salt)
        train, val = split_dataset(tmp_path / salt)
        results.append(get_indices(val, paths))
        assert {i // 3 for i in results[-1]}.isdisjoint(i // 3 for i in get_indices(train, paths))
    assert results[0] == results[1] and len(results[0]) == 12


def test_distinct_images_with_one_roboflow_name_are_split(tmp_path):
    for index, path in enumerate(map(Path, write_images(tmp_path, map(make_scene, range(40))))):
        for suffix in (".jpg", ".txt"):
            path.with_suffix(suffix).rename(tmp_path / f"image_jpg.rf.{index:032x}{suffix}")
    assert list(map(len, split_dataset(tmp_path))) == [33, 7]


@pytest.mark.parametrize("step_px", [2, 12])
def test_held_out_frames_are_consecutive(tmp_path, step_px):
    panorama = make_scene(0, (120, 160 + 60 * step_px))
    paths = write_images(tmp_path, [panorama[:, step_px * i :][:, :160] for i in range(60)])
    indices = get_indices(split_dataset(tmp_path)[1], paths)
    assert 8 <= len(indices) <= 13 and indices == list(range(indices[0], indices[-1] + 1))


def test_fixed_camera_has_both_classes_on_both_sides_and_is_reported(tmp_path):
    write_images(tmp_path, make_fixed_camera_images(60), [0] * 30 + [1] * 30)
    train, val = split_dataset(tmp_path)
    assert 8 <= len(val) <= 16 and find_leaked_images(val, SplitFingerprints()).all()
    assert train.count_objects_per_class().all() and val.count_objects_per_class().all()


def test_rare_classes_are_on_both_sides_or_named(tmp_path):
    write_images(tmp_path, map(make_scene, range(30)), [0] * 25 + [1, 1, 2, 2, 3])
    train, val = split_dataset(tmp_path)
    assert train.count_objects_per_class().tolist()[1:] == [1, 1, 1]
    assert val.count_objects_per_class().tolist() == [3, 1, 1, 0]
    assert describe_unvalidated_classes(train, val).endswith(": 3")


def test_images_keep_their_side_and_new_ones_join_both(tmp_path):
    paths = write_images(tmp_path / "data", map(make_scene, range(30)))
    train, val = split_dataset(tmp_path / "data")
    fingerprints, held_out = SplitFingerprints().with_images(train, val), get_indices(val, paths)
    shutil.rmtree(tmp_path / "data")

    paths = write_images(tmp_path / "data/round1", map(make_scene, range(30)), salt="renamed")
    list(map(save_again, paths[::2]))
    copy_paths = write_images(tmp_path / "data/copies", [make_scene(i)[:, ::-1] for i in range(30)])
    new_paths = write_images(tmp_path / "data/round2", map(make_scene, range(30, 60)), [1] * 30)
    val_paths = split_dataset(tmp_path / "data", fingerprints)[1].paths
    for old_paths in (paths, copy_paths):
        assert [index for index, path in enumerate(old_paths) if path in val_paths] == held_out
    assert len(set(new_paths) & set(val_paths)) == 5  # 18% of them, whatever the copies
    split = select_evaluation_split(load_dataset(tmp_path / "data"), None, fingerprints)
    assert get_indices(split, paths) == held_out


def test_fixed_camera_images_are_recognized_after_recompression(tmp_path):
    paths = write_images(tmp_path, make_fixed_camera_images(40))
    train, val = split_dataset(tmp_path)
    fingerprints = SplitFingerprints().with_images(train, val)
    list(map(save_again, paths))
    assert split_dataset(tmp_path, fingerprints)[1].paths == val.paths
    dataset = load_dataset(tmp_path)
    for record in (fingerprints, SplitFingerprints(fingerprints.held_out)):  # as in an export
        assert select_evaluation_split(dataset, "train", record).paths == train.paths
        assert select_evaluation_split(dataset, None, record).paths == val.paths


def test_new_images_of_a_fixed_camera_are_not_taken_for_recorded_ones(tmp_path):
    write_images(tmp_path / "old", make_fixed_camera_images(40))
    train, val = split_dataset(tmp_path / "old")
    fingerprints = SplitFingerprints().with_images(train, val)
    new_paths = write_images(tmp_path / "new", make_fixed_camera_images(60, seed=1), [1] * 60)
    for record in (fingerprints, SplitFingerprints(fingerprints.held_out)):
        # A few may be omitted, whose object is where a training image has it.
        assert len(select_evaluation_split(load_dataset(tmp_path / "new"), None, record)) > 50
    val_paths = set(split_dataset(tmp_path, fingerprints)[1].paths)
    assert val_paths - set(new_paths) == set(val.paths) and 7 <= len(val_paths) - len(val) <= 16


def test_val_split_that_was_added_later_takes_precedence(tmp_path):
    write_images(tmp_path / "train", map(make_scene, range(12)))
    fingerprints = SplitFingerprints().with_images(*split_dataset(tmp_path))
    paths = write_images(tmp_path / "val", map(make_scene, range(12, 17)))
    assert select_evaluation_split(load_dataset(tmp_path), "val", fingerprints).paths == sorted(
        paths
    )


def test_no_class_is_removed_from_training(tmp_path, log):
    write_images(tmp_path, [make_scene(index % 3) for index in range(12)], [0, 1, 2] * 4)
    train, val = split_dataset(tmp_path)
    assert train.images == val.images and "only one distinct" in "".join(log)


def test_keys_of_format_version_2_survive_a_move_or_a_save(tmp_path):
    paths = write_images(tmp_path / "data", map(make_scene, range(12)))
    names = sorted(Path(path).name for path in paths[:4])
    record = SplitFingerprints(tuple(f"{Path(p).name}\t{os.path.getsize(p)}" for p in paths[:4]))
    shutil.copytree(tmp_path / "data", tmp_path / "moved/round1")
    list(map(save_again, paths[:2]))
    for root in (tmp_path / "data", tmp_path / "moved"):
        evaluation_split = select_evaluation_split(load_dataset(root), None, record)
        for split in (split_dataset(root, record)[1], evaluation_split):
            assert [Path(path).name for path in split.paths] == names
    list(map(save_again, paths[2:]))
    assert split_dataset(tmp_path / "data", record)[1].paths == sorted(paths[:4])


def test_validation_on_trained_images_is_reported(tmp_path, log):
    write_images(tmp_path, map(make_scene, range(12)))
    images = load_dataset(tmp_path).split()
    fingerprints = SplitFingerprints().with_images(images, images)
    _, val = split_dataset(tmp_path, fingerprints)
    assert len(val) == 2 and find_leaked_images(val, fingerprints).all()
    assert any("split again" in message for message in log)


def test_given_splits_stay_and_the_test_split_is_never_validation(tmp_path):
    for index, name in enumerate(("train", "test")):
        write_images(tmp_path / name, map(make_scene, range(10 * index, 10 * index + 10)))
    dataset = ensure_validation(load_dataset(tmp_path))
    assert {name: len(s) for name, s in dataset.splits.items()} == {
        "train": 8,
        "val": 2,
        "test": 10,
    }
    assert ensure_validation(dataset) is dataset


def test_single_image_is_used_for_train_and_val(tmp_path):
    write_images(tmp_path, [make_scene(0)])
    train, val = split_dataset(tmp_path)
    assert train.images == val.images and not val.is_held_out


def test_copies_of_held_out_images_leave_the_new_images_their_share(tmp_path):
    paths = write_images(tmp_path / "old", map(make_scene, range(30)))
    train, val = split_dataset(tmp_path)
    scenes = [make_scene(index) for index in get_indices(val, paths)]
    write_images(tmp_path / "copies", [s[::step, ::-1] for s in scenes for step in (1, -1)])
    new_paths = write_images(tmp_path / "new", map(make_scene, range(30, 60)))
    val_paths = split_dataset(tmp_path, SplitFingerprints().with_images(train, val))[1].paths
    assert len(set(new_paths) & set(val_paths)) == 5


def test_brightened_images_keep_their_side(tmp_path):
    paths = write_images(tmp_path, map(make_scene, range(30)))
    train, val = split_dataset(tmp_path)
    fingerprints = SplitFingerprints().with_images(train, val)
    write_images(
        tmp_path,
        [cv2.convertScaleAbs(make_scene(seed), alpha=0.8, beta=35) for seed in range(len(paths))],
    )
    assert split_dataset(tmp_path, fingerprints)[1].paths == val.paths


def test_one_of_three_scenes_is_held_out_whole(tmp_path):
    panoramas = [make_scene(seed, (120, 200)) for seed in range(3)]
    paths = write_images(tmp_path, [p[:, 2 * i :][:, :160] for p in panoramas for i in range(20)])
    indices = get_indices(split_dataset(tmp_path)[1], paths)
    assert len(indices) == 20 and len({index // 20 for index in indices}) == 1


def test_cropped_copies_are_resampled_together(tmp_path):
    images = [make_scene(seed) for seed in range(8)]
    write_images(tmp_path, [*images, *map(AUGMENTATIONS["cropped"], images)])
    assert Bootstrap.from_split(load_dataset(tmp_path).split()).group_count == 8


def test_video_frames_are_recognized_after_recompression(shared_directory, tmp_path):
    with av.open(str(next(shared_directory.glob("data/media/*.mp4")))) as video:
        frames = [f.to_ndarray(format="bgr24") for f in islice(video.decode(video=0), 100)]
    paths = write_images(tmp_path, frames)
    train, val = split_dataset(tmp_path)
    fingerprints = SplitFingerprints().with_images(train, val)
    list(map(save_again, paths))
    assert select_evaluation_split(load_dataset(tmp_path), None, fingerprints).paths == val.paths
