"""The automatic teacher: a fine-tuned YOLOX, which is an ordinary run inside its student's."""

from dataclasses import replace
from pathlib import Path

import msgspec
from yolox.exp import Exp

from eyolox.checkpoints.checkpoint import CheckpointCache
from eyolox.checkpoints.pretrained import PARAMETER_GROUPS
from eyolox.checkpoints.run_directory import (
    BEST_CHECKPOINT,
    TEACHER_DIRECTORY,
    find_last_checkpoint,
)
from eyolox.exp.adapter import get_yolox_settings
from eyolox.training.initial_weights import InitialWeights
from eyolox.training.metadata import is_finished
from eyolox.training.planner import RunPlan
from eyolox.upstream.overrides import format_overrides

TEACHER_TIME_FRACTION = 0.4  # its steps are faster, so both runs get about as many


def split_into_stages(plan: RunPlan, exp: Exp, checkpoints: CheckpointCache) -> list[RunPlan]:
    """Return the runs that remain: the teacher's, if one is needed and unfinished, then `plan`."""
    weights, directory = plan.config.initial_weights, plan.config.run_directory / TEACHER_DIRECTORY
    teacher_path = str(directory / BEST_CHECKPOINT)
    if weights.resume and weights.teacher == teacher_path:
        return [_plan_student(plan, weights)]
    if (teacher := plan_teacher(plan, exp, checkpoints)) is None:
        return [plan]
    description = f"taught by fine-tuned {Path(str(weights.path)).name}"
    student = _plan_student(plan, InitialWeights(description, teacher_path, teacher=teacher_path))
    return [student] if is_finished(directory) else [teacher, student]


def _plan_student(plan: RunPlan, weights: InitialWeights) -> RunPlan:
    time_budget = plan.config.time_budget and plan.config.time_budget * (1 - TEACHER_TIME_FRACTION)
    return plan._replace(
        config=replace(plan.config, initial_weights=weights, time_budget=time_budget)
    )


def plan_teacher(plan: RunPlan, exp: Exp, checkpoints: CheckpointCache) -> RunPlan | None:
    """Plan a teacher where fine-tuning could otherwise use only the backbone of a YOLOX."""
    options, config = plan
    directory, pretrained = config.run_directory / TEACHER_DIRECTORY, config.initial_weights.path
    is_disabled = options.teacher or config.exp_settings.get("teacher") or options.backbone_only
    if is_disabled or config.recipe != "finetune" or config.initial_weights.load_full_model:
        return None
    if not (pretrained and (teacher_settings := get_yolox_settings(exp, checkpoints[pretrained]))):
        return None
    last_path, description = (find_last_checkpoint(directory), f"all of {Path(pretrained).name}")
    time_budget = config.time_budget and config.time_budget * TEACHER_TIME_FRACTION
    options = msgspec.structs.replace(  # with these, the run also resumes by itself
        options,
        model=config.model.name,
        overrides=options.overrides + format_overrides(teacher_settings),
        pretrained=pretrained,
        out=str(directory),
        time=f"{time_budget:f}s" if time_budget else None,
    )
    config = replace(
        config,
        run_directory=directory,
        exp_settings=config.exp_settings
        | teacher_settings
        | {"pretrained_parts": PARAMETER_GROUPS[:2]},
        initial_weights=InitialWeights(
            description, last_path or pretrained, True, resume=bool(last_path)
        ),
        time_budget=time_budget,
    )
    return RunPlan(options, config)
