"""A shard file: chunks, then a footer that identifies them, then zarr's chunk index.

zarr lets a shard hold bytes that its index does not point to. With the footer stored there, data,
identity and checksums are one file, which is committed atomically.
"""

import json
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from attncache.cache import codec
from attncache.cache.formats import LAYOUTS, SourceImageInfo
from attncache.cache.manifest import CacheField, CacheHeader
from attncache.cache.storage.store import Store
from attncache.core.errors import CacheError, CorruptShardError
from attncache.core.io.hashing import hash_json

ABSENT_CHUNK = 2**64 - 1
"""zarr's offset and length of an absent chunk."""
REMOVED_REASON = "it was removed"  # stored in footers
_LENGTH_BYTES = 8


class ShardFooter(TypedDict):
    """A shard's identity and checksums. docs/cache-format.md specifies each key."""

    field: str
    fingerprint: str
    shard: int
    originals: Sequence[Sequence[Any]]
    checksums: list[int]
    framing: int
    notes: dict[str, Any]


class ShardRef(NamedTuple):
    """The location and expected contents of one shard of one field."""

    store: Store
    header: CacheHeader
    field: CacheField
    shard_index: int
    ids: Sequence[str]
    removed: AbstractSet[str]
    """The cache's removed ids. A shard has no chunk for those that were removed before it."""

    @property
    def key(self) -> str:
        name = LAYOUTS[self.header.format].get_shard_name(self.field, self.shard_index)
        return f"{self.field.name}/{name}"

    @property
    def name(self) -> str:
        return self.store.get_path(self.key)

    def list_active_slots(self, source_infos: Sequence[SourceImageInfo]) -> list[int]:
        """List the slots in `source_infos` that are neither skipped nor removed."""
        rows = enumerate(source_infos)
        return [slot for slot, row in rows if not (row.skipped or row.id in self.removed)]

    def read_bytes(self, start: int, length: int) -> bytes:
        try:
            return self.store.read_bytes(self.key, start, length)
        except FileNotFoundError:
            raise self.make_missing_error() from None

    def make_missing_error(self) -> CacheError:
        return CacheError(f"The shard {self.name} is missing. Rerun `attncache extract`.")


class ShardWriter:
    """Streams chunks into a temporary file, and commits it atomically."""

    def __init__(self, shard_ref: ShardRef, replace: bool = False) -> None:
        """Unless `replace` is set, the first writer to commit `shard_ref` wins."""
        self.shard_ref, self._replace = shard_ref, replace
        self.notes: dict[str, Any] = {}
        """Additional entries for the footer."""
        self._layout = LAYOUTS[shard_ref.header.format]
        self._file_writer = shard_ref.store.open_writer(shard_ref.key, is_replacement=replace)
        self._index = np.full((shard_ref.header.shard_size, 2), ABSENT_CHUNK, "<u8")
        self._checksums: dict[int, int] = {}
        self._framing_checksum = 0
        self._length = 0

    def add_chunk(self, slot: int, source_info: SourceImageInfo, chunk: codec.Chunk) -> None:
        """Append the encoded `chunk` as row `slot` of the shard. Slots must ascend."""
        field, row = self.shard_ref.field, self.shard_ref.shard_index * len(self._index) + slot
        before, after = self._layout.get_chunk_framing(field, row, source_info, len(chunk))
        self._write_framing(before)
        self._index[slot] = self._length, len(chunk)
        self._checksums[slot] = codec.read_checksum(chunk)
        self._write_bytes(chunk)
        self._write_framing(after)

    def commit_shard(self, source_infos: Sequence[SourceImageInfo]) -> bool:
        """Write the footer and index, and commit. Return False if another writer was first."""
        actual, expected = list(self._checksums), self.shard_ref.list_active_slots(source_infos)
        if actual != expected:
            raise ValueError(f"The shard has chunks in slots {actual}; expected slots {expected}.")
        self._write_framing(self._layout.end)
        footer: ShardFooter = {
            "field": self.shard_ref.field.name,
            "fingerprint": self.shard_ref.field.fingerprint,
            "shard": self.shard_ref.shard_index,
            "originals": source_infos,
            "checksums": [self._checksums.get(slot, 0) for slot in range(len(source_infos))],
            "framing": self._framing_checksum,
            "notes": self.notes,
        }
        text = json.dumps(footer, sort_keys=True, separators=(",", ":"))
        block = codec.append_checksum(text.encode())
        self._write_bytes(block + len(block).to_bytes(_LENGTH_BYTES, "little"))
        self._write_bytes(codec.append_checksum(self._index.tobytes()))
        return self._file_writer.commit_file(replace=self._replace)

    def discard_shard(self) -> None:
        self._file_writer.discard_file()

    def _write_bytes(self, content: codec.Chunk) -> None:
        self._file_writer.write(content)
        self._length += len(content)

    def _write_framing(self, content: bytes) -> None:
        self._write_bytes(content)
        self._framing_checksum = codec.compute_crc32c(content, self._framing_checksum)


@dataclass(frozen=True)
class Shard:
    """A committed shard whose footer has been validated. It keeps no file open."""

    shard_ref: ShardRef
    size: int
    footer_offset: int
    index: NDArray[np.uint64]
    checksums: NDArray[np.uint32]
    source_infos_digest: str
    skipped: dict[int, str]
    """The reason for each slot that has no chunk."""
    notes: dict[str, Any]

    def read_array(self, slot: int) -> NDArray[Any]:
        return self.decode_chunk(self.read_chunks([slot])[0])

    def decode_chunk(self, chunk: codec.Chunk) -> NDArray[Any]:
        return codec.decode_chunk(chunk, self.shard_ref.field.dtype, self.shard_ref.field.shape)

    def read_chunks(self, slots: Sequence[int]) -> list[memoryview]:
        """Read and verify the chunks of the adjacent `slots` in one request."""
        start, length = self.get_byte_range(slots)
        return self.split_chunks(slots, self.shard_ref.read_bytes(start, length), start)

    def get_byte_range(self, slots: Sequence[int]) -> tuple[int, int]:
        """Return the offset and length in bytes that cover the ascending `slots`."""
        start = int(self.index[slots[0], 0])
        return start, sum(self.index[slots[-1]].tolist()) - start

    def split_chunks(self, slots: Sequence[int], content: bytes, start: int) -> list[memoryview]:
        """Slice and verify the chunks of `slots` in `content`, which begins at offset `start`."""
        chunks = []
        for slot in slots:
            offset, length = self.index[slot].tolist()
            chunk = memoryview(content)[offset - start : offset - start + length]
            try:
                codec.verify_checksum(chunk)
                if codec.read_checksum(chunk) != self.checksums[slot]:
                    raise ValueError
            except ValueError:
                reason = f"the checksum of {self.shard_ref.ids[slot]} does not match"
                raise CorruptShardError(self.shard_ref.name, reason) from None
            chunks.append(chunk)
        return chunks


def read_index(shard_ref: ShardRef, size: int) -> tuple[NDArray[np.uint64], int, int]:
    """Read the chunk index, footer offset and footer length of a shard of `size` bytes."""
    tail_bytes = _LENGTH_BYTES + 16 * shard_ref.header.shard_size + codec.CHECKSUM_BYTES
    try:
        if size < tail_bytes:
            raise ValueError
        tail = shard_ref.read_bytes(size - tail_bytes, tail_bytes)
        length = int.from_bytes(tail[:_LENGTH_BYTES], "little")
        index = np.frombuffer(codec.verify_checksum(tail[_LENGTH_BYTES:]), "<u8").reshape(-1, 2)
        if length > size - tail_bytes:
            raise ValueError
    except ValueError:
        raise CorruptShardError(shard_ref.name, "it is truncated or its index is corrupt") from None
    return index, size - tail_bytes - length, length


def open_shard(shard_ref: ShardRef, size: int) -> tuple[Shard, ShardFooter]:
    """Validate the footer and index of a shard of `size` bytes against `shard_ref`."""
    index, start, length = read_index(shard_ref, size)
    try:
        footer = json.loads(codec.verify_checksum(shard_ref.read_bytes(start, length)).tobytes())
    except ValueError:
        raise CorruptShardError(shard_ref.name, "its footer is corrupt") from None

    for key, expected in (
        ("fingerprint", shard_ref.field.fingerprint),
        ("shard", shard_ref.shard_index),
    ):
        if footer[key] != expected:
            reason = f"its footer has {key}={footer[key]}, expected {expected}"
            raise CorruptShardError(shard_ref.name, reason)
    rows = footer["originals"]
    if [row[0] for row in rows] != list(shard_ref.ids):
        raise CorruptShardError(shard_ref.name, "its image ids differ from the manifest's")
    absent = np.flatnonzero(index[: len(rows), 0] == ABSENT_CHUNK).tolist()
    skipped = {slot: REMOVED_REASON for slot in absent if shard_ref.ids[slot] in shard_ref.removed}
    skipped |= {slot: row[-1] for slot, row in enumerate(rows) if row[-1]}
    if absent != sorted(skipped):
        reason = f"its index has no chunk in slots {absent}, expected {sorted(skipped)}"
        raise CorruptShardError(shard_ref.name, reason)
    checksums, digest = np.array(footer["checksums"], np.uint32), hash_json(rows)
    return Shard(shard_ref, size, start, index, checksums, digest, skipped, footer["notes"]), footer


def parse_source_infos(footer: ShardFooter) -> list[SourceImageInfo]:
    return [SourceImageInfo(*row) for row in footer["originals"]]
