"""Draw user-supplied text with the fonts that matplotlib finds."""

import logging
from contextlib import suppress
from functools import cache
from itertools import groupby

import matplotlib
from PIL import Image, ImageDraw, ImageFont

logger = logging.getLogger(__name__)

CJK_FONT_FAMILIES = (
    *("Noto Sans CJK JP", "Source Han Sans", "WenQuanYi Zen Hei"),  # Linux
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"),  # macOS and Windows
)


def draw_text(image: Image.Image, origin: tuple[float, float], text: str, size: int) -> None:
    """Draw one black line of `size` pixels. `origin` is the (x, y) start of its baseline."""
    x, y = origin
    for part, font in _split_by_font(text, size):
        ImageDraw.Draw(image).text((x, y), part, "black", font, anchor="ls")
        x += font.getlength(part)


def measure_text_width(text: str, size: int) -> float:
    return sum(font.getlength(part) for part, font in _split_by_font(text, size))


def _split_by_font(text: str, size: int) -> list[tuple[str, ImageFont.FreeTypeFont]]:
    parts = groupby(text, _select_font)
    return [("".join(part), ImageFont.truetype(path, size)) for path, part in parts]


def _select_font(character: str) -> str:
    """Return the path of the first font with a glyph for `character`, or else the default font."""
    fonts = _find_fonts()
    for path, code_points in fonts.items():
        if character.isascii() or ord(character) in code_points:
            return path
    _warn_missing_glyph()
    return next(iter(fonts))


@cache
def _find_fonts() -> dict[str, frozenset[int]]:
    """Map font paths to code points. The bundled DejaVu Sans has Latin, Greek and Cyrillic."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    fonts = {}
    for family in ("DejaVu Sans", *matplotlib.rcParams["font.family"], *CJK_FONT_FAMILIES):
        with suppress(ValueError):  # the family is not installed
            path = findfont(FontProperties(family=[family]), fallback_to_default=False)
            fonts[str(path)] = frozenset(get_font(path).get_charmap())
    return fonts


@cache
def _warn_missing_glyph() -> None:
    logger.warning(
        "No font has a glyph for some characters, so they are drawn as boxes. Legend numbers are "
        "0-based line indices of classes.txt. Install Noto Sans CJK, or list another font under "
        "font.family in matplotlibrc; then delete fontlist-*.json in %s.",
        matplotlib.get_cachedir(),
    )
