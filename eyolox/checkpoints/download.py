"""Megvii's COCO-trained YOLOX checkpoints, by name. Each is downloaded once. No torch is needed."""

import hashlib
import os
import re
import shutil
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from loguru import logger
from tqdm import tqdm

from eyolox.errors import CheckpointError, OptionError
from eyolox.filesystem import get_cache_directory, write_atomically

RELEASES_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
# Megvii publishes no checksums. Each of these is pinned by at least two unrelated public projects.
SHA256 = {
    "yolox-nano": "cd28f55fbbc1829f99d9ac9b38a16d259a22889739c8728ea877610201feff7b",
    "yolox-tiny": "9de513de589ac98bb92d3bca53b5af7b9acfa9b0bacb831f7999d0f7afaee8f0",
    "yolox-s": "f55ded7181e1b0c13285c56e7790b8f0e8f8db590fe4edb37f0b7f345c913a30",
    "yolox-m": "60076992b32da82951c90cfa7bd6ab70eba9eda243e08b940a396f60ac2d19b6",
    "yolox-l": "1e6b7fa6240375370b2a8a8eab9066b3cdd43fd1d0bfa8d2027fd3a51def2917",
    "yolox-x": "5652330b6ae860043f091b8f550a60c10e1129f416edfdb65c259be6caf355cf",
}
DEFAULT_MODEL = "yolox-s"


def parse_model_name(file: str | os.PathLike[str]) -> str | None:
    """Return `yolox-s` for `YOLOX_s`, or None if `file` exists or is not a model name."""
    name = os.fspath(file).lower().replace("_", "-")
    return name if re.fullmatch(r"e?yolox-[a-z]+", name) and not os.path.isfile(file) else None


def get_official_checkpoint(name: str, hint: str = "") -> Path:
    """Return the cached file, after downloading it from Megvii or `$EYOLOX_WEIGHTS_URL`."""
    if name not in SHA256:
        raise CheckpointError(
            f"There are no published weights for {name}. Use a checkpoint that you have trained, "
            f"or one of the official COCO models: {', '.join(SHA256)}."
        )
    path = get_cache_directory("weights") / f"{name.replace('-', '_')}.pth"
    if not path.is_file():
        url = f"{os.environ.get('EYOLOX_WEIGHTS_URL', RELEASES_URL).rstrip('/')}/{path.name}"
        if re.match(r"\w+://[^/]*@", url):
            raise OptionError("EYOLOX_WEIGHTS_URL contains credentials. Use a URL without them.")
        logger.info(f"Downloading {url} to {path}")
        with write_atomically(path) as temporary_path:
            try:
                if _download_file(url, temporary_path) != SHA256[name]:
                    raise ValueError("its SHA-256 is not that of the official file")
            except (OSError, HTTPException, ValueError) as error:
                raise CheckpointError(
                    f"Cannot download {url}: {error}. To work offline, save a copy as {path}. "
                    f"{hint}".strip()
                ) from error
    return path


def _download_file(url: str, target: Path) -> str:
    """Download `url` to `target`, and return its SHA-256."""
    with urlopen(url, timeout=30) as response, target.open("w+b") as file:
        total_bytes = int(response.headers.get("Content-Length", 0))
        with tqdm.wrapattr(
            response, "read", total=total_bytes, disable=None, leave=False
        ) as source:
            shutil.copyfileobj(source, file)
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest()
