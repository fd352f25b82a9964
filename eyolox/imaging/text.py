"""Rendering of text lines as images."""

import math
import re
import unicodedata
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from eyolox.filesystem import escape_surrogates
from eyolox.imaging.fonts import split_font_runs
from eyolox.imaging.images import ImageBGR

Color = tuple[int, ...]

_MAX_LENGTH = 80
_load_font = lru_cache(maxsize=64)(ImageFont.truetype)


def render_text(text: str, text_px: int, background: Color) -> ImageBGR:
    """Render one line. Numbers are cached apart from words, because they change in each frame."""
    text = unicodedata.normalize("NFC", " ".join(escape_surrogates(text).split()))[:_MAX_LENGTH]
    segments = [f" {segment}" for segment in re.split(r" (?=#?[\d.]+%?(?: |$))", text)]
    return np.hstack([_render_segment(s, text_px, background) for s in [*segments, " "]])


@lru_cache(maxsize=4096)
def _render_segment(text: str, text_px: int, background: Color) -> ImageBGR:
    runs = [(_load_font(path, text_px), run) for path, run in split_font_runs(text)]
    advances = [font.getlength(run) for font, run in runs]
    patch = Image.new("RGB", (math.ceil(sum(advances)), round(1.4 * text_px)), background)
    blue, green, red = background
    text_color = "black" if 0.114 * blue + 0.587 * green + 0.299 * red > 120 else "white"
    x = 0.0
    for (font, run), advance in zip(runs, advances, strict=True):
        ImageDraw.Draw(patch).text((x, round(1.05 * text_px)), run, text_color, font, anchor="ls")
        x += advance
    return np.asarray(patch)
