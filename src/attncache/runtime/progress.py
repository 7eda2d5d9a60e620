"""Progress on standard error: a bar in a terminal, periodic lines in a log."""

import sys
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as ProgressBar
from rich.table import Column

from attncache.runtime.ranks import get_lone_rank, get_rank_partition

LOG_INTERVAL_SECONDS = 30


class Progress:
    """A counter from `done` to `total`, with an estimate of the remaining time."""

    def __init__(
        self, title: str, total: int, unit: str, done: int = 0, enabled: bool | None = None
    ) -> None:
        """Under torchrun, `enabled` selects the reporting rank. By default all ranks log lines."""
        self._title, self._total, self._unit = title, total, unit
        self._done = self._initial = done
        self._enabled = enabled is not False
        self._note = ""
        self._start_time = self._last_log_time = time.monotonic()
        is_exclusive = get_rank_partition().count == 1 if enabled is None else enabled
        if (rank := get_lone_rank()) is not None:  # its peers write to the same terminal
            self._title, is_exclusive = f"{title} on rank {rank}", False
        self._use_bar = sys.stderr.isatty() and is_exclusive
        self._bar = ProgressBar(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[status]}", markup=False, table_column=Column()),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(
            title, total=total, completed=done, status=f"{done}/{total} {unit}"
        )

    def advance(self, count: int = 1, note: str | None = None) -> None:
        if not self._enabled:
            return
        self._done += count
        self._note = self._note if note is None else f", {note}"
        now = time.monotonic()
        elapsed, remaining = now - self._start_time, self._total - self._done
        seconds = elapsed * remaining / (self._done - self._initial) if remaining else elapsed
        timing = f"{'ETA' if remaining else 'took'} {timedelta(seconds=round(seconds))}"
        status = f"{self._done}/{self._total} {self._unit}{self._note}, {timing}"
        if self._use_bar:
            self._bar.update(self._task, completed=self._done, status=status)
        elif not remaining or now - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            print(f"{self._title}: {status}", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        if self._use_bar and self._total:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._use_bar and self._total:
            self._bar.stop()
