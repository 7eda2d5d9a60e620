"""The `attncache segfix` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import attncache
from attncache.cli import options, printing
from attncache.core.formatting import format_count

if TYPE_CHECKING:
    from attncache.methods.segfix.apply import SegFixOutputs

app = typer.Typer(help="Refine the boundaries of any label map.", no_args_is_help=True)

Source = Annotated[str, Argument(help="A SegFix run, a cache with offsets, or .mat offsets.")]
Images = Annotated[Path, Option("--images", help="The image directory.")]
Out = Annotated[Path, Option("--out", help="A new directory.")]
Instances = Annotated[bool, Option("--instances", help="Masks are of objects, not of classes.")]


@app.command()
def train(
    benchmark: options.Benchmark,
    data: options.Data,
    out: options.RunDirectory,
    recipe: Annotated[
        str | None, Option(help="segfix-hrnet (the default), segfix-demo, segfix-tiny or a file.")
    ] = None,
    overrides: options.Overrides = None,
    instances: Instances = False,
    split: options.Split = "train",
    limit: options.Limit = None,
    labelled_only: options.LabelledOnly = False,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    micro_batch: options.MicroBatch = None,
    holdout: options.Holdout = None,
    random_weights: options.RandomWeights = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Learn boundaries and directions from masks. Rerun it to resume.

    Example: attncache segfix train --benchmark voc21 --data VOCdevkit --out segfix
    """
    run = attncache.train_segfix(
        benchmark,
        data,
        out,
        recipe=recipe,
        overrides=overrides or (),
        instances=instances,
        split=split,
        limit=limit,
        labelled_only=labelled_only,
        steps=steps,
        batch_size=batch_size,
        micro_batch=micro_batch,
        holdout=holdout,
        random_weights=random_weights,
        device=device,
    )
    printing.print_run(run, out, as_json)


@app.command()
def apply(
    source: Source,
    images: Images,
    predictions: Annotated[Path, Option(help="Index PNGs, named after the images.")],
    out: Out,
    instances: Instances = False,
    overrides: options.Overrides = None,
    precision: options.Precision = "fp32",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Refine any model's label maps or instance masks.

    Example: attncache segfix apply segfix --images images --predictions masks --out refined
    """
    outputs = attncache.apply_segfix(
        source,
        images,
        predictions,
        out,
        instances=instances,
        overrides=overrides or (),
        precision=precision,
        device=device,
    )
    _print_outputs(outputs, as_json)


@app.command()
def offsets(
    source: Source,
    images: Images,
    out: Out,
    overrides: options.Overrides = None,
    precision: options.Precision = "fp32",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Write predicted offsets as the authors' .mat files.

    Example: attncache segfix offsets segfix --images images --out offsets
    """
    outputs = attncache.export_offsets(
        source, images, out, overrides=overrides or (), precision=precision, device=device
    )
    _print_outputs(outputs, as_json)


@app.command()
def truth(
    benchmark: options.Benchmark,
    data: options.Data,
    out: Out,
    instances: Instances = False,
    split: options.Split = "train",
    limit: options.Limit = None,
    labelled_only: options.LabelledOnly = False,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Write ground truth and its offsets as the authors' .mat files. Training needs neither.

    Example: attncache segfix truth --benchmark voc21 --data VOCdevkit --out truth
    """
    outputs = attncache.export_truth(
        benchmark,
        data,
        out,
        instances=instances,
        split=split,
        limit=limit,
        labelled_only=labelled_only,
        overrides=overrides or (),
    )
    _print_outputs(outputs, as_json)


def _print_outputs(outputs: "SegFixOutputs", as_json: bool) -> None:
    files, images = format_count(outputs.files, "file"), format_count(outputs.images, "image")
    message = f"Wrote {files} for {images} to {outputs.out}."
    if outputs.changed_pixels is not None:
        message += f"\n{format_count(outputs.changed_pixels, 'pixel')} changed."
    printing.print_message(outputs, message, as_json)
