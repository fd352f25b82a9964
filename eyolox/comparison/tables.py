"""The tables of a comparison, as rows of values and as Markdown or LaTeX."""

import re
import statistics
from typing import Any

from tabulate import tabulate

from eyolox.checkpoints.run_directory import TEACHER_DIRECTORY
from eyolox.comparison.paper import METRIC_NAMES, get_reported_metrics
from eyolox.comparison.rows import ComparisonRow
from eyolox.comparison.statistics import compute_difference
from eyolox.data.names import get_class_key

Table = list[dict[str, Any]]
_NAMING_SETTINGS = {"exp_name", "--exp-file", "source_digest"}  # the row's name implies them
_LATEX_SYMBOLS = {"±": r"$\pm$", "Δ": r"$\Delta$", "[": "{[}", "|": r"\textbar{}"}


def summarize_row(row: ComparisonRow, baseline: ComparisonRow) -> dict[str, Any]:
    """Return the row of `report.csv`. A file outside its run has no training details."""
    model, info = row.models[-1], row.detector.info
    epochs = model.read_results()
    entry = {
        "model": row.name,
        "start": row.settings.get("initialization"),
        "recipe": row.settings.get("recipe"),
        "epochs": int(epochs[-1]["epoch"]) if epochs else row.settings.get("max_epoch"),
        "teacher_epochs": len(model.read_results(TEACHER_DIRECTORY)),
        "size": max(info.input_size),
        "tiles": bool(info.tile_scales),
        "batch": row.settings.get("batch_size"),
        "seeds": len(row.reports),
    }
    paper_metrics = get_reported_metrics(row.settings.get("exp_name", ""), row.reports[0].split)
    for name in METRIC_NAMES:
        values = [report[name] for report in row.reports if report[name] >= 0]
        entry[name] = round(statistics.mean(values), 4) if values else None
        entry[f"{name}_sd"] = round(statistics.stdev(values), 4) if values[1:] else None
        if name in paper_metrics:
            entry[f"{name}_paper"] = round(paper_metrics[name], 3)
    entry |= {
        "params": info.params,
        "gflops": info.gflops,
        "fps": round(row.fps, 1),
        "train_minutes": round(statistics.mean(m.training_seconds for m in row.models) / 60, 1),
    }
    if row is not baseline:
        difference = (round(x, 4) for x in compute_difference(row.reports, baseline.reports))
        entry.update(zip(("AP_delta", "AP_delta_low", "AP_delta_high"), difference, strict=True))
    return entry


def format_cells(entry: dict[str, Any]) -> dict[str, str]:
    def format_metric(name: str) -> str:
        mean, deviation, paper_value = (entry.get(name + key) for key in ("", "_sd", "_paper"))
        return (
            ("" if mean is None else f"{mean:.3f}")
            + ("" if deviation is None else f" ± {deviation:.3f}")
            + ("" if paper_value is None else f" (paper: {paper_value:.3f})")
        )

    budget = (
        "{recipe}, {epochs} epochs, {size} px, batch {batch}" if entry["recipe"] else "{size} px"
    )
    budget += ", in tiles" * entry["tiles"]
    budget += " (and {teacher_epochs} for its teacher)" * (entry["teacher_epochs"] > 0)
    difference = "{AP_delta:+.3f} [{AP_delta_low:+.3f}, {AP_delta_high:+.3f}]"
    return {
        "Model": entry["model"],
        "Start": entry["start"] or "",
        "Budget": budget.format(**entry),
        "Seeds": str(entry["seeds"]),
        "AP": format_metric("AP"),
        "ΔAP": difference.format(**entry) if "AP_delta" in entry else "",
        **{name: format_metric(name) for name in METRIC_NAMES[1:]},
        "Params": f"{entry['params'] / 1e6:.2f} M",
        "GFLOPs": f"{entry['gflops']:.2f}",
        "FPS": f"{entry['fps']:.0f}",
    }


def tabulate_seeds(rows: list[ComparisonRow]) -> Table:
    return [
        {
            "model": row.name,
            "seed": model.metadata and model.metadata.seed,
            "AP": report["AP"],
            "AP_low": report["AP_interval"][0],
            "AP_high": report["AP_interval"][1],
            "AP50": report["AP50"],
        }
        for row in rows
        for model, report in zip(row.models, row.reports, strict=True)
    ]


def tabulate_classes(rows: list[ComparisonRow]) -> Table:
    """Return each class's AP, as the mean over seeds. Models may spell a class in another case."""
    table: dict[str, dict[str, Any]] = {}
    for row in rows:
        for name in row.reports[0]["per_class"]:
            box_count = row.reports[0]["class_metrics"][name]["boxes"]
            entry = table.setdefault(get_class_key(name), {"class": name, "boxes": box_count})
            entry[f"AP of {row.name}"] = statistics.mean(r["per_class"][name] for r in row.reports)
    return list(table.values())


def tabulate_differences(rows: list[ComparisonRow]) -> Table:
    """Return the settings in which the rows with a run directory differ."""
    rows = [row for row in rows if row.settings]
    names = dict.fromkeys(
        key for row in rows for key in row.settings if key not in _NAMING_SETTINGS
    )
    table = [{row.name: str(row.settings.get(name, "")) for row in rows} for name in names]
    pairs = zip(names, table, strict=True)
    return [{"setting": name, **values} for name, values in pairs if len({*values.values()}) > 1]


def format_markdown(table: Table) -> str:
    header, *cells = ([*map(escape_markdown, row)] for row in _to_text_rows(table))
    return tabulate(cells, header, "pipe", disable_numparse=True)


def format_latex(table: Table) -> str:
    """Return a `tabular` for the booktabs package."""
    header, *cells = _to_text_rows(table)
    text = tabulate(cells, header, "latex_booktabs", disable_numparse=True)
    return re.sub("[±Δ[|]", lambda symbol: _LATEX_SYMBOLS[symbol[0]], text)


def escape_markdown(text: str) -> str:
    """Escape `text`, so that Markdown shows it literally. A bracket alone makes no link."""
    return re.sub(r"[\\`*<>|&~$]|\b_|_\b|\](?=[(\[:])", r"\\\g<0>", text)


def to_rows(table: Table) -> list[list[Any]]:
    """Return the header, then each entry's values. An absent value is None."""
    columns = list(dict.fromkeys(name for entry in table for name in entry))
    return [columns, *([entry.get(name) for name in columns] for entry in table)]


def _to_text_rows(table: Table) -> list[list[str]]:
    def format_value(value: object) -> str:
        text = f"{value:.3f}" if isinstance(value, float) else "" if value is None else str(value)
        return " ".join(text.split())

    return [[*map(format_value, row)] for row in to_rows(table)]
