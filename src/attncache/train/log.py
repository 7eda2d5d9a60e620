"""Training metrics: metrics.jsonl is the record, and TensorBoard a view of it."""

import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from attncache.core.errors import AttncacheError
from attncache.core.io.files import add_path_to_errors, write_file_atomically
from attncache.core.io.paths import exists
from attncache.runs.run_directory import METRICS_FILE

TENSORBOARD_DIRECTORY = "tensorboard"
MAX_WAIT_FRACTION, WAIT_PERIOD_SECONDS = 0.1, 30.0
"""A data wait above this fraction of a period of this length triggers one warning."""

RESERVED_METRICS = ("step", "epoch", "lr", "loss", "images_per_s", "data_wait_s", "loss_scale")
"""The keys of a log line besides the loss terms, which no term may use as its name."""

LogCallback = Callable[[dict[str, float]], None]

logger = logging.getLogger(__name__)


class MetricsLogger:
    """Appends lines of metrics to a run's log, on rank 0."""

    def __init__(self, run: Path, step: int, on_log: LogCallback | None = None) -> None:
        """Continue after `step`, and drop whatever an earlier attempt logged beyond it."""
        from torch.utils.tensorboard import SummaryWriter

        first_step = step + 1 if step else 0
        lines = read_log_lines(run)
        content = b"".join(line for line_step, line in lines if line_step < first_step)
        write_file_atomically(run / METRICS_FILE, content)
        self._file = (run / METRICS_FILE).open("a")
        self._writer = SummaryWriter(str(run / TENSORBOARD_DIRECTORY), purge_step=first_step)
        self._on_log = on_log
        self._data_wait = self._elapsed = 0.0
        self._warned = False

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        line = {"step": step, **metrics}
        with add_path_to_errors(self._file.name):
            print(json.dumps(line), file=self._file, flush=True)
        for name, value in metrics.items():
            self._writer.add_scalar(re.sub("^(held_out|validation)_", r"\1/", name), value, step)
        if self._on_log:
            self._on_log(line)

    def record_data_wait(self, data_wait: float, elapsed: float) -> None:
        self._data_wait, self._elapsed = self._data_wait + data_wait, self._elapsed + elapsed
        if self._elapsed < WAIT_PERIOD_SECONDS:
            return
        if self._data_wait > MAX_WAIT_FRACTION * self._elapsed and not self._warned:
            self._warned = True
            logger.warning(
                "The run spends %.0f%% of its time waiting for storage. Try --stage with a local "
                "disk, a compact cache, or more train.workers.",
                100 * self._data_wait / self._elapsed,
            )
        self._data_wait = self._elapsed = 0.0

    def flush(self) -> None:
        self._writer.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # After a failed write, closing fails in the same way, and its error is the one shown.
        with add_path_to_errors(self._file.name), self._file:
            self._writer.close()


def read_log_lines(run: Path) -> list[tuple[int, bytes]]:
    """Return the (step, line) pairs of the log in `run`. Raises on a line that no run wrote."""
    path = run / METRICS_FILE
    content = path.read_bytes() if exists(path) else b""
    lines = []
    for line_number, line in enumerate(content.splitlines(keepends=True), 1):
        if _is_truncated(line):
            continue
        if (step := _parse_step(line)) is None:
            raise AttncacheError(
                f"Line {line_number} of {path} was not written by training, so the file is not "
                "replaced. Delete that line, or move the file away."
            )
        lines.append((step, line))
    return lines


def _is_truncated(line: bytes) -> bool:
    """Whether `line` is a prefix left by a kill, or by a power cut, which may append zeros."""
    start = b'{"step": '
    return not line.endswith(b"\n") and start.startswith(line.rstrip(b"\0")[: len(start)])


def _parse_step(line: bytes) -> int | None:
    with suppress(ValueError):
        match json.loads(line):
            case {"step": int(step), "epoch": float()}:
                return step
    return None
