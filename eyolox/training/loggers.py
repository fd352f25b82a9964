"""TensorBoard, Weights & Biases and MLflow. They run on a thread, and never stop or stall a run."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from inspect import signature
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from loguru import logger

from eyolox.checkpoints.run_directory import BEST_CHECKPOINT
from eyolox.training.callbacks import Epoch
from eyolox.training.config import TrainConfig
from eyolox.training.hooks import Hook
from eyolox.training.metadata import read_metadata, update_metadata

if TYPE_CHECKING:
    from eyolox.training.trainer import Trainer

FLUSH_TIMEOUT_SECONDS, UPLOAD_TIMEOUT_SECONDS = 30, 600
_TAGS = {"AP": "val/COCOAP50_95", "AP50": "val/COCOAP50"}  # upstream's

type LogMetrics = Callable[[dict[str, float], int], object]
# Each yields a function that logs an epoch, and one that uploads the best checkpoint.
type Session = Iterator[tuple[LogMetrics, Callable[[], object]]]


class ExperimentLogger(Hook):
    def __init__(self, config: TrainConfig) -> None:
        self._config, self._is_complete = config, False
        self._epochs: SimpleQueue[Epoch | None] = SimpleQueue()
        self._is_flushed = threading.Event()
        self._thread: threading.Thread | None = None

    def before_train(self, trainer: Trainer) -> None:
        session = _SESSIONS[self._config.logger](self._config)
        self._thread = threading.Thread(target=self._log_epochs, args=[session], daemon=True)
        self._thread.start()

    def after_epoch(self, trainer: Trainer, epoch: Epoch) -> None:
        self._epochs.put(epoch)

    def after_train(self, trainer: Trainer) -> None:
        self._is_complete = True

    def close(self) -> None:
        self._epochs.put(None)
        if self._thread and self._is_flushed.wait(FLUSH_TIMEOUT_SECONDS):
            self._thread.join(UPLOAD_TIMEOUT_SECONDS)
        if self._thread and self._thread.is_alive():
            logger.warning(
                f"{self._config.logger} does not respond. The run directory has all results."
            )

    def _log_epochs(self, session: Any) -> None:
        with self._log_errors_as_warnings(), session as (log_metrics, upload_checkpoint):
            for epoch in iter(self._epochs.get, None):
                metrics = {k: v for k, v in epoch.figures.items() if k not in ("epoch", "seconds")}
                with self._log_errors_as_warnings():
                    log_metrics(
                        {_TAGS.get(k, f"train/{k}"): metrics[k] for k in metrics}, epoch.number
                    )
            self._is_flushed.set()
            if self._is_complete:
                upload_checkpoint()
        self._is_flushed.set()

    @contextmanager
    def _log_errors_as_warnings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # their errors have no base class
            with suppress(OSError):  # on a full disk, the trainer reports the error
                logger.warning(f"{self._config.logger} has failed, and training continues: {error}")


@contextmanager
def _open_tensorboard(config: TrainConfig) -> Session:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(config.run_directory / "tensorboard")) as writer:
        yield (
            lambda metrics, step: [writer.add_scalar(*m, step) for m in metrics.items()],
            lambda: None,
        )


@contextmanager
def _open_wandb(config: TrainConfig) -> Session:
    """Accepts upstream's `wandb-KEY VALUE` overrides, and reuses an active run."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    directory = config.run_directory
    pairs = zip(config.overrides[::2], config.overrides[1::2], strict=True)
    options: dict[str, Any] = {"dir": directory, "id": _get_saved_id(config), "resume": "allow"}
    options |= {
        k.removeprefix("wandb-").replace("save_dir", "dir"): v
        for k, v in pairs
        if k.startswith("wandb-")
    }
    should_upload = str(options.pop("log_checkpoints", True)).lower() not in ("false", "0")
    for key in options.keys() - signature(wandb.init).parameters.keys():
        logger.warning(f"wandb-{key} {options.pop(key)} is not supported, and is ignored.")
    with ExitStack() as stack:
        run = wandb.run or stack.enter_context(wandb.init(**options))
        run.config.update(_get_parameters(config), allow_val_change=True)
        run.define_metric("*", step_metric="epoch")
        update_metadata(directory, wandb_id=run.id)
        artifact = directory / BEST_CHECKPOINT, f"model-{run.id}", "model", ["best"]
        yield (
            lambda metrics, step: run.log({"epoch": step, **metrics}),
            lambda: should_upload and run.log_artifact(*artifact),
        )


def _open_mlflow(config: TrainConfig) -> Any:
    """Configured by MLflow's environment variables. Reuses the active run of this thread."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    return _open_mlflow_run(config, mlflow.active_run())


@contextmanager
def _open_mlflow_run(config: TrainConfig, run: Any) -> Session:
    import mlflow

    with ExitStack() as stack:
        name = os.environ.get("YOLOX_MLFLOW_RUN_NAME") or config.run_directory.name  # as upstream
        if run is None and (saved_id := _get_saved_id(config)):
            try:
                run = stack.enter_context(mlflow.start_run(saved_id))
            except mlflow.MlflowException:  # by default, the store is in the working directory
                logger.warning(
                    f"{mlflow.get_tracking_uri()} lacks this run, so MLflow starts a new one."
                )
        run_id = (run or stack.enter_context(mlflow.start_run(run_name=name))).info.run_id
        logged_params = mlflow.get_run(run_id).data.params  # which can never change
        parameters = {k: v for k, v in _get_parameters(config).items() if k not in logged_params}
        mlflow.log_params(parameters, run_id=run_id)
        update_metadata(config.run_directory, mlflow_id=run_id)
        yield (
            lambda metrics, step: mlflow.log_metrics(metrics, step, run_id=run_id),
            lambda: mlflow.log_artifact(str(config.run_directory / BEST_CHECKPOINT), run_id=run_id),
        )


def _get_parameters(config: TrainConfig) -> dict[str, Any]:
    return config.exp_settings | {"batch_size": config.batch_size}


def _get_saved_id(config: TrainConfig) -> str | None:
    return getattr(read_metadata(config.run_directory), f"{config.logger}_id", None)


_SESSIONS = {"tensorboard": _open_tensorboard, "wandb": _open_wandb, "mlflow": _open_mlflow}
