"""`attncache cache verify` and `repair`. Teachers are imported only if they have to run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from attncache.cache.reader import Cache
from attncache.cache.storage.store import Location
from attncache.cache.verify import CorruptFile, find_corrupt_files
from attncache.cache.writer import drop_unextracted_shards, remove_stale_files, restore_manifest
from attncache.core.errors import AttncacheError, CacheError
from attncache.core.formatting import format_count
from attncache.core.recipe import Overrides
from attncache.data.collection import Images, find_images

if TYPE_CHECKING:
    from attncache.extract.recompute import FieldComparison


@dataclass(frozen=True)
class VerificationResult:
    """The result of `verify_cache`."""

    path: str
    ok: bool
    shards: int
    """The shard count, summed over all fields."""
    bytes: int
    damage: list[CorruptFile]
    recomputed: "dict[str, FieldComparison]"


@dataclass(frozen=True)
class RepairResult:
    """The result of `repair_cache`."""

    path: str
    repaired: list[CorruptFile]
    dropped: list[str]


def verify_cache(
    cache: Location,
    *,
    recompute: int = 0,
    images: Images | None = None,
    image_root: str | Path | None = None,
    overrides: Overrides = (),
    device: str | None = None,
) -> VerificationResult:
    """Check every byte of `cache`, and list its corrupt and missing files. Writes nothing.

    Args:
        recompute: Also run the teachers on this many images, and compare.
        images: The input of `extract_cache`. Required only with `recompute`.
        overrides: For weights that have moved, as in `{"teachers.sam.weights": PATH}`.
    """
    reader = Cache(cache)
    if recompute < 0:
        raise AttncacheError(f"--recompute must be a non-negative image count, got {recompute}.")
    if not reader.fields and not reader.unreadable_fields:
        raise CacheError(f"{reader.path} holds no shards yet. Repeat `attncache extract`.")
    if recompute and images is None:
        raise _make_images_error("--recompute")
    collection = find_images(images, image_root) if recompute and images is not None else None
    corrupt = find_corrupt_files(reader)
    comparisons = {}
    if collection is not None:
        from attncache.extract.recompute import compare_sample

        comparisons = compare_sample(reader, collection, recompute, corrupt, overrides, device)
    shards = map(reader.get_shard_sizes, reader.fields.values())
    sizes = [size for field_sizes in shards for size in field_sizes.values()]
    ok = not corrupt and all(comparison.ok for comparison in comparisons.values())
    return VerificationResult(str(reader.path), ok, len(sizes), sum(sizes), corrupt, comparisons)


def repair_cache(
    cache: Location,
    images: Images | None = None,
    *,
    image_root: str | Path | None = None,
    overrides: Overrides = (),
    skip_broken: bool = False,
    drop_unextracted: bool = False,
    device: str | None = None,
) -> RepairResult:
    """Restore the manifest from its copies, and recompute only the corrupt and missing shards.

    A corrupt shard is not deleted until its replacement is complete.

    Args:
        images: The input of `extract_cache`. Required only to recompute shards.
        overrides: For weights that have moved, as in `{"teachers.sam.weights": PATH}`.
        skip_broken: As in `extract_cache`, for rows that no field has a record of.
        drop_unextracted: Mark as skipped the rows of the shards that no field has committed.
    """
    reader = Cache(cache)
    collection = None if images is None else find_images(images, image_root)
    corrupt = find_corrupt_files(reader)
    for item in corrupt:
        if not item.repairable:
            path = reader.store.get_path(item.file)
            raise CacheError(f"Cannot repair {path}: {item.problem.rstrip('.')}.")
    dropped = []
    if drop_unextracted:
        indices = drop_unextracted_shards(reader)
        dropped = [image_id for index in indices for image_id in reader.shard_ids[index]]
        corrupt, reader = [item for item in corrupt if item.shard not in indices], Cache(cache)
    restore_manifest(reader, repair=True)
    if shards := [item for item in corrupt if item.shard is not None]:
        if collection is None:
            raise _make_images_error(f"Recomputing {format_count(len(shards), 'shard')}")
        from attncache.extract.recompute import recompute_shards

        recompute_shards(reader, collection, shards, overrides, skip_broken, device)
    remove_stale_files(reader, reader.fields.values())
    return RepairResult(str(reader.path), corrupt, dropped)


def _make_images_error(purpose: str) -> AttncacheError:
    return AttncacheError(
        f"{purpose} requires the source images. Pass the same --images and --image-root as to "
        "`attncache extract`."
    )
