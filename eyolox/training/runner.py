"""One training command: plan it in the main process, then train each stage in all of them."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, cast

import msgspec
import torch
from loguru import logger
from yolox.utils import get_local_size, get_rank, is_main_process

from eyolox.checkpoints.run_directory import (
    TEACHER_DIRECTORY,
    Run,
    claim_run_directory,
    is_run_directory,
    lock_run_directory,
)
from eyolox.distributed.launch import Launch, resolve_launch, run_in_processes, seed_everything
from eyolox.distributed.process_group import broadcast_from_main
from eyolox.distributed.torchrun import RestartMarker, is_main_launch_process, validate_launch
from eyolox.distributed.workers import reject_rerun_of_main
from eyolox.errors import OptionError
from eyolox.exp.adapter import has_custom_trainer
from eyolox.training.builders import build_custom_trainer, build_exp, build_hooks
from eyolox.training.callbacks import Callback
from eyolox.training.distillation.stages import split_into_stages
from eyolox.training.metadata import read_metadata, update_metadata
from eyolox.training.options import TrainOptions
from eyolox.training.planner import PlanResources, RunPlan, plan_run
from eyolox.training.recording import record_run, release_if_unused
from eyolox.training.resume import ResumePoint, find_resume_point
from eyolox.training.trainer import Trainer


class _TrainingJob(NamedTuple):
    """What every process receives."""

    stages: list[RunPlan]
    launch: Launch
    resources: PlanResources
    callbacks: list[Callback]
    start_time: float
    marker: RestartMarker


def run_training(
    options: TrainOptions, start_time: float, callbacks: Sequence[Callback] = ()
) -> Run:
    """A time budget counts from `start_time`, a `time.time()`."""
    reject_rerun_of_main()
    validate_launch(options)
    if options.start_epoch is not None and not options.resume:
        raise OptionError("-e/--start_epoch applies only with --resume.")
    resources = PlanResources()
    marker = RestartMarker(ascii(msgspec.structs.replace(options, exp=None)).encode())
    with ExitStack() as stack:
        if is_main_launch_process(options):
            stages, launch = _plan_stages(options, resources, marker, bool(callbacks), stack)
        else:
            stages, launch = [], resolve_launch(options)
        job = _TrainingJob(stages, launch, resources, list(callbacks), start_time, marker)
        run = run_in_processes(partial(_train_stages, job), launch)
    if stages:
        _log_result(run)
    return run


def _plan_stages(
    options: TrainOptions,
    resources: PlanResources,
    marker: RestartMarker,
    has_callbacks: bool,
    stack: ExitStack,
) -> tuple[list[RunPlan], Launch]:
    """Resolve everything, and claim the run directory until `stack` closes."""
    if (directory := marker.read()) and is_run_directory(directory):  # torchrun has restarted
        options = msgspec.structs.replace(options, resume=True, checkpoint=None, start_epoch=None)
    resume_point = ResumePoint(options, directory, None)
    if options.resume:
        resume_point = find_resume_point(options, resources.checkpoints, directory)
    launch = resolve_launch(resume_point.options)
    plan, exp = plan_run(resume_point.options, launch, resume_point.saved_metadata, resources)
    if has_callbacks and has_custom_trainer(exp):
        raise OptionError("callbacks= does not work with an Exp that has a custom get_trainer.")
    base_directory = plan.config.run_directory
    with ExitStack() as lock_stack:
        if (directory := resume_point.run_directory) is None:
            directory = lock_stack.enter_context(claim_run_directory(base_directory))
            stack.callback(release_if_unused, directory)
        logger.info(f"Run directory: {directory}")
        plan = plan._replace(config=replace(plan.config, run_directory=directory))
        stages = split_into_stages(plan, exp, resources.checkpoints)
        if read_metadata(directory) is None:
            record_run(stages[-1], exp, base_directory.name)  # now the run can be resumed
    if not resume_point.options.resume:
        marker.write(str(directory))
    return stages, launch


def _train_stages(job: _TrainingJob) -> Run:
    """Runs in every process. Only the main process's `job.stages` count."""
    stages = broadcast_from_main(lambda: [_remove_exp_object(stage) for stage in job.stages])
    stages = [_apply_local_paths(stage, job.launch) for stage in stages]
    if get_rank() >= get_local_size():  # after a restart, this node may be the main one
        job.marker.write(str(stages[-1].config.run_directory))
    job = job._replace(stages=stages)
    if stages[1:]:
        _log_once("Stage 1 of 2: fine-tuning YOLOX as the teacher (--teacher none skips this)")
        _train_first_stage(job._replace(callbacks=[]))
        _log_once("Stage 2 of 2: training the model itself")
        job = job._replace(stages=stages[1:], start_time=time.time())
    return _train_first_stage(job)


def _log_once(message: str) -> None:
    if is_main_process():
        logger.info(message)


def _train_first_stage(job: _TrainingJob) -> Run:
    config, checkpoints = job.stages[0].config, job.resources.checkpoints
    weights = config.initial_weights
    for path in dict.fromkeys(filter(None, (weights.path, weights.teacher))):
        checkpoints[path] = broadcast_from_main(partial(checkpoints.__getitem__, path))
    has_automatic_teacher = (
        Path(weights.teacher or "").parent == config.run_directory / TEACHER_DIRECTORY
    )
    teacher_ap = (
        checkpoints[str(weights.teacher)].entries["best_ap"] if has_automatic_teacher else None
    )
    exp = build_exp(config, job.resources.splits)
    with ExitStack() as stack:
        if is_main_process():
            stack.enter_context(lock_run_directory(config.run_directory))
        if not weights.resume:
            _log_once(f"Initial weights: {weights.description}")
        torch.backends.cudnn.deterministic = exp.seed is not None
        torch.backends.cudnn.benchmark = config.recipe == "paper"  # its setup is slow
        seed_everything(config.seed)
        if is_custom := has_custom_trainer(exp):
            directory = Path(stack.enter_context(TemporaryDirectory()))
            trainer = build_custom_trainer(exp, config, job.launch, checkpoints, directory)
        else:
            trainer = Trainer(exp, config, build_hooks(config, job.callbacks))
            stack.callback(trainer.close)
            trainer.prepare_training(checkpoints, job.start_time)
        if is_main_process():  # only now, since a rejected command must change no metadata
            for stage in job.stages:
                record_run(stage, exp)
            job.marker.write(str(job.stages[-1].config.run_directory))
        trainer.train()
        if is_main_process() and teacher_ap is not None:
            logger.info(
                f"The best AP of the teacher, a YOLOX, is {teacher_ap:.3f}, in {weights.teacher}"
            )
        if is_main_process():
            has_finished = is_custom or trainer.schedule.is_complete()
            fp16 = config.fp16 and (is_custom or not trainer.progress.forces_fp32)
            update_metadata(config.run_directory, finished=has_finished, fp16=fp16)
        interval = None if is_custom else trainer.progress.best_interval
        return Run(config.run_directory, float(getattr(trainer, "best_ap", 0)), interval)


def _remove_exp_object(plan: RunPlan) -> RunPlan:
    """Every process has its own Exp object, which need not be picklable."""
    options = msgspec.structs.replace(plan.options, exp=None)
    return RunPlan(options, replace(plan.config, model=replace(plan.config.model, exp=None)))


def _apply_local_paths(plan: RunPlan, launch: Launch) -> RunPlan:
    """Return `plan` with this process's local Exp and data paths."""
    local_options, config = cast(TrainOptions, launch.options), plan.config
    model = local_options.model_spec if local_options.model_spec.is_custom else config.model
    data_dir = local_options.override_values.get("data_dir")
    settings = config.exp_settings | ({"data_dir": data_dir} if data_dir else {})
    config = replace(
        config, model=model, data=local_options.data or config.data, exp_settings=settings
    )
    return RunPlan(msgspec.structs.replace(plan.options, exp=local_options.exp), config)


def _log_result(run: Run) -> None:
    interval = (
        " (95% interval {:.3f} to {:.3f})".format(*run.ap_interval) if run.ap_interval else ""
    )
    logger.info(f"Done. The best checkpoint, with AP {run.best_ap:.3f}{interval}, is {run.best}")
