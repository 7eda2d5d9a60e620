"""`attncache train`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import attncache
from attncache.cli import options, printing
from attncache.core.errors import AttncacheError

app = typer.Typer()


@app.command()
def train(
    source: Annotated[str, Option(help="none, blur, or attention such as sam, sd or dinoattn.")],
    out: options.RunDirectory,
    cache: Annotated[str | None, Option(help="The cache's directory or s3:// URL.")] = None,
    live: Annotated[
        Path | None, Option(metavar="IMAGES", help="Run the teachers in every step instead.")
    ] = None,
    recipe: options.Recipe = None,
    overrides: options.Overrides = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    micro_batch: options.MicroBatch = None,
    holdout: options.Holdout = None,
    stage: options.Stage = None,
    stage_size: options.StageSize = "32GB",
    allow_incomplete: Annotated[
        bool, Option("--allow-incomplete", help="Train on the finished shards of a cache.")
    ] = False,
    validate: Annotated[
        str | None, Option(metavar="BENCHMARK", help="Measure mIoU at the start and each epoch.")
    ] = None,
    data: Annotated[Path | None, Option(help="The data directory of --validate.")] = None,
    protocol: options.Protocol = None,
    image_root: options.ImageRoot = None,
    random_weights: options.RandomWeights = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train a student from a cache, or with live teachers. Rerun it to resume.

    \b
    Example:
      attncache train --cache cache --source none --out run
    """
    kwargs: dict[str, Any] = {
        "source": source,
        "recipe": recipe,
        "overrides": overrides or (),
        "steps": steps,
        "batch_size": batch_size,
        "micro_batch": micro_batch,
        "holdout": holdout,
        "validate": validate,
        "data": data,
        "protocol": protocol,
        "random_weights": random_weights,
        "device": device,
    }
    if live is not None and cache is None and stage is None and not allow_incomplete:
        run = attncache.train_live(live, out, image_root=image_root, **kwargs)
    elif cache is not None and live is None and image_root is None:
        run = attncache.train_student(
            cache,
            out,
            stage=stage,
            stage_size=stage_size,
            allow_incomplete=allow_incomplete,
            **kwargs,
        )
    else:
        raise AttncacheError(
            "Pass either --cache DIR with any --stage or --allow-incomplete, "
            "or --live IMAGES with any --image-root."
        )
    printing.print_run(run, out, as_json)
