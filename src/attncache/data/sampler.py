"""The holdout split and the resumable batch sampler."""

import heapq
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attncache.core.grouping import group_indices
from attncache.core.io.hashing import generate_permutation, generate_random_uint64, hash_json

ROWS_PER_RUN = 4
"""The number of adjacent rows that an epoch uses close together, so one read serves them all."""

IdGroups = Sequence[Sequence[str]]
"""Image ids, grouped by shard."""


class BatchRequest(NamedTuple):
    """The image ids of one batch, and the epoch, which selects their region sample."""

    ids: Sequence[str]
    epoch: int


def split_holdout(groups: IdGroups, holdout: int) -> tuple[list[list[str]], list[str]]:
    """Split `groups` into training groups and `holdout` ids, which depend only on the id set."""
    ids = [image_id for group in groups for image_id in group]
    held_out = set(heapq.nsmallest(holdout, ids, key=hash_json))
    training = [[i for i in group if i not in held_out] for group in groups]
    return training, [i for i in ids if i in held_out]


def compute_epoch_order(sizes: Sequence[int], window: int, *key: str | int) -> NDArray[np.intp]:
    """Permute the rows of shards with `sizes`, so that about `window` shards are in use at once.

    Each shard is rotated and split into runs of adjacent rows, which are shuffled. The shuffled
    shards are concatenated and split into `window` lanes, which are interleaved row by row. With
    at most `window` shards, the permutation is uniform. `key` seeds it.
    """
    total = sum(sizes)
    if len(sizes) <= window:
        return generate_permutation(total, *key)
    starts = np.cumsum([0, *sizes])
    rotations = generate_random_uint64(len(sizes), "turns", *key).tolist()
    shard_orders = []
    for shard in generate_permutation(len(sizes), "shards", *key).tolist():
        size = sizes[shard]
        runs = generate_permutation(math.ceil(size / ROWS_PER_RUN), "runs", shard, *key)
        offsets = (ROWS_PER_RUN * runs[:, None] + np.arange(ROWS_PER_RUN)).ravel()
        shard_orders.append(
            starts[shard] + (offsets[offsets < size] + rotations[shard] % size) % size
        )
    lanes = np.array_split(np.concatenate(shard_orders), window)
    table = np.full((len(lanes[0]), window), -1)
    for column, lane in zip(generate_permutation(window, "lanes", *key), lanes, strict=True):
        table[: len(lane), column] = lane
    return table[table >= 0]


def bucket_by_shape(shapes: Sequence[Hashable], batch_size: int) -> list[list[int]]:
    """Partition the indices of `shapes` into batches of one shape, plus a few mixed remainders.

    Batches are ordered by their first index, so an index stays near its position in `shapes`.
    `len(shapes)` must be a multiple of `batch_size`.
    """
    full: list[int] = []
    remainders: list[int] = []
    for indices in group_indices(shapes).values():
        full_count = len(indices) - len(indices) % batch_size
        full += indices[:full_count]
        remainders += indices[full_count:]
    return sorted(np.reshape(full + remainders, (-1, batch_size)).tolist())


def iter_shuffled_batches(
    groups: IdGroups,
    batch_size: int,
    steps: int,
    seed: int,
    window: int,
    start: int = 0,
    shapes: Mapping[str, Hashable] | None = None,
) -> Iterator[BatchRequest]:
    """Yield full batches from step `start` on. Each depends on the arguments and its step alone.

    With `shapes`, a mapping from image id to grid, the images of each span of `window` shards are
    bucketed by grid. An epoch has the same images as it has without `shapes`.
    """
    ids = [image_id for group in groups for image_id in group]
    sizes = [len(group) for group in groups if group]
    steps_per_epoch = len(ids) // batch_size
    steps_per_span = math.ceil(window * max(sizes, default=1) / batch_size)
    for step in range(start, steps):
        epoch, batch_index = divmod(step, steps_per_epoch)
        span_index, offset = divmod(batch_index, steps_per_span)
        if step == start or not batch_index:
            order = compute_epoch_order(sizes, window, "order", seed, epoch)
            rows = order[: steps_per_epoch * batch_size].reshape(-1, batch_size)
        if step == start or not offset:
            span = rows[span_index * steps_per_span :][:steps_per_span]
            span_ids = [ids[row] for row in span.ravel()]
            keys = [shapes[image_id] if shapes else None for image_id in span_ids]
            batches = bucket_by_shape(keys, batch_size)
        yield BatchRequest([span_ids[index] for index in batches[offset]], epoch)


def iter_ordered_batches(ids: Sequence[str], batch_size: int) -> Iterator[BatchRequest]:
    """Yield each of `ids` once, with region sample 0."""
    for start in range(0, len(ids), batch_size):
        yield BatchRequest(ids[start : start + batch_size], 0)
