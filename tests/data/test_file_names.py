"""Round trips of datasets in each layout, with generated directory, file and class names."""

import json
import shutil
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis import given, settings
from hypothesis import strategies as st

from eyolox.data.load import inspect_dataset
from tests.data.samples import make_annotation, make_coco, make_voc_xml, write_files

DIRECTORIES = st.sampled_from(
    ["masks", "images", "labels", "test", "val", "train", "my set", "données", "Annotations", "x"]
)
TRAIN = st.sampled_from(
    ["train", "Train", "train1", "train2", "train_day", "training", "train2017"]
)
VAL = st.sampled_from(["val", "valid", "val1", "val2", "val_day", "Validation", "val_masks"])
CLASSES = st.lists(
    st.sampled_from(["cat", "no", "007", "#1", "train", "a b", "猫", "x:y"]),
    min_size=1,
    max_size=3,
    unique=True,
)
STEMS = st.lists(
    st.sampled_from(["0", "frame_0", "test_1", "a.b", "images", "val2"]),
    min_size=1,
    max_size=2,
    unique=True,
)


def format_yolo_line(class_id, x):
    return f"{class_id} {(x + 20) / 200} 0.25 0.2 0.3"


def iter_yolo_directories(subset_name, stems, get_label, classes):
    for stem in stems:
        yield (
            f"images/{subset_name}/{stem}.jpg",
            f"labels/{subset_name}/{stem}.txt",
            format_yolo_line(*get_label(stem)),
        )
    yield None, "classes.txt", "\n".join(classes)


def iter_yolo_lists(subset_name, stems, get_label, classes):
    yield from list(iter_yolo_directories(subset_name, stems, get_label, classes))[:-1]
    yield (
        None,
        f"{subset_name}.txt",
        "\n".join(f"data/images/{subset_name}/{stem}.jpg" for stem in stems),
    )
    yield None, "data.yaml", f"{subset_name}: {subset_name}.txt\nnames: {json.dumps(classes)}\n"


def format_voc_xml(stem, get_label, classes):
    class_id, x = get_label(stem)
    return make_voc_xml(f"{stem}.jpg", [(classes[class_id], x, 10, x + 40, 40)])


def iter_voc_siblings(subset_name, stems, get_label, classes):
    for stem in stems:
        yield (
            f"{subset_name}/{stem}.jpg",
            f"{subset_name}/{stem}.xml",
            format_voc_xml(stem, get_label, classes),
        )


def iter_voc_devkit(subset_name, stems, get_label, classes):
    for stem in stems:
        yield (
            f"JPEGImages/{subset_name}/{stem}.jpg",
            f"Annotations/{subset_name}/{stem}.xml",
            format_voc_xml(stem, get_label, classes),
        )
    yield None, f"ImageSets/Main/{subset_name}.txt", "\n".join(stems)


def iter_coco_files(subset_name, stems, get_label, classes):
    labels = make_coco(*(f"{stem}.jpg" for stem in stems))
    labels["categories"] = [{"id": id_, "name": name} for id_, name in enumerate(classes)]
    labels["annotations"] = [
        make_annotation(id_, category_id=get_label(stem)[0], bbox=[get_label(stem)[1], 10, 40, 30])
        for id_, stem in enumerate(stems, 1)
    ]
    for stem in stems:
        yield (
            f"images/{subset_name}/{stem}.jpg",
            f"annotations/instances_{subset_name}.json",
            labels,
        )


def iter_labelme_files(subset_name, stems, get_label, classes):
    for stem in stems:
        class_id, x = get_label(stem)
        shape = {
            "label": classes[class_id],
            "points": [[x, 10], [x + 40, 40]],
            "shape_type": "rectangle",
        }
        yield (
            f"{subset_name}/{stem}.jpg",
            f"{subset_name}/{stem}.json",
            {"shapes": [shape], "imagePath": f"{stem}.jpg"},
        )


LAYOUTS = st.sampled_from(
    [
        iter_yolo_directories,
        iter_yolo_lists,
        iter_voc_siblings,
        iter_voc_devkit,
        iter_coco_files,
        iter_labelme_files,
    ]
)


@settings(max_examples=300)
@given(
    LAYOUTS,
    st.lists(DIRECTORIES, min_size=1, max_size=2),
    st.lists(TRAIN, min_size=1, max_size=2, unique_by=str.lower),
    st.lists(VAL, max_size=2, unique=True),
    STEMS,
    CLASSES,
    st.booleans(),
    st.booleans(),
)
def test_dataset_round_trips_in_any_layout(
    iter_files, directories, train, val, stems, classes, is_zipped, has_extra_files
):
    files, expected, configs = {}, set(), defaultdict(str)
    for subset_index, subset_name in enumerate(train + val):

        def get_label(stem, subset_index=subset_index):
            return (subset_index + stems.index(stem)) % len(
                classes
            ), 10 * subset_index + stems.index(stem)

        for image, file, content in iter_files(subset_name, stems, get_label, classes):
            configs[file] += content if file == "data.yaml" else ""
            files |= {file: configs[file] or content} | ({image: None} if image else {})
        for stem in stems:
            class_id, x = get_label(stem)
            expected.add(
                (
                    "train" if subset_name in train else "val",
                    subset_name,
                    stem,
                    classes[class_id],
                    x,
                )
            )

    files |= (
        {"docs/training_log.txt": "It went well.", "docs/logo.png": None} if has_extra_files else {}
    )
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, directories[0])
        write_files(Path(temporary_directory, *directories), files)
        inspection = inspect_dataset(shutil.make_archive(root, "zip", root) if is_zipped else root)
    actual = {
        (
            split.name if val else "train",  # a single split of any name is used for training
            Path(image.path).parent.name,
            Path(image.path).stem,
            split.classes[class_id],
            round(x),
        )
        for split in inspection.dataset.splits.values()
        for index, image in enumerate(split.images)
        for x, *_, class_id in [(*row[:4], int(row[4])) for row in split.get_label_rows(index)]
    }
    assert not inspection.errors
    assert actual == expected
