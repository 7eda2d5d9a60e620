"""Describe a cache: its fields, their provenance and its completeness."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from attncache.cache.compact import ROUNDING_KEY
from attncache.cache.documents import FORMAT_VERSION
from attncache.cache.manifest import CacheField
from attncache.cache.reader import Cache
from attncache.cache.storage.store import Location


@dataclass(frozen=True)
class FieldInfo:
    """The type, size and provenance of one field."""

    kind: str
    dtype: str
    shape: tuple[int | None, ...]
    bytes: int
    missing_shards: list[int]
    weights: str | None
    weights_sha256: str | None
    details: dict[str, Any]
    error: dict[str, float] | None
    """The `mean`, `max` and `images` of the target error, if a compact field's shards record it."""


@dataclass(frozen=True)
class CacheInfo:
    """The result of `cache_info`."""

    path: str
    format: str
    version: int
    compact: bool
    images: int
    skipped: dict[str, str]
    removed: list[str]
    grid: int
    draws: int
    shard_size: int
    shards: int
    complete: bool
    random_weights: bool
    bytes: int
    fields: dict[str, FieldInfo]
    pending: list[str]
    """The names of the requested fields that have no shard yet."""
    recipe: dict[str, Any]


def cache_info(path: Location) -> CacheInfo:
    """Describe the cache at `path`, without reading its arrays."""
    cache = Cache(path)
    fields = {name: _describe_field(cache, field) for name, field in cache.fields.items()}
    blocks = cache.list_region_fields("crops")
    is_incomplete = cache.pending or any(field.missing_shards for field in fields.values())
    return CacheInfo(
        path=str(cache.path),
        format=cache.header.format,
        version=FORMAT_VERSION,
        compact=cache.header.compact,
        images=len(cache),
        skipped=cache.skipped,
        removed=sorted(cache.removed),
        grid=cache.recipe["view"]["grid"],
        draws=blocks[-1].details["draws"][1] if blocks else 0,
        shard_size=cache.shard_size,
        shards=len(cache.shard_ids),
        complete=bool(fields) and not is_incomplete,
        random_weights=cache.random_weights,
        bytes=sum(field.bytes for field in fields.values()),
        fields=fields,
        pending=list(cache.pending),
        recipe=cache.recipe,
    )


def _describe_field(cache: Cache, field: CacheField) -> FieldInfo:
    return FieldInfo(
        kind=field.kind,
        dtype=field.dtype,
        shape=field.shape,
        bytes=sum(cache.get_shard_sizes(field).values()),
        missing_shards=cache.list_missing_shards(field),
        weights=field.weights,
        weights_sha256=field.weights_sha256,
        details=field.details,
        error=_read_target_error(cache, field) if ROUNDING_KEY in field.details else None,
    )


def _read_target_error(cache: Cache, field: CacheField) -> dict[str, float] | None:
    indices = cache.get_shard_sizes(field)
    notes = cache.map_shards(lambda index: cache.open_shard(field.name, index)[0].notes, indices)
    errors = [note["error"] for note in notes if "error" in note]
    return {"mean": fmean(errors), "max": max(errors), "images": len(errors)} if errors else None
