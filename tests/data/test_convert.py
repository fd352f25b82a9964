"""Joining datasets, and writing them in each format."""

import json
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
from hypothesis import given, settings
from hypothesis import strategies as st

import eyolox
from eyolox.cli.main import main
from eyolox.data.load import load_dataset
from eyolox.data.names import LABEL_FORMATS, get_class_key, normalize_class_name
from eyolox.errors import EyoloxError
from eyolox.imaging.images import read_image
from tests.data.samples import (
    BOX,
    CAT,
    YOLO_CAT,
    list_boxes,
    make_annotation,
    make_coco,
    make_voc_xml,
    write_file,
    write_files,
    write_noise_image,
)
from tests.training.support import train_small_model

CLASS_NAMES = (
    st.text("aB7 é猫<&\"':#,-", min_size=1, max_size=5).map(normalize_class_name).filter(bool)
)
FILE_STEMS = st.sampled_from(["a", "A", "a.b", "x y", "猫", "train", "1"])
BOXES_XYWH = st.tuples(*(st.integers(low, 200).map(lambda x: x / 4) for low in (0, 0, 9, 9)))


@pytest.fixture
def two_sets(tmp_path, monkeypatch):
    """VOC with train and val, and YOLO with other classes in another order and no split."""
    monkeypatch.chdir(tmp_path)
    files = {"voc/train/a.xml": make_voc_xml(), "voc/train/a.jpg": None, "voc/val/a.jpg": None}
    files["voc/val/a.xml"] = make_voc_xml(objects=[("kitten", *BOX)])
    files |= {"yolo/a.jpg": None, "yolo/a.txt": f"{YOLO_CAT}1 .5 .5 .2 .2\n"}
    write_files(tmp_path, files | {"yolo/classes.txt": "dog\nCat"})
    return "voc", "yolo"


def read_tree(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def list_labelled_images(dataset):
    return sorted(
        (name, Path(image.path).read_bytes(), sorted(list_boxes(split.select_subset([i], name))))
        for name, split in dataset.splits.items()
        for i, image in enumerate(split.images)
    )


@st.composite
def draw_images(draw, class_count):
    """Each image is a stem and its COCO annotations. The first has a box."""
    box = st.tuples(st.integers(1, class_count), BOXES_XYWH)
    return [
        (draw(FILE_STEMS), draw(st.sets(box, min_size=index == 0, max_size=3)))
        for index in range(draw(st.integers(1, 3)))
    ]


@pytest.mark.parametrize("format", LABEL_FORMATS)
@settings(max_examples=12)
@given(st.lists(CLASS_NAMES, min_size=1, max_size=3, unique_by=get_class_key), st.data())
def test_every_format_round_trips(tmp_path_factory, format, classes, data):
    root = tmp_path_factory.mktemp("round_trip")
    for split in data.draw(st.sampled_from([["train"], ["train", "val", "test"]])):
        images = data.draw(draw_images(len(classes)))
        names = [f"{split}/{index}/{stem}.jpg" for index, (stem, _) in enumerate(images)]
        document = make_coco(*names)
        document["categories"] = [{"id": i, "name": name} for i, name in enumerate(classes, 1)]
        document["annotations"] = [
            make_annotation(image_id, category_id=id_, bbox=list(box))
            for image_id, (_, boxes) in enumerate(images, 1)
            for id_, box in sorted(boxes)
        ]
        write_files(root / "source", {f"{split}.json": document, **dict.fromkeys(names)})
    eyolox.convert(root / "source", root / "out", to=format)
    source, result = load_dataset(root / "source"), load_dataset(root / "out")
    assert result.format == format and list_labelled_images(result) == list_labelled_images(source)


@pytest.mark.parametrize("format", LABEL_FORMATS)
def test_supervision_reads_the_joined_set(two_sets, format):
    original_files = read_tree(".")
    assert (
        main(["convert", *two_sets, "--to", format, "--out", "out", "--rename", "kitten=cat"]) == 0
    )
    assert original_files.items() <= read_tree(".").items() and not [*Path().rglob(".*")]
    loader, *paths = {
        "coco": ("from_coco", "images/train", "annotations/instances_train.json"),
        "yolo": ("from_yolo", "images/train", "labels/train", "data.yaml"),
        "voc": ("from_pascal_voc", "train", "train"),
        "labelme": ("from_labelme", "train", "train"),
    }[format]
    dataset = getattr(sv.DetectionDataset, loader)(*(f"out/{path}" for path in paths))
    boxes = sorted(
        (Path(path).name, dataset.classes[class_id], *xyxy)
        for path, _, detections in dataset
        for xyxy, class_id in zip(detections.xyxy.tolist(), detections.class_id, strict=True)
    )
    assert [box[:2] for box in boxes] == [("a.jpg", "cat"), ("a_2.jpg", "cat"), ("a_2.jpg", "dog")]
    tolerance = 1 if format == "voc" else 1e-3  # it shifts only two of VOC's coordinates
    assert np.allclose([box[2:] for box in boxes], [BOX, (80, 40, 120, 60), BOX], atol=tolerance)
    assert list_boxes(load_dataset("out").split("val")) == CAT


def test_sets_are_joined_by_class_name_and_keep_their_splits(two_sets, log, capsys):
    dataset = load_dataset(two_sets)
    train, val = dataset.splits.values()
    assert dataset.classes == ("cat", "kitten", "dog") and (len(train), len(val)) == (2, 1)
    assert list_boxes(train) == [*CAT, ("dog", *BOX), ("cat", 80, 40, 120, 60)]
    assert len({image.id for image in train.images}) == 2
    for splits in (None, ["val"]):
        assert load_dataset(two_sets, splits=splits).split("val").training_paths == (*train.paths,)
    assert any("lacks classes" in line and "kitten" in line for line in log)
    assert main(["check", *two_sets, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["boxes"]["train"]["read"]) == ("voc+yolo", 3)
    assert report["files"]["images"]["used"] == {"train": 2, "val": 1}


def test_repeated_set_is_rejected_and_repeated_image_is_reported(two_sets, log):
    with pytest.raises(EyoloxError, match="each dataset once"):
        load_dataset(["voc", "./voc"])
    Path("voc/train/a.jpg").copy("yolo/a.jpg")
    load_dataset(two_sets)
    assert any("1 image(s) are in several sets" in line for line in log)


def test_run_on_two_sets_resumes_and_evaluates(two_sets, tmp_path, capsys):
    run = train_small_model(two_sets, tmp_path / "run", epochs=1)
    assert eyolox.train(out=run.folder, resume=True, epochs=2).folder == run.folder
    flags = ["--data", "voc", "--data", "yolo", "--split", "train", "--json"]
    for model_flags in ([], ["-n", "eyolox-s", "width", "0.125", "test_conf", "0.5"]):
        assert main(["eval", "-c", str(run.best), *flags, *model_flags]) == 0
        assert json.loads(capsys.readouterr().out)["images"] == 2
    assert "AP" in eyolox.compare([run.folder], out="comparison")


def test_set_of_background_images_can_be_joined(two_sets, tmp_path, log):
    write_files(
        tmp_path / "empty", {"a.jpg": None, "a.json": make_coco("a.jpg") | {"annotations": []}}
    )
    assert len(load_dataset(["voc", "empty"], splits=["train", "val"]).split("train")) == 2
    assert any("val split has no image of" in line and "empty" in line for line in log)
    with pytest.raises(EyoloxError, match="no box"):
        load_dataset(["empty", Path("empty").copy("also_empty")])


def test_output_beside_the_labels_of_a_source_is_rejected(tmp_path):
    write_files(tmp_path, {"annotations/train.json": make_coco("a.jpg"), "images/a.jpg": None})
    with pytest.raises(EyoloxError, match="is inside"):
        eyolox.convert(tmp_path / "annotations/train.json", tmp_path / "yolo", to="yolo")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out voc", "not an empty directory"),
        ("--out yolo/new", "is inside"),
        ("--out out --rename bird=cat", "no class 'bird'"),
        ("--out out --rename cat", "OLD=NEW"),
        ("--out out --rename cat=a --rename cat=b", "once for each"),
        ("--out out --rename cat=", "is empty"),
        ("--out out --rename cat=\x01", "XML cannot hold"),
        ("--out out absent", "absent: there is no such directory"),
    ],
)
def test_bad_input_writes_nothing(two_sets, capsys, flags, message):
    original_paths = set(Path().rglob("*"))
    assert main(["convert", *two_sets, "--to", "voc", *flags.split()]) == 1
    assert message in capsys.readouterr().err and set(Path().rglob("*")) == original_paths


@pytest.mark.parametrize(("format", "box_count"), [("coco", 2), ("yolo", 1)])
def test_crowd_is_kept_or_reported_and_never_becomes_an_object(tmp_path, log, format, box_count):
    document = make_coco("a.jpg")
    document["annotations"].append(make_annotation(iscrowd=1, bbox=[0, 0, 90, 90]))
    write_files(tmp_path / "source", {"train.json": document, "a.jpg": None})
    (tmp_path / "out").mkdir()
    split = load_dataset(eyolox.convert(tmp_path / "source", tmp_path / "out", to=format)).split()
    assert (len(split.crowd), split.count_objects_per_class().sum()) == (box_count, 1)
    assert any("no ignored regions" in line for line in log) == (format == "yolo")


def test_boxes_on_unrotated_pixels_stay_on_their_objects(tmp_path):
    path = write_noise_image(tmp_path / "source/a.jpg", orientation=6)
    write_file(tmp_path / "source/a.xml", make_voc_xml())
    split = load_dataset(eyolox.convert(tmp_path / "source", tmp_path / "out", to="yolo")).split()
    assert list_boxes(split) == CAT
    assert np.array_equal(read_image(split.paths[0]), read_image(path, apply_exif=False))
