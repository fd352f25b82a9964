"""The patched YOLOX in `eyolox/_upstream`. Its patches call this package's modules."""

import hashlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from eyolox.errors import EyoloxError

ROOT = Path(__file__).resolve().parents[1] / "_upstream"
STAMP = "PATCHED"


def compute_stamp(patches: Path) -> str:
    """Return the contents of the stamp file for a copy built with `patches`."""
    return "".join(
        f"{hashlib.sha256(patch.read_text('utf-8').encode()).hexdigest()}  {patch.name}\n"
        for patch in sorted(patches.glob("*.patch"))
    )


def verify_installation() -> None:
    """Raise if the bundled YOLOX is missing, or was built from different patches."""
    checkout = ROOT.parents[1]
    patches = (checkout if (checkout / "setup.py").is_file() else ROOT) / "patches"
    stamp = ROOT / STAMP
    if not stamp.is_file() or stamp.read_text("utf-8") != compute_stamp(patches):
        raise EyoloxError(
            f"The YOLOX in {ROOT} is missing or lacks the current patches. "
            "Install again from the checkout: pip install -e ."
        )


def require_torch(feature: object) -> None:
    if importlib.util.find_spec("torch") is None:
        raise EyoloxError(
            f"{feature} needs torch, and this install runs only exports. Use a file from `eyolox "
            "export`, or install everything: pip install . without EYOLOX_INSTALL."
        )


def activate() -> None:
    """Make `import yolox` find the bundled copy first, in this process and its children."""
    verify_installation()
    module = sys.modules.get("yolox")
    if module is not None and ROOT not in Path(module.__file__ or "").resolve().parents:
        raise EyoloxError(
            f"Another YOLOX is already imported, from {module.__file__}, without our patches. "
            "Call eyolox.upstream.activate() before anything imports yolox."
        )
    if sys.path[0] != str(ROOT):
        sys.path.insert(0, str(ROOT))


def find_spec() -> ModuleSpec | None:
    """The fallback finder for `import yolox`, which the installed `.pth` file registers last."""
    verify_installation()
    return PathFinder.find_spec("yolox", [str(ROOT)])
