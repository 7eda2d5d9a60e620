"""Fields that a job has started, but that have no committed shard yet.

A marker in the field's directory records the request for a repeated command, and the precision for
other writers. It is deleted once the field records both. A job with other settings replaces it.
"""

import re
from contextlib import suppress

from attncache.cache.documents import Document
from attncache.cache.manifest import CacheField
from attncache.cache.storage.store import Store
from attncache.core.errors import CacheError, NewerFormatError

_MARKER_NAME = re.compile(r"pending-[0-9a-f]{16}\.json")


class PendingField(Document):
    """The marker, written by the first of the jobs that start a field with equal settings."""

    field: CacheField
    computed_with: str

    @property
    def key(self) -> str:
        return f"{self.field.name}/pending-{self.field.fingerprint[:16]}.json"

    def write_to_store(self, store: Store) -> None:
        with suppress(FileNotFoundError):  # deleted by a writer that has committed a shard
            store.write_bytes(self.key, self.to_bytes(), replace=False)
        clear_pending_fields(store, self.field.name, keep=self.key)


def read_pending_fields(store: Store, field_name: str) -> list[PendingField]:
    markers = []
    for key in _list_marker_keys(store, field_name):
        with suppress(CacheError, NewerFormatError):  # ignore an unreadable marker
            markers.append(PendingField.read_from_store(store, key))
    return [marker for marker in markers if marker]


def clear_pending_fields(store: Store, field_name: str, keep: str | None = None) -> None:
    for key in _list_marker_keys(store, field_name):
        if key != keep:
            store.delete_file(key)


def _list_marker_keys(store: Store, field_name: str) -> list[str]:
    names = sorted(store.list_directory(field_name).files)
    return [f"{field_name}/{name}" for name in names if _MARKER_NAME.fullmatch(name)]
