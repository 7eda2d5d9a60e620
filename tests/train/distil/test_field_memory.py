"""Decoded rows in memory: equal to those read from storage, and never the cause of an OOM."""

import threading
import weakref

import pytest
import torch

from attncache import AttncacheError, LossTerm, load_recipe, open_cache, train_student
from attncache.cache.storage.store import LocalStore
from attncache.data.sampler import BatchRequest
from attncache.runtime import memory
from attncache.train.distil import field_memory
from attncache.train.distil.cached import CacheLoader
from tests.support import CPU


@pytest.fixture
def free_memory(monkeypatch):
    """The host's free fraction, as a one-item list that a test may change."""
    fraction = [1.0]
    monkeypatch.setattr(field_memory, "get_free_fraction", lambda device: fraction[0])
    monkeypatch.setattr(field_memory, "POLL_SECONDS", 0)
    return fraction


@pytest.fixture
def read_fields(monkeypatch):
    """The set of fields that are read from storage."""
    names, read = set(), LocalStore.read_bytes

    def record_read(self, key, *span):
        names.add(key.partition("/")[0])
        return read(self, key, *span)

    monkeypatch.setattr(LocalStore, "read_bytes", record_read)
    return names


def test_later_epochs_and_experiments_read_only_new_fields(cache, free_memory, read_fields):
    shared = open_cache(cache.path)
    recipe = load_recipe(None, ["train.keep_in_memory=false"], base=shared.recipe)
    first, second = CacheLoader(shared, "none", CPU), CacheLoader(shared, "sam", CPU)
    request = BatchRequest(shared.ids[::-1], 1)
    expected = CacheLoader(shared, "sam", CPU, recipe).read_batch(request)
    first.read_batch(BatchRequest(shared.ids[:3], 0))
    first.read_batch(BatchRequest(shared.ids, 0))
    for expected_fields in ({"sam"}, set()):
        read_fields.clear()
        torch.testing.assert_close(second.read_batch(request), expected, rtol=0, atol=0)
        assert read_fields == expected_fields


@pytest.mark.parametrize(
    ("before", "after", "is_cached"), [(0.9, 0.3, True), (0.4, 0.9, False), (0.9, 0.1, False)]
)
def test_rows_are_cached_only_while_memory_is_free(
    cache, free_memory, read_fields, before, after, is_cached
):
    loader, request = CacheLoader(open_cache(cache.path), "sam", CPU), BatchRequest(cache.ids, 0)
    free_memory[0] = before
    loader.read_batch(request)
    free_memory[0] = after
    field_memory.get_field_memory(loader.cache).drop_rows_under_pressure()
    read_fields.clear()
    loader.read_batch(request)
    assert bool(read_fields) != is_cached


def test_rows_are_dropped_while_loader_is_idle(cache, free_memory):
    loader = CacheLoader(open_cache(cache.path), "sam", CPU)
    loader.read_batch(BatchRequest(cache.ids, 0))
    rows = field_memory.get_field_memory(loader.cache).get_rows(["dino"], "01.png")
    is_freed = threading.Event()
    weakref.finalize(rows.pop("dino"), is_freed.set)
    assert not is_freed.is_set()
    free_memory[0] = 0.1
    assert is_freed.wait(60)


def test_custom_term_cannot_corrupt_later_epochs(cache, tmp_path, free_memory):
    def erase_targets(features, batch):
        assert batch["grid"].shape == (len(features.dense), 4, 4)
        batch["dino"].zero_()
        return 0 * features.dense.sum()

    options = {"source": "none", "steps": 30, "holdout": 1}
    expected = train_student(cache.path, tmp_path / "plain", **options)
    terms = [LossTerm("erase", 1, erase_targets)]
    actual = train_student(cache.path, tmp_path / "custom", extra_terms=terms, **options)
    assert actual.after["loss"] == pytest.approx(expected.after["loss"])


def test_device_oom_is_retried_once_without_device_rows(cache):
    shared = open_cache(cache.path)
    rows = field_memory.get_field_memory(shared)
    rows.add_row("dino", "01.png", torch.empty(1, device="meta"))
    row_counts = []

    def run_out_of_memory():
        row_counts.append(len(rows.get_rows(["dino"], "01.png")))
        try:
            raise torch.OutOfMemoryError
        except torch.OutOfMemoryError:
            raise AttncacheError("--micro-batch") from None

    with pytest.raises(AttncacheError, match="--micro-batch"):
        field_memory.retry_on_device_oom(run_out_of_memory)
    assert row_counts == [1, 0]


@pytest.mark.parametrize(
    ("entry", "limit_path", "usage_key"),
    [
        ("0::/job/step", "job/memory.max", "anon"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes", "total_rss"),
    ],
)
def test_free_fraction_respects_parent_cgroup(tmp_path, monkeypatch, entry, limit_path, usage_key):
    limit = tmp_path / limit_path
    limit.parent.mkdir(parents=True)
    limit.write_text("1000\n")
    limit.with_name("memory.stat").write_text(f"file 5\n{usage_key} 990\n")
    (tmp_path / "cgroup").write_text(f"2:cpu:/\n{entry}\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    assert memory.get_free_fraction(CPU) == pytest.approx(0.01)
