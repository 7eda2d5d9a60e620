"""Images that are missing, have been removed, or would be decoded differently."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from attncache import (
    AttncacheError,
    cache_info,
    convert_cache,
    extract_cache,
    open_cache,
    remove_images,
    repair_cache,
    train_student,
    verify_cache,
)
from attncache.cache.formats import SourceImageInfo
from attncache.cli.app import app
from attncache.data.collection import ImageCollection
from attncache.data.image import DECODING_VERSION, load_collection_image
from attncache.extract.inputs import find_duplicate_pair
from tests.support import FORMATS, assert_same_values, get_shard_stats, read_all_files, write_images

DINO = {"recipe": "tiny", "teachers": ["dino"], "shard_size": 3}


@pytest.fixture
def dino_cache(images_copy, tmp_path):
    return extract_cache(images_copy, tmp_path / "cache", **DINO).path


def test_missing_image_is_reported_and_retained(images_copy, dino_cache, caplog):
    extract_cache(images_copy, dino_cache, limit=2)
    assert "cache remove" not in caplog.text
    (images_copy / "04.png").unlink()
    before = read_all_files(dino_cache)
    assert "04.png" in extract_cache(images_copy, dino_cache).ids
    assert shlex.join(["attncache", "cache", "remove", str(dino_cache), "04.png"]) in caplog.text
    assert read_all_files(dino_cache) == before


@pytest.mark.parametrize("format", FORMATS)
def test_teacher_is_added_after_deleted_images_are_removed(images_copy, cache, tmp_path, format):
    path = extract_cache(images_copy, tmp_path / "cache", format=format, **DINO).path
    deleted = ["01.png", "06.png"]
    for name in deleted:
        (images_copy / name).unlink()
    before, committed = read_all_files(path), get_shard_stats(path)
    with pytest.raises(AttncacheError, match=r"cache remove .* 01\.png 06\.png"):
        extract_cache(images_copy, path, teachers=["sam"])
    assert read_all_files(path) == before

    assert remove_images(path, missing_from=images_copy).removed == deleted
    extended = extract_cache(images_copy, path, teachers=["sam", "crops"])
    assert extended.ids == [image_id for image_id in cache.ids if image_id not in deleted]
    for image_id in extended.ids:
        np.testing.assert_array_equal(extended.read("sam", image_id), cache.read("sam", image_id))
    info = cache_info(path)
    assert (info.complete, info.images, info.removed, info.skipped) == (True, 5, deleted, {})
    assert committed.items() < get_shard_stats(path).items()
    assert verify_cache(path, recompute=5, images=images_copy).ok
    assert train_student(path, tmp_path / "run", source="sam", steps=3, holdout=0).images == 5


def test_skip_broken_removes_missing_image_required_by_new_teacher(images_copy, dino_cache):
    (images_copy / "04.png").unlink()
    cache = extract_cache(images_copy, dino_cache, teachers=["sam"], skip_broken=True)
    assert (cache.removed, len(cache), verify_cache(dino_cache).ok) == ({"04.png"}, 6, True)


def test_removed_image_is_excluded_until_record_is_deleted(images_copy, dino_cache, cache):
    assert remove_images(dino_cache, "04.png").images == 6
    assert remove_images(dino_cache, ["04.png"]).removed == []
    extended = extract_cache(images_copy, dino_cache, teachers=["sam"])
    assert "04.png" not in extended.ids
    with pytest.raises(AttncacheError, match=r"04\.png.*removed"):
        extended.read("dino", "04.png")

    for file in dino_cache.glob("ids/removed-*"):
        file.unlink()
    assert [item.file for item in repair_cache(dino_cache, images_copy).repaired] == ["sam/c.1.0.0"]
    assert read_all_files(dino_cache / "sam") == read_all_files(cache.path / "sam")


def test_all_images_of_segment_can_be_removed(images_copy, dino_cache):
    extract_cache(write_images(images_copy, [7]), dino_cache)
    (images_copy / "07.png").unlink()
    remove_images(dino_cache, ["07.png"])
    extract_cache(images_copy, dino_cache, teachers=["sam"])
    assert (cache_info(dino_cache).complete, verify_cache(dino_cache).ok) == (True, True)


def test_converted_cache_omits_removed_chunks(cache_copy, cache, tmp_path):
    remove_images(cache_copy, ["04.png"])
    copy = convert_cache(cache_copy, tmp_path / "copy")
    assert_same_values(copy, open_cache(cache_copy))
    assert verify_cache(copy.path).ok
    for name in cache.fields:
        chunk = cache.get_shard(name, 1).read_chunks([1])[0]
        key = cache.get_shard_ref(cache.get_field(name), 1).key
        assert bytes(chunk) in (cache_copy / key).read_bytes()
        assert bytes(chunk) not in (copy.path / key).read_bytes()


def test_training_does_not_resume_after_remove_command(cache_copy, tmp_path):
    train_student(cache_copy, tmp_path / "run", source="none", steps=1)
    (tmp_path / "run/summary.json").unlink()
    result = CliRunner().invoke(app, ["cache", "remove", str(cache_copy), "04.png", "05.png"])
    assert re.search(r"\b2 images\D+5\b", result.stdout)
    with pytest.raises(AttncacheError, match=r"data\.removed"):
        train_student(cache_copy, tmp_path / "run", source="none", steps=1)


def test_invalid_removal_changes_nothing(cache_copy, tmp_path):
    before = read_all_files(cache_copy)
    cases = [
        ({"ids": ["04.png", "4.png"]}, r"'4\.png'"),
        (
            {"missing_from": write_images(tmp_path / "other", [9])},
            re.escape(str(tmp_path / "other")),
        ),
        ({}, "--missing-from"),
    ]
    for options, pattern in cases:
        with pytest.raises(AttncacheError, match=pattern):
            remove_images(cache_copy, **options)
    assert read_all_files(cache_copy) == before


def test_files_with_same_name_are_each_hashed_once(tmp_path, monkeypatch):
    """Comparing all pairs would take four hundred million steps."""
    hashed = []

    def record_hash(path):
        hashed.append(path)
        return path.parent.name

    monkeypatch.setattr("attncache.extract.inputs.hash_file", record_hash)
    absent = {
        f"old/{n}/rgb.jpg": SourceImageInfo("", str(n)) if n % 2 else None for n in range(20_000)
    }
    added, images = [f"new/x{n}/rgb.jpg" for n in range(20_000)], ImageCollection(tmp_path, {})
    assert (find_duplicate_pair(images, added, absent), len(hashed)) == (None, 20_000)
    for new, old in (("a/7", "old/7"), ("8", "old/8"), ("up/old/8", "old/8")):
        pair = f"{new}/rgb.jpg", f"{old}/rgb.jpg"
        assert find_duplicate_pair(images, pair[:1], absent) == pair


def test_extended_cache_never_mixes_decoding_versions(images_copy, tmp_path, monkeypatch):
    path = tmp_path / "cache"
    with monkeypatch.context() as patch:
        patch.setattr("attncache.extract.jobs.DECODING_VERSION", 1)
        extract_cache(images_copy, path, **DINO)

    def load_with_new_decoding(images, image_id, orientation):
        decoded = load_collection_image(images, image_id, orientation)
        return replace(decoded, decoding=DECODING_VERSION) if image_id == "04.png" else decoded

    monkeypatch.setattr("attncache.extract.inputs.load_collection_image", load_with_new_decoding)
    copy = convert_cache(path, tmp_path / "copy").path
    for attempt in (
        lambda: extract_cache(images_copy, copy, teachers=["sam"]),
        lambda: verify_cache(path, recompute=7, images=images_copy),
    ):
        with pytest.raises(AttncacheError, match=r"04\.png.*decoding.*cache remove"):
            attempt()
    remove_images(copy, ["04.png"])
    assert extract_cache(images_copy, copy).get_shard("sam", 1).notes["decoding"] == 1

    extract_cache(images_copy, tmp_path / "new", **DINO)
    assert len(extract_cache(images_copy, tmp_path / "new", teachers=["sam"])) == 7
