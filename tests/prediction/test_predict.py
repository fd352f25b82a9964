import json
import shutil
import signal
import struct
import time
import tracemalloc
from collections import Counter
from dataclasses import astuple
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import eyolox
from eyolox.cli.main import main
from eyolox.data.load import load_dataset
from eyolox.imaging.images import read_image, write_image
from tests.inference.support import COLOR_CLASSES, make_scene

RED_BOX = (20, 30, 60, 70)


@pytest.fixture
def run_predict(color_export, tmp_path, monkeypatch, capsys):
    """Runs the command in an empty directory, and returns its status, JSON lines and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        status = main(["predict", "-c", str(color_export), *map(str, arguments)])
        stdout, stderr = capsys.readouterr()
        return status, [json.loads(line) for line in stdout.splitlines()], stderr

    return run_command


def write_photo(path, red=RED_BOX, green=None):
    write_image(path, make_scene((96, 128), red, green))


def make_moving_scene(index, size_hw=(96, 128)):
    offset = 3 * (index % 20)
    return make_scene(
        size_hw, (5 + offset, 10, 35 + offset, 40), (90 - offset, 55, 120 - offset, 85)
    )


def write_video(path, frames, codec="mpeg4", timestamps=None):
    options = {"movflags": "faststart"} if str(path).endswith((".mp4", ".mov")) else {}
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, 10, {"qmax": "2"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="bgr24")
            frame.pts = timestamps[index] if timestamps else index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def decode_video(path):
    with av.open(str(path)) as file:
        return [(frame.time, frame.to_ndarray(format="bgr24")) for frame in file.decode(video=0)]


def list_files(directory="."):
    return sorted(str(p.relative_to(directory)) for p in Path(directory).rglob("*") if p.is_file())


def test_json_has_the_documented_schema_and_writes_no_files(run_predict):
    write_photo("a.png", green=(70, 10, 100, 40))
    red = {"xyxy": list(RED_BOX), "score": 0.9, "class_id": 0, "class_name": "red"}
    assert run_predict("a.png", "--json", "--conf", 0.7)[:2] == (
        0,
        [{"source": "a.png", "detections": [red]}],
    )
    assert len(run_predict("a.png", "--json")[1][0]["detections"]) == 2
    assert list_files() == ["a.png"]


def test_default_output_is_a_new_directory_with_images_and_jsonl(run_predict):
    write_photo("a.png")
    assert run_predict(".")[0] == run_predict(".")[0] == 0
    expected = [
        f"{run}/{f}" for run in ("predict", "predict_2") for f in ("a.png", "detections.jsonl")
    ]
    assert list_files("YOLOX_outputs") == expected
    changed_mask = (read_image("YOLOX_outputs/predict/a.png") != read_image("a.png")).any(2)
    assert changed_mask[70, 20:60].all() and not changed_mask[35:65, 25:55].any()


def test_directories_and_globs_list_each_file_once_in_natural_order(run_predict):
    names = ["[x]/2.JPG", "[x]/10.png", "[x]/deep/1.png", "b/1.png", "b/.hidden.png"]
    for name in names:
        write_photo(name)
    Path("b/notes.txt").write_text("no image")
    status, lines, _ = run_predict("[x]", "b/*", "[x]/10.png", "--json")
    assert (status, [Path(line["source"]).as_posix() for line in lines]) == (0, names[:4])


def test_existing_files_are_not_overwritten(run_predict):
    for name in ("in/a/x.png", "in/b/x.png", "in/x.png", "in/x_2.png"):
        write_photo(name)
    original_bytes = Path("in/x.png").read_bytes()
    assert run_predict("in", "--out", "out", "--save", "pictures")[0] == 0
    assert list_files("out") == list_files("in")
    assert run_predict("in/x.png", "in/x_2.png", "--out", "in", "--save", "pictures")[0] == 0
    assert Path("in/x.png").read_bytes() == Path("in/x_2.png").read_bytes() == original_bytes
    assert len(list_files("in")) == 6


def test_unreadable_sources_are_reported_and_skipped(run_predict):
    write_photo("in/a.png")
    write_photo("in/z.png")
    Path("in/empty.jpg").touch()
    Path("in/text.mp4").write_text("no video")
    status, lines, stderr = run_predict("in", "--json", "--out", "out")
    assert (status, len(lines)) == (1, 2) and "empty.jpg" in stderr and "text.mp4" in stderr
    assert list_files("out") == ["a.png", "detections.jsonl", "z.png"]
    status, lines, stderr = run_predict("in/a.png", "absent.jpg", "--json")
    assert (status, len(lines)) == (1, 1) and "absent.jpg matches no file" in stderr
    assert run_predict("absent.jpg")[0] == 1 and not Path("YOLOX_outputs").exists()


def test_unwritable_output_directory_is_reported(run_predict):
    write_photo("a.png")
    status, _, stderr = run_predict("a.png", "--out", "a.png/out")
    assert status == 1 and "Cannot write a.png/out" in stderr


@pytest.mark.parametrize("format", ["coco", "voc", "yolo", "labelme"])
def test_saved_labels_load_as_a_dataset(run_predict, format):
    write_photo("in/x.png")
    write_photo("in/x.bmp", red=None, green=(1, 2, 128, 96))
    write_photo("in/sub/x.png", red=None)
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated_image = np.rot90(make_scene((96, 128), RED_BOX))[..., ::-1]
    Image.fromarray(rotated_image).save("in/turned.jpg", exif=exif, quality=100, subsampling=0)
    write_video("in/clip.mp4", [make_moving_scene(0), make_moving_scene(9)])
    assert run_predict("in", "--out", "out", "--save", format)[0] == 0
    dataset = load_dataset(f"out/{format}")
    (split,) = dataset.splits.values()
    assert {*dataset.classes} == {*COLOR_CLASSES} and split.is_model_labelled
    assert dataset.classes == COLOR_CLASSES or format in ("voc", "labelme")  # which store no order
    split = split.with_classes(COLOR_CLASSES)
    assert len(split) == 6
    assert sorted(split.class_ids) == [0, 0, 0, 0, 1, 1, 1]
    for index, record in enumerate(split.images):
        image, rows = (
            read_image(record.path, apply_exif=record.apply_exif),
            split.get_box_slice(index),
        )
        for box, class_id in zip(split.boxes_xyxy[rows], split.class_ids[rows], strict=True):
            ys, xs = np.nonzero(image[..., 2 - class_id] > 140)
            assert box == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=2)


def test_progress_bar_is_shown_on_a_terminal(run_predict, monkeypatch):
    write_video("clip.mkv", [make_moving_scene(i, (96, 128)) for i in range(2)], "ffv1", [0, 1])
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert "frame/s" in run_predict("clip.mkv", "--json")[2]


def test_output_video_is_faststart_vp9_with_source_timestamps(run_predict):
    timestamps = [0, 1, 2, 7, 8, 20]
    write_video("odd.mkv", [make_moving_scene(i, (97, 127)) for i in range(6)], "ffv1", timestamps)
    status, lines, stderr = run_predict("odd.mkv", "--json", "--out", "out")
    assert status == 0 and "\r" not in stderr and "frame/s" not in stderr
    assert [(line["frame"], line["time"]) for line in lines] == [
        (index, timestamp / 10) for index, timestamp in enumerate(timestamps)
    ]
    with av.open("out/odd.mp4") as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.height, codec.width) == (
            "vp9",
            "yuv420p",
            98,
            128,
        )
    contents = Path("out/odd.mp4").read_bytes()
    assert contents.index(b"moov") < contents.index(b"mdat")
    assert [seconds for seconds, _ in decode_video("out/odd.mp4")] == pytest.approx(
        np.array(timestamps) / 10
    )


def test_video_rotation_metadata_is_applied(run_predict):
    write_video("phone.mp4", [np.ascontiguousarray(np.rot90(make_scene((96, 128), RED_BOX)))] * 2)
    contents, fixed_point_one = Path("phone.mp4").read_bytes(), 1 << 16
    matrix_offset = contents.index(b"tkhd") + 44
    clockwise_matrix = struct.pack(">5i", 0, fixed_point_one, 0, -fixed_point_one, 0)
    Path("phone.mp4").write_bytes(
        contents[:matrix_offset] + clockwise_matrix + contents[matrix_offset + 20 :]
    )
    lines = run_predict("phone.mp4", "--json")[1]
    assert lines[0]["detections"][0]["xyxy"] == pytest.approx(RED_BOX, abs=2)


def test_truncated_video_is_reported_after_its_decodable_frames(run_predict):
    write_video("cut.mp4", [make_moving_scene(index) for index in range(40)])
    contents = Path("cut.mp4").read_bytes()
    Path("cut.mp4").write_bytes(contents[: len(contents) * 2 // 3])
    status, lines, stderr = run_predict("cut.mp4", "--json", "--out", "out")
    assert status == 1 and "cut.mp4 after frame" in stderr
    assert 5 < len(lines) == len(decode_video("out/cut.mp4")) < 40


def test_video_streams_in_constant_memory(run_predict):
    frames = [make_moving_scene(index, (360, 640)) for index in range(20)]
    write_video("short.mp4", frames[:2])
    write_video("long.mp4", frames * 8)
    run_predict("short.mp4")  # loads modules and fonts
    tracemalloc.start()
    try:
        assert run_predict("long.mp4")[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 30 * frames[0].nbytes
    finally:
        tracemalloc.stop()


def test_track_ids_are_stable_and_reset_for_each_video(run_predict):
    frames = [make_moving_scene(index) for index in range(12)]
    frames[6] = make_scene((96, 128))  # both objects are occluded for one frame
    write_video("a.mp4", frames)
    write_video("b.mp4", frames[-3:])
    status, lines, _ = run_predict("a.mp4", "b.mp4", "--track", "--json", "--out", "out")
    ids = [[box["track_id"] for box in line["detections"]] for line in lines]
    assert status == 0 and ids[0] == ids[12] == [None, None] and ids[6] == []
    assert sorted(ids[1]) == sorted(ids[13]) == [0, 1]
    assert all(track_ids == ids[1] for track_ids in ids[1:6] + ids[7:12])
    lines = run_predict("a.mp4", "--track", "--json", "--conf", 0.7)[1]
    assert {box["class_name"] for line in lines for box in line["detections"]} == {"red"}


class FakeCamera:
    """A fake `cv2.VideoCapture` that raises SIGINT at its 12th frame."""

    def __init__(self, index):
        self.is_connected, self.frame_count = index == 0, 0

    def get(self, _):
        return 0.0

    def read(self):
        time.sleep(0.1)
        self.frame_count += 1
        if self.frame_count == 12:
            signal.raise_signal(signal.SIGINT)
        return (True, make_moving_scene(self.frame_count)) if self.is_connected else (False, None)

    def release(self):
        pass


def test_camera_is_recorded_until_sigint(run_predict, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", FakeCamera)
    write_photo("a.png")
    run_predict("a.png")  # loads modules and fonts
    status, lines, _ = run_predict("0", "--json", "--out", "out")
    assert status == 130 and 6 <= len(lines) == len(decode_video("out/camera0.mp4"))
    status, _, stderr = run_predict("1")
    assert status == 1 and "Camera 1 gives no frames" in stderr


def test_track_ids_are_stable_on_real_video(shared_directory, tmp_path, capsys):
    weights, video = shared_directory / "data/weights/yolox_nano.pth", tmp_path / "cars.avi"
    kept_indices = [*range(65, 115), *range(185, 235), *range(315, 335)]  # omits the empty road
    with av.open(shared_directory / "data/media/car-detection.mp4") as container:
        frames = (f for i, f in enumerate(container.decode(video=0)) if i in kept_indices)
        write_video(video, [frame.to_ndarray(format="bgr24") for frame in frames], "rawvideo")
    assert main(["predict", "-c", str(weights), str(video), "--track", "--json"]) == 0
    lines = capsys.readouterr().out.splitlines()
    boxes = {i: json.loads(line)["detections"] for i, line in zip(kept_indices, lines, strict=True)}
    intervals = [range(75, 95), range(200, 212), range(325, 335)]  # one car, two cars, one car
    ids = [
        {box["track_id"] for i in interval for box in boxes[i]} - {None} for interval in intervals
    ]
    assert [len(track_ids) for track_ids in ids] == [1, 2, 1] and len(set.union(*ids)) == 4


@pytest.mark.posix
def test_decodable_files_are_sources_and_others_are_counted(run_predict):
    frames = [make_moving_scene(index) for index in range(3)]
    Path("in").mkdir()
    Path("elsewhere").mkdir()
    Path("in/linked").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../in")
    for name in ("in/a.ppm", "in/b.jp2", "elsewhere/c.png"):
        Image.fromarray(frames[0]).save(name)
    shutil.copy("in/a.ppm", "in/no_suffix")
    Image.fromarray(frames[0]).save(
        "in/d.gif", save_all=True, append_images=[*map(Image.fromarray, frames[1:])]
    )
    write_video("e.mp4", frames)
    Path("e.mp4").rename("in/e.dat")
    Path("in/notes.txt").write_text("some words\n" * 200)
    status, lines, stderr = run_predict("in", "--json", "--out", "out")
    counts = Counter(Path(line["source"]).name for line in lines)
    assert (status, counts) == (
        0,
        {"a.ppm": 1, "b.jp2": 1, "c.png": 1, "no_suffix": 1, "d.gif": 3, "e.dat": 3},
    )
    assert "Skipped 1 file(s) that are not images or videos: in/notes.txt" in stderr


@pytest.mark.parametrize(
    ("source", "frame_count", "expected_status"),
    [
        ("video_kinds", 80, 0),
        ("video_damage/trim_end.mp4", 30, 0),
        ("video_damage/one_bad.mp4", 29, 1),
    ],
)
def test_frame_counts_of_unusual_and_damaged_videos(
    run_predict, shared_directory, source, frame_count, expected_status
):
    status, lines, stderr = run_predict(str(shared_directory / "faults" / source), "--json")
    assert (len(lines), status, "1 packet(s) were skipped" in stderr) == (
        frame_count,
        expected_status,
        bool(expected_status),
    )


def test_video_with_non_utf8_title_is_read(run_predict):
    with av.open("tagged.avi", "w") as file:
        file.metadata["title"] = "cafe-tag"
        stream = file.add_stream("mpeg4", width=64, height=48)
        file.mux([*stream.encode(av.VideoFrame(64, 48, "yuv420p")), *stream.encode()])
    contents = Path("tagged.avi").read_bytes()
    assert b"cafe-tag" in contents
    Path("tagged.avi").write_bytes(contents.replace(b"cafe-tag", "café-tag".encode("latin-1")))
    status, lines, _ = run_predict("tagged.avi", "--json", "--out", "out")
    assert (status, len(lines)) == (0, 1)


def test_anamorphic_video_is_written_in_its_display_shape(run_predict):
    with av.open("wide.mp4", "w") as file:
        stream = file.add_stream("mpeg4", width=60, height=48)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        file.mux([*stream.encode(av.VideoFrame(60, 48, "yuv420p")), *stream.encode()])
    assert run_predict("wide.mp4", "--out", "out")[0] == 0
    with av.open("out/wide.mp4") as file:
        assert (file.streams.video[0].sample_aspect_ratio or 1) == 1
        assert next(file.decode(video=0)).to_ndarray(format="bgr24").shape == (48, 80, 3)


def test_model_failure_stops_the_command_with_one_error(run_predict, monkeypatch):
    def raise_model_error(*_):
        raise eyolox.EyoloxError("The model's outputs contain NaN.")

    write_video("a.mp4", [make_moving_scene(index) for index in range(9)])
    monkeypatch.setattr("eyolox.inference.detector.detect_at_scales", raise_model_error)
    status, _, stderr = run_predict("a.mp4", "--json")
    assert (status, stderr.count("contain NaN")) == (1, 1) and "could not be read" not in stderr


def test_classes_and_agnostic_nms_flags(run_predict):
    write_photo("a.png", green=(70, 10, 100, 40))
    for classes, ids in (("red", [0]), ("1", [1]), (f"{COLOR_CLASSES[1]}, 0", [0, 1])):
        (line,) = run_predict("a.png", "--json", "--classes", classes)[1]
        assert [box["class_id"] for box in line["detections"]] == ids
    status, _, stderr = run_predict("a.png", "--classes", "redd")
    assert status == 1 and "Did you mean 'red'?" in stderr
    write_photo("b.png", green=(25, 35, 55, 65))  # inside the red one
    for flags, expected_count in (([], 2), (["--agnostic-nms"], 1)):
        assert len(run_predict("b.png", "--json", *flags)[1][0]["detections"]) == expected_count


def test_highest_score_is_logged_without_detections(run_predict):
    write_photo("a.png", red=None, green=RED_BOX)
    write_photo("b.png")
    assert "highest score is 0.9, and --conf is 0.95" in run_predict(".", "--conf", 0.95)[2]
    assert "highest score is 0.6," in run_predict(".", "--conf", 0.95, "--classes", 1)[2]
    line_counts = [len(run_predict(".", "--conf", conf)[2].splitlines()) for conf in (0.7, 0.95)]
    assert line_counts == [1, 2]  # the summary, and the highest score only without detections
    write_video("a.mp4", [make_moving_scene(index) for index in range(20)])
    assert "highest score in 9 of them is 0.9" in run_predict("a.mp4", "--conf", 0.95, "--json")[2]


def test_python_and_command_write_the_same_files(run_predict, color_export):
    write_photo("in/a.png")
    Path("in/empty.jpg").touch()
    run_predict("in", "--out", "command", "--save", "pictures,yolo")
    summary = eyolox.predict(Path("in"), color_export, out="python", save=["pictures", "yolo"])
    assert astuple(summary) == (Path("python"), 1, 1, 1)
    assert list_files("python") == list_files("command") != []
    with pytest.raises(eyolox.EyoloxError, match="got 'xml'"):
        eyolox.predict("in", color_export, save="xml")


def test_stride_skips_frames_and_no_images(run_predict):
    for name in "ab":
        write_photo(f"in/{name}.png")
    write_video("in/clip.mp4", [make_moving_scene(index) for index in range(8)])
    _, lines, _ = run_predict("in", "--stride", 3, "--json")
    assert [line.get("frame") for line in lines] == [None, None, 0, 3, 6]
    assert lines[-1]["time"] == 0.6 and run_predict("in", "--stride", 0)[0] == 1
