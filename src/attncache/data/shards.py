"""Read images inside webdataset tar shards, without unpacking them.

A member's path is the shard path joined with the member name: `shards/00000.tar/0001.jpg`.
webdataset only streams, so random access uses an index of member offsets.
"""

import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from attncache.core.errors import AttncacheError


class TarMember(NamedTuple):
    shard: Path
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        from webdataset.tariterators import tar_file_iterator

        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return next(tar_file_iterator(file, skip_meta=None))["data"]


def find_member(path: Path) -> TarMember | None:
    """Return the member at `path`, or None unless a parent is a shard that contains it."""
    shard = next((parent for parent in path.parents if parent.is_file()), None)
    if shard is None:
        return None
    return _get_members(shard).get(path.relative_to(shard).as_posix())


def list_sample_images(shard: Path, suffixes: Sequence[str]) -> tuple[list[str], list[str]]:
    """List the image of each sample in `shard`, in archive order, and all other members.

    Of several images in a sample, such as `1.jpg`, `1.png` and `1.depth.png`, the one whose full
    extension comes first in `suffixes` is used.
    """
    from webdataset.tariterators import base_plus_ext

    names = list(_get_members(shard))
    samples: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if name.lower().endswith(tuple(suffixes)):
            key, extension = base_plus_ext(name)
            samples[key][f".{extension.lower()}"] = name
    images: set[str] = set()
    for files in samples.values():
        matches = [files[suffix] for suffix in suffixes if suffix in files]
        images.update(matches[:1] or files.values())  # without a match, dots are part of the stems
    return [n for n in names if n in images], [n for n in names if n not in images]


def _get_members(shard: Path) -> dict[str, TarMember]:
    status = shard.stat()
    return _index_members(shard, status.st_size, status.st_mtime_ns)


@cache
def _index_members(shard: Path, *version: int) -> dict[str, TarMember]:
    """Index the non-hidden files of `shard`. `version` only invalidates the cached result."""
    corrupt_error = AttncacheError(f"{shard} is not a complete, uncompressed tar file. Restore it.")
    if not shard.is_file():
        raise corrupt_error
    with shard.open("rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                entries = archive.getmembers()
                file.seek(archive.offset)
        except tarfile.TarError:
            raise corrupt_error from None
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile ignores truncation
            raise corrupt_error

    members = {}
    for entry in entries:
        name = posixpath.normpath(entry.name).lstrip("/")
        if name.startswith("../"):
            raise AttncacheError(f"{shard} has a member outside its root, {entry.name}. Repack it.")
        if not entry.isreg() or "/." in f"/{name}":
            continue
        if name in members:
            raise AttncacheError(f"{shard} contains {name} twice. Repack it without duplicates.")
        members[name] = TarMember(shard, entry.offset, entry.size)
    return members
