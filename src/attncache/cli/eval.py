"""`attncache eval` and `attncache segment`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import attncache
from attncache.cli import options
from attncache.cli.printing import RANDOM_WEIGHTS_NOTICE, print_message, print_table
from attncache.core.formatting import format_count
from attncache.runtime.ranks import get_rank_partition

if TYPE_CHECKING:
    from attncache.eval.evaluate import EvaluateOptions
    from attncache.eval.result import EvalResult

app = typer.Typer()


@app.command("eval")
def evaluate(
    benchmark: Annotated[
        list[str], Option(help="Such as voc21, coco-stuff or folder. Repeatable.")
    ],
    data: Annotated[list[Path], Option(help="One directory for all benchmarks, or one for each.")],
    run: Annotated[Path | None, Argument(help="A run, checkpoint, export or weights file.")] = None,
    untrained: Annotated[str | None, Option(metavar="RECIPE", help="Score its student.")] = None,
    predictions: Annotated[Path | None, Option(help="Score this directory of index PNGs.")] = None,
    protocol: options.Protocol = None,
    overrides: options.Overrides = None,
    classes: options.Classes = None,
    examples: options.Examples = None,
    split: options.Split = "val",
    limit: options.Limit = None,
    labelled_only: options.LabelledOnly = False,
    blend: options.Blend = None,
    original: options.Original = None,
    recipe: options.Architecture = None,
    segfix: options.SegFix = None,
    primer: options.Primer = None,
    prune: options.Prune = None,
    precision: options.Precision = "fp32",
    out: Annotated[
        Path | None,
        Option(help="A JSON file, or a directory for several benchmarks. Default: in the run."),
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Score zero-shot segmentation on benchmarks.

    Example: attncache eval runs/sam --benchmark voc21 --data VOCdevkit
    """
    kwargs: EvaluateOptions = {
        "untrained": untrained,
        "predictions": predictions,
        "protocol": protocol,
        "overrides": overrides or (),
        "classes": classes,
        "examples": examples,
        "split": split,
        "limit": limit,
        "labelled_only": labelled_only,
        "blend": blend,
        "original": original,
        "recipe": recipe,
        "segfix": segfix,
        "primer": primer,
        "prune": prune,
        "precision": precision,
        "out": out,
        "device": device,
    }
    if len(benchmark) == len(data) == 1:
        results = [attncache.evaluate(run, benchmark=benchmark[0], data=data[0], **kwargs)]
    else:
        results = attncache.evaluate(run, benchmark=benchmark, data=data, **kwargs)
    if get_rank_partition().index != 0:
        return
    if as_json and len(results) > 1:
        print(json.dumps({"results": [result.to_summary_dict() for result in results]}))
        return
    for index, result in enumerate(results):
        if index:
            print()
        print_result(result, as_json)


@app.command()
def segment(
    run: Annotated[str, Argument(help="A run, export, weights file or primer; or a recipe.")],
    images: Annotated[list[Path], Argument(help="Image files or directories.")],
    out: Annotated[Path, Option(help="The output directory.")] = Path("attncache-masks"),
    classes: options.Classes = None,
    examples: options.Examples = None,
    protocol: options.Protocol = None,
    overrides: options.Overrides = None,
    blend: options.Blend = None,
    original: options.Original = None,
    recipe: options.Architecture = None,
    cue: Annotated[str | None, Option(help="The classes present in the images.")] = None,
    primer: options.Primer = None,
    prune: options.Prune = None,
    segfix: options.SegFix = None,
    compare: Annotated[
        bool, Option("--compare", help="Also render untrained beside trained, or before and after.")
    ] = False,
    precision: options.Precision = "fp32",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Segment images into classes given by name or by example.

    Example: attncache segment runs/sam images --classes "background, cat, dog" --out masks
    """
    result = attncache.segment(
        run,
        images,
        out,
        classes=classes,
        examples=examples,
        protocol=protocol,
        overrides=overrides or (),
        blend=blend,
        original=original,
        recipe=recipe,
        cue=cue,
        primer=primer,
        prune=prune,
        segfix=segfix,
        compare=compare,
        precision=precision,
        device=device,
    )
    count = format_count(len(result.masks), "image")
    print_message(result, f"Wrote the masks and overlays of {count} to {out}.", as_json)


def _describe_student(result: "EvalResult") -> str:
    student = result.conditions["student"]
    if "mpvit" in student:
        return f"{student['mpvit']['model']}, distilled from {student['model']}"
    text = f"{student['model']}, attention {student['attention']}"
    if result.model["overrides"]:
        text += " (overridden)"
    if result.model["step"]:
        text += f", blend {result.conditions['blend']}"
    return text


def print_result(result: "EvalResult", as_json: bool, by_class: bool = True) -> None:
    if as_json:
        print(json.dumps(result.to_summary_dict()))
        return
    scored = {name: iou for name, iou in result.per_class.items() if iou is not None}
    if by_class:
        print_table([["class", "IoU"], *([name, f"{iou:.2f}"] for name, iou in scored.items())])
        print()
    protocol = result.conditions["protocol"].get("name", "for given predictions")
    images = format_count(result.images, "image")
    print(f"{result.benchmark}: {images}, protocol {protocol} ({result.protocol_id}).")
    if absent := len(result.per_class) - len(scored):
        count = format_count(absent, "class", "classes")
        print(f"Excluded {count} with no labelled or predicted pixel.")
    if result.model:
        print(_describe_student(result))
    if result.classes_without_examples:
        print("Never predicted, for lack of examples:", ", ".join(result.classes_without_examples))
    metrics = {
        "mIoU": result.miou,
        "pixel accuracy": result.pixel_accuracy,
        "boundary F": result.boundary_f,
        "boundary IoU": result.boundary_iou,
        "feature AUC": result.auc,
        **{name.replace("_", " "): value for name, value in result.regions.items()},
    }
    print_table([[name, f"{value:.2f}"] for name, value in metrics.items() if value is not None])
    if result.variants:
        _print_variants(result)
    for note in result.notes:
        print(note)
    if result.random_weights:
        print(RANDOM_WEIGHTS_NOTICE)


def _print_variants(result: "EvalResult") -> None:
    from attncache.reports.compare import OFFSET_METRIC_TITLES
    from attncache.reports.tables import build_variant_tables

    for table in build_variant_tables(result):
        print()
        print_table(table.lines)
    print("\nBrackets hold 95% intervals over images.")
    scores = {OFFSET_METRIC_TITLES[name]: v for name, v in result.segfix.items() if v is not None}
    print_table([[title, f"{value:.2f}"] for title, value in scores.items()])
