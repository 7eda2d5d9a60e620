"""Prefetching, read coalescing and staging."""

import multiprocessing
import os
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from attncache import AttncacheError, convert_cache, open_cache
from attncache.cache.storage import staging
from attncache.cache.storage.staging import LocalShardCache
from attncache.cache.storage.store import LocalStore
from attncache.cache.storage.stream import RowRequest, stream_rows
from attncache.data.sampler import ROWS_PER_RUN, compute_epoch_order
from tests.support import FORMATS, flip_bit

FIELDS = ("image", "sam")
WINDOW = 2


def make_epoch_requests(cache, epoch=0):
    order = compute_epoch_order([len(ids) for ids in cache.id_groups], WINDOW, epoch)
    return [RowRequest(int(row), FIELDS) for row in order]


def read_rows(cache, requests, stage=None):
    rows = stream_rows(cache, requests, ROWS_PER_RUN * WINDOW, stage)
    return [{name: bytes(chunk) for name, chunk in chunks.items()} for chunks in rows]


def sum_shard_bytes(cache):
    return sum(sum(cache.get_shard_sizes(cache.get_field(name)).values()) for name in FIELDS)


def sum_staged_bytes(directory):
    """Sum the file sizes in `directory`, without files that are deleted during the scan."""
    sizes = {}
    for parent, _, names in os.walk(directory):
        for path in (os.path.join(parent, name) for name in names):  # noqa: PTH118
            try:
                sizes[path] = os.stat(path).st_size  # noqa: PTH116
            except FileNotFoundError:
                continue
    return sum(size for path, size in sizes.items() if os.path.exists(path))  # noqa: PTH110


@pytest.fixture
def reads(monkeypatch):
    """The key and length of every read from a `LocalStore`."""
    log, read = [], LocalStore.read_bytes

    def log_read(self, key, *span):
        content = read(self, key, *span)
        log.append((key, len(content)))
        return content

    monkeypatch.setattr(LocalStore, "read_bytes", log_read)
    return log


def test_stream_matches_direct_reads_in_any_order(cache_in_each_format):
    cache, rng = cache_in_each_format, random.Random(0)
    for lookahead in (1, 2, 5, 64):
        rows = [row for _ in range(12) for row in range(rng.randrange(7), 7, rng.choice([1, 2]))]
        requests = [RowRequest(row, rng.choice([FIELDS, FIELDS, ("dino",)])) for row in rows]
        for request, chunks in zip(requests, stream_rows(cache, requests, lookahead), strict=True):
            assert tuple(chunks) == request.fields
            for name, chunk in chunks.items():
                actual = cache.get_shard(name, 0).decode_chunk(chunk)
                np.testing.assert_array_equal(actual, cache.read(name, cache.ids[request.row]))


@pytest.mark.parametrize("format", FORMATS)
def test_shuffled_epoch_coalesces_reads(large_cache, tmp_path, format, reads):
    path = convert_cache(large_cache.path, tmp_path, format=format).path
    reads.clear()
    cache = open_cache(path)
    payload = sum(
        len(chunk) for row in read_rows(cache, make_epoch_requests(cache)) for chunk in row.values()
    )
    assert payload < sum(length for _, length in reads) < 1.5 * payload
    reads.clear()
    read_rows(cache, make_epoch_requests(cache, 1))
    assert len(reads) < len(FIELDS) * len(cache) / 2.5
    assert not any(key.endswith(".json") for key, _ in reads)


def test_memory_does_not_grow_with_the_stream(large_cache):
    def measure_peak_bytes(epoch_count):
        requests = (
            request
            for epoch in range(epoch_count)
            for request in make_epoch_requests(large_cache, epoch)
        )
        tracemalloc.start()
        for _ in stream_rows(large_cache, requests, ROWS_PER_RUN * WINDOW):
            pass
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1)
    assert measure_peak_bytes(8) < sum_shard_bytes(large_cache) / 2


@pytest.mark.parametrize("staged", [False, True])
def test_read_timeout_names_shard(cache_in_each_format, monkeypatch, tmp_path, staged):
    read, released = LocalStore.read_bytes, threading.Event()
    stalled_key = cache_in_each_format.get_shard_ref(cache_in_each_format.get_field("sam"), 1).key

    def stall_read(self, key, *span):
        if key == stalled_key:
            released.wait(60)
        return read(self, key, *span)

    monkeypatch.setattr(LocalStore, "read_bytes", stall_read)
    monkeypatch.setattr("attncache.cache.storage.timeout.READ_TIMEOUT_SECONDS", 1)
    with pytest.raises(AttncacheError, match=f"{stalled_key} .* 1 seconds"):
        read_rows(
            cache_in_each_format,
            [RowRequest(4, FIELDS)],
            LocalShardCache(tmp_path, "1GB") if staged else None,
        )
    released.set()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_read_after_parent(cache_in_each_format, method):
    expected = [cache_in_each_format.read("sam", image_id) for image_id in cache_in_each_format.ids]
    with multiprocessing.get_context(method).Pool(2) as pool:
        actual = pool.starmap_async(
            cache_in_each_format.read, [("sam", i) for i in cache_in_each_format.ids]
        ).get(120)
    np.testing.assert_array_equal(actual, expected)


def test_large_stage_reads_each_shard_once(large_cache, tmp_path, reads):
    expected = [
        read_rows(large_cache, make_epoch_requests(large_cache, epoch)) for epoch in range(2)
    ]
    reads.clear()
    assert (
        read_rows(large_cache, make_epoch_requests(large_cache), LocalShardCache(tmp_path, "1GB"))
        == expected[0]
    )
    assert len(reads) == len(dict(reads)) == len(FIELDS) * 20
    reads.clear()
    assert (
        read_rows(
            large_cache, make_epoch_requests(large_cache, 1), LocalShardCache(tmp_path, "1GB")
        )
        == expected[1]
    )
    assert not reads


@pytest.mark.parametrize("format", FORMATS)
def test_concurrent_readers_respect_shared_cap(large_cache, tmp_path, monkeypatch, format):
    cache = convert_cache(large_cache.path, tmp_path / "cache", format=format)
    cap = sum_shard_bytes(cache) // 10
    peaks, copy_shard = [], staging._copy_shard

    def copy_and_measure(shard, entry):
        copy_shard(shard, entry)
        peaks.append(sum_staged_bytes(tmp_path / "stage"))

    monkeypatch.setattr(staging, "_copy_shard", copy_and_measure)

    def read_epoch(epoch):
        return read_rows(
            cache, make_epoch_requests(cache, epoch), LocalShardCache(tmp_path / "stage", cap)
        )

    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(read_epoch, range(2)))
    assert actual == [read_rows(cache, make_epoch_requests(cache, epoch)) for epoch in range(2)]
    assert len(peaks) > 4
    assert 0 < max(peaks) <= cap


def test_stage_tolerates_corrupt_stale_and_foreign_files(large_cache, tmp_path):
    requests = make_epoch_requests(large_cache)
    expected = read_rows(large_cache, requests, LocalShardCache(tmp_path, "1GB"))
    corrupt, stale, *_ = tmp_path.glob("*/*/shard")
    flip_bit(corrupt, 30)
    stale.rename(stale.with_name("draft"))
    (tmp_path / "attncache-stage/notes.txt").write_text("mine")
    assert read_rows(large_cache, requests, LocalShardCache(tmp_path, "1GB")) == expected
    assert (corrupt.exists(), stale.exists()) == (False, True)
    assert read_rows(large_cache, requests, LocalShardCache(tmp_path, 0)) == expected
    assert sum_staged_bytes(tmp_path) == len("mine")


def test_stage_never_serves_shards_of_another_cache(cache, large_cache, tmp_path):
    requests = [RowRequest(row, FIELDS) for row in range(7)]
    for source in (cache, large_cache):
        assert read_rows(source, requests, LocalShardCache(tmp_path, "1GB")) == read_rows(
            source, requests
        )
    with pytest.raises(AttncacheError, match=r"--stage-size.*'plenty'"):
        LocalShardCache(tmp_path, "plenty")


def test_stage_never_evicts_copy_in_progress(cache, tmp_path, monkeypatch):
    first, second = (cache.get_shard("sam", index) for index in range(2))
    cap, copy_shard = max(first.size, second.size), staging._copy_shard

    def add_second_during_copy(shard, entry):
        assert shard is first
        LocalShardCache(tmp_path, cap).add_shard(second)
        copy_shard(shard, entry)

    monkeypatch.setattr(staging, "_copy_shard", add_second_during_copy)
    stage = LocalShardCache(tmp_path, cap)
    stage.add_shard(first)
    assert stage.read_chunks(first, [0]) == first.read_chunks([0])
    assert stage.read_chunks(second, [0]) is None


def test_stage_never_deletes_foreign_files(cache, tmp_path):
    stage, shard = LocalShardCache(tmp_path, "1GB"), cache.get_shard("sam", 0)
    stage.add_shard(shard)
    (copy,) = tmp_path.rglob("shard")
    copy.rename(copy.with_name("mine"))
    stage.add_shard(shard)
    LocalShardCache(tmp_path, 1).add_shard(cache.get_shard("sam", 1))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files if path.parent.name != "locks"] == ["mine"]
