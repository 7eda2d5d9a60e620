import numpy as np
import pytest
from PIL import Image

from attncache import AttncacheError, extract_cache, show_cache
from attncache.reports.targets.show import _render_sheet
from tests.support import make_image

NAME = '<img src=x onerror="document.title=1"><!--<script>&.png'


@pytest.mark.parametrize("padding", [True, False])
def test_page_shows_the_hovered_row_at_the_selected_weight(page, tmp_path, padding):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate([NAME, "b.png"]):
        make_image(seed, (120, 90)).save(tmp_path / "in" / name)
    options = {"recipe": "tiny", "teachers": ["dino", "sam", "ijepa"]}
    cache = extract_cache(
        tmp_path / "in", tmp_path / "cache", overrides={"view.padding": padding}, **options
    )
    show_cache(cache.path, tmp_path / "out")
    page.goto((tmp_path / "out/cache.html").as_uri())
    page.wait_for_selector("body[data-image='0']")
    assert page.locator("option").all_text_contents() == [NAME, "b.png"]
    assert page.title().startswith("attncache")
    assert page.locator("canvas").count() == 11
    page.select_option("#image", index=1)
    page.wait_for_selector("body[data-image='1']")

    def get_position(row, column):
        side = page.locator("#similarity canvas").bounding_box()["width"] / 4
        return {"position": {"x": (column + 0.5) * side, "y": (row + 0.5) * side}}

    def read_panel(panel):
        return page.locator(f"#{panel} canvas").evaluate("canvas => canvas.toDataURL()")

    features, attention = (cache.read(name, "b.png").astype(float) for name in ("dino", "sam"))
    if not padding:  # three rows of four
        features, attention = features[:12], attention[:12, :12]
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    similarity = unit @ unit.T
    for row, column, weight in ((0, 3, 0.3), (2, 1, 0.9)):
        before = read_panel("attention-sam")
        page.hover("#similarity canvas", **get_position(row, column))
        page.fill("#weight", str(weight))
        assert page.text_content("#patch") == f"row {row}, column {column}"
        assert read_panel("attention-sam") != before
        rows = dict(page.evaluate("Object.entries(computeRows()).map(([k, v]) => [k, [...v]])"))
        target = weight * attention @ similarity + (1 - weight) * similarity
        np.fill_diagonal(target, 1)
        patch = 4 * row + column
        np.testing.assert_allclose(rows["similarity"], similarity[patch], atol=0.005)
        np.testing.assert_allclose(rows["attention-sam"], attention[patch], rtol=0.05)
        np.testing.assert_allclose(rows["target-sam"], target[patch], atol=0.01)
        np.testing.assert_allclose(rows["change-sam"], (target - similarity)[patch], atol=0.01)

    assert read_panel("target-sam") != read_panel("similarity")
    page.fill("#weight", "0")
    assert read_panel("target-sam") == read_panel("similarity")
    page.click("#thumbnail canvas", **get_position(1, 1))
    page.hover("#thumbnail canvas", **get_position(0, 0))
    page.keyboard.press("ArrowRight")
    assert page.text_content("#patch") == "row 1, column 2 (held)"


def test_sheet_has_a_panel_for_every_source_and_target(cache_in_each_format, tmp_path):
    outputs = show_cache(cache_in_each_format.path, tmp_path, count=2)
    sheet = np.asarray(Image.open(outputs.sheet))
    assert (outputs.ids, sheet.shape[1] // 260) == (["00.png", "03.png"], 2 + 3 * 4)
    assert len({sheet[50:250, 4 + 260 * n :][:, :256].tobytes() for n in range(14)}) == 14


def test_sheet_renders_non_ascii_ids():
    sheets = {_render_sheet([(name, {"Image": make_image(0)})], False).tobytes() for name in "éêжд"}
    assert len(sheets) == 4


def test_missing_ids_and_unrelated_directories_are_refused(cache, images_copy, tmp_path):
    with pytest.raises(AttncacheError, match=r"cat\.png"):
        show_cache(cache.path, tmp_path / "out", ids=["cat.png"])
    with pytest.raises(AttncacheError, match=r"cache\.html"):
        show_cache(cache.path, images_copy)
    assert not (tmp_path / "out").exists()
