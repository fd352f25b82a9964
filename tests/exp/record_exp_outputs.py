"""Run by test_drop_in.py: record what our Exps do under the YOLOX in `argv[1]`."""

import random
import sys
from pathlib import Path

yolox_root, data, recording_mode, output_path = sys.argv[1:]
sys.path.insert(0, yolox_root)
sys.modules["yolox.layers"] = None  # upstream then evaluates with pycocotools, and compiles nothing

import numpy as np  # noqa: E402
import torch  # noqa: E402
import yolox  # noqa: E402
from yolox.core import Trainer  # noqa: E402
from yolox.exp import get_exp  # noqa: E402
from yolox.utils import MeterBuffer, ModelEMA, fuse_model  # noqa: E402

EXP_DIRECTORY = Path(__file__).parents[2] / "exps"


def apply_small_settings(exp):
    exp.data_dir, exp.num_classes, exp.data_num_workers = data, 3, 0
    exp.depth, exp.width, exp.input_size, exp.test_size = 0.33, 0.125, (96, 96), (96, 96)
    exp.max_epoch, exp.warmup_epochs, exp.no_aug_epochs = 4, 1, 1
    return exp


def seed_generators():
    for generator in (random.seed, np.random.seed, torch.manual_seed):
        generator(0)


def load_first_batches(exp, no_aug):
    seed_generators()
    batches = iter(exp.get_data_loader(4, False, no_aug))
    return [next(batches)[:2] for _ in range(3)]


def step_and_fuse(exp):
    batch = load_first_batches(exp, False)[0]
    model = exp.get_model()
    exp.warmup_epochs = 0
    optimizer = exp.get_optimizer(4)
    loss = model(*batch)["total_loss"]
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        unfused_output = model.eval()(batch[0])
        torch.testing.assert_close(
            fuse_model(model)(batch[0]), unfused_output, atol=1e-2, rtol=1e-2
        )
    return loss.detach(), unfused_output


def evaluate_jittered_labels(exp):
    evaluator, rng = exp.get_evaluator(4, False), np.random.default_rng(0)
    detections = [
        {
            "image_id": label["image_id"],
            "category_id": label["category_id"],
            "bbox": (label["bbox"] + rng.normal(0, 1.5, 4)).tolist(),
            "score": rng.random(),
        }
        for label in 2 * evaluator.dataloader.dataset.coco.dataset["annotations"]
    ]
    return torch.tensor(
        evaluator.evaluate_prediction(detections, torch.ones(3))[:2], dtype=torch.double
    )


def replay_batches(exp):
    """Run upstream's step on the recorded batches of an EYOLOX run."""
    initial_weights, batches = torch.load(recording_mode)
    trainer = object.__new__(Trainer)
    trainer.exp, trainer.model = exp, exp.get_model()
    trainer.model.load_state_dict(initial_weights)
    trainer.optimizer, trainer.ema_model = exp.get_optimizer(4), ModelEMA(trainer.model, 0.9998)
    trainer.lr_scheduler = exp.get_lr_scheduler(exp.basic_lr_per_img * 4, 3)
    trainer.scaler, trainer.meter = torch.amp.GradScaler(enabled=False), MeterBuffer()
    trainer.data_type, trainer.amp_training, trainer.use_model_ema = torch.float32, False, True
    trainer.prefetcher, trainer.max_iter = type("Feed", (), {})(), 3
    for step, (images, labels, trainer.input_size) in enumerate(batches):
        trainer.epoch, trainer.iter = divmod(step, 3)
        trainer.model.head.use_l1 = trainer.epoch >= 2
        trainer.prefetcher.next = lambda batch=(images, labels): batch
        trainer.train_one_iter()
    return trainer.ema_model.ema.state_dict()


def load_eyolox_exp(name="eyolox_s"):
    return apply_small_settings(get_exp(str(EXP_DIRECTORY / f"{name}.py")))


assert Path(yolox.__file__).is_relative_to(yolox_root)
variants = ["eyolox_s", "eyolox_nano", "ablation/table2_b", "ablation/table1_1_yolox_s"]
torch.save(
    {
        "eyolox_batches": [
            load_first_batches(load_eyolox_exp(), no_aug) for no_aug in (False, True)
        ],
        "upstream_batches": [
            load_first_batches(apply_small_settings(get_exp(None, "yolox-s")), n)
            for n in (False, True)
        ],
        "steps": [step_and_fuse(load_eyolox_exp(name)) for name in variants],
        "eyolox_ap": evaluate_jittered_labels(load_eyolox_exp()),
        "upstream_ap": evaluate_jittered_labels(apply_small_settings(get_exp(None, "yolox-s"))),
        "replayed": replay_batches(load_eyolox_exp()),
    },
    output_path,
)
