"""Local copies of shards, under a byte cap that all processes using the directory share.

Each copy is in an entry directory whose name reserves the shard's size. One file lock serializes
reservations. Another is held while an entry is written, so an unlocked entry without a copy is
stale. Unstaged shards are read from the cache itself, so staging never changes values.
"""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import BaseFileLock, FileLock
from pydantic import ByteSize, TypeAdapter, ValidationError

from attncache.cache.shard import Shard
from attncache.cache.storage.timeout import ReaderPool, wait_for_read
from attncache.core.errors import AttncacheError, CorruptShardError
from attncache.core.io.hashing import hash_json

DEFAULT_MAX_SIZE = "32GB"
COPY_BLOCK_BYTES = 16 * 2**20
IDLE_SECONDS = 600
"""A copy unread for this long can be evicted, even if its job never released it."""
LOCK_TIMEOUT_SECONDS = 60
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.(\d+)")
_COPY_FILE, _TEMP_FILE = "shard", "draft"


class LocalShardCache:
    """A local directory of shard copies, shared by any number of training runs."""

    def __init__(self, directory: Path, max_size: int | str) -> None:
        try:
            self.max_bytes: int = TypeAdapter(ByteSize).validate_python(max_size)
        except ValidationError:
            message = f"--stage-size must be a size such as 200GB, got {max_size!r}."
            raise AttncacheError(message) from None
        self.directory = directory / "attncache-stage"
        self.directory.mkdir(parents=True, exist_ok=True)
        self._in_use: set[Path] = set()
        with suppress(OSError), self._make_lock():
            self._evict_entries(0)  # the cap may be lower than an earlier job's

    def add_shard(self, shard: Shard) -> None:
        """Copy `shard` if it fits under the cap, or wait while another process copies it."""
        entry = self._get_entry(shard)
        self._in_use.add(entry)
        # After a full disk or a lock timeout, the shard is read from the cache itself.
        with suppress(OSError), self._make_lock(entry):
            if _touch_copy(entry):
                return
            try:
                with self._make_lock():
                    _remove_entry(entry)
                    if not self._evict_entries(shard.size):
                        return
                    entry.mkdir()
                _copy_shard(shard, entry)
            except BaseException:
                _remove_entry(entry)
                raise

    def read_chunks(self, shard: Shard, slots: Sequence[int]) -> list[memoryview] | None:
        """Read and verify `slots` from the copy of `shard`. Return None if it has no valid copy."""
        entry = self._get_entry(shard)
        start, length = shard.get_byte_range(slots)
        with suppress(OSError), (entry / _COPY_FILE).open("rb") as file:
            file.seek(start)
            try:
                chunks = shard.split_chunks(slots, file.read(length), start)
            except CorruptShardError:
                (entry / _COPY_FILE).unlink()
                return None
            _touch_copy(entry)
            return chunks
        return None

    def release_shard(self, shard: Shard) -> None:
        """Allow eviction of the copy of `shard`. Until then, later epochs and runs reuse it."""
        self._release_entry(self._get_entry(shard))

    def release_all_shards(self) -> None:
        for entry in list(self._in_use):
            self._release_entry(entry)

    def _release_entry(self, entry: Path) -> None:
        self._in_use.discard(entry)
        _touch_copy(entry, age_seconds=IDLE_SECONDS)

    def _get_entry(self, shard: Shard) -> Path:
        """Name the entry by content, so that a repaired or different cache gets no stale copy."""
        digests = shard.source_infos_digest, shard.shard_ref.field.fingerprint
        key = hash_json([*digests, shard.checksums.tobytes().hex(), shard.footer_offset])
        return self.directory / f"{key[:32]}.{shard.size}"

    def _make_lock(self, entry: Path | None = None) -> BaseFileLock:
        """Make the lock of `entry`, or of all reservations. Hash prefixes bound the file count."""
        path = self.directory / "locks" / (entry.name[:3] if entry else "reservations")
        return FileLock(path, timeout=LOCK_TIMEOUT_SECONDS, poll_interval=0.01)

    def _evict_entries(self, size: int) -> bool:
        """Evict stale and idle entries, oldest first. Return whether `size` more bytes now fit."""
        matches = map(_ENTRY_NAME.fullmatch, (path.name for path in self.directory.iterdir()))
        sizes = {self.directory / match[0]: int(match[1]) for match in matches if match}
        excess = sum(sizes.values()) + size - self.max_bytes
        if excess <= 0:
            return True
        for entry in sorted(filter(_is_idle, sizes), key=_get_copy_mtime):
            with suppress(OSError), self._make_lock(entry).acquire(blocking=False):
                if _is_idle(entry) and _remove_entry(entry):  # it may have been written meanwhile
                    excess -= sizes[entry]
            if excess <= 0:
                return True
        return False


def _copy_shard(shard: Shard, entry: Path) -> None:
    shard_ref, end = shard.shard_ref, shard.footer_offset
    with (entry / _TEMP_FILE).open("xb") as file, ReaderPool(1) as pool:
        for start in range(0, end, COPY_BLOCK_BYTES):
            read_block = partial(shard_ref.read_bytes, start, min(COPY_BLOCK_BYTES, end - start))
            file.write(wait_for_read(pool.submit(read_block), lambda: shard_ref.name))
    (entry / _TEMP_FILE).rename(entry / _COPY_FILE)


def _touch_copy(entry: Path, age_seconds: float = 0) -> bool:
    """Set the age of the finished copy in `entry`, and return whether it exists."""
    with suppress(OSError):
        os.utime(entry / _COPY_FILE, (time.time() - age_seconds,) * 2)
        return True
    return (entry / _COPY_FILE).exists()


def _get_copy_mtime(entry: Path) -> float:
    with suppress(OSError):
        return (entry / _COPY_FILE).stat().st_mtime
    return 0


def _is_idle(entry: Path) -> bool:
    return time.time() - _get_copy_mtime(entry) >= IDLE_SECONDS


def _remove_entry(entry: Path) -> bool:
    """Delete `entry`, except for any foreign files in it. Return whether it is gone."""
    with suppress(OSError):
        for name in (_COPY_FILE, _TEMP_FILE):
            (entry / name).unlink(missing_ok=True)
        entry.rmdir()
    return not entry.exists()
