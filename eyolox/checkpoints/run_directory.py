"""Run directories: claiming a new one for each run, and finding the newest again."""

import csv
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from eyolox.data.names import DataSource, list_data_paths
from eyolox.errors import EyoloxError
from eyolox.filesystem import iter_numbered_paths, lock_path, remove_partial_files
from eyolox.outputs import claim_first_unused

METADATA_FILE, RESULTS_FILE, HOLD_OUT_FILE = "settings.json", "results.csv", "validation_images.txt"
CURVES_FILE, BATCH_FILE, PREDICTIONS_FILE = "curves.png", "batch.jpg", "predictions.jpg"
_REPLACED_FILES = (
    METADATA_FILE,
    RESULTS_FILE,
    HOLD_OUT_FILE,
    CURVES_FILE,
    BATCH_FILE,
    PREDICTIONS_FILE,
)
TEACHER_DIRECTORY = "teacher"
BEST_CHECKPOINT, LATEST_CHECKPOINT = "best_ckpt.pth", "latest_ckpt.pth"
LOCK_TIMEOUT_SECONDS = 15  # the loader processes of a killed run hold its lock a little longer


@dataclass(frozen=True)
class Run:
    """The result of training."""

    folder: Path
    best_ap: float
    ap_interval: tuple[float, float] | None = None  # 95%, of `best_ap`

    @property
    def best(self) -> Path:
        return self.folder / BEST_CHECKPOINT

    @property
    def latest(self) -> Path:
        return self.folder / LATEST_CHECKPOINT


def append_dataset_name(model_name: str, data: DataSource) -> str:
    """Return the name of a run that trains a named model on `data`."""
    names = []
    for path in (Path(text).expanduser().resolve() for text in list_data_paths(data)):
        directory = path.parent if path.is_file() else path
        names.append(path.stem if path.suffix.lower() == ".zip" else directory.name)
    return f"{model_name}_{'+'.join(names[:3])}"


def is_run_directory(directory: Path) -> bool:
    return (directory / METADATA_FILE).exists() or any(directory.glob("*_ckpt.pth"))


def find_last_checkpoint(directory: Path) -> str | None:
    """Return the latest checkpoint or, if that was deleted to free space, the newest."""
    paths = list(directory.glob("*_ckpt.pth"))
    path = max(paths, key=lambda p: (p.name == LATEST_CHECKPOINT, p.stat().st_mtime), default=None)
    return str(path) if path else None


def read_results(directory: Path) -> list[dict[str, str]]:
    path = directory / RESULTS_FILE
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def find_newest_run(base_path: Path, required_file: str = METADATA_FILE) -> Path:
    """Return the last of `NAME_2`, `NAME_3`, … that has `required_file`, or else `base_path`."""
    runs = {
        int(number): directory
        for directory in (base_path.parent.iterdir() if base_path.parent.is_dir() else ())
        if (number := directory.name.removeprefix(f"{base_path.name}_")).isdecimal()
        and (directory / required_file).exists()
        and _read_base_name(directory)
        == base_path.name
        != directory.name  # a user did not name it so
    }
    return runs[max(runs)] if runs else base_path


def claim_run_directory(base_path: Path) -> AbstractContextManager[Path]:
    """Claim a directory with none of a run's files, numbered after all runs of this name.

    The block must write the metadata, which keeps the directory claimed.
    """
    newest_run = find_newest_run(base_path)
    start = 1 if newest_run == base_path else int(newest_run.name.rpartition("_")[2])
    return claim_first_unused(iter_numbered_paths(base_path, start=start), _list_run_files)


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Acquire an exclusive lock on `directory`."""
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_path(directory / LATEST_CHECKPOINT, LOCK_TIMEOUT_SECONDS))
        except TimeoutError:
            message = f"Another process is training in {directory}. Stop it first."
            raise EyoloxError(message) from None
        remove_partial_files(directory)
        yield


def _list_run_files(directory: Path) -> list[Path]:
    """The log is only appended to, and a teacher's run, as `compare` copies it, is reused."""
    stages = [directory, teacher := directory / TEACHER_DIRECTORY]
    return [
        path
        for stage in (stages[:1] if is_run_directory(teacher) else stages)
        for path in (*map(stage.joinpath, _REPLACED_FILES), *stage.glob("*_ckpt.pth"))
    ]


def _read_base_name(directory: Path) -> str | None:
    with suppress(OSError, ValueError):
        return json.loads((directory / METADATA_FILE).read_bytes()).get("name")
    return None
