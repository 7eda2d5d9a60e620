"""Timeouts for reads that might hang."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, Self

from attncache.core.errors import StorageError

READ_TIMEOUT_SECONDS = 900.0
"""The timeout of one read. Shared file systems can pause for minutes and then recover."""


class ReaderPool:
    """Up to `size` daemon threads. Unlike `ThreadPoolExecutor`, it can abandon a hung read."""

    def __init__(self, size: int) -> None:
        self._size, self._thread_count = size, 0
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._closed = False

    def submit[T](self, read: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((read, future))
        if self._thread_count < self._size:
            self._thread_count += 1
            threading.Thread(target=self._run_tasks, daemon=True).start()
        return future

    def _run_tasks(self) -> None:
        while (task := self._tasks.get()) and not self._closed:
            read, future = task
            try:
                future.set_result(read())
            except BaseException as error:
                future.set_exception(error)
            del task, read, future  # an idle thread must not keep the result alive

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed = True
        for _ in range(self._thread_count):
            self._tasks.put(None)


def wait_for_read[T](future: Future[T], get_path: Callable[[], str]) -> T:
    """Return the result of `future`, or raise after `READ_TIMEOUT_SECONDS`, naming `get_path()`."""
    if not future.done() and wait([future], READ_TIMEOUT_SECONDS).not_done:
        raise StorageError(
            f"Reading {get_path()} timed out after {READ_TIMEOUT_SECONDS:g} seconds. "
            "Check the storage, and rerun the command."
        )
    return future.result()
