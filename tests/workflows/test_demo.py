import base64
import io
import re

import pytest
from PIL import Image

from attncache import AttncacheError, open_cache, run_demo
from tests.support import make_image


@pytest.mark.parametrize(("recipe", "column_count"), [("tiny", 3), ("quick-tiny", 4)])
def test_demo_shows_held_out_images_and_is_repeatable(
    images_copy, tmp_path, offline, recipe, column_count
):
    make_image(9, (400, 3)).save(images_copy / "<b>&.png")
    options = {"images": images_copy, "recipe": recipe, "classes": "<i>cat, dog"}
    result = run_demo(tmp_path / "demo", **options)
    page = (tmp_path / "demo/report.html").read_text()
    assert "&lt;b&gt;&amp;.png" in page and "&lt;i&gt;cat" in page
    assert "weights are random" in page
    trained, held_out = (open_cache(tmp_path / "demo" / name).ids for name in ("cache", "shown"))
    assert (len(trained), held_out) == (6, ["06.png", "<b>&.png"])
    maps = re.findall(r'src="data:image/png;base64,([^"]+)"', page)
    assert (list(result.runs), len(maps)) == (["none"], 2 * 4)
    assert page.count("src=") - len(maps) == page.count("data:image/jpeg") == 2 * column_count
    assert all(max(Image.open(io.BytesIO(base64.b64decode(p))).size) == 256 for p in maps)
    assert run_demo(tmp_path / "demo", **options) == result
    with pytest.raises(AttncacheError, match=r"demo\b.*--out"):
        run_demo(tmp_path / "demo", recipe=recipe)

    (tmp_path / "demo/report.html").write_text("my notes")
    with pytest.raises(AttncacheError, match=r"report\.html"):
        run_demo(tmp_path / "demo", **options)
