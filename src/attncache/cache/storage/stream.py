"""Prefetch rows in a requested order, coalescing adjacent rows into single reads."""

from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from attncache.cache.reader import Cache
from attncache.cache.storage.staging import LocalShardCache
from attncache.cache.storage.timeout import ReaderPool, wait_for_read
from attncache.runtime.prefetch import prefetch_map

MAX_ROWS_PER_READ = 8
READER_COUNT = 16

Chunks = dict[str, memoryview]
"""One row's verified chunks, by field."""


class RowRequest(NamedTuple):
    row: int
    fields: tuple[str, ...]


@dataclass
class _RowRun:
    """Consecutive rows of one shard, and the position of each in the request stream."""

    first_request: RowRequest
    positions: list[int]
    current_field: str
    """The field being read, for the timeout's error message."""


def stream_rows(
    cache: Cache,
    requests: Iterable[RowRequest],
    lookahead: int,
    stage: LocalShardCache | None = None,
) -> Generator[Chunks, None, None]:
    """Yield the chunks of each of `requests` in order, through the local copies in `stage` if set.

    Adjacent rows that are requested within `lookahead` positions are read together. At most
    2 × `lookahead` + 1 rows are buffered.
    """
    reference_counts: Counter[tuple[str, int]] = Counter()

    def list_shards(request: RowRequest) -> list[tuple[str, int]]:
        return [(field, request.row // cache.shard_size) for field in request.fields]

    def acquire_shards(request: RowRequest) -> tuple[RowRequest, list[tuple[str, int]]]:
        new_shards = [shard for shard in list_shards(request) if not reference_counts[shard]]
        reference_counts.update(list_shards(request))
        return request, new_shards

    def release_shards(request: RowRequest, stage: LocalShardCache) -> None:
        for shard in list_shards(request):
            reference_counts[shard] -= 1
            if not reference_counts[shard]:
                del reference_counts[shard]
                stage.release_shard(cache.get_shard(*shard))

    def stage_shards(item: tuple[RowRequest, list[tuple[str, int]]]) -> RowRequest:
        assert stage
        for field, shard_index in item[1]:
            future = pool.submit(partial(cache.get_shard, field, shard_index))
            stage.add_shard(wait_for_read(future, partial(get_path, field, shard_index)))
        return item[0]

    def get_path(field: str, shard_index: int) -> str:
        return cache.get_shard_ref(cache.get_field(field), shard_index).name

    def pop_row(position: int) -> Chunks:
        request, run, future = pending.popleft()
        if run and future:
            shard_index = request.row // cache.shard_size
            buffered.update(wait_for_read(future, lambda: get_path(run.current_field, shard_index)))
        if stage:
            release_shards(request, stage)
        return buffered.pop(position, {})

    pending: deque[tuple[RowRequest, _RowRun | None, Future[dict[int, Chunks]] | None]] = deque()
    buffered: dict[int, Chunks] = {}
    positions = count()
    with ReaderPool(READER_COUNT) as pool:
        if stage:  # copy each shard while earlier ones are still in use
            depth = lookahead * max(1, cache.shard_size // 8)
            items = map(acquire_shards, requests)
            requests = prefetch_map(stage_shards, items, workers=READER_COUNT, prefetch_count=depth)
        try:
            for request, run in _coalesce_requests(requests, lookahead, cache.shard_size):
                future = None
                if run and request.fields:
                    future = pool.submit(partial(_read_run, cache, run, stage))
                pending.append((request, run, future))
                if len(pending) > lookahead:
                    yield pop_row(next(positions))
            while pending:
                yield pop_row(next(positions))
        finally:
            if stage and isinstance(requests, Generator):
                requests.close()
                stage.release_all_shards()


def _coalesce_requests(
    requests: Iterable[RowRequest], lookahead: int, shard_size: int
) -> Iterator[tuple[RowRequest, _RowRun | None]]:
    """Pair each of `requests` with the run that it starts, or None if it extends an earlier run."""
    waiting: deque[tuple[RowRequest, _RowRun | None]] = deque()
    extendable: dict[RowRequest, _RowRun] = {}

    def pop_oldest() -> tuple[RowRequest, _RowRun | None]:
        request, run = waiting.popleft()
        if run:
            next_request = RowRequest(request.row + len(run.positions), request.fields)
            if extendable.get(next_request) is run:
                del extendable[next_request]
        return request, run

    for position, request in enumerate(requests):
        run = extendable.pop(request, None)
        if not run or len(run.positions) == MAX_ROWS_PER_READ or request.row % shard_size == 0:
            run = _RowRun(request, [], next(iter(request.fields), ""))
        waiting.append((request, None if run.positions else run))
        run.positions.append(position)
        extendable[RowRequest(request.row + 1, request.fields)] = run
        if len(waiting) > lookahead:
            yield pop_oldest()
    while waiting:
        yield pop_oldest()


def _read_run(cache: Cache, run: _RowRun, stage: LocalShardCache | None) -> dict[int, Chunks]:
    shard_index, slot = divmod(run.first_request.row, cache.shard_size)
    slots = range(slot, slot + len(run.positions))
    rows: dict[int, Chunks] = {position: {} for position in run.positions}
    for field in run.first_request.fields:
        run.current_field = field
        shard = cache.get_shard(field, shard_index)
        chunks = (stage and stage.read_chunks(shard, slots)) or shard.read_chunks(slots)
        for position, chunk in zip(run.positions, chunks, strict=True):
            rows[position][field] = chunk
    return rows
