"""The tar format, and conversion between formats."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
import webdataset
from numcodecs import blosc
from safetensors.torch import load_file

from attncache import AttncacheError, convert_cache, decode_sample, extract_cache, train_student
from attncache.core.errors import CorruptShardError
from tests.support import (
    assert_same_values,
    flip_bit,
    get_shard_stats,
    make_image,
    read_all_files,
    write_images,
)


def open_webdataset(directory):
    return webdataset.WebDataset(sorted(map(str, directory.glob("*.tar"))), shardshuffle=False)


def test_both_formats_store_equal_values(cache, tar_cache):
    assert_same_values(tar_cache, cache)


def test_stock_reader_decodes_every_field(tar_cache):
    for name in tar_cache.fields:
        for dataset in (
            open_webdataset(tar_cache.path / name),
            open_webdataset(tar_cache.path / name).decode(),
        ):
            samples = list(dataset.map(decode_sample))
            assert [sample["id"] for sample in samples] == tar_cache.ids
            for sample in samples:
                expected = tar_cache.read(name, sample["id"])
                np.testing.assert_array_equal(sample["array"], expected, strict=True)


def test_shard_is_readable_by_numcodecs_and_tar(tar_cache):
    sample = next(iter(open_webdataset(tar_cache.path / "sam")))
    info = json.loads(sample["json"])
    array = np.frombuffer(blosc.decompress(sample["chunk"][:-4]), info["dtype"])
    np.testing.assert_array_equal(array.reshape(info["shape"]), tar_cache.read("sam", info["id"]))
    listing = subprocess.run(["tar", "tf", tar_cache.path / "sam/000002.tar"], capture_output=True)
    assert (listing.stdout.split(), listing.stderr) == (
        [b"000000006.json", b"000000006.chunk"],
        b"",
    )


def test_stock_reader_preserves_unusual_ids_and_omits_skipped_rows(tmp_path):
    names = ["a.b.c.PNG", "naïve 写真 (1).png", "one/x.png", "two/" + "long" * 50 + ".png"]
    for seed, name in enumerate(names):
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        make_image(seed).save(tmp_path / "in" / name)
    (tmp_path / "in/broken.png").touch()
    options = {"recipe": "tiny", "teachers": ["dino"], "format": "webdataset", "shard_size": 1}
    cache = extract_cache(tmp_path / "in", tmp_path / "cache", skip_broken=True, **options)
    assert [decode_sample(sample)["id"] for sample in open_webdataset(cache.path / "dino")] == names


def test_decoding_corrupt_sample_raises(tar_cache, tmp_path):
    directory = shutil.copytree(tar_cache.path / "sam", tmp_path / "sam")
    flip_bit(directory / "000000.tar", 3 * 512 + 50)
    with pytest.raises(AttncacheError, match=r"000000000 .*000000\.tar.*cache repair"):
        list(open_webdataset(directory).map(decode_sample))


def test_conversion_matches_direct_extraction_in_both_directions(cache, tar_cache, tmp_path):
    for source, expected in ((cache, tar_cache), (tar_cache, cache)):
        copy = tmp_path / expected.header.format
        convert_cache(source.path, copy, format=expected.header.format)
        assert read_all_files(copy) == read_all_files(expected.path)


def test_repeated_conversion_copies_only_missing_shards(images_copy, cache_copy, tmp_path):
    options = {"format": "webdataset", "teachers": ["crops", "sam"]}
    copy = convert_cache(cache_copy, tmp_path / "copy", **options).path
    (copy / "sam/000001.tar").unlink()
    before = get_shard_stats(copy)
    (write_images(images_copy, [7]) / "broken.png").touch()
    extract_cache(images_copy, cache_copy, teachers=["crops", "sam"], draws=3, skip_broken=True)
    extended = convert_cache(cache_copy, copy, **options)
    assert before.items() < get_shard_stats(copy).items()
    assert list(extended.fields) == ["crops", "crops.2", "image", "sam"]
    assert_same_values(extended, convert_cache(cache_copy, tmp_path / "direct", **options))


def test_conversion_rejects_invalid_source_or_destination(images_copy, cache_copy, tmp_path):
    before = read_all_files(cache_copy)
    with pytest.raises(AttncacheError, match=r"out=.*header"):
        convert_cache(cache_copy, cache_copy, format="webdataset")
    with pytest.raises(AttncacheError, match=r"images .*manifest\.json"):
        convert_cache(cache_copy, images_copy)
    make_image(99).save(images_copy / "04.png")
    extract_cache(images_copy, tmp_path / "other", recipe="tiny", teachers=["dino"], shard_size=3)
    with pytest.raises(AttncacheError, match=r"Shard 1 .*out=.*other"):
        convert_cache(cache_copy, tmp_path / "other")
    assert read_all_files(cache_copy) == before

    flip_bit(cache_copy / "sd/c.1.0.0", 30)
    with pytest.raises(CorruptShardError, match=r"sd/c\.1\.0\.0"):
        convert_cache(cache_copy, tmp_path / "copy")
    (cache_copy / "sd/c.1.0.0").unlink()
    with pytest.raises(AttncacheError, match=r"(?s)sd .*c\.1\.0\.0.*--drop-unextracted"):
        convert_cache(cache_copy, tmp_path / "copy")


def test_extension_cannot_change_format(images, cache_copy):
    for options in ({"format": "webdataset"}, {"compact": True}):
        with pytest.raises(AttncacheError, match="cache convert"):
            extract_cache(images, cache_copy, **options)


def test_training_yields_equal_weights_from_either_format(large_cache, tmp_path):
    tars = convert_cache(large_cache.path, tmp_path / "tars", format="webdataset")
    for name, cache, workers in (("a", large_cache, 0), ("b", tars, 3)):
        overrides = {"train.workers": workers, "train.window": 4}
        options = {"steps": 12, "batch_size": 16, "holdout": 5, "overrides": overrides}
        train_student(cache.path, tmp_path / name, source="sam", **options)
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
