"""Checkpoints: one safetensors file each, written atomically, with a checksum of its content."""

import logging
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from attncache.core.config import format_config_diff
from attncache.core.io.files import write_file_atomically
from attncache.core.io.paths import exists
from attncache.models.weights import StateDict
from attncache.runs.run_directory import CHECKPOINT_DIRECTORY, CHECKPOINT_PATTERN, RunDirectory
from attncache.runs.serialization import (
    CorruptModelError,
    ModelRecord,
    read_header,
    serialize_model,
)

logger = logging.getLogger(__name__)


@dataclass
class TrainState:
    """Training progress. `step` alone determines the data, the learning rate and the RNG."""

    step: int
    micro_batch: int
    seconds: float = 0
    before: dict[str, float] | None = None
    """The held-out losses before the first step."""
    unlogged: list[list[float]] = field(default_factory=list)
    """The terms of each step since the last logged line."""
    validation: dict[int, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    train_state: TrainState
    state_dict: StateDict


class CheckpointManager:
    """Keeps a run's two newest valid checkpoints, and deletes only files that it wrote."""

    def __init__(self, run: RunDirectory, record: ModelRecord) -> None:
        """`record` goes into every file."""
        self._run, self._record = run, record
        self.directory = run.path / CHECKPOINT_DIRECTORY
        self.newest: Path | None = None

    def load_latest_checkpoint(self) -> Checkpoint | None:
        """Return the newest valid checkpoint. Raises if it belongs to another run."""
        paths = sorted(self.directory.glob(CHECKPOINT_PATTERN), reverse=True)
        for path in paths:
            try:
                saved = read_header(path)
                state = saved.read_tensors()
            except CorruptModelError:
                action = "starts again" if path == paths[-1] else "falls back to the one before"
                logger.warning("%s is corrupt, so the run %s.", path, action)
                continue
            self._run.check_resumable(saved.record.identity or {})
            self.newest = path
            return Checkpoint(TypeAdapter(TrainState).validate_python(saved.record.position), state)
        return None

    def save_checkpoint(self, state: TrainState, tensors: StateDict) -> None:
        path = self._get_path(state.step)
        self._run.check_ownership()
        if exists(path) and not self._is_tracked_file(path):
            backup = path.rename(f"{path}.{uuid.uuid4().hex[:8]}.kept")
            logger.warning("%s was corrupt or edited, and is renamed to %s.", path, backup.name)
        update = {"step": state.step, "identity": self._run.identity, "position": asdict(state)}
        record = self._record.model_copy(update=update)
        write_file_atomically(path, serialize_model(tensors, record))
        self._remove_except(path, self.newest)
        self.newest = path

    def remove_checkpoints(self) -> None:
        self._remove_except()
        with suppress(OSError):
            self.directory.rmdir()

    def _get_path(self, step: int) -> Path:
        return self.directory / f"step-{step:09}.safetensors"

    def _is_tracked_file(self, path: Path) -> bool:
        """Whether this run wrote the file under this name, and it has not changed since."""
        try:
            saved = read_header(path)
            saved.verify_checksum()
        except (CorruptModelError, OSError):
            return False
        same_run = not format_config_diff(saved.record.identity or {}, self._run.identity)
        return same_run and path == self._get_path(saved.step)

    def _remove_except(self, *retained: Path | None) -> None:
        older = set(self.directory.glob(CHECKPOINT_PATTERN)).difference(retained)
        temp_files = self.directory.glob(f".{CHECKPOINT_PATTERN}.*.draft")
        for path in [*filter(self._is_tracked_file, older), *temp_files]:
            path.unlink(missing_ok=True)
