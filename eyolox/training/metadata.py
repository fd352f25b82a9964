"""A run's `settings.json`: its options, and the configuration that they resolved to."""

import json
import threading
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from eyolox.checkpoints.run_directory import METADATA_FILE
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.errors import EyoloxError
from eyolox.filesystem import escape_surrogates, write_atomically
from eyolox.imaging.sizes import STRIDE
from eyolox.models import Architecture
from eyolox.training.options import TrainOptions

METADATA_VERSION = 3  # version 1 states none

_update_lock = threading.Lock()  # a logger's thread updates the file too


class RunMetadata(msgspec.Struct, frozen=True, kw_only=True):
    version: int = METADATA_VERSION
    name: str = ""  # of the directory, without the number that made it unique
    options: TrainOptions = msgspec.field(name="settings")
    model: str | None = None  # the name, also where it was a default
    exp_settings: dict[str, Any] = msgspec.field(name="exp")  # as used
    exp_defaults: dict[str, Any] = {}  # as the Exp itself had them, to recognize later edits
    custom_methods: tuple[str, ...] = msgspec.field(default=(), name="code")
    source_digest: str | None = None  # of the Exp file and the local modules that it imports
    recipe: str
    initialization: str = msgspec.field(name="start")
    teacher: str | None = None
    seed: int | None = None
    batch_size: int
    on_gpu: bool = False
    fast: bool
    fp16: bool = False
    cache: str | None = None
    patience: int | None = None
    time_budget: float | None = msgspec.field(default=None, name="seconds")
    copied_exp: bool = False
    wandb_id: str | None = None
    mlflow_id: str | None = None
    finished: bool = False
    fingerprints: SplitFingerprints = SplitFingerprints()


def read_metadata(run_directory: Path) -> RunMetadata | None:
    """Return None where the directory has no metadata, as after upstream's trainer."""
    path = run_directory / METADATA_FILE
    try:
        entries = json.loads(path.read_bytes()) if path.is_file() else {}
        if "settings" not in entries:
            return None
        if entries.get("version", 1) > METADATA_VERSION:
            raise EyoloxError(f"{run_directory} was written by a later release. Upgrade EYOLOX.")
        return msgspec.convert(_migrate_metadata(entries, run_directory), RunMetadata)
    except (ValueError, TypeError, KeyError) as error:
        raise EyoloxError(f"{path} is damaged: {error}. Restore it, or delete it.") from error


def write_metadata(run_directory: Path, metadata: RunMetadata) -> None:
    options = metadata.options
    if not isinstance(options.exp, str | None):
        options = msgspec.structs.replace(options, exp=type(options.exp).__name__)
    entries = to_json_value(msgspec.structs.replace(metadata, options=options))
    text = escape_surrogates(json.dumps(entries, indent=2, ensure_ascii=False))
    with write_atomically(run_directory / METADATA_FILE) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def update_metadata(run_directory: Path, **updated_fields: Any) -> None:
    with _update_lock:
        metadata: Any = read_metadata(run_directory)
        write_metadata(run_directory, msgspec.structs.replace(metadata, **updated_fields))


def is_finished(run_directory: Path) -> bool:
    metadata = read_metadata(run_directory)
    return metadata is not None and metadata.finished


def to_json_value(value: Any) -> Any:
    """Return `value` as it is read back from the file."""
    return json.loads(json.dumps(msgspec.to_builtins(value, enc_hook=str, str_keys=True)))


def _migrate_metadata(entries: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Add the entries that earlier releases left out, and follow a directory that has moved."""
    teacher = run_directory.joinpath(*Path(entries.get("teacher") or "").parts[-2:])
    if entries.get("teacher") and teacher.is_file():  # the run trained it itself
        entries["teacher"] = str(teacher)
    options, settings = entries["settings"], entries["exp"]
    entries.setdefault("fingerprints", {"held_out": settings.pop("held_out", [])})
    if "version" not in entries:
        is_default_model = not (options["exp_file"] or options["checkpoint"])
        entries["model"] = options["model"] or ("eyolox-s" if is_default_model else None)
        steps = settings["input_size"][0] // STRIDE
        multiscale_range = settings.get("multiscale_range", 0)
        defaults = {"tile_scales": [], "centred_mosaic": False, "as_deployed": False}
        defaults["random_size"] = [max(steps - multiscale_range, 1), steps + multiscale_range]
        entries["exp"] = defaults | settings
        recipe_keys = entries["exp"].keys() - {field.name for field in fields(Architecture)}
        entries["choices"] = recipe_keys if entries["recipe"] == "finetune" else ()
    if "exp_defaults" not in entries:
        entries["exp_defaults"] = {k: settings[k] for k in settings.keys() - entries["choices"]}
    return entries
