"""Each cache keeps the codecs with which it was created."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

from attncache import convert_cache, extract_cache, verify_cache
from attncache.cache import codec
from tests.support import write_images

RELEASED_CACHE = Path(__file__).parents[1] / "released/cache-v1"
BLOSC_FORMATS = {1: "lz4", 4: "zstd"}


def assert_compressed_with(cache, name, expected_cname):
    metadata = json.loads((cache.path / name / "zarr.json").read_text())
    blosc_codec = metadata["codecs"][0]["configuration"]["codecs"][1]
    assert blosc_codec["configuration"]["cname"] == expected_cname
    array = zarr.open_array(cache.path / name, mode="r")
    for image_id in cache.ids:
        shard_index, slot = divmod(cache.row(image_id), cache.shard_size)
        (chunk,) = cache.get_shard(name, shard_index).read_chunks([slot])
        assert BLOSC_FORMATS[chunk[2] >> 5] == expected_cname
        np.testing.assert_array_equal(array[cache.row(image_id)], cache.read(name, image_id))


def test_new_features_use_lz4_unless_they_are_compact(cache, tmp_path):
    assert_compressed_with(cache, "dino", "lz4")
    assert_compressed_with(cache, "sam", "zstd")
    assert_compressed_with(convert_cache(cache.path, tmp_path, compact=True), "dino", "zstd")


def test_released_cache_is_extended_with_zstd(tmp_path):
    path = shutil.copytree(RELEASED_CACHE, tmp_path / "cache")
    extended = extract_cache(write_images(tmp_path / "images", [3]), path)
    assert_compressed_with(extended, "dino", "zstd")
    assert verify_cache(path).ok


@pytest.mark.parametrize("name", ["dino", "image"])
def test_decode_writes_into_out_buffer(cache, name):
    field, expected = cache.get_field(name), cache.read(name, cache.ids[0])
    chunk = codec.encode_chunk(field, expected)
    buffer = np.empty(codec.get_decoded_size(chunk) + 8, np.uint8)
    decoded = codec.decode_chunk(chunk, field.dtype, field.shape, out=buffer)
    np.testing.assert_array_equal(decoded, expected)
    assert np.shares_memory(decoded, buffer)
    with pytest.raises(ValueError, match=f"^out .*{len(buffer) - 9}"):
        codec.decode_chunk(chunk, field.dtype, field.shape, out=buffer[:-9])
