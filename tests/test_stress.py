"""Random kills, random corruption and several launchers. Run with `make stress`."""

import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from attncache import AttncacheError, extract_cache, open_cache, repair_cache, verify_cache
from attncache.core.io.outputs import OUTPUT_MANIFEST_FILE
from tests.ranks import (
    assert_same_run,
    build_train_command,
    get_latest_checkpoint_step,
    launch_training,
    run_torchrun,
    run_train_ranks,
)
from tests.support import (
    FORMATS,
    find_free_port,
    get_shard_stats,
    join_processes,
    list_shard_files,
    read_all_files,
    start_extraction,
    write_images,
)

pytestmark = pytest.mark.stress
OPTIONS = {"recipe": "tiny", "teachers": ["dino", "crops", "sam"], "shard_size": 3}


def count_failed_reads(path, expected):
    """Read all of `path`, assert that returned values equal `expected`, and count the errors."""
    error_count = 0
    try:
        cache = open_cache(path)
    except AttncacheError:
        return len(expected) * len(expected.fields)
    for name in expected.fields:
        for image_id in expected.ids:
            try:
                actual = cache.read(name, image_id)
            except AttncacheError:
                error_count += 1
            else:
                np.testing.assert_array_equal(actual, expected.read(name, image_id), strict=True)
    return error_count


@pytest.fixture(params=FORMATS)
def reference(request, tmp_path):
    """Images of which one is corrupt, the extraction options, and an uninterrupted cache."""
    images = write_images(tmp_path / "images", range(23))
    (images / "04.png").write_text("broken")
    options = OPTIONS | {"format": request.param, "skip_broken": True}
    return images, options, extract_cache(images, tmp_path / "uninterrupted", **options)


def test_extraction_resumes_identically_after_50_kills(reference, tmp_path):
    (images, options, uninterrupted), path, rng = reference, tmp_path / "cache", random.Random(0)

    def start_writer():
        """Start an extraction, and wait until it has created `path`."""
        writer = start_extraction(images, path, **options)
        while not path.exists() and writer.is_alive():
            time.sleep(0.001)
        return writer, time.monotonic()

    writer, start = start_writer()
    assert join_processes(writer) == [0]
    duration, kills, progress = time.monotonic() - start, 0, set()
    while kills < 50:
        shutil.rmtree(path)
        writer, _ = start_writer()
        time.sleep(rng.uniform(0, duration))
        writer.kill()
        join_processes(writer)
        committed = get_shard_stats(path)
        kills += count_failed_reads(path, uninterrupted) > 0
        progress.add(len(committed))
        extract_cache(images, path, **options)
        assert read_all_files(path) == read_all_files(uninterrupted.path)
        assert committed.items() <= get_shard_stats(path).items()
    assert len(progress) > 5


def test_200_random_corruptions_are_detected_and_repaired(reference, tmp_path):
    (images, _, uninterrupted), rng = reference, random.Random(0)
    path = shutil.copytree(uninterrupted.path, tmp_path / "cache")
    expected, shards = read_all_files(path), list_shard_files(path)
    documents = sorted(path.rglob("*.json"))
    for _ in range(200):
        files = rng.choice([shards, shards, documents])
        file = rng.choice(files)
        content = bytearray(file.read_bytes())
        offset = rng.randrange(len(content))
        match rng.choice(["flip", "truncate", "delete", "swap"]):
            case "flip":
                content[offset] ^= rng.randrange(1, 256)
                file.write_bytes(content)
            case "truncate":
                file.write_bytes(content[:offset])
            case "delete":
                file.unlink()
            case "swap":
                other = rng.choice([other for other in files if other.read_bytes() != content])
                file.write_bytes(other.read_bytes())
                other.write_bytes(content)
        actual = read_all_files(path)
        changed = {name for name in expected if actual.get(name) != expected[name]}
        count_failed_reads(path, uninterrupted)
        assert {item.file for item in verify_cache(path).damage} == changed
        repair_cache(path, images)
        assert read_all_files(path) == expected


def test_training_resumes_identically_after_20_kills(large_cache, tmp_path):
    arguments = ["--steps", 400, "--holdout", 6]
    arguments += ["--set", "train.log_every=7", "--set", "train.window=4"]
    assert run_train_ranks(large_cache, tmp_path / "uninterrupted", *arguments) == [0]
    out, rng, checkpoint_steps = tmp_path / "run", random.Random(0), []
    while len(checkpoint_steps) < 20:
        previous_step = get_latest_checkpoint_step(out)
        (process,) = launch_training(
            large_cache, out, *arguments, "--set", "train.checkpoint_minutes=0.0003"
        )
        while get_latest_checkpoint_step(out) == previous_step and process.is_alive():
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.08))
        process.kill()
        assert join_processes(process) == [-signal.SIGKILL]
        checkpoint_steps.append(get_latest_checkpoint_step(out))
    assert run_train_ranks(large_cache, out, *arguments) == [0]
    assert len(set(checkpoint_steps)) == 20
    assert_same_run(out, tmp_path / "uninterrupted")
    assert [path.name for path in out.rglob(".*")] == [OUTPUT_MANIFEST_FILE]


def test_two_nodes_match_single_process(large_cache, tmp_path):
    arguments, port = ["--steps", 30, "--batch-size", 7, "--holdout", 6], find_free_port()

    def run_node(rank):
        # Only rank 0 accesses the run directory, so the nodes need no shared file system.
        out = tmp_path / f"node{rank}"
        nodes = ["--nnodes=2", f"--node-rank={rank}", f"--nproc-per-node={1 + rank}"]
        return run_torchrun(nodes, port, build_train_command(large_cache, out, *arguments))

    with ThreadPoolExecutor(2) as pool:
        assert [result.returncode for result in pool.map(run_node, range(2))] == [0, 0]
    assert run_train_ranks(large_cache, tmp_path / "one", *arguments) == [0]
    assert_same_run(tmp_path / "node0", tmp_path / "one", exact=False)
    assert not (tmp_path / "node1").exists()
