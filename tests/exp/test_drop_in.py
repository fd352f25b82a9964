"""Our Exps under an unpatched YOLOX 0.3.0, and users' Exps under ours."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from yolox.exp import get_exp

import setup
from eyolox import EyoloxError, upstream
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.checkpoints.model_loader import restore_model
from eyolox.cli.main import main, run_command
from eyolox.data.hold_out import ensure_validation
from eyolox.data.load import load_dataset
from eyolox.exp.loader import load_exp
from eyolox.models import Architecture
from tests.training.support import (
    EYOLOX_BASE,
    YOLOX_BASE,
    read_result_rows,
    read_state_dict,
    save_yolox,
    train,
    write_exp,
)

RECORDING_METHODS = """
    def preprocess(self, inputs, targets, size):
        import copy, torch
        if not hasattr(self, "_seen"):
            self._seen = copy.deepcopy(self.model.state_dict()), []
        self._seen[1].append((inputs.cpu().clone(), targets.cpu().clone(), size))
        torch.save(self._seen, self.output_dir + "/recording.pt")
        return super().preprocess(inputs, targets, size)
"""


@pytest.fixture(scope="module")
def results(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("drop_in")
    run = train(write_exp(directory, shapes, RECORDING_METHODS), batch_size=4, size=96)
    results = {"eyolox_run": read_state_dict(run.latest)}
    for name, root in {
        "patched": upstream.ROOT,
        "unpatched": setup.unpack_release(directory),
    }.items():
        script = Path(__file__).with_name("record_exp_outputs.py")
        arguments = [root, shapes, directory / "recording.pt", directory / "out.pt"]
        subprocess.run([sys.executable, script, *arguments], check=True)
        results[name] = torch.load(directory / "out.pt")
    return results


def test_patches_change_no_batch_loss_update_or_ap(results):
    torch.testing.assert_close(results["patched"], results["unpatched"], rtol=0, atol=1e-12)


def test_split_dataset_matches_upstream_batches_and_ap(results):
    patched_outputs, unpatched_outputs = results["patched"], results["unpatched"]
    torch.testing.assert_close(
        patched_outputs["eyolox_batches"], unpatched_outputs["upstream_batches"], rtol=0, atol=0
    )
    torch.testing.assert_close(
        patched_outputs["eyolox_ap"], unpatched_outputs["upstream_ap"], rtol=0, atol=1e-12
    )
    assert 0.1 < patched_outputs["eyolox_ap"][0] < 0.9


def test_trainer_matches_upstream_weights(results):
    torch.testing.assert_close(
        results["eyolox_run"], results["unpatched"]["replayed"], rtol=0, atol=0
    )


MAIN_DATASET_METHODS = """
    def get_dataset(self, cache=False, cache_type="ram"):
        from yolox.data import COCODataset, TrainTransform
        return COCODataset(self.data_dir, "instances_val2017.json", "val2017", self.input_size,
                           TrainTransform(), cache=cache, cache_type=cache_type)
    def get_eval_dataset(self, **kwargs):
        from yolox.data import COCODataset, ValTransform
        return COCODataset(self.data_dir, img_size=self.test_size,
                           preproc=ValTransform(legacy=kwargs["legacy"]))
    def eval(self, model, evaluator, is_distributed, half=False, return_outputs=False):
        return evaluator.evaluate(model, is_distributed, half, return_outputs=return_outputs)
"""


def test_exp_written_for_upstream_main_uses_its_custom_datasets(
    shapes, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    exp = write_exp(tmp_path, shapes, MAIN_DATASET_METHODS, YOLOX_BASE)
    run = train(exp, epochs=1, cache="ram", batch_size=5)
    assert read_checkpoint(run.latest).entries["resume"]["progress"]["steps_per_epoch"] == 1
    assert restore_model(run.best).class_names == ("disc", "square", "triangle")
    assert main(["eval", "-f", str(exp), "--fuse", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 12


COUNTING_METHODS = """
    def get_dataset(self, cache=False, cache_type="ram"):
        open(self.output_dir + "/builds", "a").write(f"{cache} ")
        return super().get_dataset(cache, cache_type)
"""
MAIN_LOADER_METHODS = """
    def get_data_loader(self, batch_size, is_distributed, no_aug=False, cache_img=None):
        from yolox import data
        if self.dataset is None:
            self.dataset = self.get_dataset(cache=False)
        samples = data.MosaicDetection(self.dataset, self.input_size, preproc=data.TrainTransform())
        batches = data.YoloBatchSampler(data.InfiniteSampler(len(samples)), batch_size, False)
        return data.DataLoader(samples, batch_sampler=batches)
"""


@pytest.mark.parametrize("loader", ["", MAIN_LOADER_METHODS], ids=["stock", "custom"])
def test_cached_dataset_is_built_once(shapes, tmp_path, loader):
    train(write_exp(tmp_path, shapes, COUNTING_METHODS + loader, YOLOX_BASE), epochs=1, cache=True)
    assert (tmp_path / "builds").read_text().split() == ["True"]


def test_dataset_on_mains_cache_class_serves_cached_copies():
    from yolox.data.datasets.datasets_wrapper import CacheDataset, cache_read_img

    read_paths = []

    class IntegerDataset(CacheDataset):
        @cache_read_img(use_cache=True)
        def read_img(self, index):
            read_paths.append(index)
            return [index]

    integer_dataset = IntegerDataset((64, 64), num_imgs=2, cache=True)
    integer_dataset.read_img(1).append("changed")
    assert (integer_dataset.read_img(1), read_paths) == ([1], [0, 1])


def test_custom_trainer_is_used(shapes, tmp_path):
    methods = """
    def get_trainer(self, args):
        from yolox.core import Trainer
        return Trainer(self, args)
"""
    exp = write_exp(tmp_path, shapes, methods, YOLOX_BASE)
    train(exp, epochs=1)
    run = train(exp, epochs=2, resume=True)
    entries = torch.load(run.latest, weights_only=True)
    assert (entries["start_epoch"], "eyolox" in entries, run.best.exists()) == (2, False, True)

    initial_path, stem = (
        Architecture(width=0.125).build(3).state_dict(),
        "backbone.backbone.stem.conv.conv.weight",
    )
    torch.save(initial_path, tmp_path / "start.pth")
    run = train(exp, epochs=1, pretrained=tmp_path / "start.pth", overrides={"basic_lr_per_img": 0})
    torch.testing.assert_close(read_state_dict(run.latest)[stem], initial_path[stem])


def test_custom_layers_need_their_exp_file_to_load(shapes, tmp_path):
    methods = """
    def get_model(self):
        import torch
        model = super().get_model()
        model.backbone.upsample = torch.nn.Upsample(scale_factor=2, mode="bilinear")
        return model
"""
    exp = write_exp(tmp_path, "nowhere", methods, YOLOX_BASE)
    run = train(exp, data=shapes, epochs=1)
    assert len(read_result_rows(run.folder)) == 1
    with pytest.raises(EyoloxError, match="needs the Exp that it was trained with"):
        restore_model(run.best)
    assert restore_model(run.best, exp).network.backbone.upsample.mode == "bilinear"


def test_get_model_is_called_once_and_the_trained_size_is_kept(shapes, tmp_path):
    methods = """
    def get_model(self):
        import torch
        model = super().get_model()
        model.backbone.backbone.dark5.append(torch.nn.BatchNorm2d(128))
        return model
"""
    exp = write_exp(tmp_path, shapes, methods, YOLOX_BASE)
    run = train(exp, epochs=1, size=96)
    assert restore_model(run.best, exp).input_size == (96, 96)
    command = ["-f", str(exp), "-c", str(run.best), "--output-name", str(tmp_path / "m.onnx")]
    assert run_command("upstream_tools.export_onnx", [*command, "test_size", "64,64"]) == 0
    assert (
        onnx.load(tmp_path / "m.onnx").graph.input[0].type.tensor_type.shape.dim[2].dim_value == 64
    )
    exp.write_text(exp.read_text().replace("(64, 64)", "(128, 128)"))
    assert restore_model(run.best, exp).input_size == (128, 128)


def test_data_replaces_the_datasets_of_any_exp(shapes, tmp_path):
    for base_class in (EYOLOX_BASE, YOLOX_BASE):
        exp = load_exp(
            write_exp(tmp_path, "nowhere", MAIN_DATASET_METHODS, base_class), None, data=str(shapes)
        )
        assert (len(exp.get_dataset()), len(exp.get_eval_dataset())) == (12, 5)


def test_exp_files_of_one_name_load_by_their_paths(tmp_path):
    files = [write_exp(tmp_path / name, name, name="exp.py") for name in ("first", "second")]
    assert [get_exp(str(file)).data_dir for file in files] == ["first", "second"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import os\nimport no_such_module", "line 2: ModuleNotFoundError"),
        ("class Exp(:", "SyntaxError"),
        ("class Experiment: pass", "no class named Exp"),
    ],
)
def test_exp_file_error_is_reported(tmp_path, source, message):
    (tmp_path / "broken.py").write_text(source)
    with pytest.raises(EyoloxError, match=message):
        get_exp(str(tmp_path / "broken.py"))


def test_custom_trainer_rejects_a_teacher(shapes, tmp_path):
    exp = write_exp(tmp_path, shapes, "    def get_trainer(self, args): ...")
    with pytest.raises(EyoloxError, match="--teacher does not work"):
        train(exp, teacher=save_yolox(tmp_path / "y.pth", width=0.5))


def test_exp_with_a_data_hook_records_the_images_held_out(shapes, tmp_path):
    data = shutil.copytree(shapes / "train2017", tmp_path / "data")
    shutil.copy(shapes / "annotations/instances_train2017.json", data)
    run = train(write_exp(tmp_path, data, COUNTING_METHODS), epochs=1)
    val = ensure_validation(load_dataset(data)).split("val")
    assert len(read_checkpoint(run.best).fingerprints.held_out) == len(val) == 3
