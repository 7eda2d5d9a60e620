"""Encode one image's array as one zarr chunk, and decode it.

Chunks are coded directly with numcodecs. zarr's pipeline would buffer a whole shard to write it,
reread the index for every chunk, and return fill values for missing chunks.
"""

import io
import struct
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from attncache.cache.compact import ROUNDING_KEY, quantize_values
from attncache.cache.compression import get_compressor
from attncache.cache.manifest import CacheField, CacheHeader

CHECKSUM_BYTES = 4
_SHUFFLES = {"shuffle": blosc.SHUFFLE, "bitshuffle": blosc.BITSHUFFLE}
_VLEN_HEADER = struct.Struct("<II")  # zarr's vlen-bytes: the item count (one), then its length
_MAX_NPY_HEADER_BYTES = 4096

Chunk = bytes | memoryview


def compute_crc32c(content: Chunk, initial: int = 0) -> int:
    # google_crc32c accepts an array without a copy, but not a memoryview.
    return google_crc32c.extend(initial, np.frombuffer(content, np.uint8))


def append_checksum(content: bytes) -> bytes:
    """Append the CRC-32C of `content`, as zarr's `crc32c` codec does."""
    return content + compute_crc32c(content).to_bytes(CHECKSUM_BYTES, "little")


def read_checksum(content: Chunk) -> int:
    return int.from_bytes(content[-CHECKSUM_BYTES:], "little")


def verify_checksum(content: Chunk) -> memoryview:
    """Return `content` without its trailing CRC-32C. Raise `ValueError` if that does not match."""
    body = memoryview(content)[:-CHECKSUM_BYTES]
    if not body or compute_crc32c(body) != read_checksum(content):
        raise ValueError("The CRC-32C of content does not match its last 4 bytes.")
    return body


def encode_chunk(
    field: CacheField, array: NDArray[Any], header: CacheHeader | None = None
) -> bytes:
    """Encode `array` as a chunk of `field`. Raise `FloatingPointError` on a non-finite value.

    Args:
        header: The destination cache's header, which selects the codec. Default: a new cache's.
    """
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, _to_little_endian(field.dtype))
    if any(n not in (None, actual) for n, actual in zip(field.shape, array.shape, strict=True)):
        raise ValueError(f"array has shape {array.shape}; {field.name} expects {field.shape}.")
    if not is_all_finite(array):
        raise FloatingPointError
    if ROUNDING_KEY in field.details:
        array = quantize_values(field.kind, array, field.details[ROUNDING_KEY])
    payload: Any = array
    if field.ragged:
        npy = io.BytesIO()
        np.save(npy, array, allow_pickle=False)
        payload = _VLEN_HEADER.pack(1, npy.tell()) + npy.getvalue()
    cname, clevel, shuffle = get_compressor(field, header)
    return append_checksum(
        blosc.compress(payload, cname.encode(), clevel, _SHUFFLES[shuffle], typesize=array.itemsize)
    )


def get_decoded_size(chunk: Chunk) -> int:
    """Return the decompressed size of `chunk` in bytes, including a ragged array's header."""
    return int.from_bytes(chunk[4:8], "little")  # Blosc's `nbytes`


def decode_chunk(
    chunk: Chunk, dtype: str, shape: Sequence[Any], out: NDArray[np.uint8] | None = None
) -> NDArray[Any]:
    """Decode `chunk`, which must have passed `verify_checksum`.

    Args:
        out: A writable, contiguous uint8 buffer of at least `get_decoded_size(chunk)` bytes. The
            result is a view of it, which for a ragged array starts after the `.npy` header.
    """
    size = get_decoded_size(chunk)
    if out is None:
        out = np.empty(size, np.uint8)
    elif out.dtype != np.uint8 or not (out.flags.c_contiguous and out.flags.writeable):
        raise ValueError("out must be a writable, contiguous uint8 array.")
    elif out.size < size:
        raise ValueError(f"out has {out.size} bytes, but the chunk decodes to {size}.")
    payload = out.reshape(-1)[:size]
    blosc.decompress(memoryview(chunk)[:-CHECKSUM_BYTES], payload)
    if None in shape:
        npy = io.BytesIO(payload[:_MAX_NPY_HEADER_BYTES].tobytes())
        npy.seek(_VLEN_HEADER.size)
        np.lib.format.read_magic(npy)
        shape, _, _ = np.lib.format.read_array_header_1_0(npy)
        payload = payload[npy.tell() :]
    return payload.view(_to_little_endian(dtype)).reshape(shape)


def is_all_finite(array: NDArray[Any]) -> bool:
    """Test the exponent bits of an fp16 `array`, which is many times faster than `np.isfinite`."""
    return array.dtype.kind != "f" or bool((array.view("<u2") & 0x7FFF).max(initial=0) < 0x7C00)


def _to_little_endian(name: str) -> np.dtype[Any]:
    return np.dtype(name).newbyteorder("<")
