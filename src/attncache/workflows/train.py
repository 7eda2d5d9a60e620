"""`attncache train --cache`: train from a cache, without teachers or image files."""

from collections.abc import Sequence
from pathlib import Path

from attncache.cache.reader import Cache
from attncache.cache.storage.staging import DEFAULT_MAX_SIZE, LocalShardCache
from attncache.cache.storage.store import Location
from attncache.core.recipe import Overrides, RecipeLike, load_recipe
from attncache.runs.run_directory import RunSummary, read_run_identity
from attncache.runtime.device import resolve_device
from attncache.runtime.distributed import DistributedContext
from attncache.train.distil.cached import CacheLoader
from attncache.train.distil.compatibility import align_recipe_with_cache
from attncache.train.distil.objective import LossTerm
from attncache.train.distil.task import TrainHooks, run_distillation
from attncache.train.fit import build_train_overrides
from attncache.train.log import LogCallback
from attncache.workflows.validation import build_validator, warn_on_regression


def train_student(
    cache: Location,
    out: str | Path,
    *,
    source: str,
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    steps: int | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    holdout: int | None = None,
    stage: str | Path | None = None,
    stage_size: int | str = DEFAULT_MAX_SIZE,
    allow_incomplete: bool = False,
    validate: str | None = None,
    data: str | Path | None = None,
    protocol: str | None = None,
    extra_terms: Sequence[LossTerm] = (),
    on_log: LogCallback | None = None,
    random_weights: bool = False,
    device: str | None = None,
) -> RunSummary:
    """Train a student from `cache`.

    Args:
        out: The run directory. An unfinished run resumes; a finished run is never overwritten.
        source: `none`, `blur`, or the name of cached attention such as `sam`.
        recipe: Defaults to the recipe recorded in `cache`.
        overrides: Recipe values, as in `{"loss.refine_weight": 0.5}`.
        steps: Train for this many steps instead of the recipe's epochs.
        batch_size: Images per step, over all ranks.
        micro_batch: The maximum images per forward pass on one rank, with gradient accumulation.
        holdout: Hold out this many images, and report their losses before and after training.
        stage: A local directory into which shards are prefetched.
        stage_size: The size limit of `stage`, shared by all runs, in bytes or as in `"200GB"`.
        allow_incomplete: Skip the shards that are not extracted yet, and record them.
        validate: A benchmark on which to measure mIoU before training and after each epoch.
        data: The data directory of `validate`.
        protocol: The validation protocol, as in `evaluate`.
        extra_terms: Custom loss terms, added to those of the recipe.
        on_log: Called with each log record, on rank 0.
    """
    reader, options = Cache(cache), build_train_overrides(steps, batch_size, micro_batch, holdout)
    resolved = load_recipe(
        recipe, overrides, random_weights=random_weights, base=reader.recipe, options=options
    )
    resolved = align_recipe_with_cache(reader, resolved)
    shard_cache = None if stage is None else LocalShardCache(Path(stage).expanduser(), stage_size)
    torch_device = resolve_device(device)
    out, excluded = Path(out).expanduser(), None
    if allow_incomplete:  # a resumed run keeps its initial shards, even if extraction has continued
        identity = DistributedContext(torch_device).run_on_rank_zero(lambda: read_run_identity(out))
        excluded = identity.get("data.shards_left_out", ())
    loader = CacheLoader(reader, source.lower(), torch_device, resolved, shard_cache, excluded)
    validator = build_validator(validate, data, protocol, resolved, loader)
    hooks = TrainHooks(extra_terms, validator, on_log)
    run = run_distillation(loader, resolved, loader.source, out, hooks=hooks)
    warn_on_regression(run)
    return run
