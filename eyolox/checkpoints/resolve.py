"""Resolution of the `checkpoint` and `model` arguments to a file and a `ModelSpec`."""

import os
from pathlib import Path

from loguru import logger

from eyolox.checkpoints.download import DEFAULT_MODEL, get_official_checkpoint, parse_model_name
from eyolox.checkpoints.model_spec import ModelSource, ModelSpec, parse_model
from eyolox.errors import OptionError

type ModelFile = str | os.PathLike[str] | None  # a path, or an official model's name


def resolve_checkpoint(file: ModelFile, model: ModelSource = None) -> tuple[Path, ModelSpec]:
    """Return the weights file, downloaded if necessary, and the spec that builds its layers."""
    spec = parse_model(model)
    if file is None:
        if spec.is_custom:
            raise OptionError("An Exp holds no weights. Pass its checkpoint too, with -c.")
        if not spec:
            logger.info(f"Model: the official {DEFAULT_MODEL}, trained on COCO (the default)")
        file, spec = spec.name or DEFAULT_MODEL, ModelSpec()
    if name := parse_model_name(file):
        return get_official_checkpoint(name), spec or ModelSpec(name)
    return Path(file), spec
