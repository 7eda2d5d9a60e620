"""Read every byte of a cache, and list its missing and corrupt files."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncache.cache import codec
from attncache.cache.manifest import (
    FIELD_FILE,
    IMAGE_FIELD,
    SEGMENT_DIRECTORY,
    CacheField,
    count_segments,
    list_field_directories,
)
from attncache.cache.reader import Cache
from attncache.cache.shard import Shard
from attncache.cache.storage.stream import MAX_ROWS_PER_READ
from attncache.cache.zarr_metadata import find_metadata_error, get_metadata_key
from attncache.core.errors import CorruptShardError
from attncache.runtime.prefetch import map_with_progress, resolve_worker_count

ROW_SUM_TOLERANCE = 2e-3
"""fp16 rounding changes each value, and so a sum of positive values, by at most 0.05%."""
_SIGN_BIT = 0x8000
_SHARD_NAME = re.compile(r"c\.(\d+)(?:\.0)*|(\d+)\.tar")


@dataclass(frozen=True)
class CorruptFile:
    """A missing or corrupt file."""

    file: str
    """The path relative to the cache's root."""
    problem: str
    field: str | None = None
    shard: int | None = None
    """The shard index. It and `field` are set if the file is a shard."""
    repairable: bool = True


def find_corrupt_files(cache: Cache) -> list[CorruptFile]:
    """Check the documents, footers, checksums, values and attention row sums of `cache`."""
    corrupt_files = _verify_manifest(cache) + _find_lost_documents(cache)
    for field in cache.fields.values():
        cache.get_shard_sizes(field)  # cache the listing before the threads start
    workers = max(resolve_worker_count(None), cache.store.concurrency // 2)
    verify, indices = partial(_verify_shards, cache), range(len(cache.shard_ids))
    for files in map_with_progress(verify, indices, "Verifying", "shards", workers):
        corrupt_files += files
    return corrupt_files


def _verify_manifest(cache: Cache) -> list[CorruptFile]:
    problems: dict[str, str] = {}
    for document in cache.documents:
        problems |= document.find_errors(cache.store)
    for field in cache.fields.values():
        if problem := find_metadata_error(cache, field):
            problems[get_metadata_key(field)] = problem
    return [CorruptFile(key, problem) for key, problem in problems.items()]


def _find_lost_documents(cache: Cache) -> list[CorruptFile]:
    """Find documents with no valid copy, from the shards that depend on them."""
    lost = {f"{name}/{FIELD_FILE}": reason for name, reason in cache.unreadable_fields.items()}
    advice = "it and its copy are missing; rerun the `attncache extract` that"
    for name in set(list_field_directories(cache.store)) - cache.unreadable_fields.keys():
        matches = map(_SHARD_NAME.fullmatch, cache.store.list_directory(name).files)
        indices = [int(match[1] or match[2]) for match in matches if match]
        if indices and name not in cache.fields:
            lost[f"{name}/{FIELD_FILE}"] = f"{advice} created the field"
        elif (
            max(indices, default=-1) >= len(cache.shard_ids)
            and count_segments(cache.store) <= len(cache.segments)  # else a job has added images
        ):
            lost[f"{SEGMENT_DIRECTORY}/{len(cache.segments)}.json"] = f"{advice} added images"
    return [CorruptFile(key, problem, repairable=False) for key, problem in lost.items()]


def _verify_shards(cache: Cache, index: int) -> list[CorruptFile]:
    """Verify shard `index` of every field."""
    problems: dict[str, str] = {}
    digests: dict[str, str] = {}
    for name in sorted(cache.fields, key=lambda name: name != IMAGE_FIELD):
        if index not in cache.get_shard_sizes(cache.fields[name]):
            problems[name] = "it is missing"
            continue
        try:
            shard, footer = cache.open_shard(name, index)
            digests[name] = shard.source_infos_digest
            if errors := _verify_chunks(shard, footer["framing"]):
                problems[name] = "; ".join(errors)
        except CorruptShardError as error:
            problems[name] = error.reason
    # If the fields' source files differ, trust the majority, or the first field on a tie.
    votes = Counter(digests.values())
    for name, digest in digests.items():
        if digest != votes.most_common(1)[0][0]:
            problems[name] = "its source files differ from those of the other fields"
    return [
        CorruptFile(cache.get_shard_ref(cache.fields[name], index).key, problem, name, index)
        for name, problem in problems.items()
    ]


def _verify_chunks(shard: Shard, framing_checksum: int) -> list[str]:
    shard_ref, problems = shard.shard_ref, []
    slots = [slot for slot in range(len(shard_ref.ids)) if slot not in shard.skipped]
    position, checksum = 0, 0
    for batch in batched(slots, MAX_ROWS_PER_READ):
        start = position
        content = shard_ref.read_bytes(start, max(0, sum(shard.get_byte_range(batch)) - start))
        for slot in batch:
            offset, length = shard.get_byte_range([slot])
            checksum = codec.compute_crc32c(content[position - start : offset - start], checksum)
            position = offset + length
            try:
                values = shard.decode_chunk(shard.split_chunks([slot], content, start)[0])
            except CorruptShardError as error:
                problems.append(error.reason)
                continue
            if problem := _find_value_error(shard_ref.field, values):
                problems.append(f"{shard_ref.ids[slot]} has {problem}")
    rest = shard_ref.read_bytes(position, max(0, shard.footer_offset - position))
    if codec.compute_crc32c(rest, checksum) != framing_checksum:
        problems.append("the checksum of the bytes between its chunks does not match")
    return problems


def _find_value_error(field: CacheField, values: NDArray[Any]) -> str | None:
    if not codec.is_all_finite(values):
        return "values that are not finite"
    return find_attention_error(field, values) if field.kind == "attention" else None


def find_attention_error(field: CacheField, attention: NDArray[Any]) -> str | None:
    """Return why the fp16 (N, N) `attention` is invalid for `field`, or None if it is valid."""
    bits = attention.view("<u2")
    if bits.max() > _SIGN_BIT:
        return "negative attention"
    # Moving the bits into an fp32 scales by 2⁻¹¹². NumPy's conversion would triple verify's time.
    scaled = ((bits & (_SIGN_BIT - 1)).astype(np.uint32) << 13).view(np.float32)
    sums = scaled.sum(axis=1).astype(np.float64) * 2.0**112
    if field.unpadded:
        side = math.isqrt(len(sums))
        nonzero = (sums > 0).reshape(side, side)
        height, width = nonzero.any(axis=1).sum(), nonzero.any(axis=0).sum()
        token_mask = np.outer(np.arange(side) < height, np.arange(side) < width).ravel()
        if max(height, width) != side or scaled.any(axis=0)[~token_mask].any():
            return "attention that does not cover exactly the image's tokens"
        sums = sums[token_mask]
    worst = sums[np.abs(sums - 1).argmax()]
    return f"a row that sums to {worst:.4f}" if abs(worst - 1) > ROW_SUM_TOLERANCE else None
