"""Construction of a network from a checkpoint, a model name or an Exp."""

from dataclasses import dataclass
from pathlib import Path

from yolox.data.datasets.coco_classes import COCO_CLASSES
from yolox.models import YOLOX

from eyolox.checkpoints.checkpoint import Checkpoint, read_checkpoint
from eyolox.checkpoints.model_spec import ModelSource, parse_model
from eyolox.errors import CheckpointError, EyoloxError, OptionError
from eyolox.models.architecture import Architecture, architecture_named, get_default_input_size
from eyolox.upstream.exp_file import load_exp_file

COCO_CLASS_COUNT = 80
EXP_COPY_NAME = "exp.py"  # in a run directory


@dataclass(frozen=True)
class LoadedModel:
    network: YOLOX  # in eval mode, on the CPU
    class_names: tuple[str, ...]
    input_size: tuple[int, int]  # (height, width)
    checkpoint: Checkpoint | None  # None if the weights are untrained
    inferred_name: str | None = None  # the model name, if it was inferred from tensor shapes
    architecture: Architecture | None = None  # None if an Exp built the network


def restore_model(
    file: str | Path | Checkpoint | None,
    model: ModelSource = None,
    size_hw: tuple[int, int] | None = None,
) -> LoadedModel:
    """Return the model in `file`, or an untrained one if `file` is None.

    `model` is required only if the checkpoint's architecture is neither recorded nor standard.
    """
    spec = parse_model(model)
    exp = load_exp_file(spec.exp_file) if spec.exp_file else spec.exp
    checkpoint = read_checkpoint(file, exp) if isinstance(file, str | Path) else file
    stored_file = checkpoint or Checkpoint(Path(), {}, {})
    inferred_name = checkpoint.find_matching_name() if checkpoint and not spec else None
    if exp is not None:
        exp.num_classes = class_count = stored_file.num_classes or exp.num_classes
        exp.test_size = size_hw or stored_file.get_test_size(exp.test_size)
        network, input_size, architecture = exp.get_model(), tuple(exp.test_size), None
    else:
        name = spec.name or inferred_name
        architecture = architecture_named(name) if name else stored_file.architecture
        if architecture is None:
            raise make_unknown_model_error(checkpoint.path if checkpoint else None)
        class_count = stored_file.num_classes or COCO_CLASS_COUNT
        network = architecture.build(class_count)
        input_size = size_hw or stored_file.input_size or get_default_input_size(str(name))
    if checkpoint:
        checkpoint.load_into(network)
    if (
        spec
        and stored_file.architecture
        and not stored_file.architecture.matches_model(network, class_count)
    ):
        raise CheckpointError(
            f"{stored_file.path} was trained with other settings than -n or -f specifies: "
            f"{stored_file.architecture}. Omit them: the checkpoint records its architecture."
        )
    names = get_class_names(stored_file, class_count)
    return LoadedModel(network.eval(), names, input_size, checkpoint, inferred_name, architecture)


def get_class_names(checkpoint: Checkpoint, default_count: int = 0) -> tuple[str, ...]:
    """Return the recorded names, or else COCO's for 80 classes, or else numbers."""
    class_count = checkpoint.num_classes or default_count
    default_names = COCO_CLASSES if class_count == COCO_CLASS_COUNT else range(class_count)
    return checkpoint.class_names or tuple(map(str, default_names))


def make_unknown_model_error(path: Path | None) -> EyoloxError:
    if path is None:
        return OptionError("Specify a checkpoint (-c), a model name (-n) or an Exp file (-f).")
    exp_copy_path = path.with_name(EXP_COPY_NAME)
    hint = f" Its run kept a copy, {exp_copy_path}. That file is code, so read it first."
    return CheckpointError(
        f"{path} has no standard architecture, so it needs the Exp that it was trained with: "
        f"-f FILE, or model= in Python.{hint if exp_copy_path.is_file() else ''}"
    )
