"""Each field's `zarr.json`, which describes its shards to stock readers.

zarr builds and parses the metadata. The chunks are encoded in `codec.py`.
"""

import json
import warnings
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.errors import UnstableSpecificationWarning
from zarr.storage import MemoryStore, StorePath

from attncache.cache.compression import get_compressor
from attncache.cache.manifest import CacheField, count_segments
from attncache.cache.reader import Cache
from attncache.core.errors import CacheError

_ARRAY_KEYS = ("zarr_format", "node_type", "shape", "data_type", "fill_value")
_FIRST_KEYS = (*_ARRAY_KEYS, "cname", "clevel", "shuffle")
"""A fixed key order keeps a cache's bytes the same under every version of zarr."""


def get_metadata_key(field: CacheField) -> str:
    return f"{field.name}/zarr.json"


def find_metadata_error(cache: Cache, field: CacheField) -> str | None:
    """Return why the `zarr.json` of `field` is invalid, or None if it is valid or not needed."""
    if cache.header.format != "zarr":
        return None
    if (text := cache.store.read_if_exists(get_metadata_key(field))) is None:
        return "it is missing"
    stored = _parse_metadata(text)
    if stored is None or stored != _build_metadata(cache, field, stored):
        return "it does not match the manifest"
    return None


def check_metadata(cache: Cache, field: CacheField) -> None:
    """Raise if the `zarr.json` of `field` is unexpected in more than its shape and attributes."""
    if (text := cache.store.read_if_exists(get_metadata_key(field))) is None:
        return
    stored = _parse_metadata(text) or {}
    expected = _build_metadata(cache, field, stored)
    if stored | {"shape": expected["shape"]} != expected:
        raise CacheError(
            f"{cache.store.get_path(get_metadata_key(field))} was edited or was not written by "
            "attncache, so it is not replaced. Move it away, and rerun the command."
        )


def update_metadata(cache: Cache, field: CacheField) -> None:
    """Write the `zarr.json` of `field` with the current row count, preserving its attributes."""
    if count_segments(cache.store) > len(cache.segments):  # another job has added images
        cache = Cache(cache.store)
    if find_metadata_error(cache, field):
        stored = _parse_metadata(cache.store.read_if_exists(get_metadata_key(field)) or b"") or {}
        text = json.dumps(_build_metadata(cache, field, stored), indent=1)
        cache.store.write_if_changed(get_metadata_key(field), text.encode())


def _build_metadata(cache: Cache, field: CacheField, stored: dict[str, Any]) -> dict[str, Any]:
    """Build the metadata of `field`, with the attributes of `stored`."""
    row_count = 0
    if cache.shard_ids:
        row_count = (len(cache.shard_ids) - 1) * cache.shard_size + len(cache.shard_ids[-1])
    item_size = np.dtype(field.dtype).itemsize
    compressor = BloscCodec(**get_compressor(field, cache.header)._asdict(), typesize=item_size)
    with warnings.catch_warnings(action="ignore", category=UnstableSpecificationWarning):
        array = zarr.create_array(
            MemoryStore(),
            shape=(row_count, *field.stored_shape),
            dtype="bytes" if field.ragged else field.dtype,
            chunks=(1, *field.stored_shape),
            shards=(cache.shard_size, *field.stored_shape),
            compressors=[compressor, Crc32cCodec()],
            fill_value=np.nan if field.dtype == "float16" and not field.ragged else None,
            chunk_key_encoding={"name": "default", "separator": "."},
            attributes=stored.get("attributes"),
        )
        return _to_json(array)


def _parse_metadata(text: bytes) -> dict[str, Any] | None:
    """Normalize the metadata in `text` through zarr, or return None if zarr rejects it."""
    try:
        with warnings.catch_warnings(action="ignore", category=UnstableSpecificationWarning):
            return _to_json(zarr.Array.from_dict(StorePath(MemoryStore()), json.loads(text)))
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _to_json(array: "zarr.Array[Any]") -> dict[str, Any]:
    def order_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        return {key: values[key] for key in _FIRST_KEYS if key in values} | values

    metadata = json.loads(json.dumps(array.metadata.to_dict()), object_pairs_hook=order_keys)
    if metadata["data_type"] == "variable_length_bytes":
        metadata["data_type"] = "bytes"  # the name that the zarr extensions register
    return {key: value for key, value in metadata.items() if value not in ({}, [])}
