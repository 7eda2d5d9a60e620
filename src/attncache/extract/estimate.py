"""Estimate a cache's size from the recipe and a few images, without any weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from attncache.cache import codec
from attncache.cache.manifest import IMAGE_FIELD, CacheHeader
from attncache.cache.storage.space import check_free_space, has_free_space
from attncache.cache.storage.store import Store
from attncache.core.errors import BrokenImageError
from attncache.core.io.hashing import generate_permutation
from attncache.data.image import load_collection_image
from attncache.extract.jobs import list_region_sample_blocks
from attncache.extract.request import ExtractRequest
from attncache.extract.teachers.pixels import PixelsTeacher
from attncache.extract.teachers.registry import get_teacher_class, resolve_teacher_configs
from attncache.runtime.prefetch import prefetch_map, resolve_worker_count

SAMPLED_IMAGES = 64
BYTES_PER_VALUE = {
    "attention": 1.62,
    "features": 1.82,
    "activations": 1.82,
    "regions": 1.9,
    "offsets": 0.1,
}
COMPACT_BYTES_PER_VALUE = BYTES_PER_VALUE | {
    "attention": 0.25,
    "features": 0.94,
    "activations": 1.15,
}
"""After compression, as measured with real DINOv2 and SAM weights."""
_TOKEN_AXES = {"attention": 2, "features": 1, "activations": 1}
_CODEC_OVERHEAD_BYTES = 200
ROW_BYTES = {"zarr": 140, "webdataset": 140 + 1792}
"""Overhead per chunk, excluding the id: framing, footer and index entries, and tar members."""
DOCUMENT_FILES = {"zarr": 3, "webdataset": 2}
"""The number of metadata files per field."""
_MANIFEST_FILES = 4


@dataclass(frozen=True)
class FieldEstimate:
    """The expected size of one field, and how much of it remains to be computed."""

    kind: str
    bytes_per_image: int
    images_left: int


class _SampledImage(NamedTuple):
    bytes: int
    coverage: float
    """The fraction of the padded square that the image fills."""


def sample_ids(ids: Sequence[str], count: int) -> list[str]:
    """Sample `count` of `ids` uniformly and deterministically, preserving their order."""
    return [ids[index] for index in sorted(generate_permutation(len(ids), "sample")[:count])]


def estimate_fields(request: ExtractRequest, open_images: bool = True) -> dict[str, FieldEstimate]:
    """Estimate each field's size. Without `open_images`, assume square, incompressible images."""
    images, recipe, header, cache = request.images, request.recipe, request.header, request.cache
    ids, pixels = sample_ids(images.ids, 16 * SAMPLED_IMAGES), PixelsTeacher(recipe)
    rates = COMPACT_BYTES_PER_VALUE if header.compact else BYTES_PER_VALUE
    sample = _sample_images(request, pixels) if open_images else []
    sample = sample or [_SampledImage(3 * pixels.side**2, 1)]
    sizes = {IMAGE_FIELD: ("image", fmean(image.bytes for image in sample))}
    for name, config in resolve_teacher_configs(recipe, request.teachers).items():
        blocks = list_region_sample_blocks(cache, name, recipe.draws)
        fields = get_teacher_class(name).estimate_field_sizes(name, config, recipe, ids, blocks)
        for field, (kind, value_count) in fields.items():
            if pixels.field.unpadded:  # zero padding compresses to almost nothing
                value_count *= fmean(image.coverage ** _TOKEN_AXES.get(kind, 0) for image in sample)
            compressed = rates[kind] * value_count + _CODEC_OVERHEAD_BYTES
            sizes[field] = kind, min(2 * value_count, compressed)

    def count_remaining_images(name: str) -> int:
        if cache is None or name not in cache.fields:
            return len(images.sizes)
        shards = (cache.shard_ids[index] for index in cache.get_shard_sizes(cache.fields[name]))
        return len(images.sizes.keys() - (image_id for ids in shards for image_id in ids))

    row_overhead = ROW_BYTES[header.format] + fmean(map(len, ids))
    return {
        name: FieldEstimate(kind, round(size + row_overhead), count_remaining_images(name))
        for name, (kind, size) in sizes.items()
    }


def estimate_remaining_usage(
    fields: dict[str, FieldEstimate], header: CacheHeader
) -> tuple[int, int]:
    """Return the byte count and file count that remain to be written for `fields`."""
    incomplete = [field for field in fields.values() if field.images_left]
    size = sum(field.bytes_per_image * field.images_left for field in incomplete)
    shards = sum(math.ceil(field.images_left / header.shard_size) for field in incomplete)
    documents = DOCUMENT_FILES[header.format] * len(incomplete) + _MANIFEST_FILES
    return (size, shards + documents) if incomplete else (0, 0)


def check_extraction_space(store: Store, request: ExtractRequest) -> None:
    """Raise if `request` exceeds the free space. Decode images only if the upper bound does."""

    def estimate_usage(open_images: bool) -> tuple[int, int]:
        return estimate_remaining_usage(estimate_fields(request, open_images), request.header)

    if not has_free_space(store, *estimate_usage(open_images=False)):
        check_free_space(store, *estimate_usage(open_images=True))


def _sample_images(request: ExtractRequest, pixels: PixelsTeacher) -> list[_SampledImage]:
    def measure_image(image_id: str) -> _SampledImage | None:
        try:
            decoded = load_collection_image(request.images, image_id, pixels.view.orientation)
        except BrokenImageError:
            return None
        resized = pixels.prepare(decoded)
        height, width, _ = resized.shape
        chunk = codec.encode_chunk(pixels.field, resized, request.header)
        return _SampledImage(len(chunk), height * width / pixels.side**2)

    workers = resolve_worker_count(request.recipe.extract.workers)
    ids = sample_ids(request.images.ids, SAMPLED_IMAGES)
    measured = prefetch_map(measure_image, ids, workers=workers, prefetch_count=workers)
    return [image for image in measured if image]
