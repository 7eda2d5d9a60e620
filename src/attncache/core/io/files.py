"""Text input, atomic writes, and validation of output directories."""

import hashlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from attncache.core.errors import AttncacheError
from attncache.core.io.paths import exists, is_dir

REPLACEMENT_TIMEOUT_SECONDS = 24 * 3600
"""The age after which the temporary file of a replacement is stale."""
_MAX_STEM_BYTES = 100
_TEMP_NAME = re.compile(r"\.(?P<stem>.+)\.[0-9a-f]{32}\.(?P<suffix>draft|redo)", re.DOTALL)


def read_text(path: Path) -> str:
    """Read a UTF-8 file, without its byte-order mark and with `\\n` line endings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise AttncacheError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


@contextmanager
def add_path_to_errors(path: str | Path) -> Iterator[None]:
    """Set `path` as the filename of an `OSError`. A failed write does not include one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


class AtomicWriter(Protocol):
    """A file that is invisible to readers until it is committed."""

    def write(self, content: bytes | memoryview) -> None: ...

    def commit_file(self, *, replace: bool) -> bool: ...

    def discard_file(self) -> None: ...


class AtomicFileWriter:
    """A hidden temporary file that is renamed to `path` once it is complete and synced."""

    def __init__(self, path: Path, is_replacement: bool = False) -> None:
        """`is_replacement` protects a slow overwrite of `path` from `remove_stale_temp_files`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        suffix = "redo" if is_replacement else "draft"
        self._temp_path = path.with_name(f".{_get_temp_stem(path)}.{uuid.uuid4().hex}.{suffix}")
        with add_path_to_errors(path):
            self.file = self._temp_path.open("xb")

    def write(self, content: bytes | memoryview) -> None:
        with add_path_to_errors(self.path):
            self.file.write(content)

    def commit_file(self, *, replace: bool) -> bool:
        """Move the file to `path`. Return False if `path` exists and `replace` is false."""
        with add_path_to_errors(self.path):
            self.file.flush()
            os.fsync(self.file.fileno())
            self.file.close()
        if replace:
            self._temp_path.replace(self.path)
            return True
        try:
            self.path.hardlink_to(self._temp_path)
        except OSError:
            if exists(self.path):
                return False
            with suppress(FileNotFoundError):  # another writer committed first, and cleaned up
                self._temp_path.replace(self.path)  # a file system without hard links
                return True
            if not exists(self.path):
                raise
            return False
        finally:
            self.discard_file()
        return True

    def discard_file(self) -> None:
        self._temp_path.unlink(missing_ok=True)
        self.file.raw.close()  # not `file.close`, whose flush fails again on a full disk


def write_and_commit(writer: AtomicWriter, content: bytes, *, replace: bool) -> None:
    """Commit `content` through `writer`, and leave no temporary file on failure."""
    try:
        writer.write(content)
        writer.commit_file(replace=replace)
    finally:
        writer.discard_file()


def write_file_atomically(path: Path, content: bytes) -> None:
    write_and_commit(AtomicFileWriter(path), content, replace=True)


def remove_stale_temp_files(directory: Path) -> None:
    """Remove the temporary files of killed writers whose targets exist in `directory`."""
    committed_stems = {_get_temp_stem(path) for path in directory.glob("*")}
    for path in directory.glob(".*"):
        if not (match := _TEMP_NAME.fullmatch(path.name)):
            continue
        with suppress(FileNotFoundError):
            if match["suffix"] == "redo":
                is_stale = time.time() - path.stat().st_mtime > REPLACEMENT_TIMEOUT_SECONDS
            else:
                is_stale = match["stem"] in committed_stems
            if is_stale:
                path.unlink()


def _get_temp_stem(path: Path) -> str:
    """Return the name of `path`, or its digest if the temporary name could be too long."""
    name = os.fsencode(path.name)
    return path.name if len(name) <= _MAX_STEM_BYTES else hashlib.sha256(name).hexdigest()


def check_output_directory(
    directory: Path, marker: str, description: str, is_valid: Callable[[Path], bool] | None = None
) -> None:
    """Raise unless `directory` is absent, empty or contains the file `marker`.

    `description` names the expected output. `is_valid(directory)` replaces the test for `marker`.
    """
    if exists(directory) and not is_dir(directory):
        raise AttncacheError(f"{directory} is a file. Pass a directory for the {description}.")
    # List first: a concurrent writer commits its marker before any other file.
    has_files = any(directory.glob("[!.]*"))
    if has_files and not (is_valid(directory) if is_valid else exists(directory / marker)):
        raise AttncacheError(
            f"{directory} is not empty and is not a {description} (it has no valid {marker}). "
            "Choose a new or empty directory."
        )
