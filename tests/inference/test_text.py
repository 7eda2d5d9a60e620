"""Font lookup. Matplotlib's bundled STIXGeneral has "の", so it substitutes for a CJK font."""

import pytest
from matplotlib import rc_context
from PIL import Image

from attncache.inference.visualization import text

UNASSIGNED_CHARACTER = "\U000d0000"


@pytest.fixture(autouse=True)
def without_cjk_fonts(monkeypatch):
    monkeypatch.setattr(text, "CJK_FONT_FAMILIES", ("Not Installed",))
    text._find_fonts.cache_clear()
    text._warn_missing_glyph.cache_clear()
    yield
    text._find_fonts.cache_clear()


def render_text(characters):
    image = Image.new("RGB", (60, 30), "white")
    text.draw_text(image, (2, 22), characters, 20)
    return image.tobytes()


def test_latin_greek_and_cyrillic_need_no_system_font(caplog):
    assert len(set(map(render_text, "eéêßλвд"))) == 7
    assert not caplog.records


def test_missing_glyphs_log_one_warning(caplog):
    assert render_text("aの") == render_text("a鸟") == render_text(f"a{UNASSIGNED_CHARACTER}")
    (record,) = caplog.records
    assert "font.family" in record.message


def test_installed_cjk_family_supplies_missing_glyphs(monkeypatch, caplog):
    monkeypatch.setattr(text, "CJK_FONT_FAMILIES", ("Not Installed", "STIXGeneral"))
    actual = render_text("aの")
    assert not caplog.records
    assert actual != render_text(f"a{UNASSIGNED_CHARACTER}")


def test_matplotlib_font_family_supplies_missing_glyphs(caplog):
    with rc_context({"font.family": ["STIXGeneral"]}):
        actual = render_text("aの")
    assert not caplog.records
    assert actual != render_text(f"a{UNASSIGNED_CHARACTER}")
