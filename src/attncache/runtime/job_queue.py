"""Run independent jobs on the ranks of a group: each job on one rank, as if that rank were alone.

A background thread on every rank exchanges a status with its peers several times a second. From
the statuses, all ranks derive the same assignment of jobs to idle ranks. No collective waits for a
job, so jobs may outlast the collective timeout, and a stop request or a dead peer is seen at once.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from attncache.core.errors import AttncacheError, Interrupted, summarize_error
from attncache.core.io.paths import exists
from attncache.runtime.distributed import DistributedContext
from attncache.runtime.ranks import run_as_lone_rank
from attncache.runtime.signals import request_stop, watch_stop_signals

HEARTBEAT_SECONDS = 0.2

logger = logging.getLogger(__name__)


class _RankStatus(NamedTuple):
    is_idle: bool
    is_stopping: bool


class _Dispatcher:
    """Yields the indices of this rank's jobs, and ends when no rank has a job in progress."""

    def __init__(
        self,
        group: DistributedContext,
        job_count: int,
        worker_ranks: Sequence[int],
        should_stop: Callable[[], bool],
    ) -> None:
        self._group, self._job_count = group, job_count
        self._worker_ranks, self._should_stop = worker_ranks, should_stop
        self._idle = threading.Event()
        self._assigned: SimpleQueue[int | None] = SimpleQueue()
        self._peer_error: Exception | None = None

    def __iter__(self) -> Iterator[int]:
        self._idle.set()
        thread = threading.Thread(target=self._run_heartbeat, daemon=True)
        thread.start()
        while (job_index := self._assigned.get()) is not None:
            yield job_index
            self._idle.set()
        thread.join()
        if self._peer_error:
            raise self._peer_error

    def _run_heartbeat(self) -> None:
        try:
            self._assign_jobs()
        except Exception as error:  # raised on the main thread, once its job has saved
            self._peer_error = error
            request_stop()
        finally:
            self._assigned.put(None)

    def _assign_jobs(self) -> None:
        pending = list(range(self._job_count))
        while True:
            statuses = self._group.all_gather_object(
                _RankStatus(self._idle.is_set(), self._should_stop())
            )
            if any(status.is_stopping for status in statuses):
                request_stop()
                pending.clear()
            if not pending and all(status.is_idle for status in statuses):
                return
            for rank in self._worker_ranks:
                if pending and statuses[rank].is_idle:
                    job_index = pending.pop(0)
                    if rank == self._group.rank:
                        self._idle.clear()
                        self._assigned.put(job_index)
            time.sleep(HEARTBEAT_SECONDS)


def run_jobs[T](
    jobs: Sequence[Callable[[], T]], group: DistributedContext, output_directory: Path
) -> list[T]:
    """Start `jobs` in order, each on the next idle rank, and return all results on every rank.

    A signal to any rank, or an exception in any job, requests a stop on all ranks. They raise only
    when every job in progress has returned, so that the launcher kills none while it saves.

    Args:
        jobs: The same sequence on every rank. Results must be picklable.
        output_directory: Where the jobs write. Ranks without access to rank 0's copy stay idle.
    """
    if group.world_size == 1:
        return [job() for job in jobs]
    results: dict[int, T] = {}
    error: Exception | None = None
    with watch_stop_signals() as should_stop:
        worker_ranks = _find_ranks_with_access(group, output_directory)
        for job_index in _Dispatcher(group, len(jobs), worker_ranks, should_stop):
            try:
                with run_as_lone_rank():
                    results[job_index] = jobs[job_index]()
            except Exception as job_error:
                error = job_error
                request_stop()
        has_failed = error is not None and not isinstance(error, Interrupted)
        outcomes = group.all_gather_object(
            (results, summarize_error(error) if error and has_failed else None)
        )

    if error and has_failed:
        raise error
    for rank, (rank_results, failure) in enumerate(outcomes):
        if failure is not None:
            raise AttncacheError(
                f"Rank {rank} failed: {failure}. The other ranks saved their work. Fix the cause, "
                "and repeat the command to resume."
            )
        results |= rank_results
    if len(results) < len(jobs):
        raise error or Interrupted("Stopped. Repeat the command to resume.")
    return [results[job_index] for job_index in range(len(jobs))]


def _find_ranks_with_access(group: DistributedContext, directory: Path) -> list[int]:
    """Return the ranks that see a file that rank 0 creates in `directory`."""

    def create_probe() -> str:
        directory.mkdir(parents=True, exist_ok=True)
        name = f".probe-{uuid.uuid4().hex}"
        (directory / name).touch()
        return name

    probe = directory / group.run_on_rank_zero(create_probe)
    try:
        is_visible = group.all_gather_object(exists(probe))
    finally:
        if group.rank == 0:
            probe.unlink(missing_ok=True)
    if group.rank == 0 and not all(is_visible):
        logger.warning(
            "%d of %d ranks cannot access %s and stay idle. Put --out on a shared file system.",
            *(is_visible.count(False), group.world_size, directory),
        )
    return [rank for rank in range(group.world_size) if is_visible[rank]]
