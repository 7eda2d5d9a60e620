"""Thread pools that overlap I/O with model execution.

Workers are threads. Decoding, resizing, hashing and decompression release the GIL, and threads
need no shared memory, which containers and schedulers often limit.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Self

from attncache.runtime.progress import Progress

_CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def resolve_worker_count(requested: int | None) -> int:
    """Return `requested`, or by default the available cores divided by the local world size."""
    if requested is not None:
        return requested
    return max(1, _count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _count_cores() -> int:
    """Count the cores in this process's affinity mask, limited by a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, _CGROUP_CPU_LIMIT.read_text().split())
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores or 1
    return min(cores or 1, math.ceil(quota / period))


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], *, workers: int, prefetch_count: int
) -> Generator[R, None, None]:
    """Map `function` over `items`, up to `prefetch_count` early. Results and errors keep order."""
    if workers == 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_with_progress[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    title: str,
    unit: str = "images",
    workers: int | None = None,
) -> Generator[R, None, None]:
    """Map `function` over `items` on `workers` threads, in order, with progress under `title`."""
    workers = resolve_worker_count(workers)
    results = prefetch_map(function, items, workers=workers, prefetch_count=2 * workers)
    with Progress(title, len(items), unit) as progress, closing(results):
        for result in results:
            progress.advance()
            yield result


class SerialExecutor:
    """Runs tasks in order on one thread, and blocks the caller above `max_pending` tasks.

    Exiting the `with` block waits for all submitted tasks. After a task fails, the remaining tasks
    are skipped and its error is raised in the caller.
    """

    def __init__(self, max_pending: int) -> None:
        self._max_pending = max_pending
        self._pool = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self._failed = False

    def submit(self, task: Callable[[], None]) -> None:
        self._pending.append(self._pool.submit(self._run_task, task))
        while self._pending and (len(self._pending) > self._max_pending or self._pending[0].done()):
            self._pending.popleft().result()

    def _run_task(self, task: Callable[[], None]) -> None:
        if self._failed:
            return
        try:
            task()
        except BaseException:
            self._failed = True
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown()
        for future in self._pending:
            future.result()
