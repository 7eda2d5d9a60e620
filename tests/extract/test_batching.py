"""Forward passes hold images of one grid, and the cache keeps its order."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image

from attncache import extract_cache, verify_cache
from attncache.cache.shard import ShardWriter
from attncache.extract import batching
from attncache.extract.batching import Batcher
from attncache.extract.runner import ShardRunner
from attncache.extract.teachers.dino import DinoTeacher
from attncache.runtime import prefetch

OPTIONS = {"recipe": "tiny", "teachers": ["dino", "sam"], "overrides": ["view.padding=false"]}


@pytest.fixture(scope="module")
def mixed_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    for index in range(9):
        shape = (30, 40, 3) if index % 2 else (40, 30, 3)
        pixels = np.random.default_rng(index).integers(0, 256, shape, np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def unbatched_cache(mixed_images, tmp_path_factory):
    return extract_cache(mixed_images, tmp_path_factory.mktemp("unbatched"), **OPTIONS)


def record_batch_sizes(monkeypatch, max_batch_size):
    batch_sizes, compute = [], DinoTeacher.compute

    def compute_within_memory(self, inputs):
        if len(inputs) > max_batch_size:
            raise torch.OutOfMemoryError
        batch_sizes.append(len(inputs))
        return compute(self, inputs)

    monkeypatch.setattr(DinoTeacher, "compute", compute_within_memory)
    return batch_sizes


def assert_caches_close(actual, expected):
    assert actual.ids == expected.ids
    assert verify_cache(actual.path).ok
    for name in expected.fields:
        for image_id in expected.ids:
            np.testing.assert_allclose(
                actual.read(name, image_id), expected.read(name, image_id), atol=1e-5, rtol=2e-3
            )


def test_batches_are_grouped_by_grid(mixed_images, unbatched_cache, tmp_path, monkeypatch):
    batch_sizes = record_batch_sizes(monkeypatch, max_batch_size=4)
    cache = extract_cache(mixed_images, tmp_path, batch_size=4, **OPTIONS)
    assert batch_sizes == [4, 4, 1]
    assert_caches_close(cache, unbatched_cache)


def test_only_default_batch_size_shrinks_on_out_of_memory(
    mixed_images, unbatched_cache, tmp_path, monkeypatch
):
    batch_sizes = record_batch_sizes(monkeypatch, max_batch_size=2)
    with pytest.raises(torch.OutOfMemoryError):
        extract_cache(mixed_images, tmp_path, batch_size=4, **OPTIONS)
    monkeypatch.setattr(DinoTeacher, "get_default_batch_size", lambda self: 4)
    assert_caches_close(extract_cache(mixed_images, tmp_path, **OPTIONS), unbatched_cache)
    assert batch_sizes == [2, 2, 2, 2, 1]


def test_slow_storage_has_only_one_job_open(mixed_images, tmp_path, monkeypatch):
    run_job, commit = ShardRunner._run_job, ShardWriter.commit_shard
    all_jobs_queued, open_file_counts = threading.Event(), []

    def run_job_and_signal(self, job, *arguments):
        run_job(self, job, *arguments)
        if job.shard_index == 8:
            all_jobs_queued.set()

    def commit_after_all_jobs(self, source_infos):
        assert all_jobs_queued.wait(timeout=60)
        open_file_counts.append(len(list(tmp_path.rglob("*.draft"))))
        return commit(self, source_infos)

    monkeypatch.setattr(ShardRunner, "_run_job", run_job_and_signal)
    monkeypatch.setattr(ShardWriter, "commit_shard", commit_after_all_jobs)
    extract_cache(mixed_images, tmp_path, batch_size=8, shard_size=1, **OPTIONS)
    assert open_file_counts == [3, 2, 1] * 9


def test_rare_key_delay_is_bounded_by_reorder_window(monkeypatch):
    monkeypatch.setattr(batching, "REORDER_WINDOW", 8)
    batcher, results = Batcher(lambda items: items, batch_size=3), []
    for item in range(50):
        results += batcher.add_item(item, key=item % 20 == 0)
        assert item - len(results) < 8
    assert [*results, *batcher.flush_items()] == list(range(50))


@pytest.mark.parametrize(
    ("cpu_limit", "rank_count", "expected"),
    [("max 100000", 1, 64), ("max 100000", 4, 16), ("1550000 100000", 2, 8), ("5 10", 8, 1)],
)
def test_workers_divide_cores_among_ranks(tmp_path, monkeypatch, cpu_limit, rank_count, expected):
    (tmp_path / "cpu.max").write_text(cpu_limit)
    monkeypatch.setattr(prefetch, "_CGROUP_CPU_LIMIT", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    assert (prefetch.resolve_worker_count(None), prefetch.resolve_worker_count(3)) == (expected, 3)
