"""Resolution of `--resume` to a run directory, a checkpoint and options."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from eyolox.checkpoints.checkpoint import CheckpointCache
from eyolox.checkpoints.run_directory import (
    LATEST_CHECKPOINT,
    METADATA_FILE,
    find_last_checkpoint,
    find_newest_run,
)
from eyolox.errors import EyoloxError
from eyolox.exp.loader import open_exp, override_settings
from eyolox.training.layers import select_model
from eyolox.training.metadata import RunMetadata, read_metadata
from eyolox.training.options import TrainOptions, merge_options
from eyolox.training.planner import get_base_directory


class ResumePoint(NamedTuple):
    options: TrainOptions  # complete; `checkpoint` is the one to resume
    run_directory: Path | None  # None: continue in a new one
    saved_metadata: RunMetadata | None


def find_resume_point(
    options: TrainOptions, checkpoints: CheckpointCache, run_directory: Path | None = None
) -> ResumePoint:
    run_directory = run_directory or _find_run_directory(options, checkpoints)
    saved_metadata = read_metadata(run_directory)
    if options.checkpoint:
        checkpoint = Path(options.checkpoint)
        is_in_run = checkpoint.parent == run_directory
        # The -c that a fine-tuning run started from stays in the command when users add --resume.
        if (
            is_in_run
            or not saved_metadata
            or saved_metadata.options.checkpoint != options.checkpoint
        ):
            saved_metadata = read_metadata(checkpoint.parent)
            has_explicit_name = options.out or options.experiment_name
            continues_in_place = checkpoint.name == LATEST_CHECKPOINT and (
                is_in_run or not has_explicit_name
            )
            options = merge_options(saved_metadata.options, options) if saved_metadata else options
            return ResumePoint(
                options, checkpoint.parent if continues_in_place else None, saved_metadata
            )

    options = merge_options(saved_metadata.options, options) if saved_metadata else options
    if last_checkpoint := find_last_checkpoint(run_directory):
        return ResumePoint(
            replace(options, checkpoint=last_checkpoint), run_directory, saved_metadata
        )
    if saved_metadata:  # it stopped before its first step
        options = replace(options, resume=False, checkpoint=saved_metadata.options.checkpoint)
        return ResumePoint(options, run_directory, saved_metadata)
    raise EyoloxError(
        f"There is nothing to resume: {run_directory / LATEST_CHECKPOINT} does not exist. Name "
        "the run directory with --out, or omit --resume to start a new run."
    )


def _find_run_directory(options: TrainOptions, checkpoints: CheckpointCache) -> Path:
    is_full_command = options.model_spec or options.data
    if options.out:
        return find_newest_run(Path(options.out)) if is_full_command else Path(options.out)
    if options.checkpoint and not is_full_command:
        return Path(options.checkpoint).parent
    if not (options.experiment_name or options.model_spec) and (run := _find_default_run(options)):
        return run
    exp = open_exp(select_model(options, None, False, checkpoints)[0], options.data)
    override_settings(exp, options.overrides)
    return find_newest_run(get_base_directory(options, exp))


def _find_default_run(options: TrainOptions) -> Path | None:
    """Return the newest run on this data that named no model, whatever the default model was."""
    output_directory = Path(options.override_values.get("output_dir", "YOLOX_outputs")).resolve()
    paths = output_directory.glob(f"*/{METADATA_FILE}")
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        with suppress(EyoloxError):  # skip runs with unreadable metadata
            if (saved_metadata := read_metadata(path.parent)) and _is_same_command(
                options, saved_metadata.options
            ):
                return path.parent
    return None


def _is_same_command(new_options: TrainOptions, saved_options: TrainOptions) -> bool:
    return (
        not (saved_options.model_spec or saved_options.out or saved_options.experiment_name)
        and new_options.data == saved_options.data is not None
        and new_options.pretrained in (None, saved_options.pretrained)
        and new_options.checkpoint in (None, saved_options.checkpoint)
    )
