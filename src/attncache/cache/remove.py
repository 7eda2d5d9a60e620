"""`attncache cache remove`: exclude images from a cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from attncache.cache.manifest import RemovalRecord
from attncache.cache.reader import Cache
from attncache.cache.storage.store import Location
from attncache.core.errors import CacheError
from attncache.data.collection import ImageCollection, Images, find_images, image_exists


@dataclass(frozen=True)
class RemovedImages:
    """The result of `remove_images`."""

    path: str
    removed: list[str]
    """The ids that this call removed, without those removed earlier."""
    images: int
    """The number of images that remain."""


def remove_images(
    cache: Location,
    ids: str | Iterable[str] = (),
    *,
    missing_from: Images | None = None,
    image_root: str | Path | None = None,
) -> RemovedImages:
    """Exclude images from `cache`: no command trains on, shows or extracts them again.

    No shard is rewritten, so their values stay on disk. `convert_cache` makes a copy without them.

    Args:
        ids: As in `Cache.ids`. If one is unknown, none is removed.
        missing_from: Also remove every image that this input of `extract_cache` no longer has.
    """
    reader = Cache(cache)
    requested = {ids} if isinstance(ids, str) else set(ids)
    if missing_from is not None:
        requested |= _find_missing_ids(reader, find_images(missing_from, image_root))
    elif image_root is not None:
        raise CacheError("--image-root requires --missing-from. Pass both, or omit --image-root.")
    elif not requested:
        raise CacheError("Pass the ids of the images to remove, or --missing-from IMAGES.")
    if unknown := requested.difference(*reader.shard_ids):
        example = f", such as {reader.ids[0]}" if reader.ids else ""
        raise CacheError(
            f"The cache {reader.path} has no image {min(unknown)!r}, so nothing was removed. "
            f"An id is a path relative to the extracted directory{example}."
        )
    new_ids = sorted(requested - reader.removed)
    return RemovedImages(str(reader.path), new_ids, len(mark_removed(reader, new_ids)))


def mark_removed(cache: Cache, ids: list[str]) -> Cache:
    """Write a removal record for `ids`, and return `cache` reopened."""
    if ids:
        RemovalRecord(ids=sorted(ids)).write_if_absent(cache.store)
    return Cache(cache.store)


def _find_missing_ids(cache: Cache, images: ImageCollection) -> set[str]:
    ids = {i for i in cache.ids if i not in images.sizes or not image_exists(images.get_path(i))}
    if ids and len(ids) == len(cache):
        raise CacheError(
            f"None of the cache's images, such as {min(ids)}, is in {images.root}, so nothing "
            "was removed. Pass --missing-from and --image-root as they were passed to `extract`."
        )
    return ids
