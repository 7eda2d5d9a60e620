"""Several real processes, over gloo on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from attncache import extract_cache, open_cache
from tests.ranks import (
    LOOPBACK,
    assert_same_run,
    build_train_command,
    get_latest_checkpoint_step,
    read_recorded_batches,
    run_torchrun,
    run_train_ranks,
)
from tests.support import FORMATS, find_free_port, flip_bit, write_images

ARGUMENTS = ["--steps", 9, "--batch-size", 7, "--holdout", 2, "--set", "train.window=4"]
STOPPED = 75


@pytest.fixture(scope="module")
def single_process(large_cache, tmp_path_factory):
    directory = tmp_path_factory.mktemp("alone")
    assert run_train_ranks(
        large_cache, directory / "run", *ARGUMENTS, record=directory / "seen"
    ) == [0]
    return directory / "run", read_recorded_batches(directory / "seen")


@pytest.mark.parametrize(("ranks", "extra"), [(2, []), (3, ["--micro-batch", 2])])
def test_multiple_ranks_match_single_process(large_cache, single_process, tmp_path, ranks, extra):
    options = {"ranks": ranks, "record": tmp_path / "seen"}
    assert (
        run_train_ranks(large_cache, tmp_path / "run", *ARGUMENTS, *extra, **options) == [0] * ranks
    )
    assert read_recorded_batches(tmp_path / "seen") == single_process[1]
    assert_same_run(tmp_path / "run", single_process[0], exact=False)


def test_torchrun_prints_one_result(large_cache, single_process, tmp_path):
    extra = ["--json", "--set", "train.recompute_activations=true"]
    result = run_torchrun(
        ["--nproc-per-node=2"],
        find_free_port(),
        build_train_command(large_cache, tmp_path, *ARGUMENTS, *extra),
    )
    assert (result.returncode, json.loads(result.stdout)["ranks"]) == (0, 2)
    assert result.stderr.count("Training: 9/9") == 1
    assert_same_run(tmp_path, single_process[0], exact=False)


def test_resume_with_different_world_sizes(large_cache, single_process, tmp_path):
    attempts = [
        (2, {1: {3: signal.SIGUSR1}}, STOPPED, 3),
        (1, {0: {2: signal.SIGTERM}}, STOPPED, 5),
        (4, {rank: {1: signal.SIGTERM} for rank in range(4)}, STOPPED, 6),
        (4, None, 0, 0),
    ]
    batches = []
    for index, (ranks, signals, status, saved) in enumerate(attempts):
        options = {"ranks": ranks, "signals": signals, "record": tmp_path / f"seen{index}"}
        assert (
            run_train_ranks(large_cache, tmp_path / "run", *ARGUMENTS, **options)
            == [status] * ranks
        )
        assert get_latest_checkpoint_step(tmp_path / "run") == saved
        batches += read_recorded_batches(options["record"])
    assert batches == single_process[1]
    assert_same_run(tmp_path / "run", single_process[0], exact=False)


@pytest.mark.parametrize("format", FORMATS)
def test_uneven_shards_on_three_ranks_use_each_image_once(tmp_path, format):
    options = {"recipe": "tiny", "teachers": ["dino", "crops", "sam"], "format": format}
    images = write_images(tmp_path / "images", range(37))
    cache = extract_cache(images, tmp_path / "cache", shard_size=24, batch_size=8, **options)
    for workers in (0, 4):
        out, record = tmp_path / f"run{workers}", tmp_path / f"seen{workers}"
        arguments = ["--batch-size", 5, "--set", f"train.workers={workers}"]
        assert run_train_ranks(cache, out, *arguments, ranks=3, record=record) == [0, 0, 0]
        steps, summary = (
            read_recorded_batches(record),
            json.loads((out / "summary.json").read_text()),
        )
        assert (len(steps), summary["steps"], summary["dropped_per_epoch"]) == (14, 14, 2)
        for epoch in (steps[:7], steps[7:]):
            assert list(Counter(image for step in epoch for image in step).values()) == [1] * 35
    assert_same_run(tmp_path / "run0", tmp_path / "run4")


def test_killed_rank_stops_all_ranks(large_cache, tmp_path):
    statuses = run_train_ranks(
        large_cache, tmp_path, *ARGUMENTS, ranks=3, signals={1: {3: signal.SIGKILL}}
    )
    assert statuses == [1, -signal.SIGKILL, 1]


def test_corrupt_shard_on_one_rank_fails_torchrun(cache_copy, tmp_path):
    flip_bit(cache_copy / "sam/c.2.0.0", 30)
    cache = open_cache(cache_copy)
    result = run_torchrun(
        ["--nproc-per-node=2"],
        find_free_port(),
        build_train_command(cache, tmp_path / "run", "--batch-size", 7),
    )
    assert (result.returncode, "sam/c.2.0.0" in result.stderr) == (1, True)


def test_validation_error_reaches_every_rank(cache, single_process, tmp_path):
    assert run_train_ranks(cache, single_process[0], ranks=2) == [1, 1]
    assert run_train_ranks(cache, tmp_path / "run", "--batch-size", 2, ranks=3) == [1, 1, 1]
    assert not (tmp_path / "run").exists()


def test_ranks_save_when_signal_kills_torchrun(large_cache, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = [
        f"--master-port={find_free_port()}",
        "-m",
        "attncache",
        *build_train_command(large_cache, tmp_path, "--steps", 5000),
    ]
    options = {"env": os.environ | LOOPBACK, "stderr": subprocess.PIPE, "text": True}
    process, log = (
        subprocess.Popen([sys.executable, *launcher, *arguments], **options),
        tmp_path / "metrics.jsonl",
    )
    while not (log.exists() and log.stat().st_size) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGUSR1)
    assert process.communicate(timeout=300)[1].count("saved at step") == 2
    assert get_latest_checkpoint_step(tmp_path) > 0
