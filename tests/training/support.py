"""A model and a run small enough for tests."""

import csv
import sys
from pathlib import Path

import torch

import eyolox
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.distributed.launch import resolve_launch
from eyolox.models.architecture import Architecture, convert_to_yolox
from eyolox.training import planner
from eyolox.training.builders import build_exp
from eyolox.training.options import parse_train_options

CHECKOUT = Path(__file__).parents[2]
PYTHON_TRAIN = [sys.executable, str(CHECKOUT / "tools/train.py")]

SMALL_SETTINGS = """
        self.depth, self.width, self.num_classes = 0.33, 0.125, 3
        self.input_size = self.test_size = (64, 64)
        self.random_size = (2, 3)
        self.max_epoch, self.warmup_epochs, self.no_aug_epochs = 4, 1, 1
        self.eval_interval, self.data_num_workers, self.seed = 1, 0, 1
"""
EYOLOX_BASE = """
from eyolox.training.exp import EYOLOXExp
class Exp(EYOLOXExp):
    def __init__(self):
        super().__init__("eyolox-s")
        self.pretrained = "none"
"""
YOLOX_BASE = """
from yolox.exp import Exp as Base
class Exp(Base):
    def __init__(self):
        super().__init__()
        self.exp_name = "theirs"
"""


def write_exp(directory, data, methods="", base_class=EYOLOX_BASE, name="small.py"):
    """An Exp file for a tiny model. `methods` is more source for its class."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / name
    settings = f"        self.data_dir, self.output_dir = {str(data)!r}, {str(directory)!r}\n"
    path.write_text(base_class + SMALL_SETTINGS + settings + methods)
    return path


def make_mock_ap_methods(*aps):
    """Return Exp methods that give epoch i the AP `aps[i]`."""
    return f"""
    def get_lr_scheduler(self, lr, iters_per_epoch):
        scheduler = super().get_lr_scheduler(lr, iters_per_epoch)
        get_rate = scheduler.lr_func
        def record_epoch(step):
            self._epoch = (step - 1) // iters_per_epoch
            return get_rate(step)
        scheduler.lr_func = record_epoch
        return scheduler
    def eval(self, *args, **kwargs):
        import numpy
        return numpy.float64({aps}[self._epoch]), 0.0, ""
"""


def train(exp_file, **options):
    return eyolox.train(model=exp_file, **{"batch_size": 3, **options})


def train_small_model(data, out, model="eyolox-s", **options):
    """As `eyolox train --data`, with a tiny model."""
    overrides = {"width": 0.125, "data_num_workers": 0, **options.pop("overrides", {})}
    defaults = {"pretrained": "none", "size": 64, "epochs": 2, "batch_size": 4, "seed": 0}
    return eyolox.train(data, model, out=out, overrides=overrides, **defaults | options)


def plan_run(**options):
    """Return the `TrainConfig` for these flags, and its Exp."""
    options = parse_train_options(**{"pretrained": "none", **options})
    resources = planner.PlanResources()
    config = planner.plan_run(options, resolve_launch(options), None, resources)[0].config
    return config, build_exp(config, resources.splits)


def save_yolox(path, width=0.125):
    torch.save(convert_to_yolox(Architecture(width=width)).build(80).state_dict(), path)
    return path


def read_state_dict(path):
    return read_checkpoint(path).weights


def assert_same_weights(a, b):
    torch.testing.assert_close(read_state_dict(a), read_state_dict(b), rtol=0, atol=0)


def read_result_rows(directory):
    with (directory / "results.csv").open() as file:
        return list(csv.DictReader(file))
