"""The rule that selects the weights for both evaluators."""

import os
from pathlib import Path

from loguru import logger

from eyolox.checkpoints.download import SHA256, parse_model_name
from eyolox.checkpoints.resolve import ModelFile
from eyolox.checkpoints.run_directory import BEST_CHECKPOINT, append_dataset_name, find_newest_run
from eyolox.data.names import DataSource
from eyolox.errors import CheckpointError


def select_checkpoint(
    checkpoint: ModelFile,
    run_directory: Path,
    model_name: str | None,
    data: DataSource | None = None,
) -> str:
    """Return `checkpoint`, else the newest run's best checkpoint, else an official model's name.

    A run of `model_name` on `data` takes precedence, unless `run_directory` has a custom name.
    """
    if checkpoint is None:
        directories = [run_directory]
        if data and run_directory.name == (model_name or "").lower().replace("-", "_"):
            directories.insert(
                0, run_directory.with_name(append_dataset_name(run_directory.name, data))
            )
        paths = [find_newest_run(path, BEST_CHECKPOINT) / BEST_CHECKPOINT for path in directories]
        checkpoint = next(filter(Path.is_file, paths), paths[0])
        if not checkpoint.is_file():
            if (official_name := parse_model_name(model_name or "")) not in SHA256:
                reason = f", and no published weights for {official_name}" * bool(official_name)
                raise CheckpointError(
                    f"There is no checkpoint at {checkpoint}{reason}. Pass one with -c."
                )
            logger.info(f"Weights: the official {official_name}, since there is no {checkpoint}")
            return str(official_name)
    logger.info(f"Weights: {'the official ' if parse_model_name(checkpoint) else ''}{checkpoint}")
    return os.fspath(checkpoint)
