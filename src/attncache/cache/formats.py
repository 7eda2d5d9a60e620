"""The two shard formats. They have the same chunks, footer and index, and differ only in framing.

A zarr shard has nothing between its chunks. A webdataset shard wraps each in tar members, and its
footer and index follow the archive's end marker, where tar readers stop.
"""

import json
import tarfile
from collections.abc import Mapping
from typing import Any, NamedTuple

from attncache.cache import codec
from attncache.cache.manifest import CacheField, CacheFormat
from attncache.core.errors import CacheError


class SourceImageInfo(NamedTuple):
    """The source image file of one row."""

    id: str
    sha256: str | None
    """None if the file could not be read."""
    width: int = 0
    height: int = 0
    skipped: str | None = None
    """The reason why the row has no chunk, if it has none."""


class ZarrLayout:
    """Each shard is a zarr version 3 shard of the field's array."""

    end = b""
    """The bytes after the last chunk."""

    def get_shard_name(self, field: CacheField, shard_index: int) -> str:
        return f"c.{shard_index}" + ".0" * len(field.stored_shape)

    def get_chunk_framing(
        self, field: CacheField, row: int, source_info: SourceImageInfo, size: int
    ) -> tuple[bytes, bytes]:
        """Return the bytes before and after a chunk of `size` bytes."""
        return b"", b""


class WebDatasetLayout:
    """Each shard is a tar archive, with two members for each image."""

    end = bytes(2 * tarfile.BLOCKSIZE)

    def get_shard_name(self, field: CacheField, shard_index: int) -> str:
        return f"{shard_index:06}.tar"

    def get_chunk_framing(
        self, field: CacheField, row: int, source_info: SourceImageInfo, size: int
    ) -> tuple[bytes, bytes]:
        # The key is the row, since webdataset would truncate an id at its first dot.
        info = source_info._asdict() | {"dtype": field.dtype, "shape": field.shape}
        del info["skipped"]
        text = json.dumps(info).encode()
        json_member = (
            _encode_tar_header(f"{row:09}.json", len(text)) + text + _get_padding(len(text))
        )
        return json_member + _encode_tar_header(f"{row:09}.chunk", size), _get_padding(size)


_Layout = ZarrLayout | WebDatasetLayout
LAYOUTS: dict[CacheFormat, _Layout] = {"zarr": ZarrLayout(), "webdataset": WebDatasetLayout()}


def parse_format(name: str) -> CacheFormat:
    for cache_format in LAYOUTS:
        if name.lower() == cache_format:
            return cache_format
    raise CacheError(f"--format must be {' or '.join(LAYOUTS)}, got {name!r}.")


def decode_sample(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Decode a webdataset `sample` into its `id`, `sha256`, `width`, `height` and `array`.

    Use it as `WebDataset(...).map(attncache.decode_sample)`. The array's checksum is verified.
    """
    try:
        info = json.loads(sample["json"]) if isinstance(sample["json"], bytes) else sample["json"]
        codec.verify_checksum(sample["chunk"])
        array = codec.decode_chunk(sample["chunk"], info["dtype"], info["shape"])
    except (KeyError, ValueError):
        raise CacheError(
            f"The sample {sample.get('__key__')} of {sample.get('__url__')} is corrupt. "
            "Run `attncache cache repair`."
        ) from None
    return {key: info[key] for key in ("id", "sha256", "width", "height")} | {"array": array}


def _encode_tar_header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.USTAR_FORMAT)


def _get_padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
