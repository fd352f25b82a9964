import pickle
import re
import shutil
import ssl
import subprocess
import threading
import time
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from eyolox import Detector, EyoloxError
from eyolox.cli.main import main
from eyolox.sources import network
from eyolox.sources.background_reader import read_in_background
from eyolox.sources.discovery import make_url_source
from eyolox.sources.frame import DownloadProgress, Frame
from eyolox.sources.urls import make_output_name, redact_url
from tests.inference.support import make_scene
from tests.prediction.test_predict import (
    RED_BOX,
    decode_video,
    list_files,
    make_moving_scene,
    write_photo,
    write_video,
)
from tests.sources.servers import (
    PASSWORD,
    find_free_port,
    publish_video,
    run_http_server,
    run_rtsp_server,
)
from tests.training.support import CHECKOUT


@pytest.fixture
def detector(color_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("eyolox.sources.background_reader.RECONNECT_INTERVAL_SECONDS", 0.1)
    loaded_detector = Detector(color_export)
    loaded_detector(make_scene((96, 128)))  # loads modules
    return loaded_detector


@pytest.fixture
def web_server(tmp_path):
    with run_http_server(tmp_path) as server:
        yield server


def is_reader_thread_alive():
    return any(thread.name == "eyolox-source" for thread in threading.enumerate())


@given(st.text("ab1:@/#?%&= é", max_size=8), st.text("ab1:@/#?%&= é", max_size=8))
def test_password_is_redacted_with_any_characters(prefix, suffix):
    url = f"rtsp://admin:{prefix}XYZ{suffix}@camera.local:554/main"
    assert redact_url(url) == "rtsp://***@camera.local:554/main"
    assert make_output_name(url) == Path("main")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://host/a.cgi?usr=me&pwd=XYZ&n=1", "http://host/a.cgi?usr=***&pwd=***&n=1"),
        (
            "http://host/a.cgi?psw=XYZ&any=X Y&channel=12",
            "http://host/a.cgi?psw=***&any=***&channel=12",
        ),
        ("s3://key:XYZ@host/a?w=1&XYZ&WFla==", "s3://***@host/a?w=1&***&***"),
        ("http://host/a.cgi?XYZ", "http://host/a.cgi?***"),
        ("http://host:80/a.cgi?psw=X@YZ", "http://***"),
        ("rtsp://host/user=me_password=XYZ_channel=1", "rtsp://host/user=***"),
        ("https://XYZ@host/a.mp4?X-Signature=XYZ", "https://***@host/a.mp4?X-Signature=***"),
        ("http://host/a?loginpas=XYZ&p=XYZ&zip=1", "http://host/a?loginpas=***&p=***&zip=1"),
        ("admin:XYZ@host/main", "***@host/main"),
        ("https://host/photo@2x.png", "https://host/photo@2x.png"),
        ("photos/a@2x.png", "photos/a@2x.png"),
    ],
)
def test_only_credentials_are_redacted_from_urls(url, expected):
    assert redact_url(url) == expected


def test_remote_video_file_drops_no_frames_for_a_slow_consumer(detector, web_server):
    write_video("a.mp4", [make_moving_scene(index) for index in range(12)])
    results = [time.sleep(0.02) or result for result in detector.stream(f"{web_server.url}/a.mp4")]
    assert [result.frame for result in results] == list(range(12))
    Path("a.mp4").write_bytes(Path("a.mp4").read_bytes()[:-700])
    with pytest.raises(EyoloxError, match=r"a\.mp4"):
        list(detector.stream(f"{web_server.url}/a.mp4"))


@pytest.mark.parametrize("name", ["rotated.jpg", "rotated.png", "no_suffix"])
@pytest.mark.parametrize("query", ["", "?unsized"])
def test_remote_image_equals_local_file(detector, web_server, name, query):
    exif, rotated_image = Image.Exif(), np.rot90(make_scene((96, 128), RED_BOX))[..., ::-1]
    exif[0x0112] = 6
    Image.fromarray(rotated_image).save(name, "PNG" if "png" in name else "JPEG", exif=exif)
    (result,) = detector.stream(f"{web_server.url}/{name}{query}")
    assert result.frame is None and result.image.shape == (96, 128, 3)
    assert result.detections == detector(name) == detector(f"{web_server.url}/{name}{query}")
    assert result.detections.xyxy[0] == pytest.approx(RED_BOX, abs=1)


@pytest.mark.parametrize("name", ["a.gif", "a.avif", "a.tif"])
def test_remote_still_image_is_not_read_as_video(detector, web_server, name):
    write_photo(name)
    assert detector(f"{web_server.url}/{name}") == detector(name)


@pytest.mark.parametrize("query", ["", "?unsized"])
def test_video_with_trailing_index_needs_no_range_requests(detector, web_server, query):
    noise = np.random.default_rng(0).integers(0, 256, (8, 360, 640, 3), np.uint8)
    with av.open("a.mov", "w") as file:
        stream = file.add_stream("mpeg4", 10, {"qmax": "2"}, width=640, height=360)
        for frame in [*(av.VideoFrame.from_ndarray(pixels, "bgr24") for pixels in noise), None]:
            file.mux(stream.encode(frame))
    assert Path("a.mov").read_bytes().rindex(b"moov") > 300_000
    assert [result.frame for result in detector.stream(f"{web_server.url}/a.mov{query}")] == list(
        range(8)
    )


def test_sources_keep_their_order_and_pickled_results_omit_the_password(detector, web_server):
    write_photo("a.png")
    results = list(detector.stream([f"{web_server.url}/a.png", "a.png"]))
    assert results[1].source == "a.png" and b"s3cret" not in pickle.dumps(results)


def test_password_is_redacted_when_url_is_passed_as_path(detector, web_server, capsys):
    url = f"{web_server.url}/a.png"
    for path in (f" {url}", Path(url), url.partition("://")[2]):
        with pytest.raises(EyoloxError, match=r"\*\*\*@127") as error_info:
            detector(path)
        assert "s3cret" not in str(error_info.value)
    assert main(["check", "http://127.0.0.1/a?key=s3cret"]) == 1
    assert "s3cret" not in capsys.readouterr().out
    assert main(["check", url]) == main(["info", "-c", url]) == 1
    with pytest.raises(SystemExit):
        main(["predict", "a.png", f"--source={url}"])
    assert "s3cret" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at rtsp://:XYZ@cam, or rtsp://a:/XYZ@cam", "at rtsp://***@cam, or rtsp://***@cam"),
        ("http:/cam/a?user=b&password=XYZ is", "http:/cam/a?user=***&password=*** is"),
        ("cam/a?psw=XYZ is", "cam/a?psw=*** is"),
        ("Cannot read http://cam/a?b=***: timeout",) * 2,
        ("Did you mean size=640? Or a/b?.jpg",) * 2,
        ("http:/cam/a?api_key=XYZ&p=XYZ&step=2", "http:/cam/a?api_key=***&p=***&step=2"),
        ("https:/s3/a?X-Amz-Signature=XYZ is", "https:/s3/a?X-Amz-Signature=*** is"),
        (
            "/runs/13:52:56/best@640.pth or C:/a@2x.png",
            "/runs/13:52:56/best@640.pth or C:/a@2x.png",
        ),
    ],
)
def test_errors_redact_credentials_and_keep_paths(text, expected):
    assert str(EyoloxError(text)) == expected


def test_download_progress_resets_the_timeout():
    source = make_url_source("http://127.0.0.1/a.jpg")

    def connect():
        for _ in range(20):
            time.sleep(0.05)
            yield DownloadProgress()
        yield Frame(source, downloaded_bytes=b"whole")

    assert [frame.file for frame in read_in_background(source, connect, 0.4)] == [b"whole"]


def write_playlist(segment_count):
    """Write a.m3u8 with one-second segments, and return its text."""
    with av.open("a.m3u8", "w", container_options={"hls_time": "1", "hls_list_size": "0"}) as file:
        stream = file.add_stream("mpeg2video", 10, {"g": "10"}, width=128, height=96)
        for index in range(10 * segment_count):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(make_moving_scene(index), "bgr24")))
        file.mux(stream.encode())
    return Path("a.m3u8").read_text()


def test_recorded_playlist_warns_of_a_missing_segment(detector, web_server, log):
    write_playlist(4)
    assert len(list(detector.stream(f"{web_server.url}/a.m3u8"))) == 40 and log == []
    Path("a2.ts").unlink()
    assert len(list(detector.stream(f"{web_server.url}/a.m3u8"))) == 30
    (warning,) = log
    assert "no frames for 1 s of its 4 s" in warning


def test_live_playlist_is_not_replayed_when_it_stalls_or_ends(detector, web_server):
    complete_playlist = write_playlist(2)
    Path("a.m3u8").write_text(complete_playlist.replace("#EXT-X-ENDLIST", ""))
    frame_indices = []
    with pytest.raises(EyoloxError, match="gave no frame"):
        frame_indices.extend(
            result.frame
            for result in islice(detector.stream(f"{web_server.url}/a.m3u8", timeout=3), 21)
        )
    assert 0 < max(frame_indices) < 20
    stream = detector.stream(f"{web_server.url}/a.m3u8", timeout=9)
    next(stream)
    Path("a.m3u8").write_text(complete_playlist)
    assert len(list(islice(stream, 21))) < 20
    assert not is_reader_thread_alive()


def test_seen_frames_are_skipped_and_the_oldest_is_evicted(monkeypatch):
    monkeypatch.setattr(network, "MAX_SEEN_FRAMES", 2)
    source, seen_frames = make_url_source("http://127.0.0.1/a.m3u8"), {}
    frames = [
        Frame(source, make_moving_scene(0), timestamp=timestamp) for timestamp in (0, 1, 0, 2, 1, 0)
    ]
    new_frames = network._skip_seen_frames(frames, seen_frames)
    assert [frame.timestamp for frame in new_frames] == [0, 1, 2, 0] and len(seen_frames) == 2


def test_mjpeg_frames_use_arrival_times(detector, web_server):
    arrival_times = [
        (time.monotonic(), result.time)
        for result in islice(detector.stream(f"{web_server.url}/live"), 60)
    ]
    (start_time, first_time), (end_time, last_time) = arrival_times[10], arrival_times[-1]
    assert last_time - first_time == pytest.approx(end_time - start_time, abs=0.35)


def test_slow_consumer_gets_the_newest_frame_and_closing_disconnects(detector, web_server, log):
    frame_indices = []
    for result in islice(detector.stream(f"{web_server.url}/live"), 5):
        assert result.detections.xyxy[0, 0] == pytest.approx(5 + 3 * (result.frame % 20), abs=1)
        frame_indices.append(result.frame)
        time.sleep(0.3)
    assert min(np.diff(frame_indices)) > 1 and "frames were dropped" in log[-1]
    time.sleep(0.3)
    assert not is_reader_thread_alive() and not web_server.clients
    with pytest.raises(EyoloxError, match=r"is a video.*stream"):
        detector(f"{web_server.url}/live")


def test_stalled_connection_is_reopened(detector, web_server, log):
    results = []
    for result in detector.stream(f"{web_server.url}/live?40", timeout=3):
        results.append(result)
        if result.frame >= 45:
            break
    assert any(line.startswith("Reconnected") for line in log)
    assert min(np.diff([result.time for result in results])) >= 0


def test_rtsp_reconnects_after_a_restart_and_times_out_after_the_end(detector, tmp_path, log):
    port, video = find_free_port(), tmp_path / "a.mp4"
    write_video(video, [make_moving_scene(index) for index in range(12)])
    with run_rtsp_server(tmp_path, port) as url, publish_video(url, video):
        with pytest.raises(EyoloxError, match="401"):
            next(detector.stream(url.replace(PASSWORD, "wrong")))
        stream = detector.stream(url, timeout=6)
        first_result = next(stream)
    with run_rtsp_server(tmp_path, port) as url, publish_video(url, video):
        reconnected_result = next(
            result for result in stream if any("Reconnected" in line for line in log)
        )
    assert (
        len(first_result.detections) == len(reconnected_result.detections) == 2
        and reconnected_result.time > first_result.time
    )
    with pytest.raises(EyoloxError, match=r"gave no frame for 6 s.*refused") as error_info:
        list(stream)
    assert not is_reader_thread_alive()
    assert "s3cret" not in repr([log, error_info.value, first_result, first_result.origin])


def test_password_is_redacted_from_messages_and_files(detector, color_export, web_server, capfd):
    write_photo("a.png")
    write_video("b.mp4", [make_moving_scene(index) for index in range(3)])
    invalid_urls = [
        f"{web_server.url}/absent",
        web_server.url.replace("http", "ftp"),
        web_server.url.replace("://", ":/"),
    ]
    invalid_urls += [web_server.url.replace("@pw", "/pw"), web_server.url.replace("@pw", "[pw]")]
    sources = [f"{web_server.url}/a.png", f"{web_server.url}/b.mp4", *invalid_urls]
    flags = ["-c", str(color_export), "--json", "--out", "out", "--save", "pictures,jsonl,coco"]
    assert main(["predict", *sources, *flags]) == 1
    stdout, stderr = capfd.readouterr()
    assert len(stdout.splitlines()) == 4 and "5 of the sources" in stderr
    assert len(decode_video("out/b.mp4")) == 3
    assert Path("out/coco/images/train/a.png").read_bytes() == Path("a.png").read_bytes()
    file_contents = [name.encode() + Path("out", name).read_bytes() for name in list_files("out")]
    assert b"s3cret" not in b"".join([*file_contents, stdout.encode(), stderr.encode()])
    with pytest.raises(EyoloxError, match="404") as error_info:
        detector(invalid_urls[0])
    assert error_info.value.__context__ is error_info.value.__cause__ is None


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_certificate_is_verified(detector, tmp_path, monkeypatch):
    write_photo("a.png")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=a"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain("cert.pem", "key.pem")
    with run_http_server(tmp_path, tls_context) as web_server:
        with pytest.raises(EyoloxError, match="certificate"):
            detector(f"{web_server.url}/a.png")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert len(detector(f"{web_server.url}/a.png")) == 1


def test_documented_example_counts_cars_over_rtsp(shared_directory, tmp_path, capsys):
    page = (CHECKOUT / "docs/python-api.md").read_text("utf-8")
    (example_code,) = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "rtsp:" in code
    ]
    assert len(example_code.splitlines()) <= 10
    weights, video = (
        shared_directory / "data/weights/yolox_nano.pth",
        shared_directory / "data/media/car-detection.mp4",
    )
    Detector(weights)  # exports the graph before the stream starts
    # Nano is the only trained model available, and classifies these top-down cars as phones.
    example_code = example_code.replace(
        'classes=["car"]', f'{str(weights)!r}, classes=["cell phone"]'
    )
    with run_rtsp_server(tmp_path, find_free_port()) as url, publish_video(url, video):
        exec(re.sub(r'rtsp://[^"]+', url, example_code).replace("> 60", "> 9"), {})
    assert capsys.readouterr().out == "1 cars\n"
