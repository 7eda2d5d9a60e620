"""Inputs for benchmarks: image lists, and caches of fixed arrays, written without teachers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from attncache import Cache, load_recipe
from attncache.cache import codec
from attncache.cache.formats import SourceImageInfo
from attncache.cache.manifest import CacheField
from attncache.cache.shard import ShardWriter
from attncache.cache.storage.factory import open_store
from attncache.cache.writer import StorageOptions, add_images, create_cache, declare_field


def list_images(directory: Path, image_count: int) -> list[Path]:
    """List the first `image_count` JPEG and PNG files below `directory`, by name."""
    paths = (p for p in directory.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return sorted(paths)[:image_count]


def write_cache(path: Path, arrays: Mapping[str, Sequence[NDArray[Any]]], rows: int) -> Cache:
    """Write a cache of `rows` images with COCO-like ids, cycling through each field's `arrays`."""
    cache = create_cache(open_store(path), StorageOptions().build_header(load_recipe()))
    cache = add_images(cache, [f"train2017/{row:012}.jpg" for row in range(rows)])
    for name, values in arrays.items():
        shape = values[0].shape
        field = CacheField(
            name=name, kind="features", dtype="float16", shape=shape, recipe={}, details={}
        )
        declare_field(cache, field)
        chunks = [codec.encode_chunk(field, array) for array in values]
        for shard_index, ids in enumerate(cache.shard_ids):
            writer = ShardWriter(cache.get_shard_ref(field, shard_index))
            infos = [SourceImageInfo(image_id, 64 * "f", 640, 480) for image_id in ids]
            for slot, info in enumerate(infos):
                writer.add_chunk(slot, info, chunks[slot % len(chunks)])
            writer.commit_shard(infos)
    return Cache(path)
