"""`attncache extract`: create, finish or extend a cache."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from attncache.cache import writer
from attncache.cache.manifest import IMAGE_FIELD
from attncache.cache.reader import Cache
from attncache.cache.storage.factory import open_store
from attncache.cache.storage.store import Location, Store
from attncache.core.errors import CacheError
from attncache.core.io.user_cache import write_cache_entry
from attncache.core.recipe import Overrides, RecipeLike
from attncache.data.collection import Images, find_images
from attncache.extract.estimate import check_extraction_space
from attncache.extract.inputs import SourceImageReader, find_new_images, handle_missing_images
from attncache.extract.jobs import list_remaining_jobs, list_requested_shards
from attncache.extract.request import ExtractRequest, RecipeOptions, resolve_request
from attncache.extract.teacher_set import TeacherSet
from attncache.runtime.device import resolve_device
from attncache.runtime.ranks import Partition, get_local_partition

logger = logging.getLogger(__name__)


def extract_cache(
    images: Images,
    cache: Location,
    *,
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    teachers: Sequence[str] = (),
    grid: int | None = None,
    draws: int | None = None,
    batch_size: int | None = None,
    format: str | None = None,
    compact: bool = False,
    shard_size: int | None = None,
    part: str | None = None,
    image_root: str | Path | None = None,
    limit: int | None = None,
    skip_broken: bool = False,
    ignore_space: bool = False,
    random_weights: bool = False,
    device: str | None = None,
) -> Cache:
    """Run teachers over `images` and store their outputs. Only missing shards are computed.

    Args:
        images: A directory, a COCO or LVIS JSON file, a text file of paths, or a list of paths.
        cache: The directory or `s3://` address to create, or a cache to finish or extend.
        recipe: By default the cache's recipe, or `b16-35` for a new cache.
        overrides: Recipe values, as in `{"teachers.sd.fusion": "mean"}`.
        teachers: By default those requested earlier, or the recipe's for a new cache.
        draws: Region samples per image; by default one per planned epoch.
        format: `zarr` or `webdataset`; by default the cache's, or `zarr` for a new cache.
        compact: Quantize attention and features to under a third of their size.
        part: `I/N` computes every N-th shard. Under torchrun, the ranks split those again.
        ignore_space: Skip the free-space check.
        skip_broken: Record an unreadable image as a skipped row instead of raising. A cached
            image whose file is required but missing is removed, as by `remove_images`.

    Returns:
        The cache, open for reading.
    """
    store, storage = open_store(cache), writer.StorageOptions(format, shard_size, compact)
    partition = get_local_partition(part)
    options = RecipeOptions(recipe, overrides, teachers, grid, draws, batch_size, random_weights)
    collection = find_images(images, image_root, limit)
    request = resolve_request(collection, limit is not None, options, storage, store)
    if request.cache is not None and not teachers:
        names = ", ".join(request.teachers) or IMAGE_FIELD
        logger.info("The teachers are %s. Add another with --teacher.", names)
    if not ignore_space:
        check_extraction_space(store, request)

    seconds = run_extraction(request, store, resolve_device(device), partition, skip_broken)
    extracted = Cache(store)
    for name, per_image in seconds.items():
        write_cache_entry(extracted.get_field(name).timing_key, repr(per_image).encode())
    return extracted


def run_extraction(
    request: ExtractRequest,
    store: Store,
    device: torch.device,
    partition: Partition,
    skip_broken: bool,
) -> dict[str, float]:
    """Compute the shards of `request` in `partition`; return each field's seconds per image."""
    recipe, header = request.recipe, request.header
    teacher_set = TeacherSet(recipe, request.teachers, device, header.compact, request.cache)
    cache = writer.create_cache(store, header)
    writer.StorageOptions(header.format, header.shard_size).check_cache(cache)
    if cache.header.compact != header.compact:
        raise CacheError(f"Another job created {cache.path}. Pass --compact to all jobs or none.")

    # Run every check before the cache records any part of the request.
    fields = [each.field for each in teacher_set.get_field_teachers(cache, recipe.draws).values()]
    cache = writer.reopen_and_check_fields(cache, fields)
    new_ids = find_new_images(cache, request, partition)
    cache = handle_missing_images(cache, request, fields, partition, skip_broken)

    teacher_set.register_pending_fields(cache, recipe.draws)
    if new_ids:
        cache = writer.add_images(cache, new_ids)
        recorded = {field.teacher for field in cache.fields.values()}
        if unavailable := recorded - {IMAGE_FIELD, *recipe.teachers}:
            message = "Cannot compute %s for the new images. Repeat its `add_field` or `extract`."
            logger.warning(message, ", ".join(sorted(unavailable)))
    writer.restore_manifest(cache)  # also resizes the zarr arrays for the new images

    teachers = list(teacher_set.get_field_teachers(cache, recipe.draws).values())
    jobs = list_remaining_jobs(cache, teachers, list_requested_shards(cache, request, partition))
    writer.remove_stale_files(cache, fields)
    teacher_set.compile_teachers(jobs)
    reader = SourceImageReader(cache, request.images, recipe.view.orientation, skip_broken)
    seconds = teacher_set.run_jobs(jobs, reader)
    writer.remove_stale_files(cache, fields)
    return seconds
