"""Reporting hooks: the progress bar, epoch log lines, results.csv and plots."""

import csv
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from loguru import logger
from torch import Tensor
from tqdm import tqdm

from eyolox.checkpoints.run_directory import (
    BATCH_FILE,
    CURVES_FILE,
    HOLD_OUT_FILE,
    PREDICTIONS_FILE,
    RESULTS_FILE,
)
from eyolox.data.fingerprints import get_relative_paths
from eyolox.errors import EyoloxError
from eyolox.evaluation.plots import plot_curves
from eyolox.evaluation.visualization import make_prediction_grid
from eyolox.exp.adapter import get_evaluation_dataset, get_last_predictions
from eyolox.exp.datasets import iter_leaf_datasets
from eyolox.filesystem import write_atomically
from eyolox.imaging.drawing import CELL_PX, draw_boxes, make_image_grid
from eyolox.imaging.fonts import get_display_name
from eyolox.imaging.images import resize_to_fit, write_image
from eyolox.outputs import claim_new_path
from eyolox.training.callbacks import Epoch
from eyolox.training.hooks import Hook

if TYPE_CHECKING:
    from eyolox.training.trainer import Trainer

PLOT_INTERVAL_SECONDS = 60
GRID_IMAGE_COUNT = 16
BAR_RESOLUTION = 10**6


class ProgressLogger(Hook):
    bar: tqdm | None = None

    def before_train(self, trainer: Trainer) -> None:
        self.bar = tqdm(
            total=BAR_RESOLUTION,
            initial=int(BAR_RESOLUTION * trainer.schedule.completed_fraction),
            smoothing=0.02,
            disable=None,
            leave=False,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left",
        )

    def after_step(self, trainer: Trainer) -> None:
        schedule, loss = trainer.schedule, trainer.losses.get("total_loss", np.nan)
        description = f"epoch {trainer.progress.epoch + 1}/{schedule.epoch_count}, loss {loss:.2f}"
        if self.bar is not None:
            self.bar.set_description_str(description, refresh=False)
            self.bar.update(int(BAR_RESOLUTION * schedule.completed_fraction) - self.bar.n)

    def after_epoch(self, trainer: Trainer, epoch: Epoch) -> None:
        metrics = epoch.figures
        aps = f"  AP {metrics['AP']:.3f}  AP50 {metrics['AP50']:.3f}" if "AP" in metrics else ""
        logger.info(
            f"epoch {epoch.number:>{len(str(epoch.epochs))}}/{epoch.epochs}  "
            f"loss {metrics.get('total_loss', np.nan):.3f}  lr {metrics['lr']:.1e}  "
            f"{tqdm.format_interval(trainer.schedule.remaining_seconds)} left"
            f"{aps}{' (best)' * epoch.is_best}"
        )

    def after_train(self, trainer: Trainer) -> None:
        progress, budget = trainer.progress, trainer.config.time_budget
        if trainer.stopped_by_hook:
            logger.info(
                f"A callback ended the run after epoch {trainer.epoch + 1}. It can be resumed."
            )
        elif budget and (
            not trainer.no_aug or progress.seconds + progress.setup_seconds > 1.05 * budget
        ):
            logger.warning(
                f"The schedule did not fit --time, since one validation takes "
                f"{progress.evaluation_seconds:.0f} s. Add --resume with a longer --time."
            )

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class ResultWriter(Hook):
    """Writes the table, the plots and the sample images of a run directory."""

    def before_train(self, trainer: Trainer) -> None:
        self.directory, self.plot_time = trainer.run_directory, time.monotonic()
        self.is_final = False
        for dataset in iter_leaf_datasets(get_evaluation_dataset(trainer.evaluator)):
            if dataset.split.is_held_out:
                with write_atomically(self.directory / HOLD_OUT_FILE) as path:
                    path.write_text("\n".join([*get_relative_paths(dataset.split), ""]), "utf-8")

    def before_step(self, trainer: Trainer, images: Tensor, labels: Tensor) -> None:
        if trainer.progress.step == 0:
            pairs = zip(images[:GRID_IMAGE_COUNT].cpu(), labels.float().cpu(), strict=False)
            cells = [_draw_sample(*pair, trainer.class_names) for pair in pairs]
            write_image(self.directory / BATCH_FILE, make_image_grid(cells))

    def after_epoch(self, trainer: Trainer, epoch: Epoch) -> None:
        self._write_file(RESULTS_FILE, partial(_write_results, trainer.progress.history))
        if time.monotonic() - self.plot_time > PLOT_INTERVAL_SECONDS:
            self._write_plots(trainer)

    def after_train(self, trainer: Trainer) -> None:
        if trainer.progress.history:
            self.is_final = True
            self._write_file(RESULTS_FILE, partial(_write_results, trainer.progress.history))
            self._write_plots(trainer)

    def _write_plots(self, trainer: Trainer) -> None:
        self._write_file(CURVES_FILE, partial(plot_curves, trainer.progress.history))
        if last_predictions := get_last_predictions(trainer.evaluator):
            grid = make_prediction_grid(*last_predictions, GRID_IMAGE_COUNT)
            self._write_file(PREDICTIONS_FILE, partial(write_image, image_bgr=grid))
        self.plot_time = time.monotonic()

    def _write_file(self, name: str, write_function: Callable[[Path], None]) -> None:
        """Windows locks a file that is open, as in Excel. That must not end the run."""
        try:
            write_function(path := self.directory / name)
        except EyoloxError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            if self.is_final:
                with claim_new_path(path) as fallback_path:
                    write_function(fallback_path)
                logger.warning(
                    f"{path} is open in another program, so the last one is {fallback_path}."
                )
            else:
                logger.warning(f"{path} is open in another program, and is updated once it is not.")


def _draw_sample(image: Tensor, labels: Tensor, class_names: tuple[str, ...] | None) -> np.ndarray:
    """Draw one augmented input sample, resized so that the text size is constant."""
    rows = labels[labels.any(1)].numpy()
    class_ids, centers, half_sizes = rows[:, 0].astype(int), rows[:, 1:3], rows[:, 3:5] / 2
    pixels = image.permute(1, 2, 0).byte().contiguous().numpy()
    pixels, ratio = resize_to_fit(pixels, (CELL_PX, CELL_PX))
    names = [get_display_name(class_names[i], i) if class_names else str(i) for i in class_ids]
    boxes_xyxy = np.hstack([centers - half_sizes, centers + half_sizes]) * ratio
    return draw_boxes(pixels, boxes_xyxy, names, class_ids)


def _write_results(history: list[dict[str, float]], path: Path) -> None:
    columns = dict.fromkeys([*(name for row in history for name in row), "AP", "AP50"])
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted(columns, key=("AP", "AP50").__contains__))
        writer.writeheader()
        writer.writerows({name: f"{x:.6g}" for name, x in row.items()} for row in history)
