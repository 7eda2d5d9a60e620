"""`attncache ablate` and `attncache report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import attncache
from attncache.cli import options, printing
from attncache.core.config import Precision
from attncache.core.formatting import format_count
from attncache.eval.benchmark_options import pair_benchmarks
from attncache.runtime.ranks import get_rank_partition

app = typer.Typer()


@app.command()
def ablate(
    cache: Annotated[str, Option(help="The cache's directory or s3:// URL.")],
    out: Annotated[Path, Option(help="The output directory.")],
    source: Annotated[
        list[str] | None, Option(help="Repeatable. Default: none, blur and all that are cached.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,C", help="Sweep a setting over these values; repeat for a grid."),
    ] = None,
    repeats: Annotated[int, Option(help="Runs per experiment, with different seeds.")] = 1,
    benchmark: Annotated[list[str] | None, Option(help="A benchmark to score; repeatable.")] = None,
    data: Annotated[
        list[Path] | None, Option(help="One directory for all benchmarks, or one for each.")
    ] = None,
    protocol: options.Protocol = None,
    examples: options.Examples = None,
    split: options.Split = "val",
    limit: Annotated[int | None, Option(help="Score at most this number of images.")] = None,
    labelled_only: options.LabelledOnly = False,
    segfix: options.SegFix = None,
    precision: Annotated[Precision, Option(help="The precision of evaluation.")] = "fp32",
    recipe: options.Recipe = None,
    overrides: options.Overrides = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    micro_batch: options.MicroBatch = None,
    holdout: options.Holdout = None,
    stage: options.Stage = None,
    stage_size: options.StageSize = "32GB",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train and score all experiments. Rerun it to resume, or to add values.

    Example: attncache ablate --cache cache --out runs --vary loss.refine_weight=0.3,1 --repeats 3
    --benchmark voc21 --data data
    """
    benchmarks = pair_benchmarks(benchmark or [], data or [])
    result = attncache.ablate(
        cache,
        out,
        sources=source or (),
        vary=vary or (),
        repeats=repeats,
        benchmarks=benchmarks,
        protocol=protocol,
        examples=examples,
        split=split,
        limit=limit,
        labelled_only=labelled_only,
        segfix=segfix,
        precision=precision,
        recipe=recipe,
        overrides=overrides or (),
        steps=steps,
        batch_size=batch_size,
        micro_batch=micro_batch,
        holdout=holdout,
        stage=stage,
        stage_size=stage_size,
        device=device,
    )
    if get_rank_partition().index == 0:
        runs = format_count(len(result.runs), "run")
        results = format_count(len(result.results), "result")
        message = f"{out} has {runs} and {results}. Compare them with `attncache report`."
        printing.print_output(result, lambda _: print(message), as_json)


@app.command()
def report(
    directory: Annotated[Path, Argument(help="A directory of runs, as `ablate` writes.")],
    out: Annotated[Path | None, Option(help="The output directory. Default: DIRECTORY.")] = None,
    as_json: options.Json = False,
) -> None:
    """Compare runs, in HTML, PDF, Markdown, CSV and LaTeX.

    Example: attncache report runs
    """
    result = attncache.write_report(directory, out)
    if as_json:
        printing.print_json(result)
        return
    for caption, lines in result.summary.items():
        print(caption)
        printing.print_table(lines)
        print()
    print(*result.notes, f"Open {result.page}; the other files are in its directory.", sep="\n")
