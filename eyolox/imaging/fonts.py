"""Font selection: matplotlib's DejaVu Sans, with the system's fonts as the fallback."""

from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path

import matplotlib
from loguru import logger
from matplotlib.ft2font import FT2Font

DEFAULT_FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")


@cache
def get_display_name(name: str, class_id: int) -> str:
    """Return `name`, or `class_id` if no installed font covers its characters."""
    if all(_find_font(character) for character in name if character.isprintable()):
        return name
    logger.warning(
        f"No installed font has the characters of {name!r}, so images show its class id, "
        f"{class_id}. Install the Noto fonts (on Debian: fonts-noto-core and fonts-noto-cjk)."
    )
    return str(class_id)


def split_font_runs(text: str) -> list[tuple[Path, str]]:
    """Split `text` into runs, each with a font file that covers its characters."""
    fonts, current_font = [], DEFAULT_FONT
    for character in text:
        # Spaces, digits and combining marks stay in the run, so that shaping sees full words.
        if character.isalpha() or ord(character) not in _get_code_points(current_font):
            current_font = _find_font(character) or current_font
        fonts.append(current_font)
    runs = groupby(zip(fonts, text, strict=True), key=lambda pair: pair[0])
    return [(font, "".join(character for _, character in run)) for font, run in runs]


@cache
def _find_font(character: str) -> Path | None:
    if (code_point := ord(character)) in _get_code_points(DEFAULT_FONT):
        return DEFAULT_FONT
    return next((p for p in _list_system_fonts() if code_point in _get_code_points(p)), None)


@cache
def _list_system_fonts() -> list[Path]:
    """Return the font files, regular sans-serif ones first."""
    from matplotlib.font_manager import findSystemFonts

    # macOS's LastResort claims every character, and draws a placeholder.
    paths = [Path(file) for file in findSystemFonts() if "LastResort" not in file]
    return sorted(paths, key=lambda p: ("Sans" not in p.name, "Regular" not in p.name, p))


@cache
def _get_code_points(path: Path) -> frozenset[int]:
    with suppress(OSError, RuntimeError):  # a system's fonts include some that FreeType rejects
        if (font := FT2Font(str(path))).scalable:
            return frozenset(font.get_charmap())
    return frozenset()
