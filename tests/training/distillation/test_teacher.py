"""Learning from a teacher."""

import pytest
import torch

import eyolox
from eyolox.checkpoints import run_directory
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata, read_checkpoint
from eyolox.checkpoints.model_loader import restore_model
from eyolox.errors import CheckpointError
from eyolox.models import ARCHITECTURES, Architecture
from eyolox.training.distillation.losses import DistillationModel
from eyolox.training.trainer import Trainer
from eyolox.upstream.checkpoints import write_checkpoint
from tests.training.support import (
    CHECKOUT,
    YOLOX_BASE,
    assert_same_weights,
    read_result_rows,
    read_state_dict,
    train,
    train_small_model,
    write_exp,
)
from tests.training.test_runs import INTERRUPT_METHODS

CLASSES = ("disc", "square", "triangle")
STEM = "backbone.backbone.stem.conv.conv.weight"


def save_teacher(path, architecture, classes=CLASSES):
    torch.manual_seed(0)
    model = architecture.build(len(classes))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model(torch.rand(8, 3, 64, 64) * 255, torch.zeros(8, 1, 5))  # sets BatchNorm's statistics
    entries = {
        "model": model.state_dict(),
        "eyolox": make_checkpoint_metadata(architecture, classes, (64, 64)),
    }
    write_checkpoint(entries, [path])
    return path


def compute_teacher_loss(student, teacher_file, classes):
    model = DistillationModel(student, student, restore_model(teacher_file), torch.float32)
    shares_classes = model.match_classes(classes)
    for layer in student.train().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eval()
    torch.manual_seed(1)
    return shares_classes, model(torch.rand(4, 3, 64, 64) * 255, torch.zeros(4, 1, 5))[
        "teacher_loss"
    ]


def test_copy_of_the_teacher_has_zero_distillation_loss_in_any_class_order(tmp_path):
    file = save_teacher(tmp_path / "teacher.pth", Architecture(width=0.125))
    shares_classes, features_only = compute_teacher_loss(
        restore_model(file).network, file, ("fox", "disc", "owl")
    )
    assert not shares_classes
    assert features_only.item() == pytest.approx(0, abs=1e-4)
    assert compute_teacher_loss(Architecture(width=0.125).build(3), file, ("fox",))[1] > 1

    def compute_class_gradient(order):
        student = restore_model(file).network
        for layer in student.head.cls_preds:
            layer.weight.data = layer.weight.data[[2, 0, 1]]
        shares_classes, loss = compute_teacher_loss(student, file, order)
        assert shares_classes
        return torch.autograd.grad(loss, student.head.cls_preds[0].weight)[0].norm()

    assert compute_class_gradient(("triangle", "disc", "square")) < 0.01 * compute_class_gradient(
        CLASSES
    )


@pytest.mark.parametrize("fast", [False, True])
def test_wider_teacher_produces_a_standard_checkpoint_and_resumes_exactly(
    shapes, tmp_path, monkeypatch, fast
):
    exp = write_exp(tmp_path, shapes, INTERRUPT_METHODS, YOLOX_BASE)
    options = {"teacher": save_teacher(tmp_path / "wide.pth", Architecture(width=0.25))}
    options |= {"epochs": 2, "fast": fast}
    expected_run = train(exp, **options)
    assert restore_model(expected_run.best).class_names == CLASSES
    assert len(read_checkpoint(expected_run.latest).entries["resume"]["adapters"]) == 6
    assert float(read_result_rows(expected_run.folder)[0]["teacher_loss"]) > 0
    monkeypatch.setenv("FAIL_AT_STEP", "3")
    with pytest.raises(KeyboardInterrupt):
        train(exp, **options)
    monkeypatch.delenv("FAIL_AT_STEP")
    assert_same_weights(train(exp, resume=True).latest, expected_run.latest)


def test_finetuning_first_trains_yolox_as_its_teacher_and_resumes_in_either_stage(
    shapes, tmp_path, monkeypatch, log
):
    official_path = tmp_path / "official.pth"
    torch.save({"model": ARCHITECTURES["yolox-nano"].build(80).state_dict()}, official_path)
    options = {"pretrained": official_path, "overrides": {"width": 0.25}, "epochs": 1}

    def stop_after_one_step(trainer):
        trainer.stop_requested = True

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "before_iter", stop_after_one_step)
        for resume in (False, True, True, True):  # three steps a stage
            with pytest.raises(KeyboardInterrupt):
                train_small_model(shapes, tmp_path / "run", "eyolox-nano", resume=resume, **options)
    teacher = tmp_path / "run" / "teacher" / run_directory.BEST_CHECKPOINT
    assert read_checkpoint(teacher).architecture == ARCHITECTURES["yolox-nano"]
    log.clear()
    run = train_small_model(shapes, tmp_path / "run", "eyolox-nano", resume=True, **options)
    assert "Distilling the teacher's features and predictions" in log
    assert f"AP {run.best_ap:.3f}" in log[-1]
    assert log[-1].endswith(str(run.best))
    assert log[-2].endswith(f"{read_checkpoint(teacher).entries['best_ap']:.3f}, in {teacher}")
    assert read_checkpoint(run.best).architecture == ARCHITECTURES["eyolox-nano"]

    branched_run = eyolox.train(checkpoint=run.best, resume=True, out=tmp_path / "branch")
    extended_run = eyolox.train(out=branched_run.folder, resume=True, epochs=2)
    assert float(read_result_rows(extended_run.folder)[-1]["teacher_loss"]) > 0

    baseline_run = train_small_model(
        shapes, tmp_path / "undistilled", "eyolox-nano", teacher="none", **options
    )
    assert not (baseline_run.folder / "teacher").exists()
    assert "teacher_loss" not in read_result_rows(baseline_run.folder)[0]
    assert not torch.equal(
        read_state_dict(baseline_run.best)[STEM], read_state_dict(run.best)[STEM]
    )


def test_distillation_exp_uses_the_official_yolox_l(shapes, tmp_path, monkeypatch, log):
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path))
    monkeypatch.setenv("EYOLOX_WEIGHTS_URL", tmp_path.as_uri())
    (tmp_path / "weights").mkdir()
    state = ARCHITECTURES["yolox-tiny"].build(80).half().state_dict()
    torch.save({"model": state}, tmp_path / "weights/yolox_l.pth")
    exp = CHECKOUT / "exps/eyolox_s_taught.py"
    run = train_small_model(shapes, tmp_path / "run", exp, epochs=1, batch_size=12)
    assert "Initial weights: random weights, taught by yolox_l.pth" in log
    assert "betas" in read_checkpoint(run.latest).entries["optimizer"]["param_groups"][0]


def test_invalid_teacher_is_rejected_before_the_run(shapes, tmp_path):
    torch.save({"model": {"weight": torch.zeros(1)}}, tmp_path / "other.pth")
    with pytest.raises(CheckpointError):
        train_small_model(shapes, tmp_path / "run", teacher=tmp_path / "other.pth")
    assert not (tmp_path / "run").exists()
