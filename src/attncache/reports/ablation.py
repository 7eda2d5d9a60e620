"""The report of an ablation: one page, one plot, and tables for a paper."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from attncache.core.config import flatten_dict
from attncache.core.formatting import format_count
from attncache.core.settings import NO_SOURCE, RANDOM_WEIGHTS
from attncache.eval.result import EvalResult
from attncache.reports import compare, experiments, formats, plots, tables
from attncache.reports.compare import MEAN_MIOU, OFFSET_METRIC_TITLES, ReportRow
from attncache.reports.experiments import CALIBRATED, UNTRAINED, AblationStudy, ExperimentComparison
from attncache.reports.write import PAGE_FILE, PLOT_FILE, RANDOM_WEIGHTS_NOTE, RenderedReport
from attncache.runs.run_directory import FinishedRun

_SETUP_TITLES = {
    "student.model": "CLIP",
    "mpvit.model": "MPViT",
    "student.attention": "Dense head",
    "view.grid": "Grid",
    "loss.refine_weight": "Weight of the refinement, w",
    "loss.pooling_temperature": "Pooling temperature",
    "train.lr": "Learning rate",
    "train.head_rate": "Projection learning rate multiplier",
    "train.batch_size": "Batch",
}


def render_report(directory: Path, runs: Sequence[FinishedRun]) -> RenderedReport:
    study = experiments.read_study(directory, runs)
    runs_by_name = {str(config): repeats for config, repeats in study.experiments.items()}
    runs = [run for repeats in runs_by_name.values() for run in repeats]
    comparisons = study.comparisons + study.addons
    results = [result for item in comparisons for result in chain(*item.results.values())]
    random_weights = any(run.summary.random_weights for run in runs)
    random_weights |= any(result.random_weights for result in results)
    notes = [RANDOM_WEIGHTS_NOTE] if random_weights else []
    notes += _collect_notes(study, runs, results)

    lines = compare.build_headline_rows(study.comparisons)
    benchmark_rows = [compare.compare_experiments(item) for item in study.comparisons]
    addon_rows = [compare.compare_variants(item) for item in study.addons]
    rows = [line.row for line in lines if line.row.metric == MEAN_MIOU]
    rows += chain(*benchmark_rows, *addon_rows)
    summary = [tables.build_headline_table(lines, with_gains=True)] if lines else []
    plot = plots.plot_differences([line.row for line in lines], random_weights)
    setup, costs = _build_setup_table(study, runs), tables.build_cost_table(runs_by_name)

    page = formats.render_html(
        "attncache.reports",
        "ablation.html",
        notes=notes,
        summary=summary,
        differences=plot and plots.to_data_url(plot),
        differences_legend=plots.DIFFERENCES_LEGEND,
        setup=setup,
        legend=tables.LEGEND,
        benchmarks=list(map(_describe_benchmark, study.comparisons, benchmark_rows)),
        addons=list(map(_describe_addon, study.addons, addon_rows)),
        curves=plots.plot_loss_curves(runs_by_name),
        costs=costs,
    )
    groups = tables.group_rows_by_table(rows)
    text_tables = [*summary, setup, *map(tables.build_score_table, groups), costs]
    numeric_tables = [tables.build_headline_table(lines, with_gains=False)] if lines else []
    numeric_tables += [setup, *map(tables.build_numeric_table, groups), costs]
    texts = {
        "report.md": formats.render_markdown("Ablation", [*notes, tables.LEGEND], text_tables),
        "report.csv": tables.render_scores_csv(rows, random_weights),
        "report.tex": formats.render_latex(numeric_tables, notes),
        "report-classes.csv": _render_classes_csv(study.comparisons),
    }
    files = {PAGE_FILE: page} | {name: text.encode() for name, text in texts.items()}
    if plot:
        files[PLOT_FILE] = plots.to_pdf_bytes(plot)
    for group in tables.group_rows_by_table(chain(*addon_rows)):
        if group[0].metric in ("miou", "boundary_f") and not group[0].noise:
            summary.append(tables.build_score_table(group))
    return RenderedReport(files, summary, notes, rows)


def _collect_notes(
    study: AblationStudy, runs: Sequence[FinishedRun], results: Sequence[EvalResult]
) -> list[str]:
    notes = list(study.notes)
    if len(runs) == len(study.experiments):
        notes.append("Each experiment ran once, so the variance between seeds is not measured.")
    if len({run.summary.device for run in runs}) > 1:
        notes.append("The runs used different device types, and so possibly different precisions.")
    notes += dict.fromkeys(note for result in results for note in result.notes)
    if not results:
        notes.append("No benchmark has been scored. Pass attncache ablate --benchmark and --data.")
    return notes


def _build_setup_table(study: AblationStudy, runs: Sequence[FinishedRun]) -> formats.ReportTable:
    """Tabulate the training settings. A setting that varies between `runs` lists every value."""
    values_by_title: dict[str, dict[str, None]] = {}

    def add_value(title: str, value: Any) -> None:
        values_by_title.setdefault(title, {})[experiments.format_setting_value(value)] = None

    recipes = [flatten_dict(run.read_recipe()) for run in runs]
    for key, title in _SETUP_TITLES.items():
        for run, recipe in zip(runs, recipes, strict=True):
            if key in recipe and experiments.affects_source(key, run.source):
                add_value(title, recipe[key])
    for run in runs:
        add_value("Steps", run.summary.steps)
        add_value("Training images", run.summary.images)
    add_value("Repeats", len(runs) // len(study.experiments))
    for run, recipe in zip(runs, recipes, strict=True):
        for name, teacher in experiments.get_teacher_settings(run).items():
            add_value(f"Teacher {name}", _format_teacher(teacher, recipe))
            if second := teacher.get("ensemble"):
                add_value(f"Second model of {name}", _format_teacher(second, recipe))
    rows = [[title, ", ".join(values)] for title, values in values_by_title.items()]
    caption = f"The training of {format_count(len(study.experiments), 'experiment')}"
    return formats.ReportTable(caption, ["Setting", "Value"], rows)


def _format_teacher(teacher: dict[str, Any], recipe: dict[str, Any]) -> str:
    """Name the model of `teacher` without local paths. One without `weights` is the frozen CLIP."""
    weights = teacher.get("weights", recipe["student.weights"])
    if weights.startswith(("hf:", "timm:")) and "weights" in teacher:
        return weights
    model = teacher.get("model", "its usual model") if "weights" in teacher else "the frozen CLIP"
    return f"{model}, with random weights" if weights == RANDOM_WEIGHTS else model


def _average_ious(results: list[EvalResult]) -> dict[str, float | None]:
    ious = {
        name: [iou for result in results if (iou := result.per_class[name]) is not None]
        for name in results[0].per_class
    }
    return {name: fmean(values) if values else None for name, values in ious.items()}


def _render_classes_csv(comparisons: Sequence[ExperimentComparison]) -> str:
    keys = sorted({key for item in comparisons for c in item.results for key in c.settings})
    lines: list[list[object]] = [["benchmark", "protocol_id", "arm", "class", "iou", *keys]]
    for comparison in comparisons:
        for config, results in comparison.results.items():
            prefix = [results[0].benchmark, results[0].protocol_id, config.name]
            settings = [config.settings.get(key) for key in keys]
            lines += [[*prefix, *entry, *settings] for entry in _average_ious(results).items()]
    return formats.render_csv(lines)


def _describe_benchmark(comparison: ExperimentComparison, rows: list[ReportRow]) -> dict[str, Any]:
    ious = {config: _average_ious(results) for config, results in comparison.results.items()}
    baseline = next((config for config in ious if config.name == NO_SOURCE), next(iter(ious)))
    details = {config: results[0].details for config, results in comparison.results.items()}
    # Results of the first release rendered previews in other colours, and did not record them.
    newest = comparison.results[max(details, key=lambda config: details[config].colours)][0]
    colours, classes = newest.details.colours, []
    for name, colour in zip_longest(newest.per_class, colours):
        if all(iou[name] is None for iou in ious.values()):
            continue
        base = ious[baseline][name] or 0
        gains = {key: (iou[name] or 0) - base for key, iou in ious.items() if key != baseline}
        trained = [gains[config] for config in gains if config.name not in (UNTRAINED, CALIBRATED)]
        order = fmean(trained) if trained else base
        classes.append({"name": name, "colour": colour, "iou": base, "gains": gains, "by": order})
    groups = tables.group_rows_by_table(rows)
    return {
        "result": newest,
        "tables": {group[0].metric: tables.build_score_table(group) for group in groups},
        "baseline": baseline,
        "classes": sorted(classes, key=lambda entry: -entry["by"]),
        "previews": {config: d.previews for config, d in details.items() if d.colours == colours},
    }


def _describe_addon(comparison: ExperimentComparison, rows: list[ReportRow]) -> dict[str, Any]:
    result, groups = comparison.reference_result, tables.group_rows_by_table(rows)
    return {
        "title": " and ".join(result.list_addon_titles()),
        "result": result,
        "tables": [(group[0], tables.build_score_table(group)) for group in groups],
        "offsets": {
            OFFSET_METRIC_TITLES[name]: value
            for name, value in result.segfix.items()
            if value is not None and name != "share_of_ceiling"  # this one varies by experiment
        },
    }
