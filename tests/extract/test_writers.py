"""Many writers of one cache."""

import fcntl
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from attncache import AttncacheError, cache_info, extract_cache, train_student, verify_cache
from attncache.extract.runner import ShardRunner
from attncache.extract.teachers.base import Teacher
from attncache.runtime.ranks import get_local_partition
from tests.support import (
    FORMATS,
    find_free_port,
    get_shard_stats,
    join_processes,
    make_image,
    read_all_files,
    run_python,
    start_extraction,
    write_images,
)

OPTIONS = {"recipe": "tiny", "teachers": ["dino", "crops"], "shard_size": 1}


@pytest.mark.parametrize("first", [0, 1])
def test_parts_and_ranks_cover_every_shard_once(monkeypatch, first):
    partitions = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        partitions += [get_local_partition(f"{first + index}/3") for index in range(3)]
    assert all(sum(index in partition for partition in partitions) == 1 for index in range(40))


@pytest.mark.parametrize("format", FORMATS)
def test_killed_and_duplicate_writers_match_single_writer(tmp_path, format):
    images, options = write_images(tmp_path / "in", range(40)), OPTIONS | {"format": format}
    path = tmp_path / "cache"
    writers = [start_extraction(images, path, part=f"{i}/4", **options) for i in (0, 1, 1, 2, 3)]
    while len(get_shard_stats(path)) < 20 and any(writer.is_alive() for writer in writers):
        writers[0].join(0.01)
    for writer in writers[::4]:
        writer.kill()
    assert join_processes(*writers)[1:4] == [0, 0, 0]
    committed = get_shard_stats(path)
    writers = [start_extraction(images, path, part=f"{i}/3", **options) for i in (1, 2, 3)]
    assert join_processes(*writers) == [0, 0, 0]
    assert read_all_files(path) == read_all_files(
        extract_cache(images, tmp_path / "one", **options).path
    )
    assert committed.items() <= get_shard_stats(path).items()


def test_torchrun_ranks_split_the_work(images, tmp_path):
    port = find_free_port()
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    command = ["-m", "attncache", "extract", images, "--cache", tmp_path, "--recipe", "tiny"]
    command += ["--teacher", "dino", "--shard-size", 2, "--json"]
    result = run_python(*launch, "--master-addr=127.0.0.1", *command, check=True)
    assert json.loads(result.stdout)["shards"] == 4
    assert all(f" {n}/{n}" in result.stderr for n in (3, 4))
    assert verify_cache(tmp_path, recompute=7, images=images).ok


def test_writer_with_different_source_files_commits_nothing(images_copy, tmp_path, monkeypatch):
    other, run = shutil.copytree(images_copy, tmp_path / "other"), ShardRunner.run_jobs
    make_image(99).save(other / "00.png")

    def run_after_other_writer(self, jobs):
        monkeypatch.setattr(ShardRunner, "run_jobs", run)
        extract_cache(images_copy, tmp_path / "cache", **OPTIONS)
        run(self, jobs)

    monkeypatch.setattr(ShardRunner, "run_jobs", run_after_other_writer)
    with pytest.raises(AttncacheError, match=r"cache/image/c\.0\b"):
        extract_cache(other, tmp_path / "cache", **OPTIONS | {"teachers": ["sam"]})
    assert verify_cache(tmp_path / "cache").ok


@pytest.mark.parametrize("format", FORMATS)
def test_incomplete_cache_requires_allow_incomplete(images_copy, tmp_path, format):
    path, options = tmp_path / "cache", OPTIONS | {"format": format}
    (images_copy / "03.png").write_text("broken")
    writers = [start_extraction(images_copy, path, part=f"{i}/2", **options) for i in range(2)]
    assert join_processes(*writers) == [0, 1]
    assert cache_info(path).fields["dino"].missing_shards == [3, 5]
    with pytest.raises(AttncacheError, match=r"dino\D+2\D+7\b"):
        train_student(path, tmp_path / "run", source="none")
    train_student(path, tmp_path / "run", source="none", allow_incomplete=True)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["images"], summary["shards_left_out"]) == (5, [3, 5])


@pytest.mark.parametrize("format", FORMATS)
def test_cache_needs_no_locks_or_write_access_for_training(images, tmp_path, monkeypatch, format):
    path, options = tmp_path / "cache", OPTIONS | {"format": format}
    killed = start_extraction(images, path, **options)
    while not get_shard_stats(path) and killed.is_alive():
        killed.join(0.005)
    killed.kill()
    join_processes(killed)
    for module, name in ((fcntl, "flock"), (fcntl, "lockf"), (os, "lockf")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("A lock was taken."))
    assert cache_info(extract_cache(images, path, **options).path).complete

    def read_mtimes():
        return {entry: entry.stat().st_mtime_ns for entry in (path, *path.rglob("*"))}

    before = read_mtimes()
    for entry in before:
        entry.chmod(0o555)
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(
            lambda source: train_student(path, tmp_path / source, source=source), ["none", "blur"]
        )
        assert [run.steps for run in runs] == [6, 6]
    assert read_mtimes() == before
    for entry in before:
        entry.chmod(0o755)


def test_extension_preserves_bytes_and_sweeps_run_no_teacher(
    images_copy, cache_copy_in_each_format, tmp_path, monkeypatch
):
    path = cache_copy_in_each_format
    before = {name: data for name, data in read_all_files(path).items() if "zarr.json" not in name}
    write_images(images_copy, [7])
    extract_cache(images_copy, path, draws=3, overrides=["teachers.sam-last.layers=[3]"])
    assert before.items() < read_all_files(path).items()
    for name in ("sd", "sam", "ijepa"):
        shutil.rmtree(path / name)

    monkeypatch.setattr(Teacher, "__call__", lambda *_: pytest.fail("A teacher ran."))
    losses = set()
    for weight in (0.1, 1):
        overrides = {"loss.refine_weight": weight, "train.epochs": 4}
        output = tmp_path / str(weight)
        run = train_student(path, output, source="sam-last", holdout=2, overrides=overrides)
        losses.add(run.after["loss"])
    assert len(losses) == 2
