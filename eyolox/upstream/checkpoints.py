"""YOLOX's checkpoint file: safe reading, strict loading and atomic writing."""

import io
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile, is_zipfile

import numpy as np
import torch
from loguru import logger
from torch import Tensor, nn

from eyolox.errors import CheckpointError
from eyolox.filesystem import write_atomically

CLASS_LAYER_PREFIX = "head.cls_preds."
_DEPTH_KEY = re.compile(r"^backbone\.backbone\..*\.m\.\d+\.conv1\.conv\.")  # scales with `depth`

# Upstream's trainer stores `best_ap` as a numpy scalar, whose module numpy 2 renamed.
_rebuild_numpy_scalar = np.float64(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    (_rebuild_numpy_scalar, "numpy.core.multiarray.scalar"),
    (_rebuild_numpy_scalar, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


@dataclass(frozen=True)
class Weights:
    path: Path
    entries: dict[str, Any]
    weights: dict[str, Tensor]
    class_names: tuple[str, ...] | None = None

    @property
    def num_classes(self) -> int | None:
        bias = self.weights.get(f"{CLASS_LAYER_PREFIX}0.bias")
        return None if bias is None else len(bias)

    def find_mismatched_keys(self, model: nn.Module) -> list[str]:
        """Return the keys that the file or `model` lacks, or whose shapes differ."""
        expected = {key: value.shape for key, value in model.state_dict().items()}
        actual = {key: value.shape for key, value in self.weights.items()}
        return [key for key in expected | actual if expected.get(key) != actual.get(key)]

    def load_into(self, model: nn.Module) -> None:
        """Load every weight, or raise `CheckpointError`."""
        self._reject_keys(self.find_mismatched_keys(model))
        model.load_state_dict(self.weights)

    def load_for_finetuning(self, model: nn.Module, classes: Sequence[str] | None = None) -> None:
        """Load the tensors that `model` shares with this file. Only class layers may mismatch.

        Their rows are copied for the names in both `classes` and `class_names`.
        """
        state = model.state_dict()
        shared_keys = [
            key for key in state if key in self.weights and not key.startswith(CLASS_LAYER_PREFIX)
        ]
        self._reject_keys(
            [key for key in shared_keys if state[key].shape != self.weights[key].shape]
        )
        self._reject_keys([*filter(_DEPTH_KEY.search, state.keys() ^ self.weights.keys())])
        missing_keys = [key for key in state if key not in self.weights]
        if len(missing_keys) > len(state) / 2:
            self._reject_keys(missing_keys)
        if missing_keys:
            logger.warning(
                f"{self.path} lacks {len(missing_keys)} of the tensors, first {missing_keys[0]}."
            )
        model.load_state_dict({key: self.weights[key] for key in shared_keys}, strict=False)
        for key in state.keys() & self.weights.keys() - set(shared_keys):
            saved_tensor = self.weights[key]
            if state[key].shape[1:] != saved_tensor.shape[1:]:
                self._reject_keys([key])
            if classes is not None and self.class_names is not None:
                for row, name in enumerate(classes):
                    if name in self.class_names:
                        state[key][row] = saved_tensor[self.class_names.index(name)]
            elif state[key].shape == saved_tensor.shape:
                state[key].copy_(saved_tensor)

    def _reject_keys(self, keys: list[str]) -> None:
        if keys:
            raise CheckpointError(
                f"{self.path} holds another model: {len(keys)} tensors are missing or differ "
                f"in shape, first {keys[0]}. Check the architecture (-n or -f). "
                "To train from its backbone alone, pass it as --pretrained."
            )


def write_checkpoint(entries: Mapping[str, Any], paths: Iterable[str | Path]) -> None:
    """Write `entries` to each of `paths` atomically, in order."""
    buffer = io.BytesIO()  # torch's own writer hides why a write failed
    torch.save(entries, buffer)
    for path in paths:
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())


def read_weights(file: str | Path) -> Weights:
    path = Path(file)
    entries = _load_entries(path)
    weights = entries.get("model", entries) if isinstance(entries, dict) else None
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise CheckpointError(f"{path} is not a YOLOX or EYOLOX checkpoint: it holds no weights.")
    # Upstream saves the wrapper of a model that trains in several processes without EMA.
    weights = {key.removeprefix("module."): value for key, value in weights.items()}
    if isinstance(entries.get("best_ap"), np.generic):
        entries["best_ap"] = float(entries["best_ap"])
    return Weights(path, entries, weights)


def _verify_checksums(file: BinaryIO) -> None:
    """torch ignores the checksums. They are all 0 if the writer disabled them."""
    if is_zipfile(file):
        with ZipFile(file) as archive:
            if any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise ValueError("checksum mismatch")
    file.seek(0)


def _load_entries(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint at {path}.")
    try:
        with path.open("rb") as file, torch.serialization.safe_globals(_SAFE_GLOBALS):
            _verify_checksums(file)
            return torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # torch raises many exception types for a damaged file
        unsafe_global = re.search(r"GLOBAL (\S+)", str(error))
        if unsafe_global and isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(
                f"{path} holds code or Python objects ({unsafe_global[1]}), and was not run. "
                "Save it again as {'model': model.state_dict()}."
            ) from error
        raise CheckpointError(
            f"{path} is truncated, damaged or not a checkpoint. Copy or download it again."
        ) from error
