"""Tabulate a study's rows: as text for reading, and as bare numbers for LaTeX and CSV."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean

from attncache.core.settings import NO_SOURCE
from attncache.eval.result import BASE_VARIANT, CONTROLS, EvalResult
from attncache.reports import compare, experiments
from attncache.reports.compare import METRIC_TITLES, MIN_IMAGES, Difference, HeadlineRow, ReportRow
from attncache.reports.experiments import CALIBRATED, UNTRAINED, ExperimentConfig
from attncache.reports.formats import ReportTable, render_csv
from attncache.runs.run_directory import FinishedRun

LEGEND = (
    "Scores are in percent, as mean ± standard deviation over repeats. A difference has its paired "
    "95% bootstrap interval over images in brackets, and then half of its paired 95% interval over "
    f"seeds. It is within noise if either includes zero, or with under {MIN_IMAGES} images."
)
_NUMBERS_LEGEND = (
    "Scores are in percent, and SD is over repeats. Low and High bound a gain's paired 95% "
    "bootstrap interval over images, and Seeds is half of its paired 95% interval over seeds"
)
_BASELINES = (NO_SOURCE, UNTRAINED, BASE_VARIANT, *CONTROLS.values(), CALIBRATED)


def group_rows_by_table(rows: Iterable[ReportRow]) -> list[list[ReportRow]]:
    """Group consecutive `rows` of the same benchmark, protocol and metric."""
    return [list(group) for _, group in groupby(rows, lambda row: (row.scored, row.metric))]


def build_score_table(rows: Sequence[ReportRow]) -> ReportTable:
    table = _build_config_table(rows)
    _add_column(table, METRIC_TITLES[rows[0].metric], map(_format_score, rows))
    _add_differences(table, rows, _format_difference)
    return table


def build_numeric_table(rows: Sequence[ReportRow]) -> ReportTable:
    """Like `build_score_table`, but with one number per cell and one line per baseline."""
    configs = _build_config_table(rows)
    header = [*configs.header, "Score", "SD", "Against", "Gain", "Low", "High", "Seeds"]
    table = ReportTable(f"{configs.caption}. {_NUMBERS_LEGEND}", header)
    for row, cells in zip(rows, configs.rows, strict=True):
        prefix = [*cells, _format_number(row.mean), _format_number(row.sd)]
        if not row.against:
            table.rows.append(prefix + [""] * (len(header) - len(prefix)))
        for name, diff in row.against.items():
            numbers = map(_format_number, (diff.gain, diff.low, diff.high, diff.seed_ci95))
            table.rows.append([*prefix, name, *numbers])
            prefix = [""] * len(prefix)
    return table


def build_headline_table(lines: Sequence[HeadlineRow], with_gains: bool) -> ReportTable:
    """Build a report's first table. The intervals over seeds are only in the plot."""
    rows = [line.row for line in lines]
    benchmarks = list(dict.fromkeys(name for line in lines for name in line.by_benchmark))
    table = _build_config_table(rows)
    table.caption = "mIoU in percent, as the mean over repeats"
    for name in benchmarks:
        _add_column(table, name, (_format_number(line.by_benchmark.get(name)) for line in lines))
    if len(benchmarks) > 1:
        _add_column(table, "Mean", (_format_number(row.mean) for row in rows))
    if with_gains:
        _add_differences(table, rows, lambda d: _format_gain(d) + (" †" if d.within_noise else ""))
    if table.dimmed_cells:
        table.caption += "; † is within the noise from the images or from the seed"
    return table


def build_variant_tables(result: EvalResult) -> list[ReportTable]:
    """Build the tables that `eval` prints for a `result` with SegFix or a primer."""
    metrics = ("miou", "boundary_f") if result.segfix else ("miou",)
    comparison, tables = experiments.ExperimentComparison({ExperimentConfig(""): [result]}), []
    for rows in group_rows_by_table(compare.compare_variants(comparison)):
        if rows[0].metric in metrics:
            tables.append(build_score_table(rows))
            tables[-1].header[0] = f"noise {rows[0].noise:g}" if rows[0].noise else ""
    return tables


def build_cost_table(runs_by_name: Mapping[str, Sequence[FinishedRun]]) -> ReportTable:
    caption = (
        "The cost of one run, in minutes. Extraction is the teachers' time for the fields that it "
        "reads, which runs share. It is blank for live teachers, and where it was not recorded"
    )
    header = ["Experiment", "Extraction", "Training", "Total", "On", "Images/s", "MB/image"]
    table = ReportTable(caption, header)
    for name, runs in runs_by_name.items():
        summary = runs[0].summary
        training = fmean(run.summary.seconds for run in runs) / 60
        extraction = total = None
        teachers = experiments.get_teacher_settings(runs[0])
        if teachers and all(teacher in summary.extraction_seconds for teacher in teachers):
            extraction = sum(summary.extraction_seconds.values()) / 60
            total = extraction + training
        image_count = summary.steps * summary.identity["train.batch_size"]
        megabytes = None if summary.bytes_per_image is None else summary.bytes_per_image / 1e6
        minutes = map(_format_number, (extraction, training, total))
        devices = f"{summary.ranks} × {summary.device}"
        rate = image_count / max(60 * training, 1e-9)
        table.rows.append([name, *minutes, devices, f"{rate:.1f}", _format_number(megabytes)])
    return table


def render_scores_csv(rows: Sequence[ReportRow], random_weights: bool) -> str:
    columns = ("benchmark", "protocol_id", "scored", "metric", "arm", "repeats", "mean", "sd")
    fields = ("gain", "low", "high", "seed_ci95", "within_noise")
    comparisons = {f"{f}_vs_{b.replace(' ', '_')}": (b, f) for b in _BASELINES for f in fields}
    keys = _list_setting_keys(rows)
    lines: list[list[object]] = [[*columns, *comparisons, "random_weights", *keys]]
    for row in rows:
        against = [getattr(row.against.get(b), field, None) for b, field in comparisons.values()]
        values, settings = [getattr(row, name) for name in columns], map(row.settings.get, keys)
        lines.append([*values, *against, random_weights, *settings])
    return render_csv(lines)


def list_baselines(rows: Sequence[ReportRow]) -> list[str]:
    return [name for name in _BASELINES if any(name in row.against for row in rows)]


def _list_setting_keys(rows: Iterable[ReportRow]) -> list[str]:
    return sorted({key for row in rows for key in row.settings})


def _build_config_table(rows: Sequence[ReportRow]) -> ReportTable:
    """Tabulate the experiments' names and settings, leaving inapplicable settings blank."""
    caption = f"{METRIC_TITLES[rows[0].metric]} on {rows[0].scored}"
    table = ReportTable(caption, ["Experiment"], [[row.arm] for row in rows])
    for key in _list_setting_keys(rows):
        cells = (experiments.format_setting_value(row.settings.get(key, "")) for row in rows)
        _add_column(table, key, cells)
    return table


def _add_column(table: ReportTable, title: str, cells: Iterable[str]) -> None:
    table.header.append(title)
    for row, cell in zip(table.rows, cells, strict=True):
        row.append(cell)


def _add_differences(
    table: ReportTable, rows: Sequence[ReportRow], formatter: Callable[[Difference], str]
) -> None:
    """Add one column per baseline to `table`."""
    for name in list_baselines(rows):
        differences = [row.against.get(name) for row in rows]
        for index, difference in enumerate(differences):
            if difference and difference.within_noise:
                table.dimmed_cells.add((index, len(table.header)))
        _add_column(table, f"Against {name}", (formatter(d) if d else "" for d in differences))


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:z.2f}"


def _format_score(row: ReportRow) -> str:
    return f"{row.mean:.2f}" if row.sd is None else f"{row.mean:.2f} ± {row.sd:.2f}"


def _format_gain(difference: Difference) -> str:
    return f"{difference.gain:+z.2f} [{difference.low:+z.2f}, {difference.high:+z.2f}]"


def _format_difference(difference: Difference) -> str:
    parts = [_format_gain(difference)]
    if difference.seed_ci95 is not None:
        parts.append(f"seeds ± {difference.seed_ci95:.2f}")
    if difference.within_noise:
        parts.append("within noise")
    return ", ".join(parts)
