"""Compare the input image files with a cache's records, to find new, changed and missing ones."""

import logging
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from posixpath import basename

from attncache.cache.formats import SourceImageInfo
from attncache.cache.manifest import CacheField
from attncache.cache.reader import Cache
from attncache.cache.remove import mark_removed
from attncache.core.errors import BrokenImageError, CacheError
from attncache.core.formatting import format_count
from attncache.core.settings import Orientation
from attncache.data.collection import ImageCollection, image_exists
from attncache.data.image import DecodedImage, hash_file, load_collection_image
from attncache.extract.jobs import ShardJob, list_requested_shards
from attncache.extract.request import ExtractRequest
from attncache.runtime.prefetch import map_with_progress
from attncache.runtime.ranks import Partition

_MAX_DISPLAY_IDS = 5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceImageReader:
    """Reads a job's image files, and rejects any that differ from other fields' records."""

    cache: Cache
    images: ImageCollection
    orientation: Orientation
    skip_broken: bool

    def read_image(self, job: ShardJob, slot: int) -> tuple[SourceImageInfo, DecodedImage | None]:
        """Return the source info and image of row `slot` of `job`; the image is None if skipped."""
        image_id, path = job.ids[slot], self.images.get_path(job.ids[slot])
        recorded = job.source_infos[slot] if job.source_infos else None
        try:
            decoded = load_collection_image(self.images, image_id, self.orientation)
        except BrokenImageError as error:
            # An image that is no longer in the input is skipped even without `skip_broken`.
            if not recorded and (self.skip_broken or image_id not in self.images.sizes):
                return SourceImageInfo(image_id, hash_file(path), skipped=str(error)), None
            fix = "Repair or delete it, or pass --skip-broken"
            if recorded:
                fix = f"Restore it, or run {_format_removal(self.cache, [image_id])}"
            raise BrokenImageError(
                f"Cannot use the image {path}: {error}. {fix}, and repeat the command; "
                "committed shards are retained."
            ) from None
        source_info = SourceImageInfo(image_id, decoded.sha256, *decoded.image.size)
        if recorded not in (None, source_info):
            raise _make_changed_error(self.cache, image_id)
        if recorded and decoded.decoding > job.decoding:
            raise CacheError(
                f"{image_id} was cached with decoding version {job.decoding}, whose colours differ "
                f"from version {decoded.decoding}'s, so its fields would disagree. Run "
                f"{_format_removal(self.cache, [image_id])}, or extract into a new cache."
            )
        return source_info, decoded


def find_new_images(cache: Cache, request: ExtractRequest, partition: Partition) -> list[str]:
    """Return the ids to add: those that `cache` lacks, and skipped ones that are now readable.

    Rehashes the source files of the shards in `partition`, and raises if one has changed.
    """
    images = request.images
    recorded = {
        info.id: info
        for index, source_infos in enumerate(cache.map_shards(cache.get_shard_source_infos))
        for info in source_infos or ()
        if cache.row(info.id) // cache.shard_size == index and info.id not in cache.removed
    }

    def is_repaired(image_id: str) -> bool:
        if not recorded[image_id].skipped:
            if hash_file(images.get_path(image_id)) not in (None, recorded[image_id].sha256):
                raise _make_changed_error(cache, image_id)
            return False
        try:
            load_collection_image(images, image_id, request.recipe.view.orientation)
        except BrokenImageError:
            return False
        return True

    # Every writer checks the skipped images, since all must add the same ids.
    local = {i for i in recorded if cache.row(i) // cache.shard_size in partition}
    to_check = [i for i in images.ids if i in local or (i in recorded and recorded[i].skipped)]
    workers = request.recipe.extract.workers
    checks = map_with_progress(is_repaired, to_check, "Checking", workers=workers)
    repaired = {image_id for image_id, readable in zip(to_check, checks, strict=True) if readable}

    if removed := cache.removed.intersection(images.sizes):
        count = format_count(len(removed), "removed image")
        logger.info("Excluding %s: %s.", count, _format_ids(removed))
    listed = {image_id for ids in cache.shard_ids for image_id in ids}
    added = [image_id for image_id in images.ids if image_id in repaired or image_id not in listed]
    absent = sorted(listed - images.sizes.keys() - cache.removed)
    if pair := find_duplicate_pair(images, added, {old: recorded.get(old) for old in absent}):
        raise CacheError(
            f"{pair[0]} is already in {cache.path} as {pair[1]}. Ids are relative to the image "
            "root, so pass the same directory as before, or set --image-root. If the file has "
            f"moved, run {_format_removal(cache, pair[1:])} first."
        )
    return added


def find_duplicate_pair(
    images: ImageCollection, added: Iterable[str], absent: Mapping[str, SourceImageInfo | None]
) -> tuple[str, str] | None:
    """Find an id in `added` and one in `absent` that name the same file, as after a root change.

    Args:
        absent: The cache's ids that the input lacks. An unextracted one maps to None, and is
            matched by path suffix.
    """
    hashes = {old: info.sha256 for old, info in absent.items() if info and info.sha256}
    by_content = {(basename(old), sha256): old for old, sha256 in hashes.items()}
    names = {name for name, _ in by_content}
    unextracted = {old for old, info in absent.items() if info is None}
    by_suffix = {suffix: old for old in sorted(unextracted) for suffix in _list_path_suffixes(old)}
    for image_id in added:
        if basename(image_id) in names:
            content = basename(image_id), hash_file(images.get_path(image_id)) or ""
            if content in by_content:
                return image_id, by_content[content]
        if image_id in by_suffix:
            return image_id, by_suffix[image_id]
        if shorter := unextracted.intersection(_list_path_suffixes(image_id)):
            return image_id, min(shorter)
    return None


def handle_missing_images(
    cache: Cache,
    request: ExtractRequest,
    fields: Sequence[CacheField],
    partition: Partition,
    skip_broken: bool,
) -> Cache:
    """Warn about cached images in `partition` that are missing from the input.

    If `fields` still require a missing file, raise, or with `skip_broken` remove the image.
    """
    images = request.images
    extracted = {index for field in cache.fields.values() for index in cache.get_shard_sizes(field)}
    unfinished = {index for field in fields for index in cache.list_missing_shards(field)}
    to_compute = unfinished.intersection(list_requested_shards(cache, request, partition))
    absent, required = [], []
    for index, ids in enumerate(cache.id_groups):
        if index not in partition or index not in extracted:
            continue
        for image_id in ids:
            exists = image_exists(images.get_path(image_id))
            if not exists and index in to_compute:
                required.append(image_id)
            elif not exists or (image_id not in images.sizes and not request.limited):
                absent.append(image_id)

    if required:
        count, id_list = format_count(len(required), "cached image"), _format_ids(required)
        if not skip_broken:
            raise BrokenImageError(
                f"{count} cannot be found in {images.root}: {id_list}. Restore the files, or run "
                f"{_format_removal(cache, required)} or pass --skip-broken, and repeat the command."
            )
        logger.warning("Removing %s whose files are missing: %s.", count, id_list)
        cache = mark_removed(cache, required)
    if absent:
        logger.warning(
            "The input lacks %s, which training still uses: %s. To exclude them, run %s.",
            format_count(len(absent), "cached image"),
            *(_format_ids(absent), _format_removal(cache, absent)),
        )
    return cache


def _make_changed_error(cache: Cache, image_id: str) -> CacheError:
    return CacheError(
        f"The sha256 of {image_id} has changed since its extraction into {cache.path}. Restore the "
        f"file, run {_format_removal(cache, [image_id])}, or extract into a new cache."
    )


def _format_removal(cache: Cache, ids: Sequence[str]) -> str:
    command = ["attncache", "cache", "remove", str(cache.path)]
    if len(ids) > _MAX_DISPLAY_IDS:
        return f"`{shlex.join(command)} --missing-from IMAGES`"
    separator = ["--"] if any(image_id.startswith("-") for image_id in ids) else []
    return f"`{shlex.join([*command, *separator, *ids])}`"


def _format_ids(ids: Iterable[str]) -> str:
    ids = sorted(ids)
    text, omitted_count = ", ".join(ids[:_MAX_DISPLAY_IDS]), len(ids) - _MAX_DISPLAY_IDS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def _list_path_suffixes(image_id: str) -> list[str]:
    """List the file's ids relative to deeper roots: `b/c` and `c` for `a/b/c`."""
    parts = image_id.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
