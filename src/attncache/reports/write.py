"""`attncache report`: select the report for a directory's runs, and write its files."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from attncache.core.errors import AttncacheError
from attncache.core.io.outputs import OutputDirectory
from attncache.reports.compare import ReportRow
from attncache.reports.formats import ReportTable
from attncache.runs.run_directory import find_runs

PAGE_FILE, PLOT_FILE = "report.html", "report.pdf"
RANDOM_WEIGHTS_NOTE = "Some of the weights are random, so the metrics are meaningless."
_REPORTS = {"student": "attncache.reports.ablation", "focus": "attncache.methods.focus.report"}
"""By the kind of run, the module that defines `render_report`. The first kind with runs is used."""


@dataclass(frozen=True)
class RenderedReport:
    """A report before it is written."""

    files: dict[str, bytes]
    summary: list[ReportTable]
    notes: list[str]
    rows: list[ReportRow] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    """A report's paths and contents."""

    page: str
    tables: list[str]
    """The other files."""
    rows: list[ReportRow]
    notes: list[str]
    summary: dict[str, list[list[str]]]
    """The main tables by their captions, as lines of cells."""


def write_report(folder: str | Path, out: str | Path | None = None) -> Report:
    """Compare the finished runs below `folder`, and write the page, the plot and the tables.

    Args:
        out: By default `folder` itself. An earlier report there is replaced, unless it was edited.
    """
    folder = Path(folder).expanduser()
    out = folder if out is None else Path(out).expanduser()
    rendered, outputs = _render_report(folder), OutputDirectory(out)
    outputs.check_can_overwrite(rendered.files)
    for name, content in rendered.files.items():
        outputs.write_file(name, content)
    if PLOT_FILE not in rendered.files:
        outputs.remove_file(PLOT_FILE)
    table_paths = [str(out / name) for name in rendered.files if name != PAGE_FILE]
    summary = {table.caption: table.lines for table in rendered.summary}
    return Report(str(out / PAGE_FILE), table_paths, rendered.rows, rendered.notes, summary)


def _render_report(directory: Path) -> RenderedReport:
    for kind, module in _REPORTS.items():
        if runs := find_runs(directory, kind):
            return import_module(module).render_report(directory, runs)
    raise AttncacheError(f"There is no finished run in {directory}. Run `attncache ablate` first.")
