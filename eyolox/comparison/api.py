"""`eyolox.compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eyolox import upstream
from eyolox.checkpoints.model_spec import parse_model
from eyolox.checkpoints.run_directory import BEST_CHECKPOINT, LATEST_CHECKPOINT
from eyolox.comparison.paper import TABLES, list_table_files
from eyolox.data.load import load_dataset
from eyolox.distributed.torchrun import is_multiprocess_launch
from eyolox.errors import OptionError


def compare(
    entries: Sequence[str | Path] = (),
    *,
    out: str | Path,
    table: int | None = None,
    seeds: int = 1,
    split: str | None = None,
    **options: Any,
) -> str:
    """Train the unfinished entries, write the report to `out`, and return its table.

    An entry is a model name, an Exp file, a checkpoint, or a directory with finished runs. `table`
    adds the rows of that table of the paper. The options are `eyolox.train`'s, for every run.
    """
    if is_multiprocess_launch() or (options.get("num_machines") or 1) > 1:
        raise OptionError(
            "A comparison runs on one machine, and without torchrun. On a cluster, train each "
            "model with `eyolox train`, and then compare their run directories."
        )
    options = {name: value for name, value in options.items() if value is not None}
    if table not in (None, *TABLES):
        raise OptionError(f"table must be 1, 2, 3 or 5, the paper's tables of models; got {table}.")
    models = [str(entry) for entry in entries if not _is_trained(Path(entry))]
    models += list_table_files(table) if table else []
    paths = {str(e): _find_runs(Path(e)) for e in entries if _is_trained(Path(e))}
    if not (models or paths) or seeds < 1:
        raise OptionError(
            "Specify models, Exp files, run directories or --table, and at least one seed."
        )
    if options.get("overrides") and not models:
        raise OptionError(
            f"There is no model, Exp file or run directory {next(iter(options['overrides']))!r}."
        )
    data_options = {name: options[name] for name in ("format", "skip_bad") if name in options}
    options.pop("resume", None)  # a comparison always resumes
    upstream.activate()

    from eyolox.comparison.measurement import measure_rows  # these import the YOLOX just activated
    from eyolox.comparison.report import claim_report_files, write_report
    from eyolox.comparison.rows import group_entries
    from eyolox.comparison.runner import train_entries

    if split and models and "data" in options:  # validate the split name before training
        load_dataset(options["data"], splits=[split], **data_options).split(split)
    with claim_report_files(Path(out)):
        directories = train_entries(
            list(map(parse_model, models)), seeds, Path(out).resolve(), options
        )
        paths |= {model: directories[index :: len(models)] for index, model in enumerate(models)}
        rows = group_entries(
            [
                (Path(entry).stem if parse_model(entry).is_custom else entry, path)
                for entry in dict.fromkeys([*map(str, entries), *models])
                for path in paths[entry]
            ]
        )
        measure_rows(rows, options.get("data"), split, **data_options)
        return write_report(rows, Path(out))


def _is_trained(entry: Path) -> bool:
    return entry.is_dir() or (entry.is_file() and not parse_model(entry).is_custom)


def _find_runs(entry: Path) -> list[Path]:
    if entry.is_file():
        return [entry]
    run_directories = {
        file.parent for name in (BEST_CHECKPOINT, LATEST_CHECKPOINT) for file in entry.rglob(name)
    }
    if not run_directories:
        raise OptionError(f"There is no run in {entry}.")
    # A run inside another is that run's teacher.
    return sorted(run for run in run_directories if run.parent not in run_directories)
