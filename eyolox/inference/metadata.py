"""A model's metadata, which an export stores as JSON."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec
from loguru import logger

from eyolox.data.fingerprints import SplitFingerprints, hash_legacy_key
from eyolox.errors import CheckpointError, OptionError
from eyolox.imaging.sizes import round_size
from eyolox.inference.engines.protocol import Thresholds

if TYPE_CHECKING:
    from yolox.models import YOLOX

    from eyolox.checkpoints.model_loader import LoadedModel

METADATA_KEY = "eyolox"
EXPORT_VERSION = 3
_PROBE_SIZE = 64


def is_export(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (".onnx", ".xml", ".param")


def is_ncnn_export(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".param"


def validate_class_names(names: Sequence[str], class_count: int) -> tuple[str, ...]:
    if isinstance(names, str) or len(set(names)) != class_count or len(names) != class_count:
        raise OptionError(
            f"The model has {class_count} classes, so names must hold that many unique names in "
            f"class-id order; got {names!r}."
        )
    return tuple(map(str, names))


def has_only_known_layers(network: YOLOX) -> bool:
    """Return False for custom layers, which may depend on the input size or hard-code it."""
    packages = {type(layer).__module__.split(".")[0] for layer in network.modules()}
    return packages <= {"torch", "yolox", "eyolox"}


@dataclass(frozen=True)
class ModelInfo:
    class_names: tuple[str, ...]
    input_size: tuple[int, int]  # (height, width)
    params: int
    gflops: float  # at the input size, as YOLOX counts them: without attention's products
    held_out: tuple[str, ...] = ()  # as in `SplitFingerprints`
    tile_scales: tuple[float, ...] = ()  # empty unless the model was trained on tiles
    resizable: bool = True  # its exported graph is known to be valid for smaller inputs too
    dynamic: bool = False  # exported for any batch and size
    raw: bool = False  # exported without decoding and NMS
    assumed: str | None = None  # the model name, if it was inferred from tensor shapes
    trained_on: tuple[str, ...] = field(default=(), repr=False, compare=False)  # not exported
    conf: float = Thresholds.conf  # these three are the defaults of `Detector`
    nms: float = Thresholds.nms
    max_detections: int = Thresholds.max_detections
    version: int = EXPORT_VERSION

    @property
    def fingerprints(self) -> SplitFingerprints:
        return SplitFingerprints(self.held_out, self.trained_on)

    @classmethod
    def from_model(cls, model: LoadedModel) -> Self:
        import thop
        import torch

        is_resizable = has_only_known_layers(model.network)
        height, width = round_size(model.input_size)
        probe_input = torch.zeros(
            1, 3, *((_PROBE_SIZE, _PROBE_SIZE) if is_resizable else (height, width))
        )
        mac_count = thop.profile(deepcopy(model.network), (probe_input,), verbose=False)[0]
        fingerprints = model.checkpoint.fingerprints if model.checkpoint else SplitFingerprints()
        return cls(
            model.class_names,
            (height, width),
            sum(parameter.numel() for parameter in model.network.parameters()),
            round(2 * mac_count * height * width / probe_input[0, 0].numel() / 1e9, 3),
            tuple(map(hash_legacy_key, fingerprints.held_out)),
            model.checkpoint.tile_scales if model.checkpoint else (),
            is_resizable,
            assumed=model.inferred_name,
            trained_on=fingerprints.trained_on,
        )

    def with_class_names(self, names: Sequence[str] | None) -> Self:
        if names is None:
            return self
        return replace(self, class_names=validate_class_names(names, len(self.class_names)))

    def log_inferred_model(self, path: object) -> None:
        if self.assumed:
            logger.info(
                f"{path} records no model. Its tensors fit {self.assumed}, which is used "
                f"at {'×'.join(map(str, self.input_size))} px. If its Exp has another activation "
                "or test size, pass that Exp with -f."
            )

    def to_json(self, *, is_private: bool = False) -> str:
        """Only the user's own cache records the training images, and not a file that is shipped."""
        return msgspec.json.encode(self if is_private else replace(self, trained_on=())).decode()

    @classmethod
    def from_json(cls, text: str, path: Path) -> Self:
        try:
            version = msgspec.convert(msgspec.json.decode(text, type=dict).get("version"), int)
            if version > EXPORT_VERSION:
                raise CheckpointError(
                    f"{path} has format version {version}, and this EYOLOX reads up to "
                    f"{EXPORT_VERSION}. Upgrade EYOLOX."
                )
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise CheckpointError(f"{path} has damaged metadata: {error}. Re-export it.") from error
