"""Grouping finished runs and checkpoints into the named rows of a comparison."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from eyolox.checkpoints.run_directory import BEST_CHECKPOINT, TEACHER_DIRECTORY, read_results
from eyolox.data.names import format_list
from eyolox.errors import EyoloxError
from eyolox.evaluation.report import Report
from eyolox.inference.detector import Detector
from eyolox.training.metadata import RunMetadata, read_metadata

# Runs share a row if they differ only in these settings, and in none of these options.
_IGNORED_SETTINGS = {"seed", "output_dir", "data_dir", "data_num_workers", "pretrained"}
_IGNORED_SETTINGS |= {"pretrained_parts", "as_deployed"}  # derived from other settings
_ROW_OPTIONS = ["data", "exp_file", "pretrained", "checkpoint", "teacher", "freeze_backbone"]
_ROW_OPTIONS += ["patience", "accumulate", "time"]


class TrainedModel(NamedTuple):
    path: Path  # of a checkpoint or an export
    metadata: RunMetadata | None  # None for a file outside its run directory

    def read_results(self, subdirectory: str = "") -> list[dict[str, str]]:
        return read_results(self.path.parent / subdirectory) if self.metadata else []

    @property
    def validation_key(self) -> object:
        """Equal for runs that were validated on the same images."""
        if not self.metadata:
            return None
        data = (
            self.metadata.options.data,
            *map(self.metadata.exp_settings.get, ("data_dir", "val_ann")),
        )
        return self.metadata.fingerprints.held_out or repr(data)

    @property
    def training_seconds(self) -> float:
        stages = self.read_results(), self.read_results(TEACHER_DIRECTORY)
        return sum(float(epochs[-1]["seconds"]) for epochs in stages if epochs)


@dataclass
class ComparisonRow:
    """The models of one architecture, initialization and recipe: one for each seed."""

    name: str
    settings: dict[str, Any]
    models: list[TrainedModel]
    detector: Detector = field(init=False)  # of the first model, at the default precision
    reports: list[Report] = field(default_factory=list)
    fps: float = 0.0


def group_entries(entries: Sequence[tuple[str, Path]]) -> list[ComparisonRow]:
    """Each entry is a name as the user typed it, and a run directory or a model file."""
    rows: dict[str, ComparisonRow] = {}
    typed_names: dict[str, dict[str, None]] = {}
    for path, name in {path.resolve(): name for name, path in entries}.items():
        model = _find_model(path)
        settings = _get_row_settings(model.metadata) if model.metadata else {}
        held_out = model.metadata.fingerprints.held_out if model.metadata else ()
        key = json.dumps([settings, held_out, path.is_file() and str(path)], sort_keys=True)
        rows.setdefault(key, ComparisonRow("", settings, [])).models.append(model)
        typed_names.setdefault(key, {})[name] = None
    row_counts = Counter(name for names in typed_names.values() for name in names)
    for key, row in rows.items():
        row.name = format_list(typed_names[key], 3)
        if any(row_counts[name] > 1 for name in typed_names[key]):  # a directory of several rows
            row.name += f": {row.settings['exp_name']}"
    name_counts = Counter(row.name for row in rows.values())
    for number, row in enumerate(rows.values(), 1):
        row.name += f" (row {number})" * (name_counts[row.name] > 1)
    return list(rows.values())


def _find_model(path: Path) -> TrainedModel:
    if path.is_file():
        return TrainedModel(path, read_metadata(path.parent) if path.suffix == ".pth" else None)
    if (metadata := read_metadata(path)) is None or not metadata.finished:
        raise EyoloxError(f"{path} holds no finished run. Finish it with --resume.")
    return TrainedModel(path / BEST_CHECKPOINT, metadata)


def _get_row_settings(metadata: RunMetadata) -> dict[str, Any]:
    settings = {k: v for k, v in metadata.exp_settings.items() if k not in _IGNORED_SETTINGS}
    names = "initialization", "recipe", "batch_size", "fast", "custom_methods", "source_digest"
    settings |= {name: getattr(metadata, name) for name in names}
    return settings | {
        f"--{n.replace('_', '-')}": getattr(metadata.options, n) for n in _ROW_OPTIONS
    }
