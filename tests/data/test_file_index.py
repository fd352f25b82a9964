"""`FileIndex` and the rules that use it, independent of any label format."""

import pytest

from eyolox.data.file_index import FileIndex
from eyolox.data.formats.splits import build_split_lookup
from eyolox.data.image_lookup import ImageFinder, ImageLookupError
from eyolox.data.load import _READERS
from eyolox.data.names import LABEL_FORMATS
from tests.data.samples import write_files


def scan_empty_files(root, *paths):
    return FileIndex.scan_directory(write_files(root, dict.fromkeys(paths, "")))


def test_with_paths_leaves_original_index_unchanged(tmp_path):
    index = scan_empty_files(tmp_path / "root", "a.jpg", "a.txt")
    write_files(tmp_path / "external", {"b.jpg": "", "b.txt": ""})
    extended_index = index.with_paths([str(tmp_path / "external"), str(tmp_path / "root")])
    assert list(index.images.values()) == [["a.jpg"]]
    assert list(extended_index.images.values()) == [["a.jpg"], ["b.jpg"]]
    assert list(extended_index.iter_files(".txt")) == [str(tmp_path / "root" / "a.txt")]


def test_finder_selects_nearest_image_and_reports_ties(tmp_path):
    finder = ImageFinder(scan_empty_files(tmp_path, "images/train/a.jpg", "images/val/a.jpg"))
    paths = [str(tmp_path / "images" / split / "a.jpg") for split in ("train", "val")]
    assert finder.find_labelled_image(str(tmp_path / "labels" / "valid" / "a.txt")) == paths[1]
    with pytest.raises(ImageLookupError) as exc_info:
        finder.resolve_reference("a.jpg", str(tmp_path))
    assert exc_info.value.matches == paths


@pytest.mark.parametrize(("sibling", "expected"), [("train_day", "val"), ("other", None)])
def test_partial_split_name_requires_train_sibling(tmp_path, sibling, expected):
    index = scan_empty_files(tmp_path / "root", "val_day/a.jpg", f"{sibling}/a.jpg")
    assert build_split_lookup(index)(str(tmp_path / "root" / "val_day")) == expected


def test_each_label_format_has_a_reader():
    assert tuple(_READERS) == LABEL_FORMATS
