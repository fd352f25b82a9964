"""The build: fetch the official YOLOX release, patch it, and put it inside our package."""

import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import patch_ng
from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel
from unearth import PackageFinder

CHECKOUT = Path(__file__).resolve().parent
sys.path.insert(0, str(CHECKOUT))

from eyolox.upstream import ROOT, STAMP, compute_stamp  # noqa: E402

RELEASE = "yolox-0.3.0"
SHA256 = "1b8ee68846434408c40074f0806259fe3b9387181e562dbc435ea666533d8d08"
BUNDLED_DIRECTORIES = ("yolox", "tools", "exps")
CHANGE_NOTICE = "# Modified for EYOLOX: see _upstream/patches.\n"
REQUIREMENT_FILES = {
    "all": ["requirements-runtime.txt", "requirements.txt"],
    "runtime": ["requirements-runtime.txt"],
}

# A finder and not a path entry, because a path entry would shadow a user's editable YOLOX.
PTH_NAME = "zz_eyolox_upstream.pth"
PTH_LINE = (
    "import sys; sys.meta_path.append(type('BundledYoloxFinder', (), {'find_spec': staticmethod("
    "lambda name, path=None, target=None: "
    "__import__('eyolox.upstream').upstream.find_spec() if name == 'yolox' else None)})())\n"
)


def fetch_release(directory: Path) -> Path:
    """Return the release archive: `$EYOLOX_YOLOX_SDIST`, or a download from the package index."""
    if local_path := os.environ.get("EYOLOX_YOLOX_SDIST"):
        archive = Path(local_path)
    else:
        index_url = os.environ.get("PIP_INDEX_URL") or "https://pypi.org/simple/"
        finder = PackageFinder(index_urls=[index_url], no_binary=["yolox"])
        package = finder.find_best_match(RELEASE.replace("-", "==")).best
        if package is None:
            raise RuntimeError(
                f"{RELEASE}.tar.gz is not on the package index, or the index can't be reached. "
                "Set PIP_INDEX_URL to another, or EYOLOX_YOLOX_SDIST to a copy of the file."
            )
        finder.download_and_unpack(package.link, directory / "unverified", download_dir=directory)
        archive = directory / package.link.filename
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        raise RuntimeError(f"{archive} is not the official {RELEASE}.tar.gz: its SHA-256 differs.")
    return archive


def unpack_release(directory: Path) -> Path:
    """Unpack the unpatched source tree in `directory`, and return its path."""
    with tarfile.open(fetch_release(directory)) as archive:
        archive.extractall(directory)
    return directory / RELEASE


def apply_patches(source: Path, patches: Path) -> None:
    patched_files: set[str] = set()
    for path in sorted(patches.glob("*.patch")):
        patch = patch_ng.fromstring(path.read_text("utf-8").encode())
        if not patch or not patch.apply(root=str(source)):
            raise RuntimeError(f"{path} does not apply to {RELEASE}.")
        patched_files.update(item.target.decode().removeprefix("b/") for item in patch.items)
    if not patched_files:
        raise RuntimeError(f"{patches} holds no patches: this source tree is incomplete.")
    for name in patched_files:
        with (source / name).open("a", encoding="utf-8") as file:
            file.write(CHANGE_NOTICE)


def build_upstream() -> None:
    target, patches = ROOT, CHECKOUT / "patches"
    with tempfile.TemporaryDirectory() as temporary_directory:
        source = unpack_release(Path(temporary_directory))
        apply_patches(source, patches)
        shutil.rmtree(target, ignore_errors=True)
        for name in BUNDLED_DIRECTORIES:
            shutil.copytree(source / name, target / name)
    shutil.copytree(patches, target / "patches")
    for name in ("LICENSE", "NOTICE"):
        shutil.copy(CHECKOUT / name, target)
    (target / STAMP).write_text(compute_stamp(patches), "utf-8")  # last: marks a complete copy


class BuildWithUpstream(build_py):
    def run(self) -> None:
        if self.editable_mode:  # the install command's directory becomes the wheel
            site_directory = Path(self.get_finalized_command("install").install_lib)
        else:
            build_upstream()
            site_directory = Path(self.build_lib)
            shutil.rmtree(site_directory / "eyolox", ignore_errors=True)  # an earlier build's files
            super().run()
            ignore_bytecode = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT, site_directory / "eyolox/_upstream", ignore=ignore_bytecode)
            # `eyolox compare --table` runs these.
            shutil.copytree(
                CHECKOUT / "exps", site_directory / "eyolox/_exps", ignore=ignore_bytecode
            )
        (site_directory / PTH_NAME).write_text(PTH_LINE, "utf-8")


class EditableWithUpstream(editable_wheel):
    def run(self) -> None:
        build_upstream()  # not in `build_py`, whose errors an editable install swallows
        super().run()


def read_requirements() -> list[str]:
    """`$EYOLOX_INSTALL` selects a subset, since an extra could only add requirements."""
    install_mode = os.environ.get("EYOLOX_INSTALL") or "all"
    if install_mode not in REQUIREMENT_FILES:
        raise RuntimeError(
            f"EYOLOX_INSTALL is {' or '.join(REQUIREMENT_FILES)}, not {install_mode!r}."
        )
    text = "\n".join(
        (CHECKOUT / file).read_text("utf-8") for file in REQUIREMENT_FILES[install_mode]
    )
    names = (line.partition("#")[0].strip() for line in text.splitlines())
    return [name for name in names if name and not name.startswith("-")]


if __name__ == "__main__":
    setup(
        install_requires=read_requirements(),
        cmdclass={"build_py": BuildWithUpstream, "editable_wheel": EditableWithUpstream},
    )
