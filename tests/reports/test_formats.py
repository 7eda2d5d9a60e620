"""Every format escapes user-supplied text."""

import csv
import html
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from attncache.reports.formats import ReportTable, render_csv, render_latex, render_markdown

NAMES = [
    "<img src=x onerror=alert(1)>",
    "[a](b) ![c](d) [e][f]",
    "*a|b* _c_ snake_case `d` ~~e~~",
    r"\input{x} 100% $y$ #1 &amp; a^b",
    'é ß ą þ ж 猫 🐈 -- "q"',
    "=1+1",
]
TABLE = ReportTable(" ".join(NAMES), ["Run", NAMES[1]], [[name, "-1.00"] for name in NAMES])


def test_markdown_renders_names_literally():
    renderer = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    page = renderer.render(render_markdown("Title", [f"The run {name}" for name in NAMES], [TABLE]))
    assert f"<h2>{html.escape(TABLE.caption)}</h2>" in page
    for name in map(html.escape, NAMES):
        assert f"<td>{name}</td>" in page
        assert f"<p>The run {name}</p>" in page


def test_csv_preserves_names_and_escapes_formulas():
    (cells,) = csv.reader([render_csv([[*NAMES, -1]])])
    assert cells == [*NAMES[:-1], "'=1+1", "-1"]


def test_latex_escapes_markup_and_preserves_unicode():
    text = render_latex(
        [ReportTable("T", ["Run", "Path"], [["[a] <b> c|d é ж 猫 \x00", r"\input{x}"]])], []
    )
    assert r"{[}a{]} \textless{}b\textgreater{} c\textbar{}d é ж 猫 {[U+0000]}" in text
    assert r"\textbackslash{}input\{x\}" in text


@pytest.mark.skipif(not shutil.which("xelatex"), reason="xelatex is not on PATH")
def test_latex_compiles_with_any_letters_and_many_tables(tmp_path):
    letters = [["".join(map(chr, range(start, start + 16)))] for start in range(0, 0x450, 16)]
    tables = [
        TABLE,
        ReportTable("Letters", ["Run"], letters),
        *(ReportTable("T", ["x"]) for _ in range(80)),
    ]
    (tmp_path / "report.tex").write_text(render_latex(tables, NAMES))
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{report}\end{document}"
    )
    command = ["xelatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert process.returncode == 0, process.stdout.decode(errors="replace")[-2000:]
    assert b"Float too large" not in process.stdout
