"""`attncache extract`."""

from typing import Annotated

import typer
from typer import Option

import attncache
from attncache.cli import cache as cache_commands
from attncache.cli import options
from attncache.runtime.ranks import get_rank_partition

app = typer.Typer()


@app.command(epilog="Example: attncache extract images --cache cache --recipe quick")
def extract(
    images: options.Images,
    cache: Annotated[str, Option(help="The directory or s3:// URL to create, resume or extend.")],
    recipe: options.Recipe = None,
    overrides: options.Overrides = None,
    teacher: options.Teachers = None,
    grid: options.Grid = None,
    draws: options.Draws = None,
    batch_size: Annotated[
        int | None, Option(help="Default: up to 32 on a GPU, 1 on a CPU.")
    ] = None,
    format: options.Format = None,
    compact: options.Compact = False,
    shard_size: options.ShardSize = None,
    part: Annotated[
        str | None, Option(metavar="I/N", help="Run partition I of N, counted from 0 or 1.")
    ] = None,
    image_root: options.ImageRoot = None,
    limit: options.Limit = None,
    skip_broken: options.SkipBroken = False,
    ignore_space: options.IgnoreSpace = False,
    random_weights: options.RandomWeights = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Run the teachers over images and cache their outputs."""
    attncache.extract_cache(
        images,
        cache,
        recipe=recipe,
        overrides=overrides or (),
        teachers=teacher or (),
        grid=grid,
        draws=draws,
        batch_size=batch_size,
        format=format,
        compact=compact,
        shard_size=shard_size,
        part=part,
        image_root=image_root,
        limit=limit,
        skip_broken=skip_broken,
        ignore_space=ignore_space,
        random_weights=random_weights,
        device=device,
    )
    if get_rank_partition().index == 0:
        cache_commands.info(cache, as_json)
