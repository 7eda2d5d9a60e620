"""Bounded in-memory cache of decoded samples."""

from collections.abc import Callable
from threading import Lock


class SampleCache[T]:
    """Thread-safe, and holds at most `max_bytes` as measured by `count_bytes`.

    It never evicts: each epoch reads every sample once, so eviction would only lower the hit rate.
    """

    def __init__(self, count_bytes: Callable[[T], int], max_bytes: int = 2**30) -> None:
        self._count_bytes, self._free_bytes, self._lock = count_bytes, max_bytes, Lock()
        self._samples: dict[str, T] = {}

    def get_sample(self, key: str, load: Callable[[str], T]) -> T:
        """Return the cached sample, or else `load(key)`, which is cached if it fits."""
        if key in self._samples:
            return self._samples[key]
        sample = load(key)
        with self._lock:
            if key not in self._samples and (size := self._count_bytes(sample)) <= self._free_bytes:
                self._samples[key], self._free_bytes = sample, self._free_bytes - size
        return sample
