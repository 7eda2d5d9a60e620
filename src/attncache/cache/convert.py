"""`attncache cache convert`: copy a cache to another format or location, or quantize it."""

from collections.abc import Sequence
from itertools import batched

from attncache.cache import codec
from attncache.cache.compact import to_compact_field
from attncache.cache.formats import parse_format
from attncache.cache.manifest import IMAGE_FIELD, CacheField
from attncache.cache.reader import Cache
from attncache.cache.shard import ShardWriter, parse_source_infos
from attncache.cache.storage.factory import open_store
from attncache.cache.storage.space import check_free_space
from attncache.cache.storage.store import Location
from attncache.cache.storage.stream import MAX_ROWS_PER_READ
from attncache.cache.writer import (
    create_cache,
    declare_field,
    open_cache_if_exists,
    remove_stale_files,
    reopen_and_check_fields,
)
from attncache.core.errors import CacheError
from attncache.runtime.prefetch import map_with_progress

_COMPACT_SIZE_RATIO = 0.4
"""The approximate size of a quantized field relative to the lossless one."""
_OUT_ADVICE = "Choose a new or empty directory."


def convert_cache(
    cache: Location,
    out: Location,
    *,
    format: str | None = None,
    compact: bool = False,
    teachers: Sequence[str] = (),
    ignore_space: bool = False,
) -> Cache:
    """Copy `cache` to `out`, verifying every chunk. A repeated call copies only missing shards.

    Only the id, size and file hash of a removed image are copied. `cache` is never modified.

    Args:
        format: `zarr` or `webdataset`. Default: the format of `cache`.
        compact: Quantize the copy, as `extract --compact` does.
        teachers: Copy only these teachers' fields and the `image` field.
    """
    source, store = Cache(cache), open_store(out)
    if source.unreadable_fields and not teachers:  # the copy would silently lack the field
        raise CacheError(next(iter(source.unreadable_fields.values())))
    names = {IMAGE_FIELD, *(source.get_field(name.lower()).teacher for name in teachers)}
    fields = [f for f in source.fields.values() if not teachers or f.teacher in names]
    should_quantize = compact and not source.header.compact
    source.check_fields_complete([field.name for field in fields])
    target_fields = [to_compact_field(field) if should_quantize else field for field in fields]
    format = parse_format(format or source.header.format)
    compact = compact or source.header.compact
    header = source.header.model_copy(update={"format": format, "compact": compact})

    target = open_cache_if_exists(store)
    if target is not None and (
        target.header != header or target.segments != source.segments[: len(target.segments)]
    ):
        raise CacheError(f"out={target.path} has a different header or ids. {_OUT_ADVICE}")
    sizes = [
        size if copy is field else size * _COMPACT_SIZE_RATIO
        for field, copy in zip(fields, target_fields, strict=True)
        for index, size in source.get_shard_sizes(field).items()
        if target is None or index not in target.get_shard_sizes(copy)
    ]
    if not ignore_space:
        check_free_space(store, round(sum(sizes)), len(sizes))
    if target is not None:
        target = reopen_and_check_fields(target, target_fields)
        for index in range(len(target.shard_ids)):
            actual, expected = target.get_shard_footer(index), source.get_shard_footer(index)
            if actual and expected and actual["originals"] != expected["originals"]:
                raise CacheError(
                    f"Shard {index} of out={target.path} has other source files. {_OUT_ADVICE}"
                )
    create_cache(store, header)
    for document in (*source.segments, *source.removals):
        document.write_if_absent(store)
    target = Cache(store)
    for field in target_fields:
        declare_field(target, field)

    def run_job(job: tuple[CacheField, int]) -> None:
        _copy_shard(source, target, *job)

    jobs = [(field, i) for field in target_fields for i in target.list_missing_shards(field)]
    list(map_with_progress(run_job, jobs, "Converting", "shards"))
    remove_stale_files(target, target_fields)
    return Cache(store)


def _copy_shard(source: Cache, target: Cache, field: CacheField, index: int) -> None:
    shard = source.get_shard(field.name, index)
    source_infos = parse_source_infos(source.open_shard(field.name, index)[1])
    writer = ShardWriter(target.get_shard_ref(field, index))
    slots = writer.shard_ref.list_active_slots(source_infos)
    writer.notes |= shard.notes
    try:
        for batch in batched(slots, MAX_ROWS_PER_READ):
            for slot, chunk in zip(batch, shard.read_chunks(batch), strict=True):
                if field != shard.shard_ref.field:
                    array = shard.decode_chunk(chunk)
                    chunk = memoryview(codec.encode_chunk(field, array, target.header))
                writer.add_chunk(slot, source_infos[slot], chunk)
        writer.commit_shard(source_infos)
    finally:
        writer.discard_shard()
