"""A comparison's files: its tables, AP by epoch, and detections side by side."""

import os
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger
from matplotlib.lines import Line2D

from eyolox.comparison import tables
from eyolox.comparison.rows import ComparisonRow
from eyolox.data.duplicates import describe_leak
from eyolox.data.names import format_list
from eyolox.errors import OptionError
from eyolox.evaluation.plots import create_figure
from eyolox.evaluation.report import write_table
from eyolox.evaluation.visualization import draw_detections, draw_labels
from eyolox.filesystem import escape_surrogates, write_atomically
from eyolox.imaging.drawing import make_image_grid
from eyolox.imaging.images import write_image
from eyolox.outputs import claim_named_file, starts_with
from eyolox.resource_limits import describe_cpu

SAMPLE_IMAGE_COUNT = 4
_TITLE = "# Comparison"
_LATEX_NOTE = "Needs booktabs, and XeLaTeX or LuaLaTeX for names outside the Latin script."
_FILE_NAMES = ["report.md", "report.tex", "report.csv", "by_seed.csv", "by_class.csv"]
_FILE_NAMES += ["ap_by_epoch.png", "detections.jpg"]


def claim_report_files(output_directory: Path) -> AbstractContextManager[None]:
    """A repeated command replaces its earlier report, and no other file."""
    main_file, *_ = files = [output_directory / name for name in _FILE_NAMES]
    existing_files = list(filter(os.path.lexists, files))
    prefixes = tuple(f"{_TITLE}{newline * 2}|".encode() for newline in ("\n", "\r\n"))
    if existing_files and not starts_with(main_file, prefixes):
        raise OptionError(
            f"{existing_files[0]} would be replaced, and {output_directory} has no report.md of "
            "an earlier comparison. Move that file, or change --out."
        )
    return claim_named_file(main_file)


def write_report(rows: list[ComparisonRow], output_directory: Path) -> str:
    """Write the files, and return the main table."""
    summary = [tables.summarize_row(row, rows[0]) for row in rows]
    seeds, classes = tables.tabulate_seeds(rows), tables.tabulate_classes(rows)
    main_table, caveats = [*map(tables.format_cells, summary)], _list_caveats(rows)
    for caveat in caveats:
        logger.warning(caveat)
    notes, differences = [*_describe_method(rows), *caveats], tables.tabulate_differences(rows)
    sections = [
        _TITLE,
        markdown_table := tables.format_markdown(main_table),
        *map(tables.escape_markdown, notes),
        "## Settings that differ",
        tables.format_markdown(differences) if differences else "No recorded setting differs.",
        f"## By seed\n\n{tables.format_markdown(seeds)}",
        f"## By class\n\n{tables.format_markdown(classes)}",
        "![Validation AP by epoch](ap_by_epoch.png)",
        "![The ground truth, and what each model detects](detections.jpg)\n",
    ]
    comments = "".join(f"% {' '.join(note.split())}\n" for note in (_LATEX_NOTE, *notes))
    latex = f"{comments}{tables.format_latex(main_table)}\n"
    for name, text in {"report.md": "\n\n".join(sections), "report.tex": latex}.items():
        with write_atomically(output_directory / name) as temporary_path:
            temporary_path.write_text(escape_surrogates(text), "utf-8")
    for name, table in {"report": summary, "by_seed": seeds, "by_class": classes}.items():
        write_table(output_directory / f"{name}.csv", tables.to_rows(table))
    _plot_ap(rows, output_directory / "ap_by_epoch.png")
    _draw_side_by_side(rows, output_directory / "detections.jpg")
    return markdown_table


def _describe_method(rows: list[ComparisonRow]) -> list[str]:
    split, engine = rows[0].reports[0].split, rows[0].detector.engine
    is_on_gpu = engine.name != "OpenVINO" and torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if is_on_gpu else describe_cpu()
    return [
        f"Each run's best checkpoint is evaluated on {len(split):,} images of the {split.name} "
        "split. Metrics are the mean ± standard deviation over seeds. ΔAP is the difference from "
        "the first row, with a paired 95% interval over the images and any seeds.",
        f"FPS is from array to boxes, one image at a time, on {engine.name} in "
        f"{engine.precision}, on {hardware}.",
    ]


def _list_caveats(rows: list[ComparisonRow]) -> list[str]:
    reports, caveats = [report for row in rows for report in row.reports], []
    if len(reports) == len(rows):
        caveats.append(
            "With one seed, training noise is unmeasured: the intervals cover only the choice of "
            "images. Use --seeds 3 before you rely on a difference."
        )
    elif names := [row.name for row in rows if len(row.reports) == 1]:
        caveats.append(
            f"With one seed, training noise is unmeasured for {format_list(names)}. An interval "
            "assumes that it equals that of the other row, if that has several seeds."
        )
    if leaked_count := max(report["near_copies"] for report in reports):
        caveats.append(f"{describe_leak(leaked_count, reports[0].split)}.")
    return caveats


def _plot_ap(rows: list[ComparisonRow], path: Path) -> None:
    """Each validation set has its own axes, since APs on different images are not comparable."""
    labels = [row.name for row in rows]
    curves_by_set, styles = defaultdict[object, list[Any]](list), list[Any]()
    for number, row in enumerate(rows):
        styles.append({"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3]})
        for model in row.models:
            curve = {int(e["epoch"]): float(e["AP"]) for e in model.read_results() if e["AP"]}
            if curve:
                curves_by_set[model.validation_key].append((curve, styles[-1]))
    set_count = max(len(curves_by_set), 1)
    with create_figure(path, (9, 2 + 4 * set_count), labels) as figure:
        all_axes = figure.subplots(set_count, sharex=True, squeeze=False)[:, 0]
        for number, (axes, curves) in enumerate(
            zip(all_axes, curves_by_set.values(), strict=False), 1
        ):
            for curve, style in curves:
                axes.plot(list(curve), list(curve.values()), marker=".", linewidth=1.2, **style)
            title = (
                f"Validation set {number} of {set_count}"
                if set_count > 1
                else "A line for each run"
            )
            axes.set(xlabel="epoch", ylabel="validation AP", title=title)
            axes.locator_params("x", integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)
        lines = [Line2D([], [], **style) for style in styles]
        figure.legend(lines, labels, loc="outside lower center", ncols=2, fontsize=8)


def _draw_side_by_side(rows: list[ComparisonRow], path: Path) -> None:
    """A column of ground truth, then one for each model, at its confidence with the best F1."""
    reports = [row.reports[0] for row in rows]
    split, images = reports[0].split, []
    indices = np.unique(np.linspace(0, len(split) - 1, SAMPLE_IMAGE_COUNT).astype(int))
    for index in indices:
        images.append(draw_labels(split, index))
        images += [
            draw_detections(r.split, index, r.predictions[index], max(r.best_f1.confidence, 0.05))
            for r in reports
        ]
    captions = ["ground truth", *(row.name for row in rows)]
    write_image(path, make_image_grid(images, captions * len(indices), columns=len(captions)))
