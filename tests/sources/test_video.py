from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest

from eyolox.errors import EyoloxError
from eyolox.sources.frame import Source
from eyolox.sources.video import read_video

IMAGE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8).repeat(16, 0).repeat(16, 1)


def write_clip(path, image=IMAGE, frame_count=1, codec="mpeg4", **settings):
    """`settings` may hold `aspect_ratio`, a 2×2 display `matrix`, `audio_seconds` and `options`."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25, {"qmax": "2"} | settings.get("options", {}))
        stream.codec_context.height, stream.codec_context.width = image.shape[:2]
        stream.codec_context.sample_aspect_ratio = settings.get("aspect_ratio", Fraction(1))
        if matrix := settings.get("matrix"):
            a, b, c, d = (value << 16 for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        if seconds := settings.get("audio_seconds"):
            audio = file.add_stream("pcm_s16le", 44100, layout="mono")
            for index in range(10 * seconds):
                samples = av.AudioFrame.from_ndarray(np.zeros((1, 4410), np.int16), layout="mono")
                samples.sample_rate, samples.pts = 44100, 4410 * index
                file.mux(audio.encode(samples))
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.roll(image, index, 1), format="bgr24")
            frame.pts = index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def read_frames(path):
    return list(read_video(Source("video", str(path), Path(path.name))))


@pytest.mark.parametrize("aspect_ratio", [Fraction(1), Fraction(2), Fraction(1, 2)])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("x_sign", "y_sign"), [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_frames_are_as_displayed(tmp_path, aspect_ratio, is_transposed, x_sign, y_sign):
    stored_image, matrix = IMAGE[::y_sign, ::x_sign], (x_sign, 0, 0, y_sign)
    if is_transposed:
        stored_image, matrix = stored_image.swapaxes(0, 1), (0, y_sign, x_sign, 0)
    stored_image = stored_image.repeat(aspect_ratio.denominator, 1)[:, :: aspect_ratio.numerator]
    path = write_clip(tmp_path / "a.mov", stored_image, aspect_ratio=aspect_ratio, matrix=matrix)
    (frame,) = read_frames(path)
    assert frame.pixels.shape == IMAGE.shape
    assert abs(frame.pixels.astype(int) - IMAGE).mean() < 10


@pytest.mark.parametrize("suffix", [".avi", ".asf", ".mkv", ".mp4", ".ts"])
def test_times_rise_evenly_with_b_frames(tmp_path, suffix):
    path = write_clip(tmp_path / f"a{suffix}", frame_count=12, options={"bf": "3"})
    assert [f.time_seconds for f in read_frames(path)] == pytest.approx(np.arange(12) / 25)


def test_times_continue_across_concatenated_recordings(tmp_path):
    path = write_clip(tmp_path / "a.ts", frame_count=10)
    path.write_bytes(2 * path.read_bytes())
    assert [f.time_seconds for f in read_frames(path)] == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize(
    ("suffix", "codec"), [(".mkv", "mpeg4"), (".avi", "mpeg4"), (".flv", "flv")]
)
def test_truncation_is_reported_and_longer_audio_is_not(tmp_path, suffix, codec):
    path = write_clip(tmp_path / f"a{suffix}", IMAGE, 25, codec, audio_seconds=2)
    assert len(read_frames(path)) == 25
    contents = write_clip(path, IMAGE, 50, codec).read_bytes()
    path.write_bytes(contents[: len(contents) * 2 // 3])
    with pytest.raises(EyoloxError, match=r"after frame \d+: it is truncated"):
        read_frames(path)


def test_avi_without_a_frame_count_is_complete(tmp_path):
    with (
        (path := tmp_path / "a.avi").open("wb") as file,
        av.open(SimpleNamespace(write=file.write), "w", "avi") as container,  # cannot seek
    ):
        stream = container.add_stream("mpeg4", width=64, height=48)
        container.mux([*stream.encode(av.VideoFrame(64, 48, "yuv420p")), *stream.encode()])
    assert len(read_frames(path)) == 1


def test_h264_in_avi_has_even_times(shared_directory):
    frames = read_frames(shared_directory / "open-faults/video/b_frames.avi")
    assert [frame.time_seconds for frame in frames] == pytest.approx(np.arange(12) / 25)
