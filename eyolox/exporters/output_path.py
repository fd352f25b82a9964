"""Resolution of an export's format and output path."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from eyolox.errors import OptionError
from eyolox.filesystem import iter_numbered_paths
from eyolox.outputs import claim_first_unused, claim_named_file, starts_with

SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "yolox-onnx": ".onnx", "ncnn": ".param"}
_COMPANION_SUFFIXES = {".xml": [".bin"], ".param": [".bin", ".param.json"]}
_MAIN_FILE_PREFIXES = {".xml": (b'<?xml version="1.0"?>\n<net ',), ".param": (b"7767517",)}


@contextmanager
def claim_output_path(
    checkpoint: Path, out: str | os.PathLike[str] | None, format: str | None
) -> Iterator[tuple[str, Path]]:
    """Yield the format and the main file. Only `out` and its own weights may be replaced."""
    if format is not None and format not in SUFFIXES:
        raise OptionError(f"format must be one of {', '.join(SUFFIXES)}; got {format!r}.")
    formats = [format] if format else list(SUFFIXES)
    if out is None:
        suffix = SUFFIXES[formats[0]]
        candidates = iter_numbered_paths(checkpoint.with_suffix(suffix), suffix)
        with claim_first_unused(candidates, _list_output_files) as target:
            yield formats[0], target
        return
    target = Path(out)
    matching_formats = [name for name in formats if SUFFIXES[name] == target.suffix]
    if not matching_formats:
        suffixes = " or ".join(dict.fromkeys(SUFFIXES[name] for name in formats))
        raise OptionError(f"out must end in {suffixes}; got {target}.")
    *companions, _ = files = _list_output_files(target)
    with ExitStack() as stack:
        for file in files:
            stack.enter_context(claim_named_file(file))
        for file in filter(os.path.lexists, files if companions else ()):
            is_input = file.resolve() == checkpoint.resolve()
            if is_input or not starts_with(target, _MAIN_FILE_PREFIXES[target.suffix]):
                raise OptionError(
                    f"{target} would replace {file}, which is not an earlier export. Change --out."
                )
        yield matching_formats[0], target


def _list_output_files(target: Path) -> list[Path]:
    """The weights come first, since two formats compete for their name."""
    return [*map(target.with_suffix, _COMPANION_SUFFIXES.get(target.suffix, ())), target]
