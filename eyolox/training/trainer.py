"""A YOLOX trainer with exact resume, which keeps the last valid checkpoint after an error."""

import math
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from loguru import logger
from torch import Tensor
from yolox.core import Trainer as YOLOXTrainer
from yolox.data import DataPrefetcher
from yolox.exp import Exp
from yolox.utils import all_gather, all_reduce_norm, get_model_info

from eyolox.checkpoints.checkpoint import Checkpoint, CheckpointCache, read_checkpoint
from eyolox.checkpoints.run_directory import BEST_CHECKPOINT, LATEST_CHECKPOINT
from eyolox.distributed.launch import seed_everything
from eyolox.distributed.process_group import broadcast_from_main
from eyolox.distributed.signals import handle_stop_signal
from eyolox.errors import CheckpointError, EyoloxError
from eyolox.exp.adapter import compute_evaluator_digest, count_evaluation_inputs
from eyolox.training import components
from eyolox.training.best_epoch import ValidationResult, is_new_best
from eyolox.training.callbacks import Epoch
from eyolox.training.config import TrainConfig
from eyolox.training.data_loader import CpuPrefetcher, create_seeded_loader
from eyolox.training.ema import FusedModelEMA
from eyolox.training.fast.cuda_graph import GraphedPass
from eyolox.training.hooks import Hook
from eyolox.training.initial_weights import load_initial_weights
from eyolox.training.schedule import Schedule, TimeBasedLRScheduler, TimeBasedSchedule
from eyolox.training.state import TrainingState, is_finite, load_progress
from eyolox.training.step import OverflowGuard, accumulate_gradients
from eyolox.upstream.checkpoints import write_checkpoint

MAX_UNSAVED_SECONDS = 10  # of training, at the start of an evaluation


class Trainer(YOLOXTrainer):
    """Call `prepare_training`, then `train`, and always `close`. The step is upstream's."""

    log_level = "TRACE"  # of upstream's messages, which only the log file takes
    input_size: tuple[int, int]
    amp_training: bool
    prefetcher: DataPrefetcher | CpuPrefetcher | None = None
    _graphed_pass: GraphedPass | None = None

    def __init__(self, exp: Exp, config: TrainConfig, hooks: Sequence[Hook] = ()) -> None:
        name = config.run_directory.name
        super().__init__(exp, Namespace(fp16=config.fp16, experiment_name=name, logger=None))
        self.device = f"cuda:{torch.cuda.current_device()}" if config.on_gpu else "cpu"
        self.config, self.hooks, self.run_directory = config, hooks, config.run_directory
        self.stop_requested = self.stopped_by_hook = False
        self.losses: dict[str, float] = {}  # of the last step that was finite
        self._queued_checkpoints: list[str] = []
        self._last_save_seconds = 0.0

    def prepare_training(self, checkpoints: CheckpointCache, start_time: float) -> None:
        """Replaces upstream's `before_train`, which loads weights before it knows the classes."""
        exp, config, weights = self.exp, self.config, self.config.initial_weights
        logger.trace(f"exp value:\n{exp}")
        resumed_checkpoint = checkpoints[str(weights.path)] if weights.resume else None
        self.progress = progress = load_progress(resumed_checkpoint, config)
        self.input_size = progress.input_size
        self.schedule = Schedule(exp, progress, evaluates_final_epochs=config.recipe == "paper")
        if config.time_budget:
            self.schedule = TimeBasedSchedule(exp, progress, config.time_budget)
        self.network = exp.get_model().to(self.device)
        logger.trace(f"{self.network}\n{get_model_info(self.network, exp.test_size)}")

        self.no_aug = self.schedule.is_no_aug_phase()
        self.train_loader, self.evaluator, self.class_names = components.build_data(
            exp, config, self.no_aug
        )
        self.max_iter = len(self.train_loader)
        if progress.steps_per_epoch not in (0, self.max_iter):
            logger.warning("The batch size or the data has changed: this epoch starts again.")
            progress.start_epoch(progress.epoch)
        progress.steps_per_epoch = self.max_iter
        progress.evaluation_steps = count_evaluation_inputs(self.evaluator) / config.batch_size

        if resumed_checkpoint is None:
            load_initial_weights(
                self.network, weights, config.recipe, checkpoints, self.class_names
            )
        self._build_optimization(checkpoints)
        if resumed_checkpoint is not None:
            self._restore_training_state(resumed_checkpoint, checkpoints)
        checkpoints.clear()  # they would hold memory for the whole run
        self._overflow_guard = OverflowGuard(self.network) if self.scaler.is_enabled() else None
        if progress.forces_fp32 and self._overflow_guard is not None:
            logger.info("This run overflowed in fp16, so it continues in fp32.")
            self._switch_to_fp32()
        progress.accumulation_steps = components.select_accumulation_steps(
            exp, config, self.network, self.train_loader, progress.accumulation_steps
        )
        if components.can_replay_steps(exp, config, self.network, self.scaler):
            self._graphed_pass = GraphedPass(super().forward_backward, self.model.parameters())
        self._start_prefetcher()
        self._metadata = components.describe_checkpoint(exp, config, self.network, self.class_names)
        if not progress.step:
            progress.setup_seconds = broadcast_from_main(lambda: time.time() - start_time)
            if self.schedule.completed_fraction >= 1:
                raise EyoloxError(
                    f"Setting up took {progress.setup_seconds:.0f} s, and no time is left to "
                    "train. Give a longer --time. The images that were cached stay cached."
                )

    def _build_optimization(self, checkpoints: CheckpointCache) -> None:
        exp, config, is_finetuning = self.exp, self.config, self.config.recipe == "finetune"
        self.optimizer = exp.get_optimizer(config.batch_size)
        learning_rate = exp.basic_lr_per_img * config.batch_size
        self.lr_scheduler = exp.get_lr_scheduler(learning_rate, self.max_iter)
        if isinstance(self.schedule, TimeBasedSchedule):
            self.lr_scheduler = TimeBasedLRScheduler(
                self.lr_scheduler, self.schedule, is_finetuning
            )
        self.model, adapters, self.scaler = components.build_training_model(
            self.network, config, self.class_names, checkpoints
        )
        if parameters := list(adapters.parameters()):
            self.optimizer.add_param_group({"params": parameters})
        get_step_count = (lambda: self.schedule.step_count) if is_finetuning else None
        self.ema_model = FusedModelEMA(self.network, get_step_count) if exp.ema else None
        self.state = TrainingState(
            self.network, self.optimizer, self.ema_model, adapters, self.scaler
        )

    def _restore_training_state(
        self, resumed_checkpoint: Checkpoint, checkpoints: CheckpointCache
    ) -> None:
        if resumed_checkpoint.class_names not in (None, self.class_names):
            raise CheckpointError(
                f"{resumed_checkpoint.path} was trained on other classes than this data has. To "
                "fine-tune it on this data, give it with -c and omit --resume."
            )
        has_new_scale = "pretrained_lr_scale" in self.config.changed_settings
        retained_keys = ["weight_decay", "momentum", "betas", *["lr_scale"] * has_new_scale]
        self.state.load_checkpoint(resumed_checkpoint, self.progress.step, retained_keys)
        self._restore_best_ap(resumed_checkpoint, checkpoints)
        logger.info(f"Resuming {resumed_checkpoint.path} in epoch {self.progress.epoch + 1}")

    def _restore_best_ap(
        self, resumed_checkpoint: Checkpoint, checkpoints: CheckpointCache
    ) -> None:
        """A kill between two writes leaves a best checkpoint that is newer than the latest."""
        try:
            entries = checkpoints[str(self.run_directory / BEST_CHECKPOINT)].entries
        except EyoloxError:  # the next evaluation writes one
            self.progress.peak = None
            return
        self.best_ap = entries.get("best_ap", resumed_checkpoint.entries.get("best_ap", 0))
        if self.progress.peak is None or self.progress.peak.ap < self.best_ap:
            self.progress.peak = ValidationResult(self.best_ap)

    def _start_prefetcher(self) -> None:
        self._stop_prefetcher()
        step, seed = self.progress.step, self.progress.seed
        loader = create_seeded_loader(self.train_loader, step, seed, self.rank, self.config.fast)
        self.prefetcher = DataPrefetcher(loader) if self.config.on_gpu else CpuPrefetcher(loader)

    def _stop_prefetcher(self) -> None:
        """End the loader's processes now. Upstream's prefetcher is in a reference cycle."""
        if self.prefetcher is not None:
            self.prefetcher.loader = None
        self.prefetcher = None

    def train(self) -> None:
        self._call_hooks("before_train")
        self._reevaluate_best_checkpoint()
        self._clock_offset = time.monotonic() - self.progress.seconds
        self._save_checkpoints("latest")
        with handle_stop_signal(lambda: setattr(self, "stop_requested", True)):
            try:
                while not (self.schedule.is_complete() or self.stopped_by_hook):
                    self.epoch, self.max_epoch = self.progress.epoch, self.schedule.epoch_count
                    self.before_epoch()
                    self.train_in_iter()
                    self.after_epoch()
                    self._stop_if_requested()
                self._call_hooks("after_train")
                self.after_train()
                self._stop_if_requested()
            except OSError as error:  # from the log, which fills a disk first
                raise self._make_write_error(f"{error}.") from error

    def close(self) -> None:
        self._stop_prefetcher()
        self.release_graph()
        for hook in self.hooks:
            hook.close()
        with suppress(OSError):  # on a full disk, the first error is the one to report
            if self.log_handler is not None:
                logger.remove(self.log_handler)

    def before_epoch(self) -> None:
        if self.schedule.is_no_aug_phase() and not self.no_aug:
            if not self.progress.step_in_epoch:
                self._save_checkpoints("last_mosaic_epoch")
            self.no_aug = True
            self.train_loader.close_mosaic()
            self._start_prefetcher()  # the old queue holds mosaics
            self.release_graph()  # it lacks the L1 loss
        if self.no_aug:
            self.network.head.use_l1 = True

    def train_in_iter(self) -> None:
        while not self.schedule.should_end_epoch(uses_mosaic=not self.no_aug):
            self.iter = self.progress.step_in_epoch
            seed_everything(self.progress.seed, self.rank, self.progress.step, 1)
            self.before_iter()
            self.train_one_iter()
            for group in self.optimizer.param_groups:
                group["lr"] *= group.get("lr_scale", 1)
            self.after_iter()
            self.progress.input_size = self.input_size
            self.progress.add_step(self.losses)
            should_stop = self._synchronize_ranks()
            self._call_hooks("after_step")
            if should_stop:
                self._save_checkpoints("latest")
                all_gather(None)  # a process that exited now would end the one that is writing
                raise self._make_interrupt()

    def forward_backward(
        self, inps: Tensor, targets: Tensor, loss_fraction: float = 1.0
    ) -> dict[str, Any]:
        self._call_hooks("before_step", inps, targets)
        progress = self.progress
        while True:
            run_pass = self._graphed_pass or super().forward_backward
            if outputs := accumulate_gradients(
                run_pass, inps, targets, progress.accumulation_steps
            ):
                break
            self.optimizer.zero_grad()
            if self._graphed_pass is not None:
                logger.info("To fit the GPU, the steps now run without a CUDA graph")
                self._graphed_pass = None
                continue
            if self.is_distributed or progress.accumulation_steps >= len(inps):
                raise EyoloxError(
                    "The GPU ran out of memory. Split each batch into more micro-batches with "
                    "--accumulate N, or lower the input size, and add --resume."
                )
            progress.accumulation_steps = micro_batch_count = min(
                2 * progress.accumulation_steps, len(inps)
            )
            logger.info(
                f"To fit the GPU, each batch is now split into {micro_batch_count} micro-batches"
            )

        if math.isfinite(loss := outputs["total_loss"]):
            self.losses = {name: value for name, value in outputs.items() if "loss" in name}
        elif self._overflow_guard is None:
            raise self._make_divergence_error(f"The loss is {loss}")
        if self._overflow_guard is not None:
            self._overflow_guard.update(loss)
            if self._overflow_guard.is_persistent:
                logger.warning("The loss keeps overflowing in fp16. Training continues in fp32.")
                self._switch_to_fp32()
        return outputs

    def release_graph(self) -> None:
        if self._graphed_pass is not None:
            self._graphed_pass.release()

    def _switch_to_fp32(self) -> None:
        self._overflow_guard, self.amp_training, self.data_type = None, False, torch.float32
        self.progress.forces_fp32 = True
        components.switch_to_fp32(self.model)

    def after_epoch(self) -> None:
        metrics = {"lr": max(group["lr"] for group in self.optimizer.param_groups)}
        if self.schedule.should_evaluate():
            metrics |= self._evaluate_model()
        metrics = self.progress.finish_epoch(**metrics)
        self._call_hooks("before_checkpoint", metrics)
        self._save_checkpoints("latest")
        stop_requests = [hook.should_stop(self._describe_epoch(metrics)) for hook in self.hooks]
        self.stopped_by_hook = broadcast_from_main(lambda: any(stop_requests))
        if self.stopped_by_hook and "AP" not in metrics:  # these weights may be the best
            metrics |= self._evaluate_model()
            self._save_checkpoints("latest")
        self._call_hooks("after_epoch", self._describe_epoch(metrics))

    def _call_hooks(self, method_name: str, *args: Any) -> None:
        for hook in self.hooks:
            getattr(hook, method_name)(self, *args)

    def _describe_epoch(self, metrics: dict[str, float]) -> Epoch:
        epoch_number, epoch_count = self.epoch + 1, self.schedule.epoch_count
        is_best = self.progress.best_epoch == epoch_number
        return Epoch(epoch_number, epoch_count, dict(metrics), is_best, self.run_directory)

    def _synchronize_ranks(self) -> bool:
        """Broadcast rank 0's elapsed time. Return whether any rank has a stop request."""
        rank_states = all_gather((time.monotonic() - self._clock_offset, self.stop_requested))
        self.progress.seconds = rank_states[0][0]
        return any(stop_requested for _, stop_requested in rank_states)

    def _stop_if_requested(self) -> None:
        if self._synchronize_ranks():
            raise self._make_interrupt()

    def _evaluate_model(self) -> dict[str, float]:
        if self.progress.seconds - self._last_save_seconds > MAX_UNSAVED_SECONDS:
            self._save_checkpoints("latest")  # evaluation is long, and can fail
        self.release_graph()  # evaluation may need its memory
        all_reduce_norm(self.model)
        previous_best_ap = self.best_ap
        try:
            self.evaluate_and_save_model()
        except RuntimeError:
            if not self.stop_requested:  # else the signal has ended the evaluator's loaders
                raise
            raise self._make_interrupt() from None
        result, ap50, peak, self.best_ap = broadcast_from_main(
            lambda: (
                ValidationResult.from_evaluator(self.ap, self.evaluator),
                self.ap50,
                self.progress.peak or ValidationResult(),
                previous_best_ap,
            )
        )
        self.progress.peak = result if result.ap >= peak.ap else peak
        if is_new_best(result, peak, self.config.recipe):
            self.best_ap, self.progress.best_interval = result.ap, result.interval
            self.progress.best_epoch = self.epoch + 1
            self._queued_checkpoints.insert(0, "best")
        start_seconds = self.progress.seconds
        self._synchronize_ranks()
        self.progress.evaluation_seconds = self.progress.seconds - start_seconds
        return {"AP": result.ap, "AP50": ap50}

    def _reevaluate_best_checkpoint(self) -> None:
        """An AP on other validation data is not comparable with those of the coming epochs."""
        progress, path = self.progress, self.run_directory / BEST_CHECKPOINT
        digest = compute_evaluator_digest(self.evaluator)
        is_stale = bool(progress.history) and progress.validation_digest != digest
        progress.validation_digest = digest
        best_checkpoint = broadcast_from_main(
            lambda: read_checkpoint(path) if is_stale and path.exists() else None
        )
        if best_checkpoint is None:
            return
        best_checkpoint.load_into(network := deepcopy(self.network))
        ap = self.exp.eval(network.eval(), self.evaluator, self.is_distributed)[0]
        result = broadcast_from_main(
            lambda: ValidationResult.from_evaluator(float(ap), self.evaluator)
        )
        self.best_ap, progress.best_interval, progress.peak = result.ap, result.interval, result
        logger.info(
            f"On the current validation images, the best checkpoint's AP is {self.best_ap:.3f}"
        )
        if self.rank == 0:
            write_checkpoint(
                best_checkpoint.entries | {"best_ap": self.best_ap, "eyolox": self._metadata},
                [path],
            )

    def save_ckpt(self, ckpt_name: str, update_best_ckpt: bool = False) -> None:
        """Queue `ckpt_name` until `progress` is updated. `_evaluate_model` selects the best."""
        self._queued_checkpoints.append(ckpt_name)

    def _save_checkpoints(self, name: str) -> None:
        # Write the best checkpoint first, so that no file records a best AP without its weights.
        names, self._queued_checkpoints = dict.fromkeys((*self._queued_checkpoints, name)), []
        entries, self._last_save_seconds = (
            self.state.capture_entries(self.progress),
            self.progress.seconds,
        )
        entries.update(best_ap=float(self.best_ap), eyolox=self._metadata)
        if self.rank != 0:
            return
        if not is_finite(entries):
            raise self._make_divergence_error("The weights contain NaN or infinity")
        try:
            write_checkpoint(entries, [self.run_directory / f"{name}_ckpt.pth" for name in names])
        except EyoloxError as error:
            raise self._make_write_error(str(error)) from None

    def _make_interrupt(self) -> KeyboardInterrupt:
        return KeyboardInterrupt(
            f"Stopped in epoch {min(self.progress.epoch + 1, self.max_epoch)}, and saved "
            f"{self.run_directory / LATEST_CHECKPOINT}. To resume, add --resume to the command."
        )

    def _make_write_error(self, reason: str) -> EyoloxError:
        return EyoloxError(
            f"{reason} {self._describe_checkpoint()}Fix the cause, then add --resume."
        )

    def _make_divergence_error(self, reason: str) -> EyoloxError:
        learning_rate = self.exp.basic_lr_per_img * self.config.batch_size
        flag = "--no-fast" if self.config.fast else "--no-fp16" if self.amp_training else None
        return EyoloxError(
            f"{reason} in epoch {self.progress.epoch + 1}: training has diverged. "
            f"{self._describe_checkpoint()}Resume with a lower --lr than {learning_rate:g}"
            + (f", or with {flag}." if flag else ".")
        )

    def _describe_checkpoint(self) -> str:
        path = self.run_directory / LATEST_CHECKPOINT
        return f"The last good checkpoint, {path}, is intact. " if path.exists() else ""
