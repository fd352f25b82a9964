"""`eyolox.train`."""

import time
from collections.abc import Sequence
from typing import Any

from eyolox import upstream
from eyolox.checkpoints.model_spec import ModelSource
from eyolox.checkpoints.run_directory import Run
from eyolox.data.names import DataSource
from eyolox.errors import OptionError
from eyolox.training.callbacks import Callback
from eyolox.training.options import parse_train_options


def train(
    data: DataSource | None = None,
    model: ModelSource = None,
    *,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Run:
    """Train `model`, a name, an Exp file or an Exp, on the dataset at `data`.

    The options are the flags of `eyolox train`, such as `epochs`, `time`, `size`, `lr`, `device`,
    `pretrained`, `checkpoint`, `out`, `resume` and `seed`. `overrides` is a dict of Exp settings.
    Each callback gets an `Epoch` after each epoch, and ends the run by returning True.
    """
    start_time = time.time()
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise OptionError(f"callbacks must be a list of functions of an Epoch; got {callbacks!r}.")
    parsed_options = parse_train_options(model=model, data=data, **options)
    upstream.activate()

    from eyolox.distributed.global_state import preserve_global_state
    from eyolox.training.runner import run_training  # imports the YOLOX just activated

    with preserve_global_state():
        return run_training(parsed_options, start_time, callbacks)
