"""Output directories that never overwrite or delete an untracked or modified file.

A manifest in each directory lists the SHA-256 of every file that attncache wrote there. A file is
tracked while its content matches a listed digest.
"""

import hashlib
import json
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from attncache.core.errors import AttncacheError
from attncache.core.io.files import (
    add_path_to_errors,
    check_output_directory,
    write_file_atomically,
)
from attncache.core.io.paths import exists, is_file

OUTPUT_MANIFEST_FILE = ".attncache-files.jsonl"


class OutputDirectory:
    """A writer for the files below `directory`. File names are relative to it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._entries: set[tuple[str, str]] = set()
        self._manifest_offset = 0
        self._lock = threading.Lock()

    def claim_directory(
        self, marker: str, record: object, description: str, companion_files: Collection[str] = ()
    ) -> None:
        """Reserve the directory for the outputs that `record` describes.

        Args:
            marker: The JSON file that stores `record`.
            description: The kind of output, for error messages.
            companion_files: Metadata files that do not count as outputs.
        """
        check_output_directory(self.directory, marker, description)
        content, is_same = json.dumps(record, indent=1).encode(), False
        with suppress(FileNotFoundError, ValueError):
            is_same = json.loads((self.directory / marker).read_bytes()) == json.loads(content)
        names = {path.name for path in self.directory.glob("[!.]*")} - {marker, *companion_files}
        self.write_marker(marker, content, is_same=is_same, has_outputs=bool(names))

    def write_marker(self, name: str, content: bytes, *, is_same: bool, has_outputs: bool) -> None:
        """Write a marker unless the existing one `is_same`. Raise if that one `has_outputs`."""
        if is_same:
            return
        if has_outputs:
            raise AttncacheError(
                f"{self.directory} contains the output of other settings, classes, images or "
                f"weights ({name} differs). Choose another --out."
            )
        self.write_file(name, content)

    def is_tracked_file(self, name: str) -> bool:
        """Whether the file `name` exists, exactly as attncache wrote it."""
        path = self.directory / name
        if path.is_symlink() or not is_file(path):
            return False
        self._read_manifest()
        return (name, _hash_file(path)) in self._entries

    def can_overwrite_file(self, name: str) -> bool:
        """Whether the file `name` is absent or tracked."""
        path = self.directory / name
        return not (exists(path) or path.is_symlink()) or self.is_tracked_file(name)

    def check_can_overwrite(self, names: Iterable[str]) -> None:
        """Raise, before any expensive work, if `write_file` would reject one of `names`."""
        for name in names:
            if not self.can_overwrite_file(name):
                raise AttncacheError(
                    f"{self.directory / name} was edited, or was not written by this version of "
                    "attncache, so it is not replaced. Move it, or choose another output."
                )

    def write_file(self, name: str, content: bytes) -> None:
        """Write `content` atomically. Raise if `name` is untracked and has other content."""
        path, sha256 = self.directory / name, hashlib.sha256(content).hexdigest()
        is_unchanged = is_file(path) and _hash_file(path) == sha256
        if not is_unchanged:
            self.check_can_overwrite([name])
        self._append_entry(name, sha256)  # first, so that a kill leaves no untracked file
        if not is_unchanged:
            write_file_atomically(path, content)

    def remove_file(self, name: str) -> None:
        """Delete the file `name` only if it is tracked."""
        if self.is_tracked_file(name):
            (self.directory / name).unlink(missing_ok=True)

    def _append_entry(self, name: str, sha256: str) -> None:
        self._read_manifest()
        if (name, sha256) in self._entries:
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        with (
            add_path_to_errors(self.directory / name),
            (self.directory / OUTPUT_MANIFEST_FILE).open("ab") as manifest,
        ):
            # The leading newline terminates a line that a killed writer truncated.
            manifest.write(b"\n" + json.dumps([name, sha256]).encode())

    def _read_manifest(self) -> None:
        """Read the entries that any process has appended since the last call."""
        path = self.directory / OUTPUT_MANIFEST_FILE
        with self._lock, suppress(FileNotFoundError), path.open("rb") as manifest:
            manifest.seek(self._manifest_offset)
            added = manifest.read()
            self._manifest_offset += max(0, added.rfind(b"\n"))  # the last line may be partial
            for line in added.split(b"\n"):
                with suppress(ValueError, TypeError):
                    name, sha256 = json.loads(line)
                    self._entries.add((name, sha256))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
