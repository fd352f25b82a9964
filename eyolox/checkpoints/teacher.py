"""Finding and loading a teacher that the user has named."""

from pathlib import Path

from eyolox.checkpoints.checkpoint import Checkpoint, CheckpointCache
from eyolox.checkpoints.download import get_official_checkpoint, parse_model_name
from eyolox.checkpoints.model_loader import LoadedModel, restore_model
from eyolox.checkpoints.pretrained import NONE
from eyolox.errors import CheckpointError


def find_teacher(teacher: str | None, checkpoints: CheckpointCache) -> str | None:
    """Return the checkpoint that `teacher`, a path or an official model's name, refers to."""
    if teacher is None or teacher.lower() == NONE:
        return None
    hint = "Give its checkpoint with --teacher FILE, or train without one: --teacher none."
    if name := parse_model_name(teacher):
        return str(get_official_checkpoint(name, hint))
    if not Path(teacher).is_file():
        raise CheckpointError(f"There is no teacher at {teacher}. {hint}")
    load_teacher(checkpoints[teacher])  # an invalid file fails before the run starts
    return teacher


def load_teacher(checkpoint: Checkpoint) -> LoadedModel:
    if checkpoint.find_architecture() is None:
        raise CheckpointError(
            f"Invalid teacher {checkpoint.path}: it has no architecture metadata, and its tensors "
            "match no standard EYOLOX or YOLOX. Give another one with --teacher."
        )
    return restore_model(checkpoint)
