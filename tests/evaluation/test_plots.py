"""The contents of the charts, read from their matplotlib figures."""

from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

from eyolox.comparison.report import _draw_side_by_side
from eyolox.data.load import load_dataset
from eyolox.evaluation import plots
from eyolox.evaluation.report import build_report
from eyolox.evaluation.visualization import draw_labels
from eyolox.imaging.drawing import get_class_color
from eyolox.imaging.images import read_image


@pytest.fixture
def figures(monkeypatch):
    saved_figures, original_savefig = [], Figure.savefig
    monkeypatch.setattr(
        Figure,
        "savefig",
        lambda self, path: (saved_figures.append(self), original_savefig(self, path)),
    )
    return saved_figures


def test_each_nonzero_loss_has_separate_axes(figures, tmp_path):
    history = [
        {"epoch": 1, "lr": 0.1, "iou_loss": 3, "l1_loss": 0, "teacher_loss": 40},
        {"epoch": 2, "lr": 0.1, "iou_loss": 2, "l1_loss": 0, "teacher_loss": 20, "AP": 0.5},
    ]
    plots.plot_curves(history, tmp_path / "curves.png")
    axes_by_title = {axes.get_title(): axes for axes in figures[0].axes}
    assert axes_by_title["iou_loss"].get_ylim() == pytest.approx((2, 3), abs=0.1)
    assert axes_by_title["Validation AP"].lines[0].get_xydata().tolist() == [[2, 0.5]]
    assert "teacher_loss" in axes_by_title and "l1_loss" not in axes_by_title


def test_confusion_matrix_covers_every_class(figures, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "MAX_CLASSES", 1)
    matrix = np.zeros((5, 5), int)
    matrix[1] = [2, 5, 0, 1, 2]
    plots.plot_confusion_matrix(matrix, "abcd", "", tmp_path / "confusion.png")
    (axes,) = figures[0].axes
    assert [name.get_text() for name in axes.get_xticklabels()] == [
        "b",
        "the other 2",
        "background",
    ]
    assert axes.images[0].get_array()[0].tolist() == [0.5, 0.3, 0.2]
    assert axes.images[0].colorbar.ax.get_ylabel() == "fraction of row"
    assert "no labels or detections: 1 of 4 classes" in figures[0].get_suptitle()


def test_precision_recall_legend_covers_every_class(figures, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "MAX_CURVES", 1)
    curves = {name: np.full(101, ap) for name, ap in {"a": 0.9, "b": 0.1, "c": 0.5}.items()}
    plots.plot_precision_recall(curves, 5, tmp_path / "curves.png")
    (legend,) = figures[0].legends
    assert [text.get_text() for text in (legend.get_title(), *legend.texts)] == [
        *("AP50: the lowest 1 of 3", "b 0.100", "the other 2, mean 0.700", "all classes 0.500")
    ]
    assert "no labels: 2 of 5 classes" in figures[0].axes[0].get_title()


def test_comparison_grid_starts_with_ground_truth(shapes, tmp_path):
    split = load_dataset(shapes).split("val")
    empty_row = SimpleNamespace(
        name="blind", reports=[build_report(split, [np.zeros((0, 6))] * len(split))]
    )
    _draw_side_by_side([empty_row], tmp_path / "sheet.png")
    grid, ground_truth = read_image(tmp_path / "sheet.png"), draw_labels(split, 0)
    assert np.array_equal(grid[4:484, 4:484], ground_truth)
    _, top, right, bottom = (split.boxes_xyxy[0] * 480 / 64).round().astype(int).clip(max=479)
    assert tuple(ground_truth[(top + bottom) // 2, right]) == get_class_color(split.class_ids[0])
    assert tuple(grid[4 + (top + bottom) // 2, 488 + right]) != get_class_color(split.class_ids[0])
