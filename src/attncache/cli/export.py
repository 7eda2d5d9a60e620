"""`attncache export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import attncache
from attncache.cli import options, printing

app = typer.Typer()


@app.command(epilog="Example: attncache export runs/sam --to open-clip")
def export(
    run: Annotated[Path, Argument(help="A finished run, or one of its checkpoints.")],
    to: Annotated[str, Option(help="open-clip or eva for a whole CLIP; onnx for dense features.")],
    out: Annotated[Path | None, Option(help="A directory. Default: RUN/TO.")] = None,
    blend: options.Blend = None,
    original: options.Original = None,
    grid: Annotated[
        tuple[int, int] | None,
        Option(metavar="ROWS COLUMNS", help="ONNX input size in patches. Default: as trained."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a trained student for open_clip, EVA-CLIP code or ONNX, with a model card."""
    result = attncache.export_run(run, to, out, blend=blend, original=original, grid=grid)
    blend_text = f"{result.blend:g} trained and {1 - result.blend:g} original weights"
    printing.print_message(result, f"Wrote {result.file}: {blend_text}.", as_json)
