"""Charts, as PNG files."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from eyolox.data.metrics.thresholds import OperatingPoint
from eyolox.filesystem import write_atomically
from eyolox.imaging.fonts import DEFAULT_FONT, split_font_runs

MAX_CURVES = 20
MAX_CLASSES = 40


@contextmanager
def create_figure(
    path: Path,
    size_inches_wh: tuple[float, float],
    names: Sequence[str] = (),
    layout: Any = "constrained",
) -> Iterator[Figure]:
    """Yield a figure, and save it on exit. Fonts are loaded for `names`, and TeX is disabled."""
    font_families = ["DejaVu Sans"]
    for font in {font for name in names for font, _ in split_font_runs(name)} - {DEFAULT_FONT}:
        fontManager.addfont(font)
        font_families.append(FontProperties(fname=font).get_name())
    style: Any = {"text.parse_math": False, "font.family": font_families}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(size_inches_wh, dpi=110, layout=layout)
        yield figure
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path)


def plot_curves(history: Sequence[Mapping[str, float]], path: Path) -> None:
    """Plot a run's validation AP, learning rate and losses by epoch, each on separate axes."""
    titles = {"AP": "Validation AP", "AP50": "Validation AP50", "lr": "Learning rate"}
    titles |= {name: name for row in history for name in row if "loss" in name and row[name]}
    row_count = math.ceil(len(titles) / 3)
    # Training redraws this often, and a constrained layout takes three times as long.
    with create_figure(path, (12, 2.8 * row_count), layout="none") as figure:
        bottom, top = 0.2 / row_count, 1 - 0.12 / row_count
        figure.subplots_adjust(0.06, bottom, 0.98, top, wspace=0.25, hspace=0.5)
        axes = None
        for position, (name, title) in enumerate(titles.items(), 1):
            axes = figure.add_subplot(row_count, 3, position, sharex=axes, xlabel="epoch")
            axes.set_title(title, y=1)
            records = [row for row in history if name in row]
            axes.plot([row["epoch"] for row in records], [row[name] for row in records], ".-")
            axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
            axes.locator_params("x", integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)


def plot_precision_recall(
    precisions: Mapping[str, NDArray[np.float64]], class_count: int, path: Path
) -> None:
    """Plot each class's curve at IoU 0.5, and the mean. The `MAX_CURVES` lowest get a label."""
    recall = np.linspace(0, 1, 101)
    ranked_classes = sorted(precisions, key=lambda name: precisions[name].mean())
    legend_names = ranked_classes[:MAX_CURVES]
    with create_figure(path, (9, 6), legend_names) as figure:
        axes = figure.subplots()
        axes.set_prop_cycle(
            color=matplotlib.color_sequences["tab20" if ranked_classes[10:] else "tab10"]
        )
        lines = {}
        for name in legend_names:
            (line,) = axes.plot(recall, precisions[name], linewidth=1.2)
            lines[line] = f"{_truncate_name(name)} {precisions[name].mean():.3f}"
        if other_curves := [precisions[name] for name in ranked_classes[MAX_CURVES:]]:
            line, *_ = axes.plot(
                recall, np.transpose(other_curves), color="0.8", linewidth=0.6, zorder=1
            )
            lines[line] = f"the other {len(other_curves)}, mean {np.mean(other_curves):.3f}"
        mean = np.mean([*precisions.values()] or [0 * recall], axis=0)
        lines[axes.plot(recall, mean, "k", linewidth=2.5)[0]] = f"all classes {mean.mean():.3f}"
        legend_title = (
            f"AP50: the lowest {MAX_CURVES} of {len(ranked_classes)}" if other_curves else "AP50"
        )
        figure.legend([*lines], [*lines.values()], title=legend_title, loc="outside right upper")
        title = "IoU 0.5"
        if unlabelled_count := class_count - len(ranked_classes):
            title += f"\nOmitted, with no labels: {unlabelled_count} of {class_count} classes"
        axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)


def plot_thresholds(curves: OperatingPoint, point: OperatingPoint, path: Path) -> None:
    """Plot precision, recall and F1 against the confidence threshold, and mark `point`."""
    has_detections = curves.precision + curves.false_positives_per_image > 0
    precision = np.where(has_detections, curves.precision, np.nan)
    with create_figure(path, (9, 6)) as figure:
        axes = figure.subplots()
        for name, curve in ("precision", precision), ("recall", curves.recall), ("F1", curves.f1):
            axes.plot(curves.confidence, curve, label=name)
        axes.axvline(point.confidence, c="k", ls=":", label=f"--conf {point.confidence:.3f}")
        title = "All boxes at IoU 0.5, with the NMS of predict"
        axes.set(title=title, xlabel="confidence threshold", xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper")


def plot_confusion_matrix(
    matrix: NDArray[np.int64], classes: Sequence[str], title: str, path: Path
) -> None:
    """Plot the `MAX_CLASSES` classes with the most boxes, and the sum of the others."""
    box_counts = (matrix.sum(0) + matrix.sum(1))[:-1]
    ranked_classes = np.argsort(-box_counts, kind="stable")[: np.count_nonzero(box_counts)].tolist()
    shown_ids, other_ids = sorted(ranked_classes[:MAX_CLASSES]), ranked_classes[MAX_CLASSES:]
    groups = [[index] for index in shown_ids]
    names = [_truncate_name(classes[index]) for index in shown_ids]
    if other_ids:
        groups.append(other_ids)
        names.append(f"the other {len(other_ids)}")
        title += f"\nThe {len(shown_ids)} classes with the most boxes; confusion_matrix.csv has all"
    if empty_count := len(classes) - len(ranked_classes):
        title += f"\nOmitted, with no labels or detections: {empty_count} of {len(classes)} classes"
    groups.append([-1])
    names.append("background")
    counts = np.array([[matrix[np.ix_(a, b)].sum() for b in groups] for a in groups])
    fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
    size_inches = 4 + 0.28 * len(names)
    with create_figure(path, (size_inches + 1, size_inches), names) as figure:
        axes = figure.subplots()
        heatmap = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        colorbar_axes = axes.inset_axes((1.03, 0, 0.2 / size_inches, 1))
        figure.colorbar(heatmap, colorbar_axes, label="fraction of row", format=PercentFormatter(1))
        for row, column in np.argwhere(counts):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", c=color, size=8)
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="detected", ylabel="labelled")
        figure.suptitle(title)


def _truncate_name(name: str) -> str:
    return name if len(name) <= 28 else f"{name[:27]}…"
