"""Redaction of local paths in files that users distribute.

A saved record names a local file as `local:NAME@KEY`. The user cache maps KEY back to the path,
so the record resolves for its author, and reveals only the file name to others.
"""

import hmac
import logging
import os
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from attncache.core.io.user_cache import HOME_ENV_VAR, read_cache_entry, write_cache_entry

LOCAL_PREFIX = "local:"
_PATH_KEYS = ("weights", "original", "run")
_memory_entries: dict[str, bytes] = {}
"""In-process fallback for entries that could not be written to the user cache."""

logger = logging.getLogger(__name__)


def redact_paths(record: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `record`, with absolute paths under `_PATH_KEYS` at any depth as `local:` names."""
    return _map_paths(record, _redact_path)


def restore_paths(record: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `redact_paths`. A name from another machine is unchanged, and fails to load."""
    return _map_paths(record, _restore_path)


def _map_paths(record: Mapping[str, Any], transform: Callable[[str], str]) -> dict[str, Any]:
    result = dict(record)
    for key, value in record.items():
        if isinstance(value, Mapping):
            result[key] = _map_paths(value, transform)
        elif key in _PATH_KEYS and isinstance(value, str):
            result[key] = transform(value)
    return result


def _redact_path(source: str) -> str:
    path = Path(source)
    if not path.is_absolute():
        return source
    # Keyed by a secret, so that a guessed path cannot be verified.
    if (secret := _read_entry("secret")) is None:
        _write_entry("secret", secret := secrets.token_bytes(16))
    key = hmac.new(secret, os.fsencode(source), "sha256").hexdigest()[:16]
    if _read_entry(key) is None and not _write_entry(key, os.fsencode(source)):
        logger.warning(
            "The user cache is not writable, so later commands will need the path of %s. "
            "Set %s to a writable directory.",
            *(path.name, HOME_ENV_VAR),
        )
    return f"{LOCAL_PREFIX}{path.name}@{key}"


def _restore_path(source: str) -> str:
    match = re.fullmatch(rf"{LOCAL_PREFIX}.*@([0-9a-f]{{16}})", source, re.DOTALL)
    path = _read_entry(match[1]) if match else None
    return source if path is None else os.fsdecode(path)


def _read_entry(key: str) -> bytes | None:
    return read_cache_entry(f"paths/{key}") or _memory_entries.get(key)


def _write_entry(key: str, value: bytes) -> bool:
    is_saved = write_cache_entry(f"paths/{key}", value)
    if not is_saved:
        _memory_entries[key] = value
    return is_saved
