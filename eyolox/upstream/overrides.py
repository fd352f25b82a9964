"""`KEY VALUE` overrides of an Exp's settings, typed and validated."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from eyolox.errors import OptionError

if TYPE_CHECKING:
    from yolox.exp import Exp

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]

_Size = tuple[PositiveInt, PositiveInt]
_Range = tuple[NonNegativeFloat, NonNegativeFloat]

# Settings whose type is narrower or wider than that of their current value.
_SETTING_GROUPS: dict[str, tuple[Any, str]] = {
    "max_epoch num_classes eval_interval print_interval": (PositiveInt, "an integer >= 1"),
    "no_aug_epochs data_num_workers multiscale_range": (NonNegativeInt, "an integer >= 0"),
    "seed": (NonNegativeInt | None, "an integer >= 0 or None"),
    "input_size test_size random_size": (_Size, "a pair such as (416,416)"),
    "degrees translate shear": (float | tuple[float, float], "a number or a range"),
    "mosaic_scale mixup_scale": (_Range, "a range such as (0.5,1.5)"),
    "warmup_epochs warmup_lr basic_lr_per_img weight_decay": (NonNegativeFloat, "a number >= 0"),
    "mosaic_prob mixup_prob hsv_prob flip_prob test_conf nmsthre": (Probability, "from 0 to 1"),
    "tile_scales": (tuple[Probability, ...], "a tuple of fractions such as (1,0.25)"),
    "freeze_fractions": (tuple[Probability, ...], "a tuple of fractions such as (0,0.5)"),
    "data_dir output_dir data_format val_split teacher": (str, "a string"),
}
_SETTING_TYPES = {key: spec for keys, spec in _SETTING_GROUPS.items() for key in keys.split()}
_DEFAULT_TYPES: dict[type, tuple[Any, str]] = {
    bool: (bool, "True or False"),
    int: (int | float, "a number"),
    float: (float, "a number"),
    str: (str, "a string"),
    tuple: (tuple, "a tuple"),
    list: (list, "a list"),
}
_OPTIONAL_KEYS = {"random_size"}  # upstream reads it if an Exp defines it


def format_overrides(values: Mapping[str, object]) -> tuple[str, ...]:
    return tuple(str(token) for pair in values.items() for token in pair)


def apply_overrides(exp: Exp, tokens: Sequence[Any]) -> None:
    """Set each KEY on the Exp to its VALUE, converted to the type of that setting."""
    if len(tokens) % 2:
        raise OptionError(
            f"Overrides must be KEY VALUE pairs; got {' '.join(map(str, tokens))!r}. "
            'Quote a value that holds spaces, as in input_size "(416, 416)".'
        )
    settings = _OPTIONAL_KEYS | {
        key for key in dir(exp) if not key.startswith("_") and not callable(getattr(exp, key))
    }
    for key, value in zip(tokens[::2], tokens[1::2], strict=True):
        if key.startswith("wandb-"):  # for upstream's Weights & Biases logger
            continue
        if key not in settings:
            suggestion = get_close_matches(key, settings, n=1, cutoff=0)[0]
            raise OptionError(f"The Exp has no setting {key!r}. Did you mean {suggestion!r}?")
        setattr(exp, key, _convert_value(key, value, getattr(exp, key, None)))


def _convert_value(key: str, raw_value: Any, current_value: Any) -> Any:
    default_type = _DEFAULT_TYPES.get(type(current_value), (Any, ""))
    value_type, description = _SETTING_TYPES.get(key, default_type)
    if value_type is str:
        return str(raw_value)
    value = raw_value
    if isinstance(raw_value, str):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(raw_value.strip())
    try:
        return msgspec.convert(value, value_type, strict=False)
    except msgspec.ValidationError:
        raise OptionError(f"{key} must be {description}, not {raw_value!r}.") from None
