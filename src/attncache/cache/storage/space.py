"""Check for free disk space and inodes before writing."""

from rich.filesize import decimal

from attncache.cache.storage.store import Store
from attncache.core.errors import StorageError


def has_free_space(store: Store, size: int, file_count: int) -> bool:
    return _describe_shortage(store, size, file_count) is None


def check_free_space(store: Store, size: int, file_count: int) -> None:
    """Raise `StorageError` unless `store` can take `size` more bytes in `file_count` files."""
    if shortage := _describe_shortage(store, size, file_count):
        raise StorageError(
            f"{store.location} needs {shortage}. If the file system misreports its free space, "
            "pass --ignore-space."
        )


def _describe_shortage(store: Store, size: int, file_count: int) -> str | None:
    free_bytes, free_inodes = store.get_disk_usage()
    if free_bytes is not None and size > free_bytes:
        return (
            f"about {decimal(size)} more, but only {decimal(free_bytes)} are free. "
            "Free some space, or use --compact or fewer teachers"
        )
    if free_inodes is not None and file_count > free_inodes:
        return (
            f"{file_count} more files, but only {free_inodes} inodes are free. "
            "Delete some files, or use a larger --shard-size"
        )
    return None
