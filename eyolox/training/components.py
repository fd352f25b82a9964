"""Construction of a `Trainer`'s data loader, evaluator and training model."""

from typing import Any
from zlib import crc32

import torch
from loguru import logger
from torch import nn
from torch.amp import GradScaler
from torch.utils.data import DataLoader
from yolox.exp import Exp
from yolox.models import YOLOX
from yolox.utils import all_gather, get_local_size, get_world_size, occupy_mem

from eyolox.checkpoints.checkpoint import CheckpointCache, make_checkpoint_metadata
from eyolox.checkpoints.pretrained import freeze_backbone
from eyolox.checkpoints.teacher import load_teacher
from eyolox.distributed.process_group import wrap_ddp
from eyolox.errors import EyoloxError, OptionError
from eyolox.exp import adapter
from eyolox.exp.class_mapping import align_evaluator, resolve_class_names
from eyolox.exp.datasets import increase_max_labels, iter_leaf_datasets
from eyolox.inference.metadata import has_only_known_layers
from eyolox.training.config import TrainConfig
from eyolox.training.distillation.losses import DistillationModel
from eyolox.training.fast.model import FastModel, has_hooks, select_compute_dtype
from eyolox.training.memory_estimation import estimate_accumulation_steps

type ClassNames = tuple[str, ...] | None  # None if a custom dataset does not provide class names


def build_data(exp: Exp, config: TrainConfig, no_aug: bool) -> tuple[Any, Any, ClassNames]:
    """Return the training loader, the evaluator and the class names."""
    is_distributed = get_world_size() > 1
    loader = adapter.get_data_loader(exp, config.batch_size, is_distributed, no_aug, config.cache)
    evaluator = adapter.get_evaluator(
        exp, batch_size=config.batch_size, is_distributed=is_distributed
    )
    if is_distributed:
        _require_identical_data(loader, evaluator)
    if not len(loader):
        raise OptionError("There are fewer training images than processes. Lower -d.")
    increase_max_labels(loader.dataset, ignore_density=config.recipe == "finetune")
    class_names = resolve_class_names(loader.dataset, exp.num_classes)
    align_evaluator(evaluator, class_names)
    return loader, evaluator, class_names


def _require_identical_data(loader: DataLoader, evaluator: Any) -> None:
    """Raise unless every rank has identical data."""
    splits = [dataset.split for dataset in iter_leaf_datasets(loader.dataset)]
    labels = [(s.classes, crc32(s.boxes_xyxy.tobytes() + s.class_ids.tobytes())) for s in splits]
    summaries = all_gather((len(loader), adapter.count_evaluation_inputs(evaluator), labels))
    for rank, summary in enumerate(summaries):
        if summary != summaries[0]:
            raise EyoloxError(
                f"Process {rank} has other images or labels than process 0. Give every machine "
                "a complete copy of the same data."
            )


def build_training_model(
    network: YOLOX, config: TrainConfig, class_names: ClassNames, checkpoints: CheckpointCache
) -> tuple[nn.Module, nn.Module, GradScaler]:
    """Return the model that a step calls, its adapters to a teacher, and the loss scaler."""
    device, model, adapters = next(network.parameters()).device, network, nn.ModuleList()
    if config.freeze_backbone:
        freeze_backbone(network)
    dtype = torch.float16 if config.fp16 else torch.float32
    if config.fast:
        model = FastModel(network, dtype := select_compute_dtype(device))
    if teacher := config.initial_weights.teacher:
        model = DistillationModel(model, network, load_teacher(checkpoints[teacher]), dtype)
        shares_classes, adapters = model.match_classes(class_names), model.adapters
        logger.info(f"Distilling the teacher's features{' and predictions' * shares_classes}")
    if config.occupy:
        torch.cuda.empty_cache()  # what an earlier stage has reserved would count as in use
        occupy_mem(device.index)
    model = wrap_ddp(model, device) if get_world_size() > 1 else model
    return model, adapters, GradScaler(device.type, enabled=dtype == torch.float16)


def can_replay_steps(exp: Exp, config: TrainConfig, network: YOLOX, scaler: GradScaler) -> bool:
    """A CUDA graph has fixed shapes, and skips Python code: the user's, DDP's and the scaler's."""
    min_size, max_size = getattr(exp, "random_size", (0, exp.multiscale_range))
    return (
        config.fast
        and config.on_gpu
        and not config.occupy  # a capture frees the reserved memory
        and min_size == max_size
        and get_world_size() == 1
        and not scaler.is_enabled()
        and has_only_known_layers(network)
        and not any(has_hooks(layer) or "forward" in vars(layer) for layer in network.modules())
        and not any(parameter._backward_hooks for parameter in network.parameters())
    )


def switch_to_fp32(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FastModel | DistillationModel):
            module.dtype = torch.float32
        if isinstance(module, DistillationModel):
            module.teacher.float()


def select_accumulation_steps(
    exp: Exp, config: TrainConfig, network: YOLOX, loader: Any, saved_count: int
) -> int:
    image_count, count = loader.batch_sampler.batch_size, config.accumulation_steps or saved_count
    if config.accumulation_steps is None and not config.on_gpu:
        max_hw = adapter.get_max_input_size(exp)
        required_steps = estimate_accumulation_steps(
            network, image_count * get_local_size(), max_hw
        )
        # Each micro-batch is one exchange of gradients, so all ranks need the same count.
        count = max(count, *all_gather(required_steps))
    if (count := min(count, image_count)) > 1:
        logger.info(f"Each batch's gradients are accumulated over {count} micro-batches")
    return count


def describe_checkpoint(
    exp: Exp, config: TrainConfig, network: YOLOX, class_names: ClassNames
) -> dict[str, Any]:
    settings = adapter.get_settings(exp)
    return make_checkpoint_metadata(
        adapter.find_architecture(exp, network),
        class_names,
        exp.test_size,
        adapter.get_fingerprints(exp),  # an Exp with a custom data hook has them only now
        config.exp_defaults["test_size"],
        settings.get("tile_scales", ()),
        settings.get("as_deployed", False),
    )
