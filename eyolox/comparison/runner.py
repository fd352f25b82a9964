"""Training each entry with each seed, from wherever an earlier call stopped."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from loguru import logger
from msgspec.structs import replace

from eyolox.checkpoints.model_spec import ModelSpec
from eyolox.checkpoints.pretrained import OFFICIAL
from eyolox.checkpoints.run_directory import TEACHER_DIRECTORY, is_run_directory
from eyolox.distributed.launch import resolve_launch
from eyolox.errors import OptionError
from eyolox.exp.adapter import list_custom_methods
from eyolox.exp.source_digest import compute_source_digest
from eyolox.training.config import TrainConfig
from eyolox.training.distillation.stages import plan_teacher
from eyolox.training.metadata import RunMetadata, is_finished, read_metadata
from eyolox.training.options import TrainOptions, parse_train_options
from eyolox.training.planner import PlanResources, plan_run
from eyolox.training.runner import run_training

# These options may differ between calls, because they do not affect the trained weights.
_MUTABLE_OPTIONS = {"resume", "out", "cache", "occupy", "logger", "explicit_names"}
_MUTABLE_OPTIONS |= {"device", "dist_backend", "dist_url", "machine_rank"}
_UNUSED_BY_TEACHER = {"exp_name", "output_dir", "cspd", "cspfsa", "exchange", "ese", "simasff"}


class _EntryPlan(NamedTuple):
    """The resolved configuration and teacher key of one entry."""

    config: TrainConfig
    teacher_key: str | None  # equal for two entries that would first train the same teacher
    has_custom_code: bool


def train_entries(
    models: Sequence[ModelSpec], seed_count: int, output_directory: Path, options: dict[str, Any]
) -> list[Path]:
    """Return the directories `runs/MODEL/seed_N`. All models get one seed before any gets two."""
    names = [model.exp_file.stem if model.exp_file else str(model.name) for model in models]
    for name, count in Counter(names).items():
        if count > 1:
            raise OptionError(f"Duplicate model name {name}. Rename one of the Exp files.")
    # One budget: the same recipe for names and files, and no run stops early.
    if options.get("data") and not all(model.is_custom for model in models):
        options = {"recipe": "finetune", **options}
    first_seed = options.get("seed", 0)

    def create_jobs(seed: int = first_seed, **common_options: Any) -> list[TrainOptions]:
        directories = (output_directory / "runs" / name / f"seed_{seed}" for name in names)
        values = {"patience": 0, **options, **common_options, "seed": seed}
        pairs = zip(models, directories, strict=True)
        return [parse_train_options(model=model, out=out, **values) for model, out in pairs]

    common_options, entry_plans = _select_common_options(create_jobs)
    seeds = range(first_seed, first_seed + seed_count)
    jobs = [job for seed in seeds for job in create_jobs(seed, **common_options)]
    fractions = [
        entry_plan.config.exp_settings.get("freeze_fractions") for entry_plan in entry_plans
    ]
    if any(fractions) and not all(fractions):  # those runs would be shorter too
        logger.info("Not every entry can freeze its early stages, so none does.")
        jobs = [
            replace(job, overrides=(*job.overrides, "freeze_fractions", "()")) if freezes else job
            for job, freezes in zip(jobs, fractions * seed_count, strict=True)
        ]
    for job in jobs:
        _reject_changed_run(job)
    teacher_directories: dict[object, Path] = {}
    for number, (job, entry_plan) in enumerate(zip(jobs, entry_plans * seed_count, strict=True), 1):
        teacher = (directory := Path(str(job.out))) / TEACHER_DIRECTORY
        source_directory = teacher_directories.setdefault(
            (entry_plan.teacher_key or number, job.seed), teacher
        )
        if not is_finished(directory):
            logger.info(f"Run {number} of {len(jobs)}: {directory}")
            if is_finished(source_directory) and not teacher.exists():
                logger.info(f"Stage 1 of 2: copying the identical teacher in {source_directory}")
                shutil.copytree(source_directory, f"{teacher}.partial", dirs_exist_ok=True)
                Path(f"{teacher}.partial").rename(teacher)
            run_training(replace(job, resume=is_run_directory(directory)), time.time())
    return [Path(str(job.out)) for job in jobs]


def _select_common_options(
    create_jobs: Callable[..., list[TrainOptions]],
) -> tuple[dict[str, Any], list[_EntryPlan]]:
    """Return the options that give all entries the same trainer and initialization type.

    Every entry is planned, so that errors are raised before any training.
    """
    jobs, resources, common_options = create_jobs(), PlanResources(), dict[str, Any]()

    def apply_options(message: str, **options: Any) -> list[_EntryPlan]:
        logger.info(message)
        common_options.update(options)
        return [_plan_entry(job, resources) for job in create_jobs(**common_options)]

    entry_plans = apply_options("Checking the entries") if jobs else []
    if len({entry_plan.config.fast for entry_plan in entry_plans}) > 1:
        entry_plans = apply_options(
            "Not every entry can train with --fast, so none does.", fast=False
        )
    if jobs[1:] and jobs[0].is_finetuning and not jobs[0].checkpoint:
        if len({entry_plan.config.exp_settings["pretrained"] for entry_plan in entry_plans}) > 1:
            message = "The entries name different pretrained weights, so all get the official ones."
            entry_plans = apply_options(message, pretrained=OFFICIAL)
        weights = [(p.config.initial_weights, p.teacher_key is None) for p in entry_plans]
        init_types = {
            (entry_weights.load_full_model, entry_weights.teacher, is_single_stage)
            for entry_weights, is_single_stage in weights
        }
        if len(init_types) > 1 and not {"backbone_only", "teacher"} & set(jobs[0].explicit_names):
            message = (
                "The entries cannot all use the same initialization, so each gets the pretrained "
                "backbone alone and no teacher. "
                "--no-backbone-only gives each its own best start."
            )
            entry_plans = apply_options(message, backbone_only=True, teacher="none")
    _warn_on_identical_entries(entry_plans)
    return common_options, entry_plans


def _warn_on_identical_entries(entry_plans: list[_EntryPlan]) -> None:
    """A recipe can replace the only settings in which two Exps differ."""
    for first_plan, second_plan in combinations(entry_plans, 2):
        settings = [
            entry_plan.config.exp_settings | {"exp_name": ""}
            for entry_plan in (first_plan, second_plan)
        ]
        if settings[0] == settings[1] and not (
            first_plan.has_custom_code or second_plan.has_custom_code
        ):
            names = " and ".join(
                p.config.exp_settings["exp_name"] for p in (first_plan, second_plan)
            )
            logger.warning(
                f"{names} have equal settings under the {first_plan.config.recipe} recipe."
            )


def _plan_entry(job: TrainOptions, resources: PlanResources) -> _EntryPlan:
    plan, exp = plan_run(job, resolve_launch(job), None, resources)
    methods = list_custom_methods(exp)
    if (teacher := plan_teacher(plan, exp, resources.checkpoints)) is None:
        return _EntryPlan(plan.config, None, bool(methods))
    config = teacher.config
    settings = {k: v for k, v in config.exp_settings.items() if k not in _UNUSED_BY_TEACHER}
    key = sorted(settings.items()), config.batch_size, config.fast, methods
    return _EntryPlan(plan.config, repr(key), bool(methods))


def _reject_changed_run(job: TrainOptions) -> None:
    if (saved_metadata := read_metadata(Path(str(job.out)))) is None:
        return
    for name in set(job.__struct_fields__) - _MUTABLE_OPTIONS:
        if getattr(job, name) != getattr(saved_metadata.options, name):
            raise OptionError(
                f"{job.out} was started with {name}={getattr(saved_metadata.options, name)!r}, not "
                f"{getattr(job, name)!r}. Repeat the first command, or choose another --out."
            )
    reject_edited_exp(Path(str(job.out)), saved_metadata)


def reject_edited_exp(run_directory: Path, metadata: RunMetadata) -> None:
    exp_file, digest = metadata.options.model_spec.exp_file, metadata.source_digest
    if exp_file and exp_file.is_file() and digest not in (None, compute_source_digest(exp_file)):
        raise OptionError(
            f"{exp_file}, or a module that it imports, has changed since {run_directory} was "
            "trained. Undo the change, delete that run to train it again, or choose another --out."
        )
