"""Report of FOCUS runs: their differing settings, and their scores on each mask set."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from attncache.core.formatting import format_count
from attncache.methods.focus.records import SCORES_FILES, SavedScores
from attncache.reports import formats, plots, tables
from attncache.reports.experiments import find_differing_keys, format_setting_value
from attncache.reports.formats import ReportTable
from attncache.reports.write import PAGE_FILE, RANDOM_WEIGHTS_NOTE, RenderedReport
from attncache.runs.run_directory import FinishedRun

METRICS = {
    "s_measure": "S",
    "e_mean": "Mean E",
    "f_max": "Best F",
    "f_weighted": "Weighted F",
    "mae": "MAE",
    "ber": "BER, %",
}


def render_report(directory: Path, finished: Sequence[FinishedRun]) -> RenderedReport:
    runs = {_format_run_name(run, directory): run for run in finished}
    notes = [RANDOM_WEIGHTS_NOTE] if any(run.summary.random_weights for run in finished) else []
    notes.append("Each run has one seed and no interval, so small differences may be noise.")
    by_masks: dict[str, ReportTable] = {}
    rows: list[list[object]] = [["masks", "images", "run", "binary", *METRICS, "random_weights"]]
    for name, run in runs.items():
        paths = sorted(run.path.glob(SCORES_FILES.format("*")))
        if not paths:
            notes.append(f"The run {name} has no scores. Give attncache focus eval --run.")
        for scores in map(SavedScores.read, paths):
            digest, values = scores.masks_digest, [getattr(scores, key) for key in METRICS]
            caption = f"Scores on {format_count(scores.images, 'mask')} ({digest})"
            table = by_masks.setdefault(caption, ReportTable(caption, ["Run", *METRICS.values()]))
            title = f"{name}, binary" if scores.binary else name
            table.rows.append([title, *(f"{value:.3f}" for value in values)])
            row = [digest, scores.images, name, scores.binary, *values, scores.random_weights]
            rows.append(row)

    sections = [*by_masks.values(), *_build_settings_tables(runs)]
    repeats = {name: [run] for name, run in runs.items()}
    costs = tables.build_cost_table(repeats)
    curves = plots.plot_loss_curves(repeats)
    context = {"notes": notes, "tables": sections, "curves": curves, "costs": costs}
    page = formats.render_html("attncache.methods.focus", "report.html", **context)
    texts = {
        "report.md": formats.render_markdown("Foreground segmentation", notes, [*sections, costs]),
        "report.csv": formats.render_csv(rows),
        "report.tex": formats.render_latex([*sections, costs], notes),
    }
    files = {PAGE_FILE: page} | {name: text.encode() for name, text in texts.items()}
    return RenderedReport(files, list(by_masks.values()), notes)


def _format_run_name(run: FinishedRun, directory: Path) -> str:
    path = directory.resolve().name if run.path == directory else run.path.relative_to(directory)
    return os.fsencode(path).decode(errors="backslashreplace")


def _build_settings_tables(runs: Mapping[str, FinishedRun]) -> list[ReportTable]:
    """Return one table if any setting differs, with digests truncated to 12 characters."""
    identities = [run.summary.identity for run in runs.values()]
    rows = []
    for key in find_differing_keys(identities):
        values = (format_setting_value(identity.get(key)) for identity in identities)
        rows.append([key, *(re.sub("^([0-9a-f]{12})[0-9a-f]{52}$", r"\1", v) for v in values)])
    return [ReportTable("Settings that differ", ["Setting", *runs], rows)] if rows else []
