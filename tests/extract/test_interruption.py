"""Whenever extraction stops, repeating it gives the bytes of an uninterrupted run."""

import errno
import signal

import pytest

from attncache import AttncacheError, extract_cache, open_cache
from attncache.cache.shard import ShardWriter
from tests.support import get_shard_stats, read_all_files, run_python

OPTIONS = {"recipe": "tiny", "teachers": ["dino", "sam"], "shard_size": 3}

KILL_SCRIPT = f"""
import os, signal, sys
from pathlib import Path
from attncache import extract_cache
from attncache.cache.shard import ShardWriter

images, cache, moment = sys.argv[1:]
TARGET = Path(cache, "dino", "c.1.0.0")

def kill_at(name, path):
    if name == moment and path == TARGET:
        os.kill(os.getpid(), signal.SIGKILL)

def add_and_kill(self, *row, add=ShardWriter.add_chunk):
    add(self, *row)
    self._file_writer.file.flush()
    kill_at("writing", self._file_writer.path)

def link_and_kill(path, source, link=Path.hardlink_to):
    kill_at("before the commit", path)
    link(path, source)
    kill_at("after the commit", path)

ShardWriter.add_chunk, Path.hardlink_to = add_and_kill, link_and_kill
extract_cache(images, cache, **{OPTIONS})
"""


@pytest.fixture(scope="module")
def expected_files(images, tmp_path_factory):
    path = tmp_path_factory.mktemp("uninterrupted")
    return read_all_files(extract_cache(images, path, device="cpu", **OPTIONS).path)


def assert_resumes(images, path, expected_files, missing):
    cache = open_cache(path)
    assert cache.list_missing_shards(cache.get_field("dino")) == missing
    with pytest.raises(AttncacheError, match=r"(?s)dino.*--drop-unextracted"):
        cache.check_fields_complete(["dino"])
    committed = get_shard_stats(path)
    extract_cache(images, path, **OPTIONS)
    assert read_all_files(path) == expected_files
    assert committed.items() < get_shard_stats(path).items()


@pytest.mark.parametrize(
    ("moment", "missing"),
    [("writing", [1, 2]), ("before the commit", [1, 2]), ("after the commit", [2])],
)
def test_killed_extraction_resumes(images, tmp_path, expected_files, moment, missing):
    assert run_python("-c", KILL_SCRIPT, images, tmp_path, moment).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.draft"))
    assert_resumes(images, tmp_path, expected_files, missing)


def test_extraction_resumes_after_full_disk(images, tmp_path, expected_files):
    add = ShardWriter.add_chunk

    def add_until_full(self, slot, source_info, chunk):
        if self._file_writer.path.name == "c.1.0.0" and slot == 1:
            add(self, slot, source_info, chunk[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        add(self, slot, source_info, chunk)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardWriter, "add_chunk", add_until_full)
        with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
            extract_cache(images, tmp_path, **OPTIONS)
    assert not list(tmp_path.rglob("*.draft"))
    assert_resumes(images, tmp_path, expected_files, [1, 2])


def test_lost_field_document_is_restored_only_for_same_settings(images, cache_copy):
    before = read_all_files(cache_copy)
    (cache_copy / "sam/field.json").unlink()
    (cache_copy / "sam/field.copy.json").unlink()
    with pytest.raises(AttncacheError, match=r"sam/c\.0\.0\.0"):
        extract_cache(images, cache_copy, overrides=["teachers.sam.layers=[1]"], **OPTIONS)
    extract_cache(images, cache_copy, **OPTIONS)
    assert read_all_files(cache_copy) == before


def test_extraction_works_without_hard_links(images, tmp_path, expected_files, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("pathlib.Path.hardlink_to", raise_unsupported)
    assert read_all_files(extract_cache(images, tmp_path, **OPTIONS).path) == expected_files
