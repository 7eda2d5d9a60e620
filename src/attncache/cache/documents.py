"""Checksummed JSON documents. Each is written once, in two copies, in case one is corrupted."""

from typing import Self

from pydantic import ValidationError

from attncache.cache.storage.store import Store
from attncache.core.config import Config
from attncache.core.errors import CacheError, NewerFormatError, check_format_version
from attncache.core.io.checked_json import decode_checked_json, encode_checked_json
from attncache.core.io.local_paths import redact_paths, restore_paths

FORMAT_VERSION = 1


def get_copy_keys(key: str) -> tuple[str, str]:
    """Return the keys of both files of the document at `key`."""
    return key, key.removesuffix(".json") + ".copy.json"


class Document(Config):
    """A part of the manifest. The paths of local weights are redacted in its files."""

    @property
    def key(self) -> str:
        """The document's key in the store. A file under any other key counts as corrupt."""
        raise NotImplementedError

    @classmethod
    def read_from_store(cls, store: Store, key: str) -> Self | None:
        """Read the first valid copy of `key`, or return None if neither file exists."""
        stored = cls._read_valid_copy(store, key)
        return None if stored is None else stored[0]

    def to_bytes(self) -> bytes:
        return encode_checked_json({"version": FORMAT_VERSION, **redact_paths(self.to_dict())})

    def write_if_absent(self, store: Store, repair: bool = False) -> Self:
        """Write this document unless `store` has its key, and return the stored document.

        A missing copy is restored. Only `repair` replaces an invalid one, which may be an edit.
        """
        if (stored := self._read_valid_copy(store, self.key)) is None:
            store.write_bytes(self.key, self.to_bytes(), replace=False)
            stored = self._read_valid_copy(store, self.key)
        if stored is None:
            raise CacheError(f"{store.get_path(self.key)} is missing. Is the cache being deleted?")
        for key in get_copy_keys(self.key):
            if repair or store.read_if_exists(key) is None:
                store.write_if_changed(key, stored[1])
        return stored[0]

    def find_errors(self, store: Store) -> dict[str, str]:
        """Map the key of each missing or corrupt copy in `store` to its error message."""
        _, text = self._read_valid_copy(store, self.key) or (None, b"")
        return {
            key: "it is missing" if content is None else "it is truncated or modified"
            for key in get_copy_keys(self.key)
            if (content := store.read_if_exists(key)) != text
        }

    @classmethod
    def _read_valid_copy(cls, store: Store, key: str) -> tuple[Self, bytes] | None:
        """Return the document at `key` and the bytes of its first valid copy."""
        has_file = False
        for name in get_copy_keys(key):
            if (text := store.read_if_exists(name)) is None:
                continue
            has_file = True
            try:
                content = decode_checked_json(text)
                version = content.pop("version")
            except (ValueError, KeyError):
                continue
            check_format_version(store.get_path(name), version, FORMAT_VERSION)
            if any(info.is_required() and k not in content for k, info in cls.model_fields.items()):
                continue  # another kind of document
            try:
                document = cls.model_validate(restore_paths(content))
            except ValidationError:
                raise NewerFormatError(
                    f"{store.get_path(name)} has unsupported settings. Upgrade attncache."
                ) from None
            if document.key == key:
                return document, text
        if has_file:
            raise CacheError(
                f"{store.get_path(key)} and its copy are both corrupt or misplaced. Undo any "
                "renaming, restore one from a backup, or delete both and rerun `attncache extract`."
            )
        return None
