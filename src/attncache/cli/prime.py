"""The `attncache prime` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import attncache
from attncache.cli import options, printing
from attncache.cli.eval import print_result
from attncache.runtime.ranks import get_rank_partition

app = typer.Typer(help="Steer a frozen student with a cue.", no_args_is_help=True)

Architecture = Annotated[
    str | None, Option("--student-recipe", help="For another project's weights. Default: b16-35.")
]


@app.command()
def train(
    student: Annotated[str, Argument(help="A run, export, weights file or recipe.")],
    benchmark: options.Benchmark,
    data: options.Data,
    out: options.RunDirectory,
    recipe: Annotated[
        str | None, Option(help="prime-full (the default), prime-demo or a file.")
    ] = None,
    overrides: options.Overrides = None,
    sites: Annotated[str | None, Option(help="all, early, late, last, or names.")] = None,
    classes: options.Classes = None,
    examples: options.Examples = None,
    split: options.Split = "train",
    limit: options.Limit = None,
    labelled_only: options.LabelledOnly = False,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    micro_batch: options.MicroBatch = None,
    holdout: options.Holdout = None,
    blend: options.Blend = None,
    original: options.Original = None,
    student_recipe: Architecture = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Learn a gain for each channel and cue, from masks. Rerun it to resume.

    Example: attncache prime train runs/sam --benchmark voc21 --data VOCdevkit --out primer
    """
    run = attncache.train_primer(
        student,
        benchmark,
        data,
        out,
        recipe=recipe,
        overrides=overrides or (),
        sites=sites,
        classes=classes,
        examples=examples,
        split=split,
        limit=limit,
        labelled_only=labelled_only,
        steps=steps,
        batch_size=batch_size,
        micro_batch=micro_batch,
        holdout=holdout,
        blend=blend,
        original=original,
        student_recipe=student_recipe,
        device=device,
    )
    printing.print_run(run, out, as_json)


@app.command("eval")
def evaluate(
    primer: Annotated[Path, Argument(help="A run of `prime train`.")],
    benchmark: options.Benchmark,
    data: options.Data,
    student: Annotated[Path | None, Option(help="The primer's student, if it has moved.")] = None,
    noise: Annotated[
        list[float] | None, Option(help="Repeatable; 0 is always scored. Default: 20, 40 and 80.")
    ] = None,
    prune: options.Prune = None,
    protocol: options.Protocol = None,
    overrides: options.Overrides = None,
    classes: options.Classes = None,
    examples: options.Examples = None,
    split: options.Split = "val",
    limit: options.Limit = None,
    labelled_only: options.LabelledOnly = False,
    blend: options.Blend = None,
    original: options.Original = None,
    student_recipe: Architecture = None,
    segfix: options.SegFix = None,
    precision: options.Precision = "fp32",
    out: Annotated[Path | None, Option(help="A JSON file. Default: in the student's run.")] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Compare priming with free viewing, pruning and control cues, under noise.

    Example: attncache prime eval primer --benchmark voc21 --data VOCdevkit
    """
    from attncache.methods.priming.evaluate import NOISE_LEVELS

    result = attncache.evaluate_primer(
        primer,
        benchmark=benchmark,
        data=data,
        student=student,
        noise=noise or NOISE_LEVELS,
        prune=prune,
        protocol=protocol,
        overrides=overrides or (),
        classes=classes,
        examples=examples,
        split=split,
        limit=limit,
        labelled_only=labelled_only,
        blend=blend,
        original=original,
        recipe=student_recipe,
        segfix=segfix,
        precision=precision,
        out=out,
        device=device,
    )
    if get_rank_partition().index == 0:
        print_result(result, as_json, by_class=False)
