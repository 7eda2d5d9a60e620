"""`verify` and `repair`, in both formats."""

import re
import shutil

import numpy as np
import pytest

from attncache import AttncacheError, extract_cache, open_cache, repair_cache, verify_cache
from attncache.cache import codec
from attncache.cache.shard import ShardWriter
from attncache.cache.writer import remove_stale_files
from attncache.extract.teachers.base import Teacher
from tests.support import (
    assert_same_values,
    flip_bit,
    get_shard_stats,
    make_image,
    read_all_files,
    write_images,
)


def get_shard_path(path, name, shard_index):
    cache = open_cache(path)
    return path / cache.get_shard_ref(cache.get_field(name), shard_index).key


def rewrite_field(path, name, transform):
    """Replace the values of field `name` with `transform(cache, index)`, with valid checksums."""
    cache = open_cache(path)
    values = [transform(cache, index) for index in range(len(cache))]
    for shard_index in range(len(cache.shard_ids)):
        writer = ShardWriter(cache.get_shard_ref(cache.get_field(name), shard_index), replace=True)
        source_infos = cache.get_shard_source_infos(shard_index)
        writer.notes |= cache.get_shard(name, shard_index).notes
        for slot, source_info in enumerate(source_infos):
            writer.add_chunk(
                slot,
                source_info,
                codec.encode_chunk(cache.get_field(name), values[3 * shard_index + slot]),
            )
        writer.commit_shard(source_infos)


def test_repair_recomputes_only_corrupt_shards(
    images, cache_in_each_format, cache_copy_in_each_format
):
    path = cache_copy_in_each_format
    assert verify_cache(path).ok
    flipped, truncated, deleted = (
        get_shard_path(path, *key) for key in (("sd", 0), ("image", 1), ("crops", 2))
    )
    swapped = [get_shard_path(path, "dino", shard_index) for shard_index in (0, 1)]
    flip_bit(flipped, int(cache_in_each_format.get_shard("sd", 0).index[1, 0]) + 20)
    boundary = int(cache_in_each_format.get_shard("image", 1).index[1, 0])
    truncated.write_bytes(truncated.read_bytes()[: boundary - 1536 * (truncated.suffix == ".tar")])
    deleted.unlink()
    for file, content in zip(swapped, [file.read_bytes() for file in swapped[::-1]], strict=True):
        file.write_bytes(content)
    corrupt = {flipped, truncated, deleted, *swapped}

    for name, row in (("sd", 1), ("image", 3), ("crops", 6), ("dino", 0)):
        shard_path = str(get_shard_path(path, name, row // 3))
        with pytest.raises(AttncacheError, match=re.escape(shard_path)):
            open_cache(path).read(name, f"0{row}.png")
    assert {path / item.file for item in verify_cache(path).damage} == corrupt
    valid = {file: stat for file, stat in get_shard_stats(path).items() if file not in corrupt}
    assert len(repair_cache(path, images).repaired) == 5
    assert read_all_files(path) == read_all_files(cache_in_each_format.path)
    assert valid.items() < get_shard_stats(path).items()


def test_verify_detects_bit_flip_at_any_shard_offset(cache_copy_in_each_format):
    for name in ("sd", "ijepa", "dino", "crops", "image"):
        shutil.rmtree(cache_copy_in_each_format / name)
    file = get_shard_path(cache_copy_in_each_format, "sam", 1)
    for offset in range(0, file.stat().st_size, 47):
        flip_bit(file, offset)
        assert [item.shard for item in verify_cache(cache_copy_in_each_format).damage] == [1], (
            offset
        )
        flip_bit(file, offset)


@pytest.mark.parametrize("name", ["manifest", "ids/0", "sam/field", "manifest.copy", "ids/0.copy"])
@pytest.mark.parametrize("fault", ["flip", "delete", "swap"])
def test_corrupt_document_is_restored_without_images(cache, cache_copy, name, fault):
    file = cache_copy / f"{name}.json"
    {
        "flip": lambda: flip_bit(file, 100),
        "delete": file.unlink,
        "swap": lambda: shutil.copy(cache_copy / "dino/field.json", file),
    }[fault]()
    assert_same_values(open_cache(cache_copy), cache)
    assert [item.file for item in verify_cache(cache_copy).damage] == [f"{name}.json"]
    repair_cache(cache_copy)
    assert read_all_files(cache_copy) == read_all_files(cache.path)


def test_losing_both_copies_of_document_is_reported(cache_copy):
    for file in cache_copy.glob("sam/field*"):
        file.unlink()
    assert [item.file for item in verify_cache(cache_copy).damage] == ["sam/field.json"]
    with pytest.raises(AttncacheError, match="attncache extract"):
        repair_cache(cache_copy)
    for file in cache_copy.glob("ids/*"):
        flip_bit(file, 100)
    with pytest.raises(AttncacheError, match=r"ids/0\.json"):
        verify_cache(cache_copy)
    shutil.rmtree(cache_copy / "ids")
    with pytest.raises(AttncacheError, match=r"/ids\b(?!/)"):
        open_cache(cache_copy)


@pytest.mark.parametrize(
    ("transform", "problem"),
    [
        (lambda values: values * 0.99, r"sum.* 0\.9"),
        (lambda values: -values, "negative"),
        (lambda values: values * np.nan, "finite|NaN"),
    ],
)
def test_verify_detects_invalid_values_under_valid_checksums(
    cache_copy_in_each_format, monkeypatch, transform, problem
):
    with monkeypatch.context() as patch:
        patch.setattr(codec, "is_all_finite", lambda array: True)
        rewrite_field(
            cache_copy_in_each_format,
            "sam",
            lambda cache, index: transform(cache.read("sam", cache.ids[index])),
        )
    corrupt = verify_cache(cache_copy_in_each_format).damage
    assert [bool(re.search(problem, item.problem)) for item in corrupt] == [True] * 3


@pytest.mark.parametrize("name", ["dino", "sam"])
def test_recompute_detects_targets_shifted_by_one_image(images, cache_copy_in_each_format, name):
    result = verify_cache(cache_copy_in_each_format, recompute=3, images=images)
    assert result.ok
    assert {(c.images, c.error) for c in result.recomputed.values()} == {(3, 0)}
    rewrite_field(
        cache_copy_in_each_format, name, lambda cache, index: cache.read(name, cache.ids[index - 1])
    )
    result = verify_cache(cache_copy_in_each_format, recompute=3, images=images)
    assert (result.ok, result.damage) == (False, [])
    assert [field for field, c in result.recomputed.items() if not c.ok] == [name]


def test_shard_from_similar_cache_loses_majority_vote(
    images, images_copy, cache, cache_copy, tmp_path
):
    make_image(99).save(images_copy / "04.png")
    similar = extract_cache(
        images_copy, tmp_path / "similar", recipe="tiny", teachers=["dino"], shard_size=3
    )
    shutil.copy(similar.path / "image/c.1", cache_copy / "image")
    assert [item.file for item in repair_cache(cache_copy, images).repaired] == ["image/c.1"]
    assert read_all_files(cache_copy) == read_all_files(cache.path)


def test_failed_repair_changes_nothing(images, images_copy, cache_copy_in_each_format):
    flip_bit(get_shard_path(cache_copy_in_each_format, "sam", 1), 1600)
    before = read_all_files(cache_copy_in_each_format)
    make_image(99).save(images_copy / "04.png")
    root = images_copy.parent
    attempts = [
        ({}, "--images"),
        ({"images": images_copy}, r"sha256.*04\.png"),
        ({"images": images_copy, "image_root": root}, re.escape(str(root / "03.png"))),
        ({"images": images, "overrides": ["teachers.sam.layers=[1]"]}, r"teachers\.sam\.layers"),
    ]
    for options, message in attempts:
        with pytest.raises(AttncacheError, match=message):
            repair_cache(cache_copy_in_each_format, **options)
        assert read_all_files(cache_copy_in_each_format) == before


def test_repair_preserves_skipped_rows_and_later_region_samples(images_copy, tmp_path, monkeypatch):
    (images_copy / "01.png").write_text("broken")
    path, options = tmp_path / "cache", {"recipe": "tiny", "teachers": ["crops"], "shard_size": 3}
    for sample_count in (2, 4):
        extract_cache(images_copy, path, draws=sample_count, skip_broken=True, **options)
    before = read_all_files(path)
    (path / "crops.2/c.0").unlink()
    repair_cache(path, images_copy)
    assert read_all_files(path) == before
    for file in list(path.glob("*/c.0")):
        file.unlink()
    with pytest.raises(AttncacheError, match="--skip-broken"):
        repair_cache(path, images_copy)
    repair_cache(path, images_copy, skip_broken=True)
    assert read_all_files(path) == before
    monkeypatch.setattr(Teacher, "__init__", lambda *_: pytest.fail("A teacher was loaded."))
    assert repair_cache(path, images_copy).repaired == []


def test_lost_last_segment_is_restored_by_extraction(images_copy, cache_copy_in_each_format):
    extract_cache(write_images(images_copy, [7]), cache_copy_in_each_format)
    before = read_all_files(cache_copy_in_each_format)
    for file in cache_copy_in_each_format.glob("ids/1.*"):
        file.unlink()
    assert "ids/1.json" in [item.file for item in verify_cache(cache_copy_in_each_format).damage]
    with pytest.raises(AttncacheError, match=r"ids/1\.json"):
        repair_cache(cache_copy_in_each_format, images_copy)
    extract_cache(images_copy, cache_copy_in_each_format)
    assert read_all_files(cache_copy_in_each_format) == before


def test_stray_directory_hides_no_corrupt_shard(cache_copy):
    shutil.copytree(cache_copy / "sam", cache_copy / "sam_old")
    flip_bit(cache_copy / "dino/c.0.0.0", 30)
    assert [item.file for item in verify_cache(cache_copy).damage] == [
        "sam_old/field.json",
        "dino/c.0.0.0",
    ]


def test_unextracted_images_can_be_dropped_and_added_again(
    cache_in_each_format, cache_copy_in_each_format, tmp_path
):
    path, ids = cache_copy_in_each_format, cache_in_each_format.ids
    (write_images(tmp_path / "wrong", [9]) / "08.png").write_text("broken")
    with pytest.raises(AttncacheError, match="--skip-broken"):
        extract_cache(tmp_path / "wrong", path)
    with pytest.raises(AttncacheError, match=r"(?s)08\.png.*--drop-unextracted"):
        open_cache(path).check_fields_complete(["dino"])
    assert repair_cache(path, drop_unextracted=True).dropped == ["08.png", "09.png"]
    assert (verify_cache(path).ok, open_cache(path).ids) == (True, ids)
    assert extract_cache(tmp_path / "wrong", path).ids == [*ids, "09.png"]


def test_stale_file_cleanup_ignores_repair_in_progress(images, cache, cache_copy, monkeypatch):
    commit = ShardWriter.commit_shard
    monkeypatch.setattr(
        ShardWriter,
        "commit_shard",
        lambda *call: (
            remove_stale_files(open_cache(cache_copy), cache.fields.values()) or commit(*call)
        ),
    )
    flip_bit(cache_copy / "sam/c.1.0.0", 30)
    repair_cache(cache_copy, images)
    assert read_all_files(cache_copy) == read_all_files(cache.path)
