"""Storage backends of a cache: a local directory, or an object store (`s3.py`).

A key is a file path relative to the cache root. The interface has only what both backends support:
range reads, listings and atomic writes of whole files.
"""

import os
import shutil
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from attncache.core.errors import AttncacheError
from attncache.core.io.files import (
    AtomicFileWriter,
    AtomicWriter,
    remove_stale_temp_files,
    write_and_commit,
)
from attncache.core.io.paths import exists, is_file

Location = str | Path
"""A directory, or `s3://BUCKET/PREFIX`."""


class DirectoryListing(NamedTuple):
    files: dict[str, int]
    """The size in bytes of each file, by name."""
    directories: list[str]


class DiskUsage(NamedTuple):
    """The free capacity. A field is None if the storage does not report it."""

    free_bytes: int | None = None
    free_inodes: int | None = None


class Store(ABC):
    location: Location
    concurrency = 0
    """The useful number of concurrent small requests."""

    def get_path(self, key: str) -> str:
        return f"{self.location}/{key}"

    @abstractmethod
    def read_bytes(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Read `length` bytes of `key` from offset `start`, or raise `FileNotFoundError`."""

    @abstractmethod
    def list_directory(self, directory: str = "") -> DirectoryListing:
        """List the non-hidden entries of `directory`; empty if it does not exist."""

    @abstractmethod
    def open_writer(self, key: str, is_replacement: bool = False) -> AtomicWriter: ...

    @abstractmethod
    def delete_file(self, key: str) -> None:
        """Delete `key`, if it exists."""

    def write_bytes(self, key: str, content: bytes, *, replace: bool) -> None:
        write_and_commit(self.open_writer(key), content, replace=replace)

    def read_if_exists(self, key: str) -> bytes | None:
        try:
            return self.read_bytes(key)
        except FileNotFoundError:
            return None

    def write_if_changed(self, key: str, content: bytes) -> None:
        while self.read_if_exists(key) != content:
            try:
                self.write_bytes(key, content, replace=True)
                return
            except FileNotFoundError:
                if self.read_if_exists(key) is None:  # else a peer removed the temporary file
                    raise

    def remove_stale_temp_files(self, directory: str) -> None:  # noqa: B027
        """Remove the temporary files of killed writers whose targets exist in `directory`."""

    def get_disk_usage(self) -> DiskUsage:
        return DiskUsage()


class LocalStore(Store):
    location: Path

    def __init__(self, path: Path) -> None:
        if is_file(path):
            raise AttncacheError(f"{path} is a file. Pass a directory for the cache.")
        self.location = path

    def read_bytes(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        with open(self.get_path(key), "rb") as file:  # noqa: PTH123 - Path is slow here
            file.seek(start)
            return file.read(length)

    def list_directory(self, directory: str = "") -> DirectoryListing:
        listing = DirectoryListing({}, [])
        with suppress(FileNotFoundError), os.scandir(self.location / directory) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    listing.directories.append(entry.name)
                elif entry.is_file():
                    listing.files[entry.name] = entry.stat().st_size
        return listing

    def open_writer(self, key: str, is_replacement: bool = False) -> AtomicWriter:
        return AtomicFileWriter(self.location / key, is_replacement)

    def delete_file(self, key: str) -> None:
        (self.location / key).unlink(missing_ok=True)

    def remove_stale_temp_files(self, directory: str) -> None:
        remove_stale_temp_files(self.location / directory)

    def get_disk_usage(self) -> DiskUsage:
        path = self.location.absolute()
        directory = next(filter(exists, (path, *path.parents)))
        usage = shutil.disk_usage(directory)
        inodes = os.statvfs(directory) if hasattr(os, "statvfs") else None
        # Some network file systems report a capacity of zero when it is unknown.
        return DiskUsage(
            usage.free if usage.total else None,
            inodes.f_favail if inodes and inodes.f_files else None,
        )
