"""Create a cache and add images and fields to it. Committed files are immutable."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from attncache.cache.compression import DEFAULT_COMPRESSION
from attncache.cache.documents import get_copy_keys
from attncache.cache.formats import SourceImageInfo, parse_format
from attncache.cache.manifest import (
    HEADER_FILE,
    SEGMENT_DIRECTORY,
    CacheField,
    CacheHeader,
    IdSegment,
)
from attncache.cache.pending import clear_pending_fields
from attncache.cache.reader import Cache
from attncache.cache.shard import ShardWriter, open_shard
from attncache.cache.storage.store import Store
from attncache.cache.zarr_metadata import check_metadata, get_metadata_key, update_metadata
from attncache.core.config import format_config_diff
from attncache.core.errors import CacheError
from attncache.core.settings import DEFAULT_SHARD_SIZE, Recipe

MAX_SHARD_SIZE = 65_536
_DROPPED_REASON = "it was dropped unextracted"  # stored in footers


@dataclass(frozen=True)
class StorageOptions:
    """The options that are fixed at creation. Unset ones default to an existing cache's."""

    format: str | None = None
    shard_size: int | None = None
    compact: bool = False

    def __post_init__(self) -> None:
        parse_format(self.format or "zarr")
        if self.shard_size is not None and not 1 <= self.shard_size <= MAX_SHARD_SIZE:
            raise CacheError(f"--shard-size must be 1 to {MAX_SHARD_SIZE}, got {self.shard_size}.")

    def build_header(self, recipe: Recipe) -> CacheHeader:
        recorded = recipe.model_dump(mode="json", exclude={"extract": {"batch_size", "workers"}})
        recorded["extract"]["compression"] = DEFAULT_COMPRESSION
        return CacheHeader(
            format=parse_format(self.format or "zarr"),
            shard_size=self.shard_size or DEFAULT_SHARD_SIZE,
            compact=self.compact,
            recipe=recorded,
        )

    def check_cache(self, cache: Cache) -> Cache:
        """Return `cache`, or raise `CacheError` if it was created with other options."""
        header, convert = cache.header, ", or make a copy with `attncache cache convert`"
        if self.shard_size not in (None, header.shard_size):
            problem = (
                f"has shard size {header.shard_size}, not {self.shard_size}. Omit --shard-size"
            )
        elif self.format and parse_format(self.format) != header.format:
            problem = f"has format {header.format}, not {self.format}. Omit --format{convert}"
        elif self.compact and not header.compact:
            problem = f"is lossless. Omit --compact{convert}"
        else:
            return cache
        raise CacheError(f"The cache {cache.path} {problem}.")


def open_cache_if_exists(store: Store) -> Cache | None:
    """Open the cache in `store`, or return None if `store` is empty."""
    # One listing suffices: a concurrent writer commits its header before any other file.
    files, directories = store.list_directory()
    if not files and not directories:
        return None
    try:
        header = CacheHeader.read_from_store(store, HEADER_FILE)
    except CacheError:
        if SEGMENT_DIRECTORY in directories or get_copy_keys(HEADER_FILE)[1] in files:
            raise
        header = None  # another program's manifest, so do not advise deleting it
    if header is None:
        raise CacheError(
            f"{store.location} is not empty and is not a cache (it has no valid {HEADER_FILE}). "
            "Choose a new or empty directory."
        )
    return Cache(store)


def create_cache(store: Store, header: CacheHeader) -> Cache:
    """Write `header` unless `store` has one, and open the cache."""
    header.write_if_absent(store)
    return Cache(store)


def add_images(cache: Cache, ids: Sequence[str]) -> Cache:
    """Append `ids` as a new segment, and return `cache` reopened."""
    segment = IdSegment(number=len(cache.segments), ids=list(ids))
    if segment.write_if_absent(cache.store) != segment:
        raise CacheError(f"Another job added other images to {cache.path}. Rerun this command.")
    return Cache(cache.store)


def reopen_and_check_fields(cache: Cache, fields: Sequence[CacheField]) -> Cache:
    """Check `fields` against their stored versions, and return `cache` reopened."""
    for field in fields:
        if field.name in cache.fields:
            check_field_matches(cache, cache.fields[field.name], field)
        elif sizes := cache.get_shard_sizes(field):
            # Shards without their document: it was lost, or another job has just written both.
            open_shard(cache.get_shard_ref(field, min(sizes)), sizes[min(sizes)])
            declare_field(cache, field)
        elif cache.store.read_if_exists(get_metadata_key(field)):
            check_metadata(cache, field)
    for field in cache.fields.values():
        check_metadata(cache, field)
    return Cache(cache.store)


def check_field_matches(cache: Cache, recorded: CacheField, requested: CacheField) -> None:
    if changes := format_config_diff(recorded.identity, requested.identity):
        raise CacheError(
            f"The cache {cache.path} has {recorded.name} with other settings or weights:\n"
            f"{changes}\nUse the recorded ones, or extract into a new cache."
        )


def declare_field(cache: Cache, field: CacheField) -> None:
    """Write the document of `field`, and resize its zarr array to the rows of `cache`.

    Call it just before committing the first shard, so that settings that fail, such as a precision
    that overflows, leave no record that would reject a retry with others.
    """
    check_field_matches(cache, field.write_if_absent(cache.store), field)
    update_metadata(cache, field)


def restore_manifest(cache: Cache, repair: bool = False) -> None:
    """Restore missing document copies, and corrupt ones if `repair`. Resize the zarr arrays."""
    for document in cache.documents:
        document.write_if_absent(cache.store, repair)
    for field in cache.fields.values():
        update_metadata(cache, field)


def drop_unextracted_shards(cache: Cache) -> list[int]:
    """Commit the shards that no field has, with every row skipped. Return their indices."""
    committed = {i for field in cache.fields.values() for i in cache.get_shard_sizes(field)}
    indices = [i for i in range(len(cache.shard_ids)) if i not in committed and cache.fields]
    for index in indices:
        rows = [SourceImageInfo(i, None, skipped=_DROPPED_REASON) for i in cache.shard_ids[index]]
        for field in cache.fields.values():
            ShardWriter(cache.get_shard_ref(field, index)).commit_shard(rows)
    return indices


def remove_stale_files(cache: Cache, fields: Iterable[CacheField]) -> None:
    """Remove the temporary files and pending markers that committed files supersede."""
    cache.store.remove_stale_temp_files("")
    cache.store.remove_stale_temp_files(SEGMENT_DIRECTORY)
    for field in fields:
        cache.store.remove_stale_temp_files(field.name)
        cache.refresh_shard_list(field)
        if cache.get_shard_sizes(field):
            clear_pending_fields(cache.store, field.name)
