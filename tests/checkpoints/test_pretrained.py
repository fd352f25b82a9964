import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch

import eyolox
from eyolox import Detector
from eyolox.checkpoints import download
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata, read_checkpoint
from eyolox.checkpoints.pretrained import load_backbone
from eyolox.cli.main import main
from eyolox.errors import CheckpointError
from eyolox.models import ARCHITECTURES
from tests.inference.support import SMALL_ARCHITECTURE
from tests.training.support import CHECKOUT, read_state_dict, train_small_model

STEM_KEY = "backbone.backbone.stem.conv.conv.weight"
NANO_OPTIONS = {"overrides": {"width": 0.25, "basic_lr_per_img": 0}, "epochs": 1}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A mirror on loopback. Yields its directory and the list of requested paths."""
    directory, requested_paths = tmp_path / "mirror", []
    directory.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_paths.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("EYOLOX_WEIGHTS_URL", f"http://127.0.0.1:{http.server_port}")
        monkeypatch.setattr(download, "get_cache_directory", (tmp_path / "cache").joinpath)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory, requested_paths
        http.shutdown()


def save_random_weights(path, name="yolox-nano"):
    state = ARCHITECTURES[name].build(80).state_dict()
    torch.save({"model": state}, path)
    return state


@pytest.fixture
def publish_weights(monkeypatch):
    """Return a function that puts random weights on the mirror, and pins their hash."""

    def publish_checkpoint(directory, name):
        state = save_random_weights(file := directory / f"{name.replace('-', '_')}.pth", name)
        monkeypatch.setitem(download.SHA256, name, hashlib.sha256(file.read_bytes()).hexdigest())
        return state

    return publish_checkpoint


def test_official_name_is_accepted_as_a_checkpoint(
    server, publish_weights, shapes, tmp_path, monkeypatch, capsys
):
    directory, requested_paths = server
    official_path, image_path = (
        publish_weights(directory, "yolox-nano"),
        str(min(shapes.glob("val2017/*"))),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("eyolox.checkpoints.resolve.DEFAULT_MODEL", "yolox-nano")
    for detector in (Detector(), Detector("YOLOX_nano"), Detector(model="yolox-nano")):
        assert (detector.input_size, detector.class_names[2]) == ((416, 416), "car")
    network = eyolox.load_model("yolox-nano")
    assert (
        torch.equal(network.state_dict()[STEM_KEY], official_path[STEM_KEY])
        and not network.training
    )
    assert (network.input_size, len(network.class_names)) == ((416, 416), 80)
    assert main(["predict", image_path]) == main(["info", "-c", "yolox-nano"]) == 0
    assert main(["export", "-c", "yolox-nano"]) == 0 and Path("yolox_nano.onnx").is_file()
    for flag in ("-c", "-n"):
        assert main(["predict", flag, "yolox-nano", image_path]) == 0
        assert main(["eval", flag, "yolox-nano", "--data", str(shapes)]) == 1
        assert "classes" in capsys.readouterr().err.splitlines()[-1]  # no class in common
    assert requested_paths == ["/yolox_nano.pth"]


def test_download_with_wrong_hash_is_discarded(server, tmp_path):
    save_random_weights(server[0] / "yolox_nano.pth")
    with pytest.raises(CheckpointError, match="SHA-256"):
        Detector("yolox-nano")
    assert not list(tmp_path.glob("cache/weights/*"))


@pytest.mark.parametrize("command", ["predict .", "export", "eval --data ."])
@pytest.mark.parametrize("flag", ["-c", "-n"])
def test_model_name_without_published_weights_is_rejected(
    server, shapes, monkeypatch, capsys, command, flag
):
    monkeypatch.chdir(shapes)
    assert main([*command.split(), flag, "eyolox-s"]) == 1
    assert "no published weights for eyolox-s" in capsys.readouterr().err and not server[1]


def test_model_inferred_from_tensors_is_logged(tmp_path, log):
    torch.save(ARCHITECTURES["yolox-nano"].build(3).state_dict(), tmp_path / "yolox_x.pth")
    for _ in ("exported", "cached"):
        detector = Detector(tmp_path / "yolox_x.pth", device="cpu")
        assert (detector.input_size, detector.class_names) == ((416, 416), ("0", "1", "2"))
    assert sum("Its tensors fit yolox-nano" in line for line in log) == 2


def test_custom_architecture_is_not_inferred_from_tensors(tmp_path):
    state = ARCHITECTURES["yolox-nano"].build(1).state_dict()
    metadata = make_checkpoint_metadata(None, "a", (64, 64))
    torch.save({"model": state, "eyolox": metadata}, tmp_path / "mish.pth")
    with pytest.raises(CheckpointError, match="needs the Exp"):
        Detector(tmp_path / "mish.pth")


def test_official_checkpoint_is_downloaded_once(server, publish_weights, shapes, tmp_path):
    directory, requested_paths = server
    official_path = publish_weights(directory, "yolox-nano")
    neck_key = "backbone.lateral_conv0.conv.weight"
    eyolox_run = train_small_model(
        shapes, tmp_path / "a", "eyolox-nano", pretrained=None, **NANO_OPTIONS
    )
    yolox_run = train_small_model(
        shapes, tmp_path / "b", "yolox-nano", pretrained=None, **NANO_OPTIONS
    )
    assert requested_paths == ["/yolox_nano.pth"]
    torch.testing.assert_close(
        read_state_dict(eyolox_run.latest)[STEM_KEY], official_path[STEM_KEY]
    )
    torch.testing.assert_close(read_state_dict(yolox_run.latest)[neck_key], official_path[neck_key])


@pytest.mark.parametrize("response_body", [None, b"<html>Sign in</html>"])
def test_failed_download_stops_before_training(server, shapes, tmp_path, capsys, response_body):
    if response_body:
        (server[0] / "yolox_nano.pth").write_bytes(response_body)
    exp, output_directory = str(CHECKOUT / "exps/eyolox_nano.py"), tmp_path / "run"
    assert main(["train", "-f", exp, "--out", str(output_directory), "data_dir", str(shapes)]) == 1
    message = capsys.readouterr().err
    assert "--pretrained FILE" in message
    assert "--pretrained none" in message
    assert not output_directory.exists()
    assert not list(tmp_path.glob("cache/weights/*"))


def test_load_backbone_loads_only_the_backbone_without_spp(shared_directory):
    path, model = (
        shared_directory / "data/weights/yolox_nano.pth",
        ARCHITECTURES["eyolox-nano"].build(80),
    )
    initial_weights = {key: value.clone() for key, value in model.state_dict().items()}
    load_backbone(model, read_checkpoint(path))
    official_path = read_state_dict(path)
    for key, value in model.state_dict().items():
        is_loaded = key.startswith("backbone.backbone.") and ".dark5.1." not in key
        assert torch.equal(value, official_path[key] if is_loaded else initial_weights[key]), key


@pytest.mark.parametrize(
    ("stored_size", "model_size"),
    [({"width": 0.25}, {}), ({"depth": 0.67}, {}), ({}, {"depth": 0.67})],
    ids=["wider", "deeper", "shallower"],
)
def test_backbone_of_another_size_is_rejected(tmp_path, stored_size, model_size):
    torch.save(replace(SMALL_ARCHITECTURE, **stored_size).build(1).state_dict(), tmp_path / "a.pth")
    model = replace(SMALL_ARCHITECTURE, **model_size).build(1)
    with pytest.raises(CheckpointError, match="another size"):
        load_backbone(model, read_checkpoint(tmp_path / "a.pth"))


def test_frozen_backbone_keeps_its_weights_and_statistics(shapes, tmp_path):
    initial_weights = save_random_weights(tmp_path / "start.pth")
    options = {"pretrained": tmp_path / "start.pth", "overrides": {"width": 0.25}}
    run = train_small_model(
        shapes, tmp_path / "run", "eyolox-nano", freeze_backbone=True, epochs=1, **options
    )
    trained_weights = read_state_dict(run.latest)
    for key in (STEM_KEY, "backbone.backbone.stem.conv.bn.running_mean"):
        torch.testing.assert_close(trained_weights[key], initial_weights[key])
    assert trained_weights["backbone.backbone.dark5.1.merge.bn.bias"].any()
