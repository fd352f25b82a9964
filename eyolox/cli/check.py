"""Validate a dataset and print its statistics. Exits 1 if training would reject it."""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger
from tabulate import SEPARATING_LINE, tabulate

from eyolox.cli.flags import add_names_flag, add_tile_flag, get_specified_options, parse_size
from eyolox.data.dataset import Dataset, Split
from eyolox.data.hold_out import ensure_validation
from eyolox.data.input_size import compute_box_sizes, describe_scale, select_scale
from eyolox.data.load import Inspection, inspect_dataset
from eyolox.data.names import LABEL_FORMATS
from eyolox.data.summary import find_rare_classes, find_split_problems, make_label_grid
from eyolox.errors import OptionError
from eyolox.filesystem import get_cache_directory
from eyolox.imaging.images import write_image
from eyolox.imaging.sizes import FINEST_STRIDE, LARGE_MODEL_HW, SMALL_MODEL_HW, round_size
from eyolox.log import print_text
from eyolox.outputs import claim_new_path

_DEFAULT_OUTPUT = Path("YOLOX_outputs", "check")


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="+", metavar="DIR", help="a directory, zip or label file; several are joined"
    )
    parser.add_argument("--format", choices=LABEL_FORMATS, help="the label format, if ambiguous")
    parser.add_argument("--size", type=parse_size, metavar="PX", help="input size, as for train")
    add_tile_flag(parser, "as train would choose")
    parser.add_argument(
        "-c", "--ckpt", dest="checkpoint", help="a model that ranks the suspected label errors"
    )
    parser.add_argument("-f", "--exp_file", dest="model", help="its Exp, if it has custom layers")
    add_names_flag(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"default: in {_DEFAULT_OUTPUT}")
    parser.add_argument("--json", action="store_true", help="print only JSON")


def run(args: argparse.Namespace) -> int:
    if not args.checkpoint and (args.model or args.names):
        raise OptionError("-f and --names describe a model. Give it with -c.")
    size_hw = None if args.size is None else round_size(args.size)
    inspection = inspect_dataset(args.data, format=args.format)
    dataset = inspection.dataset
    problems, scales, leaked_counts = find_rare_classes(dataset), {}, dict[str, int]()
    if any(split.count_objects_per_class().any() for split in dataset.splits.values()):
        training_dataset = ensure_validation(dataset)
        scales = _select_scales(training_dataset.split("train"), size_hw, args.tile)
        split_problems, leaked_counts = find_split_problems(training_dataset)
        problems += split_problems
    inspection = replace(inspection, problems=(*inspection.problems, *problems))
    fields: dict[str, Any] = {"scale": scales, "near_copies": leaked_counts}
    output_directory = args.out or (None if args.json else _get_default_output(dataset))
    if not args.json:
        print_text(_format_report(inspection, size_hw or LARGE_MODEL_HW, scales))
    if args.checkpoint and dataset.splits:
        from eyolox.evaluation.label_review import review_labels

        options = get_specified_options(args, "model", "names", "size", "tile")
        fields["suspects"] = review_labels(dataset, args.checkpoint, output_directory, **options)
    if args.json:
        print(json.dumps(_build_json(inspection) | fields))
    if dataset.splits and output_directory:
        with claim_new_path(output_directory / "labels.jpg") as grid_path:
            write_image(grid_path, make_label_grid(dataset))
        logger.info(f"Images with their labels drawn: {grid_path}")
    return 1 if inspection.errors else 0


def _get_default_output(dataset: Dataset) -> Path:
    is_in_dataset = _DEFAULT_OUTPUT.resolve().is_relative_to(dataset.root.resolve())
    return (get_cache_directory("check") if is_in_dataset else _DEFAULT_OUTPUT) / dataset.root.name


def _select_scales(
    split: Split, size_hw: tuple[int, int] | None, tile: bool | None
) -> dict[str, Any]:
    """Return the scale that `train` would select, for each group of model sizes."""
    if not split.count_objects_per_class().any():
        return {}
    scales = {}
    for models, default_hw in ("nano and tiny", SMALL_MODEL_HW), ("s and larger", LARGE_MODEL_HW):
        scale = select_scale(split, default_hw, size_hw, tile)
        scales[models] = asdict(scale) | {"reason": describe_scale(scale, split, default_hw)}
    return scales


def _build_json(inspection: Inspection) -> dict[str, Any]:
    dataset, splits = inspection.dataset, {}
    for name, split in dataset.splits.items():
        box_counts = split.count_objects_per_class().tolist()
        splits[name] = {
            "images": len(split),
            "boxes": sum(box_counts),
            "ignored": int(split.crowd.sum()),
            "dropped": split.dropped_box_count,
            "per_class": dict(zip(split.classes, box_counts, strict=True)),
        }
    return {
        "format": dataset.format,
        "classes": dataset.classes,
        "splits": splits,
        "boxes": {name: vars(usage) for name, usage in inspection.boxes.items()},
        "files": {file_type: asdict(usage) for file_type, usage in inspection.files.items()},
        "problems": [asdict(problem) for problem in inspection.problems],
    }


def _format_report(inspection: Inspection, size_hw: tuple[int, int], scales: dict[str, Any]) -> str:
    dataset, errors = inspection.dataset, inspection.errors
    sections = []
    if dataset.splits:
        sections += [f"{dataset.root} ({dataset.format})", _format_counts(dataset)]
        sections.append(_format_sizes(dataset, size_hw))
        sections.append("\n".join(f"Scale for {k}: {v['reason']}" for k, v in scales.items()))
    lines = [f"boxes in {k}: {usage.format_summary()}" for k, usage in inspection.boxes.items()]
    lines += (f"{k}: {usage.format_summary(3)}" for k, usage in inspection.files.items())
    sections.append("\n".join(lines))
    problems = sorted(inspection.problems, key=lambda problem: problem.severity == "error")
    sections.append("\n".join(f"{problem.severity}: {problem}" for problem in problems))
    summary = f"{len(errors):,} error(s), {len(problems) - len(errors):,} warning(s)."
    if errors and all(error.skippable for error in errors):
        summary += f" --skip-bad would leave out {len(dataset.skipped_paths):,} image(s)."
    elif not errors and "val" not in dataset.splits:
        summary += " There is no val split: training will hold out some of the images."
    return "\n\n".join(filter(None, [*sections, summary]))


def _format_counts(dataset: Dataset) -> str:
    splits = dataset.splits.values()
    box_counts = [split.count_objects_per_class().tolist() for split in splits]
    rows = [
        *zip(dataset.classes, *box_counts, strict=True),
        SEPARATING_LINE,
        ["boxes", *map(sum, box_counts)],
        ["images", *map(len, splits)],
        ["without boxes", *(np.sum(np.diff(split.offsets) == 0) for split in splits)],
    ]
    return tabulate(rows, ["class", *dataset.splits], intfmt=",", disable_numparse=[0])


def _format_sizes(dataset: Dataset, size_hw: tuple[int, int]) -> str:
    rows: list[list[Any]] = []
    title = f"box side at {max(size_hw)} px"
    for name, split in dataset.splits.items():
        if len(box_sizes_px := compute_box_sizes(split, size_hw)):
            percentiles, max_boxes = (
                np.percentile(box_sizes_px, (5, 50, 95)),
                np.diff(split.offsets).max(),
            )
            rows.append([name, *percentiles, np.mean(box_sizes_px < FINEST_STRIDE), max_boxes])
    header = [title, "5%", "median", "95%", f"< {FINEST_STRIDE} px", "most boxes"]
    return tabulate(rows, header, floatfmt=[".1f"] * 4 + [".0%"])
