"""Independent jobs on real ranks."""

import json
import os
import re
import signal
import time
from functools import partial

import pytest

from attncache import AttncacheError, Interrupted
from attncache.runtime.distributed import DistributedContext
from attncache.runtime.job_queue import run_jobs
from attncache.runtime.ranks import get_lone_rank, get_rank_partition
from attncache.runtime.signals import raise_if_stop_requested, watch_stop_signals
from tests.ranks import LOOPBACK
from tests.support import CPU, find_free_port, join_processes, start_process

TIMEOUT_SECONDS = 120


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def get_ranks(directory):
    return [get_lone_rank(), get_rank_partition().count, DistributedContext(CPU).world_size]


def create_marker(directory):
    (directory / "marker").touch()
    return get_ranks(directory)


def wait_for_marker(directory):
    wait_until((directory / "marker").exists)
    return get_ranks(directory)


def save_on_stop_request(directory):
    with watch_stop_signals() as should_stop:
        wait_until(should_stop)
    (directory / "checkpoint").touch()
    raise Interrupted("Saved.")


def raise_error(directory):
    raise AttncacheError("bad input")


def receive_signal(signal_number, directory):
    signal.raise_signal(signal_number)
    raise_if_stop_requested()


def run_rank(environment, jobs, directory, is_shared):
    os.environ.update(environment)
    rank = environment["RANK"]
    output_directory = directory / ("out" if is_shared else f"out-{rank}")
    try:
        outcome = run_jobs(
            [partial(job, directory) for job in jobs], DistributedContext(CPU), output_directory
        )
    except AttncacheError as error:
        outcome = f"{type(error).__name__}: {error}"
    (directory / f"{rank}.json").write_text(json.dumps(outcome))


def launch_ranks(jobs, directory, rank_count=2, is_shared=True):
    """Return each surviving rank's results or error message."""
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), **LOOPBACK}
    environment["WORLD_SIZE"] = str(rank_count)
    processes = [
        start_process(run_rank, environment | {"RANK": str(rank)}, jobs, directory, is_shared)
        for rank in range(rank_count)
    ]
    assert None not in join_processes(*processes)
    return [json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))]


def test_idle_rank_takes_all_jobs_while_its_peer_is_busy(tmp_path):
    outcomes = launch_ranks([wait_for_marker, get_ranks, get_ranks, create_marker], tmp_path)
    assert outcomes == [[[0, 1, 1], [1, 1, 1], [1, 1, 1], [1, 1, 1]]] * 2
    assert not list((tmp_path / "out").iterdir())


def test_ranks_without_jobs_get_the_results(tmp_path):
    assert launch_ranks([get_ranks], tmp_path, rank_count=3) == [[[0, 1, 1]]] * 3


def test_rank_with_another_output_directory_stays_idle(tmp_path):
    outcomes = launch_ranks([get_ranks, get_ranks], tmp_path, is_shared=False)
    assert outcomes == [[[0, 1, 1], [0, 1, 1]]] * 2


@pytest.mark.parametrize(
    ("job", "expected_patterns"),
    [
        (partial(receive_signal, signal.SIGTERM), ["Interrupted: Saved", "Interrupted: (?!Saved)"]),
        (raise_error, ["AttncacheError: .*1.*bad input", "AttncacheError: bad input"]),
        (partial(receive_signal, signal.SIGKILL), ["AttncacheError: .*rank.*resume"]),
    ],
    ids=["sigterm", "exception", "sigkill"],
)
def test_stop_on_one_rank_saves_the_others_and_starts_no_job(tmp_path, job, expected_patterns):
    outcomes = launch_ranks([save_on_stop_request, job, create_marker], tmp_path)
    for outcome, pattern in zip(outcomes, expected_patterns, strict=True):
        assert re.match(pattern, outcome)
    assert (tmp_path / "checkpoint").exists()
    assert not (tmp_path / "marker").exists()
