"""Steps that run out of memory, overflow in fp16, or have a custom loss."""

import math

import pytest
import torch

import eyolox
from eyolox import EyoloxError
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.training.metadata import read_metadata
from eyolox.training.step import MAX_OVERFLOW_COUNT
from tests.training.support import YOLOX_BASE, read_result_rows, read_state_dict, train, write_exp

# The stem's output overflows at the steps that `{}` selects, unless it is in fp32.
OVERFLOWING_METHODS = """
    def preprocess(self, inputs, targets, size):
        self._step = getattr(self, "_step", 0) + 1
        if self._step == 1:
            self.model.backbone.backbone.stem.conv.conv.register_forward_hook(self._overflow)
        return super().preprocess(inputs, targets, size)
    def _overflow(self, layer, inputs, output):
        return output * float("inf") if output.itemsize == 2 and {} else output
"""
LIMITED_MEMORY_METHODS = """
    def get_model(self):
        def check_batch_size(layer, inputs):
            if layer.training and not 0 < len(inputs[0]) <= 3:
                raise RuntimeError({!r})
        model = super().get_model()
        model.backbone.register_forward_pre_hook(check_batch_size)
        return model
"""
CUSTOM_LOSS_METHODS = """
    def get_model(self):
        from yolox.models import IOUloss
        class ConstantLoss(IOUloss):
            def forward(self, predictions, targets):
                return super().forward(predictions, targets) * 0 + 2
        model = super().get_model()
        model.head.iou_loss = ConstantLoss(reduction="none")
        return model
"""
TINY_OPTIONS = {"epochs": 1, "overrides": {"width": 0.0625, "random_size": (2, 2)}}


@pytest.mark.parametrize(
    ("condition", "expects_fp32_fallback"), [("self._step == 3", False), ("True", True)]
)
def test_fp16_overflow_does_not_end_the_run(
    shapes, tmp_path, monkeypatch, log, condition, expects_fp32_fallback
):
    monkeypatch.setattr("eyolox.training.components.select_compute_dtype", lambda _: torch.float16)
    exp = write_exp(tmp_path, shapes, OVERFLOWING_METHODS.format(condition), YOLOX_BASE)
    run = train(exp, fast=True, batch_size=1, **TINY_OPTIONS)
    assert MAX_OVERFLOW_COUNT + 1 < 12  # the run has a step left after the switch
    assert any("continues in fp32" in line for line in log) == expects_fp32_fallback
    assert all(tensor.isfinite().all() for tensor in read_state_dict(run.latest).values())
    assert math.isfinite(float(read_result_rows(run.folder)[0]["total_loss"]))
    if expects_fp32_fallback:
        eyolox.train(out=run.folder, resume=True, epochs=2)
        assert sum("keeps overflowing" in line for line in log) == 1


@pytest.mark.parametrize(
    "message", ["GET was unable to find an engine to execute this", "CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_batch_is_split_when_a_library_runs_out_of_memory(shapes, tmp_path, message):
    exp = write_exp(tmp_path, shapes, LIMITED_MEMORY_METHODS.format(message), YOLOX_BASE)
    run = train(exp, batch_size=12, **TINY_OPTIONS)
    assert read_checkpoint(run.latest).entries["resume"]["progress"]["parts"] == 4


def test_other_runtime_errors_are_not_treated_as_out_of_memory(shapes, tmp_path):
    exp = write_exp(tmp_path, shapes, LIMITED_MEMORY_METHODS.format("a defect"), YOLOX_BASE)
    with pytest.raises(RuntimeError, match="a defect") as error_info:
        train(exp, batch_size=12, **TINY_OPTIONS)
    assert not isinstance(error_info.value, EyoloxError)


def test_resume_with_fewer_images_than_saved_micro_batches(shapes, tmp_path):
    exp = write_exp(tmp_path, shapes, LIMITED_MEMORY_METHODS.format("out of memory"), YOLOX_BASE)
    run = train(exp, batch_size=12, **TINY_OPTIONS)
    eyolox.train(out=run.folder, resume=True, batch_size=3, epochs=2)
    assert read_checkpoint(run.latest).entries["resume"]["progress"]["parts"] == 3


def test_custom_loss_trains_and_metadata_records_fast_disabled(shapes, tmp_path, log):
    exp = write_exp(tmp_path, shapes, CUSTOM_LOSS_METHODS)
    run = train(exp, data=shapes, recipe="finetune", batch_size=12, epochs=1)
    assert float(read_result_rows(run.folder)[0]["iou_loss"]) == 5 * 2
    assert not read_metadata(run.folder).fast
    assert any("without --fast" in line for line in log)
