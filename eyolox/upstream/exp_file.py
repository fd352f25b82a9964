"""Loading a YOLOX Exp file by its path."""

import importlib.util
import os
import sys
import traceback
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from eyolox.errors import EyoloxError
from eyolox.filesystem import get_cache_directory, write_atomically

if TYPE_CHECKING:
    from yolox.exp import Exp


def load_exp_file(file: str | Path) -> Exp:
    """Execute `file`, and return an instance of its `Exp` class."""
    path = Path(file).resolve()
    if not path.is_file():
        raise EyoloxError(f"There is no Exp file at {path}.")
    try:
        module = run_as_module(path)
        if not isinstance(getattr(module, "Exp", None), type):
            raise EyoloxError(f"{path} defines no class named Exp.")
        return module.Exp()
    except EyoloxError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise EyoloxError(
            f"{path}{lines[-1] if lines else ''}: {type(error).__name__}: {error}"
        ) from error


def run_as_module(file: str | Path, name: str | None = None) -> ModuleType:
    importlib.import_module("yolox")  # before a copy in the working directory can shadow it
    path = Path(file)
    # As under upstream, the file may import sibling modules, and from the working directory.
    _append_to_sys_path(path.parent)
    module = ModuleType(name or _get_importable_name(path))
    module.__file__ = str(path)
    module.__spec__ = importlib.util.spec_from_file_location(module.__name__, path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, working_directory := os.getcwd())  # before the bundled YOLOX's `exps`
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)  # no .pyc to go stale
    finally:
        sys.path.remove(working_directory)
    return module


def _get_importable_name(path: Path) -> str:
    """Return a module name that a spawned process can import: the file's stem, or an alias."""
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if spec is not None and spec.origin == str(path):
        return path.stem
    source = f"from {__name__} import run_as_module\nrun_as_module({str(path)!a}, __name__)\n"
    alias = get_cache_directory("exps") / f"exp_{sha256(source.encode()).hexdigest()[:12]}.py"
    if not os.path.exists(alias):
        with suppress(EyoloxError), write_atomically(alias) as temporary_path:
            temporary_path.write_text(source)
    _append_to_sys_path(alias.parent)
    return alias.stem


def _append_to_sys_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
