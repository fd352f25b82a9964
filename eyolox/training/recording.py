"""Recording a run's plan in its directory."""

import shutil
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace
from yolox.exp import Exp

from eyolox.checkpoints.model_loader import EXP_COPY_NAME
from eyolox.checkpoints.run_directory import HOLD_OUT_FILE, METADATA_FILE, TEACHER_DIRECTORY
from eyolox.exp.adapter import list_custom_methods
from eyolox.exp.source_digest import compute_source_digest
from eyolox.filesystem import write_atomically
from eyolox.training.metadata import RunMetadata, read_metadata, write_metadata
from eyolox.training.planner import RunPlan


def record_run(plan: RunPlan, exp: Exp, name: str = "") -> None:
    """Write the run's metadata, and a copy of its Exp file."""
    options, config = plan
    directory, exp_file = config.run_directory, config.model.exp_file
    shared_keys = set(RunMetadata.__struct_fields__) & vars(config).keys() - {"model"}
    metadata = RunMetadata(
        name=name,
        options=options,
        model=config.model.name,
        custom_methods=list_custom_methods(exp),
        source_digest=compute_source_digest(exp_file) if exp_file else None,
        initialization=config.initial_weights.description,
        teacher=config.initial_weights.teacher,
        **{key: getattr(config, key) for key in shared_keys},
    )
    if saved_metadata := read_metadata(directory):
        retained_fields = {
            key: getattr(saved_metadata, key)
            for key in ("name", "copied_exp", "wandb_id", "mlflow_id")
        }
        options = replace(options, checkpoint=saved_metadata.options.checkpoint)  # the initial one
        metadata = replace(metadata, options=options, **retained_fields)
    # A file of that name that was there before the run is the user's.
    if exp_file and (metadata.copied_exp or not (directory / EXP_COPY_NAME).exists()):
        with write_atomically(directory / EXP_COPY_NAME) as temporary_path:
            shutil.copyfile(exp_file, temporary_path)
        metadata = replace(metadata, copied_exp=True)
    write_metadata(directory, metadata)


def release_if_unused(directory: Path) -> None:
    """Release the directory of a run that failed before its first checkpoint."""
    if not any(directory.rglob("*_ckpt.pth")) and (metadata := read_metadata(directory)):
        if metadata.copied_exp:  # the next run would take it for the user's file
            (directory / EXP_COPY_NAME).unlink(missing_ok=True)
        for stage in (directory / TEACHER_DIRECTORY, directory):
            for name in (HOLD_OUT_FILE, METADATA_FILE):
                with suppress(FileNotFoundError, NotADirectoryError):
                    (stage / name).unlink()
