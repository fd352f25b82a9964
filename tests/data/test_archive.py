import os
import shutil
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from eyolox.data import archive
from eyolox.data.load import load_dataset
from tests.data.samples import (
    CAT,
    OTHER_CAT,
    get_load_error,
    list_boxes,
    make_voc_xml,
    write_files,
    write_noise_image,
)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_zip(tmp_path, members):
    with ZipFile(tmp_path / "set.zip", "w", ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return tmp_path / "set.zip"


def test_archive_is_extracted_once_and_again_after_modification(tmp_path, cache_directory, log):
    write_files(tmp_path / "set", {"a.jpg": None, "a.xml": make_voc_xml()})
    file = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    assert [list_boxes(load_dataset(file).split()) for _ in range(2)] == [CAT, CAT]
    assert sum("Extracting" in line for line in log) == 1
    image_bytes = write_noise_image(tmp_path / "set/a.jpg").read_bytes()
    reloaded_dataset = load_dataset(
        write_zip(tmp_path, {"x\\a.jpg": image_bytes, "x\\a.xml": make_voc_xml(objects=OTHER_CAT)})
    )
    assert list_boxes(reloaded_dataset.split()) == OTHER_CAT
    assert reloaded_dataset.root.is_relative_to(cache_directory)


@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "C:/out.txt"])
def test_member_outside_archive_root_is_rejected(tmp_path, cache_directory, name):
    assert "leads out of the archive" in get_load_error(write_zip(tmp_path, {name: "x"}))
    assert not list(tmp_path.rglob("out.txt"))


def test_oversized_or_corrupt_archive_leaves_no_files(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setattr(archive, "_RESERVED_BYTES", 0)
    assert "exceed the limit" in get_load_error(write_zip(tmp_path, {"a.txt": bytes(10**7)}))
    file = write_zip(tmp_path, {"a.txt": "first", "b.txt": str(list(range(999)))})
    file.write_bytes(file.read_bytes()[:300] + bytes(50) + file.read_bytes()[350:])
    assert "cannot extract it" in get_load_error(file)
    assert not list(cache_directory.rglob("*.txt"))


def test_unwritable_cache_error_names_environment_variable(tmp_path, cache_directory):
    cache_directory.write_text("a file, where a directory is needed")
    assert "set EYOLOX_CACHE" in get_load_error(write_zip(tmp_path, {"a.xml": make_voc_xml()}))


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_member_names_without_encoding_flag_are_decoded(tmp_path, cache_directory, encoding):
    name, image_bytes = "café".encode(encoding), write_noise_image(tmp_path / "a.jpg").read_bytes()
    placeholder = "Q" * len(name)
    file = write_zip(
        tmp_path, {f"{placeholder}/a.jpg": image_bytes, f"{placeholder}/a.xml": make_voc_xml()}
    )
    file.write_bytes(file.read_bytes().replace(f"{placeholder}/".encode(), name + b"/"))
    assert Path(load_dataset(file).split().images[0].path).parent.name == "café"


def list_entries(cache_directory):
    return list(cache_directory.glob("archives/[!.]*"))


def test_touched_archive_is_reused_and_changed_one_is_replaced(tmp_path, cache_directory):
    first_directory = archive.extract_archive(file := write_zip(tmp_path, {"a.txt": "1"}))
    os.utime(file, (0, 0))
    assert archive.extract_archive(file) == first_directory
    second_directory = archive.extract_archive(write_zip(tmp_path, {"a.txt": "2"}))
    assert list_entries(cache_directory) == [second_directory.parent]
    assert (second_directory / "a.txt").read_text() == "2"


def test_old_entries_are_evicted_unless_a_process_reads_them(
    tmp_path, cache_directory, monkeypatch
):
    monkeypatch.setattr(archive, "MAX_ENTRIES", 1)
    entries = []
    for name in "abc":
        file = write_zip(tmp_path, {"a.txt": name}).rename(tmp_path / f"{name}.zip")
        entries.append(archive.extract_archive(file).parent)
        if name == "b":  # as when its process has ended
            archive._entry_locks.popitem()[1].release()
    assert set(list_entries(cache_directory)) == {entries[0], entries[2]}
