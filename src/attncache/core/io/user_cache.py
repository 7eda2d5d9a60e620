"""A key-value store in the user cache directory, which persists between commands.

Each entry is one atomically written file that starts with a checksum, so writers need no lock,
and a corrupt entry reads as absent.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from attncache.core.errors import AttncacheError
from attncache.core.io.files import write_file_atomically
from attncache.core.io.hashing import hash_json

HOME_ENV_VAR = "ATTNCACHE_HOME"
_CHECKSUM_BYTES = 32


def get_user_cache_directory() -> Path:
    """Return `$ATTNCACHE_HOME`, or else `attncache` in `$XDG_CACHE_HOME` or `~/.cache`."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(HOME_ENV_VAR) or root / "attncache").expanduser()


def read_cache_entry(key: str) -> bytes | None:
    """Return the value of `key`, a relative path, or None if it is absent or corrupt."""
    try:
        content = (get_user_cache_directory() / key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home directory
        return None
    value = content[_CHECKSUM_BYTES:]
    return value if content[:_CHECKSUM_BYTES] == _compute_checksum(key, value) else None


def write_cache_entry(key: str, value: bytes) -> bool:
    """Store `value` under `key`, and return whether the write succeeded."""
    content = _compute_checksum(key, value) + value
    try:
        write_file_atomically(get_user_cache_directory() / key, content)
    except (OSError, RuntimeError, AttncacheError):
        return False
    return True


def get_cached_hash(compute: Callable[[], str], *inputs: object) -> str:
    """Return `compute()`, cached by the JSON values `inputs` unless one of them is None."""
    if None in inputs:
        return compute()
    key = f"hashes-1/{hash_json(inputs)}"
    if (value := read_cache_entry(key)) is None:
        write_cache_entry(key, value := compute().encode())
    return value.decode()


def _compute_checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()
