"""The cache of exported graphs: a template per architecture, and a full graph per checkpoint.

Full graphs are keyed by content, so that only the first use of a checkpoint needs torch.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from loguru import logger

from eyolox import upstream
from eyolox.errors import EyoloxError
from eyolox.filesystem import evict_entries, get_cache_directory, write_atomically

MAX_CACHE_BYTES = 2 << 30

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_SOURCE_GLOBS = (
    "imaging/sizes.py",
    "upstream/*.py",
    "checkpoints/*.py",
    "models/*.py",
    "inference/**/*.py",
)


def get_checkpoint_graph_path(checkpoint: Path, *settings: object) -> Path:
    """Return the path of the graph that this code exports from `checkpoint` and `settings`."""
    with checkpoint.open("rb") as file:
        return get_template_path(hashlib.file_digest(file, "sha256").digest(), *settings)


def get_template_path(*settings: object) -> Path:
    """Return the path of the graph that this code exports from `settings`."""
    upstream.verify_installation()
    digest = hashlib.sha256(repr(settings).encode())
    sources = sorted(path for pattern in _SOURCE_GLOBS for path in _PACKAGE_DIRECTORY.glob(pattern))
    for source in (*sources, upstream.ROOT / upstream.STAMP):
        digest.update(source.read_bytes())
    return get_cache_directory("graphs") / f"{digest.hexdigest()[:32]}.onnx"


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # a read-only cache is still usable
        os.utime(entry)


def store_graph(entry: Path, graph: bytes) -> None:
    """Write `entry` atomically, since processes may race, and evict old entries."""
    try:
        with write_atomically(entry) as temporary_path:
            temporary_path.write_bytes(graph)
    except EyoloxError as error:
        logger.warning(f"{error} Set EYOLOX_CACHE to a writable directory for a faster start.")
        return
    with suppress(OSError):  # another process is evicting too
        evict_entries(
            entry.parent.iterdir(), lambda sizes: len(sizes) > 1 and sum(sizes) > MAX_CACHE_BYTES
        )
