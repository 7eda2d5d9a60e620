"""Partitioning of a job over array tasks, torchrun ranks or both."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from attncache.core.errors import AttncacheError


@dataclass(frozen=True)
class Partition:
    """Every `count`-th item, starting at `index`. It is independent of other workers' progress."""

    index: int = 0
    count: int = 1

    def __contains__(self, item_index: int) -> bool:
        return item_index % self.count == self.index


_lone_rank: int | None = None
"""Process-wide and not a context variable, because worker threads must see it too."""


def get_rank_partition() -> Partition:
    """Return the rank and the world size: 0 and 1 within `run_as_lone_rank`."""
    if _lone_rank is not None:
        return Partition()
    return Partition(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


@contextmanager
def run_as_lone_rank() -> Iterator[None]:
    """Act as the only rank, on the same device. An existing `DistributedContext` is unaffected."""
    global _lone_rank
    previous, partition = _lone_rank, get_rank_partition()
    if partition.count > 1:
        _lone_rank = partition.index
    try:
        yield
    finally:
        _lone_rank = previous


def get_lone_rank() -> int | None:
    """Return the real rank of a distributed process within `run_as_lone_rank`, else None."""
    return _lone_rank


def get_local_partition(part: str | None) -> Partition:
    """Return this rank's partition of `part`, `I/N`. I=N equals I=0, so I may start at 0 or 1."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "0/1" if part is None else part)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not count or index > count:
        raise AttncacheError(f"Invalid --part {part!r}: expected I/N, with 0 <= I <= N.")
    ranks = get_rank_partition()
    return Partition(index % count + count * ranks.index, count * ranks.count)
