"""Files from earlier releases load, give the same AP and resume."""

import json
import shutil
from pathlib import Path

import pytest

import eyolox
from eyolox.checkpoints.checkpoint import read_checkpoint
from tests.training.support import read_result_rows


def extract_release(version, directory):
    shutil.unpack_archive(Path(__file__).with_name(f"version_{version}.tar.xz"), directory)
    for file in directory.rglob("settings.json"):  # as if the runs had been made here
        file.write_text(file.read_text().replace(f"/tmp/version_{version}", directory.as_posix()))
    return directory


@pytest.fixture(scope="module", params=[1, 2], ids="version_{}".format)
def release_directory(request, tmp_path_factory):
    return extract_release(request.param, tmp_path_factory.mktemp("stored"))


@pytest.mark.parametrize("file", ["eyolox.pth", "eyolox.onnx", "eyolox.xml"])
def test_stored_model_has_the_same_ap(release_directory, file):
    expected = json.loads((release_directory / "scores.json").read_text())[file]
    assert expected > 0.02
    assert eyolox.evaluate(release_directory / file, release_directory / "data")[
        "AP"
    ] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("stage", "stage_directory"), [(1, "teacher"), (2, "")])
def test_run_resumes_in_the_stage_where_it_stopped(release_directory, log, stage, stage_directory):
    run_directory = release_directory / f"stopped_in_stage_{stage}"
    recorded_settings = json.loads((run_directory / "settings.json").read_bytes())["exp"]
    assert not recorded_settings.pop("held_out")  # now in the `fingerprints` entry
    first_epoch = read_result_rows(run_directory / stage_directory)[0]
    run = eyolox.train(out=run_directory, resume=True)
    assert f"Resuming {run_directory / stage_directory / 'latest_ckpt.pth'} in epoch 2" in log
    assert read_result_rows(run_directory / stage_directory)[0] == first_epoch
    assert [float(row["teacher_loss"]) > 0 for row in read_result_rows(run_directory)] == [
        True,
        True,
    ]
    best_checkpoint = read_checkpoint(run.best)
    assert (best_checkpoint.architecture.neck, best_checkpoint.architecture.width) == (
        "eyolox",
        1 / 16,
    )
    assert best_checkpoint.input_size == (64, 64)
    exp_settings = json.loads((run_directory / "settings.json").read_bytes())["exp"]
    assert [
        key for key in recorded_settings if exp_settings.get(key) != recorded_settings[key]
    ] in (
        [],
        ["output_dir"],
    )
    assert run_directory.name in eyolox.compare([run_directory], out=run_directory / "report")


def test_resumed_version_2_run_keeps_its_held_out_images(tmp_path):
    run_directory = extract_release(2, tmp_path) / "stopped_with_hold_out"
    keys = read_checkpoint(run_directory / "latest_ckpt.pth").fingerprints.held_out
    run = eyolox.train(out=run_directory, resume=True)
    assert len(keys) == len(read_checkpoint(run.best).fingerprints.held_out) == 4
    names = (run_directory / "validation_images.txt").read_text().split()
    assert names == [key.partition("\t")[0] for key in keys]
    assert len(read_result_rows(run_directory)) == 2


def test_original_command_resumes_a_default_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    release_directory = extract_release(1, tmp_path / "stored")
    run_directory = shutil.copytree(
        release_directory / "stopped_in_stage_2", tmp_path / "YOLOX_outputs/eyolox_s_data"
    )
    record = json.loads((run_directory / "settings.json").read_bytes())
    record["settings"]["out"] = None  # as without --out
    record["settings"]["data"] = str(release_directory / "data")  # with this system's separators
    (run_directory / "settings.json").write_text(json.dumps(record))
    assert eyolox.train(release_directory / "data", resume=True).folder == run_directory
    assert len(read_result_rows(run_directory)) == 2
