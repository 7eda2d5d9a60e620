"""List the shards that remain to be computed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from attncache.cache.formats import SourceImageInfo
from attncache.cache.reader import Cache
from attncache.cache.shard import ShardFooter, parse_source_infos
from attncache.data.image import DECODING_VERSION
from attncache.extract.request import ExtractRequest
from attncache.extract.teachers.base import Teacher
from attncache.runtime.ranks import Partition


@dataclass(frozen=True)
class ShardJob:
    """One shard of images, and the teachers that have not committed it."""

    shard_index: int
    ids: Sequence[str]
    teachers: Sequence[Teacher]
    source_infos: Sequence[SourceImageInfo] | None
    """The source files that other fields recorded for these rows, if any committed the shard."""
    decoding: int
    """The `DECODING_VERSION` that those fields used."""
    replace: bool = False
    """Whether the new shards replace corrupt ones."""


def build_shard_job(
    cache: Cache,
    index: int,
    teachers: Sequence[Teacher],
    footer: ShardFooter | None,
    replace: bool = False,
) -> ShardJob:
    """Build a job whose rows must match `footer`, which is another field's, if there is one."""
    source_infos = None if footer is None else parse_source_infos(footer)
    decoding = DECODING_VERSION if footer is None else footer["notes"].get("decoding", 1)
    return ShardJob(index, cache.shard_ids[index], teachers, source_infos, decoding, replace)


def list_region_sample_blocks(cache: Cache | None, teacher: str, draws: int) -> list[range]:
    """List `teacher`'s ranges of region samples in `cache`, and a new range up to `draws`."""
    fields = cache.list_region_fields(teacher) if cache is not None else []
    blocks = [range(*field.details["draws"]) for field in fields]
    stored_count = blocks[-1].stop if blocks else 0
    if draws > stored_count:
        blocks.append(range(stored_count, draws))
    return blocks


def list_requested_shards(cache: Cache, request: ExtractRequest, partition: Partition) -> list[int]:
    """List the shards in `partition` that hold an image of `request` or need no source file.

    Without `--limit`, all images in a requested image's segment count as requested, so that
    extraction can finish after the user deletes a broken file.
    """
    requested = set(request.images.sizes)
    if not request.limited:
        segments = [each.ids for each in cache.segments if not requested.isdisjoint(each.ids)]
        requested.update(*segments)
    shard_indices = [index for index in range(len(cache.shard_ids)) if index in partition]
    ids, active_ids = cache.shard_ids, cache.id_groups
    return [i for i in shard_indices if not requested.isdisjoint(ids[i]) or not active_ids[i]]


def list_remaining_jobs(
    cache: Cache, teachers: Sequence[Teacher], shard_indices: Iterable[int]
) -> list[ShardJob]:
    """Build a job for each incomplete shard in `shard_indices`, and check the others' footers."""
    missing = [(teacher, set(cache.list_missing_shards(teacher.field))) for teacher in teachers]

    def build_job(shard_index: int) -> ShardJob:
        pending = [teacher for teacher, indices in missing if shard_index in indices]
        for teacher in teachers:
            if teacher not in pending and teacher.field.name in cache.fields:
                cache.get_shard(teacher.field.name, shard_index)
        footer = cache.get_shard_footer(shard_index) if pending else None
        return build_shard_job(cache, shard_index, pending, footer)

    return [job for job in cache.map_shards(build_job, shard_indices) if job.teachers]
