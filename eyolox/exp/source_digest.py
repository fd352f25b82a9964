"""A digest of an Exp file and of the user's modules that it imports, without running them."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_LIBRARY_NAMES = {"eyolox", "yolox", *sys.stdlib_module_names}


def compute_source_digest(exp_file: Path) -> str:
    """Comments and formatting do not count. Installed packages are not followed."""
    search_roots = [exp_file.parent, Path.cwd(), *(Path(entry).resolve() for entry in sys.path)]
    search_roots = [
        root for root in search_roots if {"site-packages", "dist-packages"}.isdisjoint(root.parts)
    ]
    sources, pending_paths = {}, [exp_file]
    while pending_paths:
        if (path := pending_paths.pop()) not in sources:
            with suppress(OSError, SyntaxError):  # no such module, or one that is never imported
                sources[path] = ast.dump(tree := ast.parse(path.read_bytes()))
                pending_paths += _iter_import_candidates(
                    tree, path, [exp_file.parent, *search_roots]
                )
    return hashlib.sha256("".join(sorted(sources.values())).encode()).hexdigest()[:16]


def _iter_import_candidates(
    tree: ast.Module, path: Path, search_roots: list[Path]
) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                components = f"{package}.{alias.name}".strip(".").split(".")
                if level or components[0] not in _LIBRARY_NAMES:
                    for root in [path.parents[level - 1]] if level else search_roots:
                        for length in range(1, len(components) + 1):
                            module = root.joinpath(*components[:length])
                            yield from (module / "__init__.py", module.with_suffix(".py"))
