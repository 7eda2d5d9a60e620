"""Decoded rows that stay in free memory, so that later epochs and experiments read nothing."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from attncache.cache.reader import Cache
from attncache.runtime.memory import get_free_fraction

MIN_FREE_TO_ADD = 0.5
"""Rows are added to the host or the device only while this fraction of its memory is free."""
MIN_FREE_TO_KEEP = 0.2
"""Below this free fraction of the host's memory, its rows are dropped and no more are added."""
POLL_SECONDS, MONITOR_SECONDS = 0.1, 0.05

HOST = torch.device("cpu")

logger = logging.getLogger(__name__)


class FieldMemory:
    """The decoded rows of one cache, by field name and image id.

    Free memory is polled, not budgeted in advance, so other jobs on the machine are accounted for.
    """

    def __init__(self) -> None:
        self._host_rows: dict[tuple[str, str], Tensor] = {}
        self._device_rows: dict[tuple[str, str], Tensor] = {}
        self.host_enabled = self.device_enabled = True
        self._monitor: threading.Thread | None = None
        self.host_has_space = self.device_has_space = False
        self._next_poll = 0.0

    def poll_free_memory(self, device: torch.device) -> None:
        """Update `host_has_space` and `device_has_space`, at most every `POLL_SECONDS`."""
        if time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + POLL_SECONDS
        self.host_has_space = self.host_enabled and get_free_fraction(HOST) > MIN_FREE_TO_ADD
        if self._monitor is None:
            self._monitor = threading.Thread(target=_monitor_host, args=[ref(self)], daemon=True)
            self._monitor.start()
        usable = self.device_enabled and device.type != "cpu"
        self.device_has_space = usable and get_free_fraction(device) > MIN_FREE_TO_ADD

    def get_rows(self, names: Iterable[str], image_id: str) -> dict[str, Tensor]:
        """Return the rows of `image_id` that are in memory, by field name."""
        rows = {}
        for name in names:
            key = name, image_id
            if (row := self._device_rows.get(key, self._host_rows.get(key))) is not None:
                rows[name] = row
        return rows

    def add_row(self, name: str, image_id: str, row: Tensor) -> None:
        (self._host_rows if row.is_cpu else self._device_rows)[name, image_id] = row

    def drop_rows_under_pressure(self) -> None:
        if get_free_fraction(HOST) < MIN_FREE_TO_KEEP:
            self.host_enabled = self.host_has_space = False
            self._host_rows.clear()

    def disable_device(self) -> bool:
        """Drop the rows on the device and add no more. Return whether there were any."""
        had_rows = bool(self._device_rows)
        self._device_rows.clear()
        self.device_enabled = self.device_has_space = False
        return had_rows


def _monitor_host(reference: ref[FieldMemory]) -> None:
    """Poll while `reference` is alive. Usage peaks in steps and evaluations, not between them."""
    while (memory := reference()) is not None:
        memory.drop_rows_under_pressure()
        del memory
        time.sleep(MONITOR_SECONDS)


_memories: WeakKeyDictionary[Cache, FieldMemory] = WeakKeyDictionary()


def get_field_memory(cache: Cache) -> FieldMemory:
    """Return the memory that all loaders of the object `cache` share, and that ends with it."""
    return _memories.setdefault(cache, FieldMemory())


def retry_on_device_oom[T](job: Callable[[], T]) -> T:
    """Run the resumable `job`. If the device runs out of memory, free its rows and run it again."""
    try:
        return job()
    except Exception as error:
        is_oom = any(isinstance(e, torch.OutOfMemoryError) for e in (error, error.__context__))
        if not (is_oom and sum(memory.disable_device() for memory in _memories.values())):
            raise
    gc.collect()  # the traceback held the failed attempt's tensors
    logger.warning("The GPU ran out of memory. Retrying without cached fields on it.")
    return job()
