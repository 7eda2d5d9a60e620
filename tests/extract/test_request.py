"""What a repeated command takes from the cache: its teachers, and each field's precision."""

import logging
import re
import shutil

import pytest

from attncache import (
    AttncacheError,
    cache_info,
    extract_cache,
    open_cache,
    repair_cache,
    train_student,
    verify_cache,
)
from attncache.extract.runner import ShardRunner
from attncache.extract.teacher_set import TeacherSet
from attncache.extract.teachers.registry import TEACHERS
from tests.support import flip_bit, read_all_files, write_images

OPTIONS = {"recipe": "tiny", "shard_size": 1}


@pytest.fixture
def two_images(tmp_path):
    return write_images(tmp_path / "images", range(2))


@pytest.fixture
def set_bf16_support(monkeypatch):
    """A setter for the CPU's bf16 support, which decides `auto` for `crops`."""
    return lambda is_supported: monkeypatch.setattr(
        "attncache.runtime.device.has_bf16", lambda: is_supported
    )


def interrupt_extraction(*arguments, **options):
    """Call `extract_cache`, and interrupt it before the first shard."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardRunner, "run_jobs", raise_interrupt)
        extract_cache(*arguments, **options)


def read_precisions(path, name):
    cache = open_cache(path)
    return {cache.get_shard(name, n).notes["computed_with"] for n in range(len(cache.shard_ids))}


def test_default_teachers_are_those_requested_earlier(two_images, tmp_path):
    path = tmp_path / "cache"
    variant = {"teachers": ["dino-b"], "overrides": ["teachers.dino-b.options.depth=1"]}
    extract_cache(two_images, path, teachers=["dino"], part="0/2", **OPTIONS)
    extract_cache(two_images, path, part="0/2", **variant)
    extract_cache(two_images, path, part="1/2", recipe="tiny")
    info = cache_info(path)
    assert (list(info.fields), info.complete) == (["dino", "dino-b", "image"], True)
    shutil.rmtree(path / "dino")
    assert list(extract_cache(two_images, path).fields) == ["dino-b", "image"]


def test_new_cache_gets_recipe_default_teachers(two_images, tmp_path):
    cache = extract_cache(
        two_images, tmp_path / "a", overrides={"extract.teachers": ["dino"]}, **OPTIONS
    )
    assert list(cache.fields) == ["dino", "image"]


@pytest.mark.parametrize("format", ["zarr", "webdataset"])
def test_job_interrupted_before_first_shard_resumes(two_images, tmp_path, format):
    commands = [
        {"teachers": ["crops"], "format": format, **OPTIONS},
        {
            "teachers": ["crops", "dino-b"],
            "draws": 3,
            "overrides": ["teachers.dino-b.options.depth=1"],
        },
    ]
    for command, pending in zip(commands, (["crops"], ["crops.2", "dino-b"]), strict=True):
        interrupt_extraction(two_images, tmp_path / "a", **command)
        info = cache_info(tmp_path / "a")
        assert (info.complete, info.pending) == (False, pending)
        extract_cache(two_images, tmp_path / "a")
        extract_cache(two_images, tmp_path / "b", **command)
        assert read_all_files(tmp_path / "a") == read_all_files(tmp_path / "b")


@pytest.mark.parametrize(("first_has_bf16", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_auto_precision_is_resolved_by_first_writer(
    two_images, tmp_path, set_bf16_support, caplog, first_has_bf16, dtype
):
    path = tmp_path / "cache"
    set_bf16_support(first_has_bf16)
    extract_cache(two_images, path, teachers=["crops"], part="0/2", **OPTIONS)
    set_bf16_support(not first_has_bf16)
    with caplog.at_level(logging.INFO, "attncache"):
        extract_cache(two_images, path)
    assert re.search(rf"\bcpu\b.*\b{'bf16' if first_has_bf16 else 'fp32'}", caplog.text)
    assert read_precisions(path, "crops") == {f"cpu {dtype}"}
    before = read_all_files(path)
    flip_bit(path / "crops/c.0", -10)
    repair_cache(path, two_images)
    assert read_all_files(path) == before
    assert verify_cache(path, recompute=1, images=two_images).ok


def test_dropped_first_shard_does_not_change_precision(two_images, tmp_path, set_bf16_support):
    path = tmp_path / "cache"
    set_bf16_support(True)
    extract_cache(two_images, path, teachers=["crops"], part="1/2", **OPTIONS)
    repair_cache(path, drop_unextracted=True)
    set_bf16_support(False)
    cache = extract_cache(two_images, path)
    assert cache.get_shard("crops", 2).notes["computed_with"] == "cpu bfloat16"


def test_concurrent_writers_use_one_precision(two_images, tmp_path, set_bf16_support, monkeypatch):
    path, options = tmp_path / "cache", OPTIONS | {"teachers": ["crops"]}
    register = TeacherSet.register_pending_fields

    def register_after_other_writer(self, *arguments):
        """Another machine starts after this one has loaded its teachers, and commits nothing."""
        monkeypatch.setattr(TeacherSet, "register_pending_fields", register)
        set_bf16_support(True)
        interrupt_extraction(two_images, path, part="1/2", **options)
        set_bf16_support(False)
        register(self, *arguments)

    monkeypatch.setattr(TeacherSet, "register_pending_fields", register_after_other_writer)
    extract_cache(two_images, path, **options)
    assert read_precisions(path, "crops") == {"cpu bfloat16"}
    assert open_cache(path).recipe["teachers"]["crops"]["precision"] == "auto"


def test_precision_without_committed_shard_is_not_recorded(two_images, tmp_path):
    options = OPTIONS | {"teachers": ["dino"]}
    interrupt_extraction(
        two_images, tmp_path / "cache", overrides=["teachers.dino.precision=fp16"], **options
    )
    extract_cache(two_images, tmp_path / "cache", **options)
    assert read_precisions(tmp_path / "cache", "dino") == {"cpu float32"}
    assert not list(tmp_path.rglob("pending*"))


def test_uninstalled_teacher_blocks_no_other_command(images, cache_copy, monkeypatch):
    monkeypatch.delitem(TEACHERS, "sd")
    (cache_copy / "dino/c.2.0.0").unlink()
    extract_cache(images, cache_copy)
    assert train_student(cache_copy, cache_copy.parent / "run", source="sd", steps=1).steps == 1
    result = verify_cache(cache_copy, recompute=1, images=images)
    assert result.ok and "sd" not in result.recomputed and "sam" in result.recomputed


def test_invalid_sample_counts_are_rejected(images, cache_copy):
    with pytest.raises(AttncacheError, match=r"draws.*1000"):
        extract_cache(images, cache_copy, draws=10_000_000)
    with pytest.raises(AttncacheError, match=r"--draws.*--teacher crops"):
        extract_cache(images, cache_copy, teachers=["dino"], draws=5)
