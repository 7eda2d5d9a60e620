"""Open the `Store` for a local directory or an `s3://` URL."""

from pathlib import Path

from attncache.cache.storage.store import LocalStore, Location, Store
from attncache.core.errors import AttncacheError


def open_store(location: Location) -> Store:
    text = str(location)
    if text.lower().startswith("s3:"):
        try:
            from attncache.cache.storage.s3 import S3Store
        except ImportError:
            raise AttncacheError(
                's3:// needs the s3 extra. Run pip install ".[s3]" in the attncache checkout.'
            ) from None
        return S3Store(text)
    if "://" in text:
        scheme = text.partition("://")[0]
        raise AttncacheError(f"A cache must be a directory or an s3:// URL, got {scheme}://.")
    return LocalStore(Path(location).expanduser())
