"""The source of a network's layers, parsed once from the `model` argument of the API."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yolox.exp import Exp


@dataclass(frozen=True)
class ModelSpec:
    """At most one field is set. With none, the checkpoint must record its architecture."""

    name: str | None = None
    exp_file: Path | None = None
    exp: Exp | None = None

    @property
    def is_custom(self) -> bool:
        """Whether the user's code builds the layers."""
        return self.exp_file is not None or self.exp is not None

    def __bool__(self) -> bool:
        return self.is_custom or self.name is not None


type ModelSource = str | Path | Exp | ModelSpec | None  # a name, an Exp file or an Exp


def parse_model(model: ModelSource) -> ModelSpec:
    if isinstance(model, ModelSpec):
        return model
    if not isinstance(model, str | Path):
        return ModelSpec(exp=model)
    if Path(model).suffix == ".py":
        return ModelSpec(exp_file=Path(model).expanduser().resolve())
    return ModelSpec(name=str(model))
