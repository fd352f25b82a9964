"""The checkpoint file: upstream's dictionary, plus an `eyolox` entry that describes the model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from eyolox.checkpoints.legacy_weights import expects_normalized_input, fold_normalization
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.errors import CheckpointError
from eyolox.models.architecture import ARCHITECTURES, Architecture
from eyolox.upstream.checkpoints import Weights, read_weights

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Checkpoint(Weights):
    """A file's contents. Fields that a YOLOX checkpoint lacks have their defaults."""

    architecture: Architecture | None = None
    input_size: tuple[int, int] | None = None  # (height, width)
    fingerprints: SplitFingerprints = field(default_factory=SplitFingerprints)
    tile_scales: tuple[float, ...] = ()  # empty unless the model was trained on tiles
    as_deployed: bool = False  # validation used `Detector`'s preprocessing, not upstream's

    def matches_architecture(self, architecture: Architecture) -> bool:
        with torch.device("meta"):
            return not self.find_mismatched_keys(architecture.build(self.num_classes or 1))

    def find_matching_name(self) -> str | None:
        """Return the standard model that the tensors match, if the file has no metadata."""
        names = () if "eyolox" in self.entries else ARCHITECTURES
        matches = (name for name in names if self.matches_architecture(ARCHITECTURES[name]))
        return next(matches, None)

    def find_architecture(self) -> Architecture | None:
        return self.architecture or ARCHITECTURES.get(self.find_matching_name() or "")

    def get_test_size(self, exp_size: tuple[int, int]) -> tuple[int, int]:
        """Return the recorded input size, or `exp_size` if it has changed since training."""
        is_unchanged = list(exp_size) == self.entries.get("eyolox", {}).get("exp_size")
        return self.input_size if is_unchanged and self.input_size else exp_size


class CheckpointCache(dict[str, Checkpoint]):
    """Reads each file once."""

    normalizes_input = False  # as on the Exp that the weights are for

    def __missing__(self, file: str) -> Checkpoint:
        return self.setdefault(file, read_checkpoint(file, self))


def make_checkpoint_metadata(
    architecture: Architecture | None,
    class_names: Sequence[str] | None,
    input_size: Sequence[int],
    fingerprints: SplitFingerprints | None = None,
    exp_size: Sequence[int] | None = None,
    tile_scales: Sequence[float] = (),
    as_deployed: bool = False,
) -> dict[str, Any]:
    """Return the `eyolox` entry of a checkpoint, in primitive types.

    `exp_size` is the test size that the Exp had before any flag or override changed it.
    """
    return {
        "version": FORMAT_VERSION,
        "architecture": architecture and asdict(architecture),
        "class_names": class_names and list(class_names),
        "input_size": list(input_size),
        "exp_size": list(exp_size or input_size),
        "held_out": list(fingerprints.held_out if fingerprints else ()),
        "trained_on": list(fingerprints.trained_on if fingerprints else ()),
        "tile_scales": list(tile_scales),
        "as_deployed": as_deployed,
    }


def read_checkpoint(file: str | Path, exp: object = None) -> Checkpoint:
    """Read an EYOLOX or YOLOX checkpoint, or a state dict. No code in the file is run.

    Weights for normalized input are converted, unless `exp.normalizes_input` is true.
    """
    file_contents = read_weights(file)
    path, entries, weights = file_contents.path, file_contents.entries, file_contents.weights
    if "eyolox" not in entries:
        if not getattr(exp, "normalizes_input", False) and expects_normalized_input(weights):
            logger.warning(
                f"{path} expects normalized RGB, as before YOLOX 0.1.1, and is converted. If its "
                "Exp normalizes the input itself, set normalizes_input = True there."
            )
            weights = fold_normalization(weights)
        return Checkpoint(path, entries, weights)
    try:
        metadata = entries["eyolox"]
        if metadata["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {metadata['version']}, and this EYOLOX reads up to "
                f"{FORMAT_VERSION}. Upgrade EYOLOX."
            )
        height, width = metadata["input_size"]
        return Checkpoint(
            path,
            entries,
            weights,
            metadata["class_names"] and tuple(metadata["class_names"]),
            metadata["architecture"] and Architecture(**metadata["architecture"]),
            (height, width),
            SplitFingerprints(tuple(metadata["held_out"]), tuple(metadata.get("trained_on", ()))),
            tuple(map(float, metadata["tile_scales"])) if metadata["version"] > 1 else (),
            bool(metadata.get("as_deployed")),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} has damaged metadata: {error!r}. Copy it again.") from error
