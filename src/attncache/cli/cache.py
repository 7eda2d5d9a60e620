"""The `attncache cache` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import attncache
from attncache.cli import cache_printing, options
from attncache.cli.printing import print_output

app = typer.Typer(help="Plan, verify, convert and inspect a cache.", no_args_is_help=True)

Cache = Annotated[str, Argument(help="The cache's directory or s3:// URL.")]
SourceImages = Annotated[Path | None, Option("--images", help="The IMAGES that were extracted.")]


@app.command(epilog="Example: attncache cache plan images --cache cache --measure 16")
def plan(
    images: options.Images,
    cache: Annotated[str | None, Option(help="Also check its free space and contents.")] = None,
    recipe: options.Recipe = None,
    overrides: options.Overrides = None,
    teacher: options.Teachers = None,
    grid: options.Grid = None,
    draws: options.Draws = None,
    format: options.Format = None,
    compact: options.Compact = False,
    shard_size: options.ShardSize = None,
    image_root: options.ImageRoot = None,
    limit: options.Limit = None,
    images_per_s: Annotated[float, Option(help="The training speed to plan for.")] = 400,
    measure: Annotated[int, Option(help="Measure times and sizes on this number of images.")] = 0,
    random_weights: options.RandomWeights = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Estimate bytes, files and read rates before extracting."""
    result = attncache.plan_cache(
        images,
        cache,
        recipe=recipe,
        overrides=overrides or (),
        teachers=teacher or (),
        grid=grid,
        draws=draws,
        format=format,
        compact=compact,
        shard_size=shard_size,
        image_root=image_root,
        limit=limit,
        images_per_s=images_per_s,
        measure=measure,
        random_weights=random_weights,
        device=device,
    )
    print_output(result, cache_printing.print_plan, as_json)


@app.command(epilog="Example: attncache cache info cache")
def info(cache: Cache, as_json: options.Json = False) -> None:
    """Show a cache's fields, provenance and completeness."""
    print_output(attncache.cache_info(cache), cache_printing.print_info, as_json)


@app.command(epilog="Example: attncache cache verify cache --recompute 8 --images images")
def verify(
    cache: Cache,
    recompute: Annotated[int, Option(help="Also recompute this number of images.")] = 0,
    images: SourceImages = None,
    image_root: options.ImageRoot = None,
    overrides: options.Overrides = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Check every byte. Exit with 1 if a file is corrupt."""
    result = attncache.verify_cache(
        cache,
        recompute=recompute,
        images=images,
        image_root=image_root,
        overrides=overrides or (),
        device=device,
    )
    print_output(result, cache_printing.print_verification, as_json)
    raise typer.Exit(0 if result.ok else 1)


@app.command(epilog="Example: attncache cache repair cache --images images")
def repair(
    cache: Cache,
    images: SourceImages = None,
    image_root: options.ImageRoot = None,
    overrides: options.Overrides = None,
    skip_broken: options.SkipBroken = False,
    drop_unextracted: Annotated[
        bool, Option("--drop-unextracted", help="Skip the images that no field contains.")
    ] = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Recompute only the corrupt and missing shards."""
    result = attncache.repair_cache(
        cache,
        images,
        image_root=image_root,
        overrides=overrides or (),
        skip_broken=skip_broken,
        drop_unextracted=drop_unextracted,
        device=device,
    )
    print_output(result, cache_printing.print_repair, as_json)


@app.command(epilog="Example: attncache cache remove cache holiday/0042.jpg")
def remove(
    cache: Cache,
    ids: Annotated[list[str] | None, Argument(help="Image ids, which are relative paths.")] = None,
    missing_from: Annotated[
        Path | None, Option(metavar="IMAGES", help="Remove the images absent from this input.")
    ] = None,
    image_root: options.ImageRoot = None,
    as_json: options.Json = False,
) -> None:
    """Exclude images from a cache."""
    result = attncache.remove_images(
        cache, ids or (), missing_from=missing_from, image_root=image_root
    )
    print_output(result, cache_printing.print_removed_images, as_json)


@app.command(epilog="Example: attncache cache show cache --out plots")
def show(
    cache: Cache,
    out: Annotated[Path, Option(help="The output directory.")] = Path("attncache-show"),
    image: Annotated[list[str] | None, Option(help="An image's id; repeatable.")] = None,
    count: Annotated[int, Option(help="The number of images, without --image.")] = 4,
    as_json: options.Json = False,
) -> None:
    """Plot attention and targets, as PNG and interactive HTML."""
    result = attncache.show_cache(cache, out, ids=image or (), count=count)
    print_output(result, lambda _: print(f"Open {result.page} or {result.sheet}."), as_json)


@app.command(epilog="Example: attncache cache score cache --benchmark voc21 --data VOCdevkit")
def score(
    cache: Cache,
    benchmark: options.Benchmark,
    data: options.Data,
    split: Annotated[str | None, Option(help="val or train. Default: the one cached.")] = None,
    weight: Annotated[
        list[float] | None, Option(help="A value of w; repeatable. Default: a sweep.")
    ] = None,
    limit: Annotated[int, Option(help="Use at most this number of labelled images.")] = 1000,
    as_json: options.Json = False,
) -> None:
    """Rank the sources on labelled images, without training."""
    result = attncache.score_cache(
        cache, benchmark, data, split=split, weights=weight or (), limit=limit
    )
    print_output(result, cache_printing.print_score, as_json)


@app.command(epilog="Example: attncache cache convert cache small --compact")
def convert(
    cache: Cache,
    out: Annotated[str, Argument(help="The copy's directory or s3:// URL.")],
    format: options.Format = None,
    compact: options.Compact = False,
    teacher: options.Teachers = None,
    ignore_space: options.IgnoreSpace = False,
    as_json: options.Json = False,
) -> None:
    """Copy a cache to another format or location, or compact it."""
    attncache.convert_cache(
        cache,
        out,
        format=format,
        compact=compact,
        teachers=teacher or (),
        ignore_space=ignore_space,
    )
    info(out, as_json)
