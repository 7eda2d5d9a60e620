"""Options common to several commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from attncache.core import config

_RECIPES = ", ".join(sorted(file.stem for file in Path(__file__).parents[1].glob("recipes/*.toml")))

Recipe = Annotated[
    str | None,
    Option("--recipe", help=f"{_RECIPES} or a TOML file. Default: the cache's, else b16-35."),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a recipe value, as in train.lr=1e-4."),
]
Images = Annotated[Path, Argument(help="A directory, tar shards, a COCO or LVIS JSON, or a list.")]
Teachers = Annotated[
    list[str] | None,
    Option(
        "--teacher",
        help="A teacher of the recipe, such as dino, crops, sd, sam, ijepa, clip or segfix, or a "
        "variant; repeatable. Default: those already requested for the cache, else the recipe's.",
    ),
]
Draws = Annotated[
    int | None, Option("--draws", help="Random region sets per image. Default: one per epoch.")
]
Format = Annotated[
    str | None, Option("--format", help="zarr or webdataset. Default: the cache's, else zarr.")
]
Compact = Annotated[
    bool, Option("--compact", help="Quantize attention and features to under 1/3 the size.")
]
ShardSize = Annotated[int | None, Option("--shard-size", help="Images per shard. Default: 128.")]
Limit = Annotated[int | None, Option("--limit", help="Use at most this number of images.")]
SkipBroken = Annotated[bool, Option("--skip-broken", help="Skip and list unreadable images.")]
IgnoreSpace = Annotated[bool, Option("--ignore-space", help="Skip the free disk space check.")]
Grid = Annotated[int | None, Option("--grid", help="Patches along an image's longer side.")]
ImageRoot = Annotated[
    Path | None, Option("--image-root", help="The base directory of a list's or JSON's paths.")
]
RandomWeights = Annotated[
    bool, Option("--random-weights", help="Use random weights, for benchmarks. No downloads.")
]
Device = Annotated[
    str | None, Option("--device", help="cpu, cuda or cuda:N. Default: the GPU if there is one.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Steps = Annotated[int | None, Option("--steps", help="Train for this many steps, not epochs.")]
BatchSize = Annotated[int | None, Option("--batch-size", help="Images per step, over all ranks.")]
MicroBatch = Annotated[
    int | None, Option("--micro-batch", help="Maximum micro-batch size. Lower saves memory.")
]
Holdout = Annotated[int | None, Option("--holdout", help="The number of held-out images.")]
Stage = Annotated[Path | None, Option("--stage", help="Prefetch shards to this local directory.")]
StageSize = Annotated[str, Option("--stage-size", help="The size cap of --stage, over all runs.")]
Original = Annotated[
    str | None, Option("--original", help="The path of a run's initial weights, if they moved.")
]
Protocol = Annotated[
    str | None, Option("--protocol", help="declip (the default), proxyclip, clearclip or single.")
]
Classes = Annotated[
    str | None, Option("--classes", help='"cat, dog", or a .txt file. A ; adds synonyms.')
]
Examples = Annotated[
    Path | None, Option("--examples", help="Take the classes from example images, not from text.")
]
Split = Annotated[str, Option("--split", help="val or train.")]
LabelledOnly = Annotated[bool, Option("--labelled-only", help="Skip images without a mask.")]
Blend = Annotated[
    float | None,
    Option("--blend", help="Trained weights' fraction, 0 to 1. Default: the recipe's, often 0.7."),
]
Architecture = Annotated[
    str | None, Option("--recipe", help="For another project's weights. Default: b16-35.")
]
Benchmark = Annotated[str, Option("--benchmark", help="Such as voc21, coco-stuff or folder.")]
Data = Annotated[Path, Option("--data", help="The dataset's directory.")]
RunDirectory = Annotated[Path, Option("--out", help="The run's directory.")]
SegFix = Annotated[
    str | None, Option("--segfix", help="Refine with a SegFix run, cached offsets or .mat files.")
]
Primer = Annotated[Path | None, Option("--primer", help="A run of `prime train`.")]
Prune = Annotated[
    str | None, Option("--prune", help="Restrict to the cue's classes, by `logits` or `relabel`.")
]
Precision = Annotated[
    config.Precision,
    Option("--precision", case_sensitive=False, help="auto selects the device's fastest type."),
]
