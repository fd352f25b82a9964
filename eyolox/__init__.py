"""EYOLOX: train, evaluate, run and export object detectors."""

from importlib import import_module
from typing import TYPE_CHECKING

from eyolox.errors import EyoloxError as EyoloxError

__version__ = "0.2.0.dev0"

# Resolved on first use, so that `import eyolox` loads neither torch nor an engine.
_LAZY_IMPORTS = {
    "Detector": "eyolox.inference.detector",
    "Epoch": "eyolox.training.callbacks",
    "Result": "eyolox.inference.results",
    "compare": "eyolox.comparison.api",
    "convert": "eyolox.data.convert",
    "evaluate": "eyolox.evaluation.api",
    "export": "eyolox.exporters.api",
    "find_label_errors": "eyolox.evaluation.label_review",
    "load_model": "eyolox.inference.engines.factory",
    "predict": "eyolox.prediction.api",
    "train": "eyolox.training.api",
}
__all__ = ["EyoloxError", *_LAZY_IMPORTS]
TORCH_COMMANDS = ("compare", "export", "train")

if TYPE_CHECKING:
    from eyolox.comparison.api import compare as compare
    from eyolox.data.convert import convert as convert
    from eyolox.evaluation.api import evaluate as evaluate
    from eyolox.evaluation.label_review import find_label_errors as find_label_errors
    from eyolox.exporters.api import export as export
    from eyolox.inference.detector import Detector as Detector
    from eyolox.inference.engines.factory import load_model as load_model
    from eyolox.inference.results import Result as Result
    from eyolox.prediction.api import predict as predict
    from eyolox.training.api import train as train
    from eyolox.training.callbacks import Epoch as Epoch
else:  # hidden from type checkers, which would accept any name

    def __getattr__(name: str) -> object:
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module 'eyolox' has no attribute {name!r}")
        if name in TORCH_COMMANDS:
            import_module("eyolox.upstream").require_torch(f"eyolox.{name}")
        return getattr(import_module(_LAZY_IMPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
