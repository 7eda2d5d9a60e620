"""Render tables as HTML, Markdown, LaTeX and CSV, with user-supplied text escaped."""

import csv
import html
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader

from attncache.inference.visualization.rendering import render_template

FLOATS_PER_FLUSH = 12
"""LaTeX fails when too many floats are pending."""
ROWS_PER_FLOAT = 42
"""About as many as fit on a page."""
_TEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # a preceding \\ would parse these as arguments
}


@dataclass
class ReportTable:
    """A captioned table of formatted cells."""

    caption: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    dimmed_cells: set[tuple[int, int]] = field(default_factory=set)
    """The row and column of each difference that is within noise."""

    @property
    def lines(self) -> list[list[str]]:
        return [self.header, *self.rows]


def render_html(package: str, template: str, **values: object) -> bytes:
    """Render `template` of `package`. It extends `layout`, which is common to all reports."""
    env = Environment(loader=PackageLoader("attncache.reports"), autoescape=True)
    return render_template(package, template, layout=env.get_template("study.html"), **values)


def render_markdown(title: str, paragraphs: Sequence[str], tables: Iterable[ReportTable]) -> str:
    parts = [f"# {title}", *map(_escape_markdown, paragraphs)]
    for table in tables:
        head, *rows = (" | ".join(map(_escape_markdown, line)) for line in table.lines)
        lines = [head, " | ".join("---" for _ in table.header), *rows]
        parts.append(f"## {_escape_markdown(table.caption)}")
        parts.append("\n".join(f"| {line} |" for line in lines))
    return "\n\n".join(parts) + "\n"


def render_latex(tables: Iterable[ReportTable], remarks: Sequence[str]) -> str:
    """Append `remarks` to every caption, since a table may be used without the others."""
    parts = [r"% Needs \usepackage{booktabs}, and XeLaTeX or LuaLaTeX for non-Latin text."]
    for number, table in enumerate(_split_tables(tables), 1):
        head, *rows = (" & ".join(map(_escape_latex, line)) + r" \\" for line in table.lines)
        columns = [[row[index] for row in table.rows] for index in range(len(table.header))]
        alignment = "".join("r" if all(map(_is_number, cells)) else "l" for cells in columns)
        caption = _escape_latex(" ".join([f"{table.caption}.", *remarks]))
        parts += [r"\begin{table}", r"\centering\footnotesize\setlength{\tabcolsep}{3pt}"]
        parts += [rf"\caption{{{caption}}}\smallskip", rf"\begin{{tabular}}{{{alignment}}}"]
        parts += [r"\toprule", head, r"\midrule", *rows, r"\bottomrule"]
        parts += [r"\end{tabular}", r"\end{table}", ""]
        if number % FLOATS_PER_FLUSH == 0:
            parts += [r"\clearpage", ""]
    return "\n".join(parts)


def render_csv(lines: Iterable[Sequence[object]]) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""

    def escape_cell(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell

    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(escape_cell, line) for line in lines)
    return file.getvalue()


def _split_tables(tables: Iterable[ReportTable]) -> Iterator[ReportTable]:
    for table in tables:
        for start in range(0, len(table.rows) or 1, ROWS_PER_FLOAT):
            caption = f"{table.caption} (continued)" if start else table.caption
            yield ReportTable(caption, table.header, table.rows[start : start + ROWS_PER_FLOAT])


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"|-?[\d.]+(e[+-]\d+)?", cell) is not None


def _escape_markdown(text: str) -> str:
    # An underscore within a word is not emphasis, and brackets form a link only before ( [ or :.
    marks = r"[\\|*`~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]"
    return html.escape(re.sub(marks, r"\\\g<0>", " ".join(text.split())), quote=False)


def _escape_latex(text: str) -> str:
    """Escape markup. TeX rejects control characters, so they are written as code points."""
    escaped = (
        _TEX_ESCAPES.get(char, char) if char.isprintable() else f"{{[U+{ord(char):04X}]}}"
        for char in " ".join(unicodedata.normalize("NFC", text).split())
    )
    return re.sub(r"-(?=-)", "-{}", "".join(escaped))
