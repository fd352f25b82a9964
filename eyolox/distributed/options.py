"""Options that training and evaluation share."""

from typing import Any

import msgspec

from eyolox.data.names import LabelFormat
from eyolox.errors import OptionError
from eyolox.upstream.overrides import NonNegativeInt, PositiveInt


class LaunchOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Where a job runs, in the terms of upstream's launcher."""

    device: str | None = None  # cpu, cuda, cuda:N, or a list such as 0,2
    devices: NonNegativeInt | None = None
    num_machines: PositiveInt = 1
    machine_rank: NonNegativeInt = 0
    dist_backend: str | None = None
    dist_url: str | None = None


class JobOptions(LaunchOptions, frozen=True, kw_only=True):
    """The model and the data of a job."""

    data: str | tuple[str, ...] | None = None  # several are joined
    format: LabelFormat | None = None
    skip_bad: bool = False
    model: str | None = None
    exp_file: str | None = None
    overrides: tuple[str, ...] = ()  # KEY, VALUE, KEY, VALUE, …
    checkpoint: str | None = None
    experiment_name: str | None = None
    seed: NonNegativeInt | None = None
    size: int | tuple[int, int] | None = None  # not `PositiveInt`: msgspec crashes on that union
    tile: bool | None = None

    @property
    def size_hw(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size


def validate_options[Options: msgspec.Struct](
    options: dict[str, Any], options_type: type[Options]
) -> Options:
    """Convert `options` to `options_type`. A value of None selects the default."""
    try:
        return msgspec.convert({k: v for k, v in options.items() if v is not None}, options_type)
    except msgspec.ValidationError as error:
        raise OptionError(f"Invalid option: {str(error).replace('`$.', '`')}.") from None
