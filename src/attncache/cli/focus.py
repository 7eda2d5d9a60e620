"""The `attncache focus` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import attncache
from attncache.cli import options, printing
from attncache.core.formatting import format_count

if TYPE_CHECKING:
    from attncache.methods.focus.records import ForegroundScores

app = typer.Typer(help="Segment the foreground of images.", no_args_is_help=True)

Masks = Annotated[Path, Option("--masks", help="Ground-truth masks, named like the images.")]
PairedOnly = Annotated[bool, Option("--paired-only", help="Skip unpaired files.")]


@app.command()
def train(
    images: Annotated[Path, Option(help="A directory of images.")],
    masks: Masks,
    out: options.RunDirectory,
    recipe: Annotated[
        str, Option(help="focus-full, focus-cached, focus-demo, focus-tiny or a TOML file.")
    ] = "focus-full",
    task: Annotated[
        str | None, Option(help="salient (the default), camouflaged, shadow, blur or forgery.")
    ] = None,
    cache: Annotated[
        str | None, Option(help="The cache to use, extend or create. Default: OUT-cache.")
    ] = None,
    image_root: Annotated[
        Path | None, Option(help="The base directory of the cache's ids. Default: --images.")
    ] = None,
    overrides: options.Overrides = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    micro_batch: options.MicroBatch = None,
    holdout: options.Holdout = None,
    limit: options.Limit = None,
    paired_only: PairedOnly = False,
    random_weights: options.RandomWeights = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train FOCUS on images and masks. Rerun it to resume.

    Example: attncache focus train --images images --masks masks --recipe focus-demo --out run
    """
    run = attncache.train_focus(
        images,
        masks,
        out,
        recipe=recipe,
        overrides=overrides or (),
        task=task,
        cache=cache,
        image_root=image_root,
        steps=steps,
        batch_size=batch_size,
        micro_batch=micro_batch,
        holdout=holdout,
        limit=limit,
        paired_only=paired_only,
        random_weights=random_weights,
        device=device,
    )
    printing.print_run(run, out, as_json)


@app.command()
def predict(
    run: Annotated[Path, Argument(help="A finished run, or one of its checkpoints.")],
    images: Annotated[Path, Option(help="A directory of images, or one image.")],
    out: Annotated[Path, Option(help="The directory for masks and cut-outs.")],
    binary: Annotated[bool, Option("--binary", help="Threshold the masks at 0.5.")] = False,
    original: Annotated[
        str | None, Option(help="A cached run's DINOv2 weights, if they have moved.")
    ] = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Write each image's soft mask and cut-out, at its original size.

    Example: attncache focus predict run --images images --out predictions
    """
    result = attncache.predict_focus(
        run, images, out, binary=binary, original=original, precision=precision, device=device
    )
    count = format_count(len(result.masks), "image")
    printing.print_message(result, f"Wrote the masks and cut-outs of {count} to {out}.", as_json)


@app.command("eval")
def evaluate(
    predictions: Annotated[Path, Option(help="Greyscale maps, or the --out of `predict`.")],
    masks: Masks,
    paired_only: PairedOnly = False,
    run: Annotated[Path | None, Option(help="Save the scores in this run, for `report`.")] = None,
    as_json: options.Json = False,
) -> None:
    """Score predictions: S-measure, E-measure, F, weighted F, MAE and BER.

    Example: attncache focus eval --predictions predictions --masks masks --run run
    """
    scores = attncache.evaluate_foreground(predictions, masks, paired_only=paired_only, run=run)
    printing.print_output(scores, _print_scores, as_json)


def _print_scores(scores: "ForegroundScores") -> None:
    metrics = {
        "S-measure": [scores.s_measure],
        "E-measure (mean, adaptive, best)": [scores.e_mean, scores.e_adaptive, scores.e_max],
        "F (mean, adaptive, best)": [scores.f_mean, scores.f_adaptive, scores.f_max],
        "weighted F": [scores.f_weighted],
        "MAE": [scores.mae],
        "BER, %": [scores.ber],
        "F1": [scores.f1],
        "AUC": [] if scores.auc is None else [scores.auc],
    }
    print(format_count(scores.images, "image"))
    rows = [[name, "  ".join(f"{x:.4f}" for x in row)] for name, row in metrics.items() if row]
    printing.print_table(rows)
    if scores.empty_masks:
        empty = format_count(scores.empty_masks, "empty mask")
        print(f"Found {empty}. An empty mask has an F of 0, and a BER of at least 50.")
    if scores.random_weights:
        print(printing.RANDOM_WEIGHTS_NOTICE)
