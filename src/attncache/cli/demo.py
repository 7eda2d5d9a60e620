"""`attncache demo`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import attncache
from attncache.cli import options, printing

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="Default: attncache-demo.")] = None,
    images: Annotated[Path | None, Option(help="Default: the sample images.")] = None,
    classes: Annotated[str | None, Option(help='Class names, as in "cat, dog".')] = None,
    limit: Annotated[int, Option(help="Use at most this number of images.")] = 12,
    recipe: Annotated[str, Option(help="`tiny` runs in seconds, without downloads.")] = "demo",
    overrides: options.Overrides = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Extract, train and segment, on a few images.

    \b
    Example:
      attncache demo --out attncache-demo
    """
    result = attncache.run_demo(
        out,
        images=images,
        classes=classes,
        limit=limit,
        recipe=recipe,
        overrides=overrides or (),
        device=device,
    )
    if as_json:
        printing.print_json(result)
        return
    print("Models:", *result.models, sep="\n  ")
    if any(run.random_weights for run in result.runs.values()):
        print(printing.RANDOM_WEIGHTS_NOTICE)
    print(f"Open {result.report} for the results.")
