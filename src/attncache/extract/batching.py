"""Group a shard's images into batches of one grid, and return the results in input order."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence

REORDER_WINDOW = 128
"""A partial batch runs once this many rows wait for it, which bounds the memory of large shards."""


class Batcher[T, R]:
    """Calls `run_batch` on up to `batch_size` items that have the same key."""

    def __init__(self, run_batch: Callable[[list[T]], Sequence[R]], batch_size: int) -> None:
        self._run_batch, self._batch_size = run_batch, batch_size
        self._window = max(REORDER_WINDOW, 2 * batch_size)
        self._buckets: dict[Hashable, dict[int, T]] = {}
        self._results: dict[int, R] = {}
        self._pending: deque[tuple[int, Hashable]] = deque()
        """The index and key of each item whose result has not been returned, oldest first."""
        self._item_count = 0

    def add_item(self, item: T, key: Hashable) -> list[R]:
        """Queue `item` under `key`, and return the results that are now available, in order."""
        bucket = self._buckets.setdefault(key, {})
        bucket[self._item_count] = item
        self._pending.append((self._item_count, key))
        self._item_count += 1
        if len(bucket) == self._batch_size:
            self._run_bucket(key)
        return list(self._pop_results(max_pending=self._window - 1))

    def flush_items(self) -> Iterator[R]:
        """Run the partial batches, and yield all remaining results."""
        return self._pop_results(max_pending=0)

    def _pop_results(self, max_pending: int) -> Iterator[R]:
        while self._pending:
            index, key = self._pending[0]
            if index not in self._results:
                if len(self._pending) <= max_pending:
                    return
                self._run_bucket(key)
            self._pending.popleft()
            yield self._results.pop(index)

    def _run_bucket(self, key: Hashable) -> None:
        bucket = self._buckets.pop(key)
        self._results.update(zip(bucket, self._run_batch(list(bucket.values())), strict=True))
