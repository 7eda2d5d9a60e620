"""The Blosc settings of each field. They are fixed when a cache is created.

They are recorded as `extract.compression` in the header's recipe, which older readers ignore. A
Blosc frame identifies its codec, so only writers need the setting.
"""

from typing import Any, NamedTuple

from attncache.cache.compact import ROUNDING_KEY
from attncache.cache.manifest import CacheField, CacheHeader


class Compressor(NamedTuple):
    """Blosc's parameters, named as in `zarr.json`."""

    cname: str = "zstd"
    clevel: int = 3
    shuffle: str = "bitshuffle"


DEFAULT_COMPRESSION: dict[str, dict[str, Any]] = {
    "features": {"cname": "lz4", "clevel": 5},
    "activations": {"cname": "lz4", "clevel": 5},
    "regions": {"cname": "lz4", "clevel": 5},
    "attention": {"cname": "zstd", "clevel": 1},
    "image": {"cname": "zstd", "clevel": 1},
}
"""By field kind, the fastest codec whose output is within 5% of the size of `Compressor()`'s."""


def get_compressor(field: CacheField, header: CacheHeader | None = None) -> Compressor:
    """Return the compressor of `field` in the cache with `header`. Default: in a new cache."""
    if ROUNDING_KEY in field.details:
        return Compressor(shuffle="shuffle")
    by_kind = DEFAULT_COMPRESSION
    if header is not None:
        by_kind = header.recipe.get("extract", {}).get("compression", {})
    return Compressor(**by_kind.get(field.kind, {}))
