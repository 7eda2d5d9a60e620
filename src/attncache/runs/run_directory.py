"""The run directory: its files, their readers, and the checks that guard writes to it."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from attncache.core.config import format_config_diff
from attncache.core.errors import AttncacheError
from attncache.core.io.files import check_output_directory
from attncache.core.io.local_paths import redact_paths
from attncache.core.io.outputs import OutputDirectory
from attncache.core.io.paths import exists, is_dir
from attncache.core.io.walk import walk_files
from attncache.core.settings import TaskRecipe

RECIPE_FILE = "recipe.json"
IDENTITY_FILE = "identity.json"
METRICS_FILE = "metrics.jsonl"
MODEL_FILE = "model.safetensors"
SUMMARY_FILE = "summary.json"
CHECKPOINT_DIRECTORY = "checkpoints"
CHECKPOINT_PATTERN = f"step-{9 * '[0-9]'}.safetensors"
STUDENT_TASK = "student"
"""The kind of a distillation run. Any other task's kind is its name."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSummary:
    """The content of `summary.json`, which is written last and marks a run as finished."""

    source: str
    steps: int
    images: int
    dropped_per_epoch: int
    """Images that do not fill an epoch's last batch. They differ from epoch to epoch."""
    shards_left_out: list[int]
    """The indices of the shards that an incomplete cache lacked."""
    bytes_per_image: int | None
    """The size of the cached fields that the run reads. None for online teachers."""
    draws: int | None
    held_out: list[str]
    before: dict[str, float] | None
    """Losses on the held-out images before training, if any are held out."""
    after: dict[str, float] | None
    seconds: float
    """Training time over all attempts, excluding work lost after a checkpoint."""
    device: str
    ranks: int
    random_weights: bool
    identity: dict[str, Any]
    """The settings, and the digests of the data, that determine the result."""
    kind: str = STUDENT_TASK
    precision: str | None = None
    """Such as `fp16`. The first release did not record it."""
    validation: dict[int, dict[str, float]] = field(default_factory=dict)
    """The metrics of each validation, by step."""
    extraction_seconds: dict[str, float] = field(default_factory=dict)
    """The extraction time of each cached field that the run reads, if the cache records it."""


@dataclass(frozen=True)
class FinishedRun:
    """The directory and summary of a finished run."""

    path: Path
    summary: RunSummary

    @property
    def source(self) -> str:
        return self.summary.source

    @property
    def seed(self) -> int:
        return self.summary.identity["train.seed"]

    def read_recipe(self) -> dict[str, Any]:
        """Read the resolved recipe, with local paths redacted."""
        file = self.path / RECIPE_FILE
        try:
            return redact_paths(dict(json.loads(file.read_bytes())))
        except (FileNotFoundError, ValueError, TypeError):
            raise AttncacheError(f"{file} is missing or corrupt. Restore it.") from None

    def read_term_names(self) -> list[str]:
        """Read the loss term names, which are logged between `loss` and `images_per_s`."""
        names = next((list(line) for line in self.read_metrics() if "images_per_s" in line), None)
        return names[names.index("loss") + 1 : names.index("images_per_s")] if names else []

    def read_metrics(self) -> list[dict[str, float]]:
        """Read the logged records. A validation before training has no losses."""
        file = self.path / METRICS_FILE
        lines = file.read_bytes().splitlines() if exists(file) else []
        try:
            return [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError):
            raise AttncacheError(f"{file} is corrupt. Restore or move it.") from None


def add_default_kind(record: dict[str, Any]) -> dict[str, Any]:
    """Add `kind` to a `record` of the first release, which stored task names in `source`."""
    source = record["source"]
    return {"kind": source if source in ("segfix", "prime", "focus") else STUDENT_TASK, **record}


def read_run(path: Path) -> FinishedRun:
    file = path / SUMMARY_FILE
    try:
        record = add_default_kind(json.loads(file.read_bytes()))
        summary = TypeAdapter(RunSummary).validate_python(record)
    except (ValueError, KeyError, TypeError):
        summary = None
    if summary is None or not _is_identity(summary.identity):
        raise AttncacheError(f"{file} is corrupt, or is not a complete run summary. Move it.")
    return FinishedRun(path, summary)


def find_runs(directory: Path, kind: str = STUDENT_TASK) -> list[FinishedRun]:
    """Find the finished runs of `kind` at or below `directory`, sorted by path."""
    files = walk_files(directory) if is_dir(directory) else ()
    runs = map(read_run, sorted(file.parent for file in files if file.name == SUMMARY_FILE))
    return [run for run in runs if run.summary.kind == kind]


def is_run_directory(path: Path) -> bool:
    """Whether training has started in `path`. A matching file name alone is not sufficient."""
    return bool(_read_identity(path)) or _has_checkpoints(path)


def check_run_directory(path: Path) -> None:
    check_output_directory(path, IDENTITY_FILE, "run", is_run_directory)


def read_run_identity(run: Path) -> dict[str, Any]:
    """Read the identity of `run`; empty if it saved no work and another run may replace it."""
    identity = _read_identity(run)
    if not identity or exists(run / SUMMARY_FILE) or exists(run / MODEL_FILE):
        return identity
    replaceable = not _has_checkpoints(run) and OutputDirectory(run).is_tracked_file(IDENTITY_FILE)
    return {} if replaceable else identity


class RunDirectory:
    """The output directory of one run. It never overwrites user files or another run's work."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self.identity, self.outputs = path, identity, OutputDirectory(path)

    def read_finished_summary(self) -> RunSummary | None:
        """Read the summary if this run is finished. Raise for a different finished run."""
        if not exists(self.path / SUMMARY_FILE):
            check_run_directory(self.path)
            return None
        summary = read_run(self.path).summary
        self._check_identity(summary.identity, "a finished run")
        logger.warning("%s is already finished, so it is not modified.", self.path)
        return summary

    def check_available(self) -> None:
        """Raise if the directory contains another run's saved work or an untracked model."""
        self.check_resumable(read_run_identity(self.path) or self.identity)
        self.outputs.check_can_overwrite([MODEL_FILE])

    def claim_directory(self, recipe: TaskRecipe, resuming: bool) -> None:
        """Write the identity and `recipe`, replacing those of any run that saved no work."""
        documents = {
            IDENTITY_FILE: json.dumps(self.identity, indent=1),
            RECIPE_FILE: json.dumps(redact_paths(recipe.to_dict()), indent=1),
        }
        if not resuming and format_config_diff(_read_identity(self.path), self.identity):
            self.outputs.check_can_overwrite(documents)
        for name, text in documents.items():
            if self.outputs.can_overwrite_file(name):  # otherwise it already describes this run
                self.outputs.write_file(name, text.encode())

    def check_resumable(self, recorded: dict[str, Any]) -> None:
        self._check_identity(recorded, "an unfinished run", "Restore them to resume, or choose")

    def check_ownership(self) -> None:
        """Raise if another job has claimed the directory since this one did."""
        claimed = _read_identity(self.path) or self.identity
        self._check_identity(claimed, "a run that started after this one,")

    def save_final_model(self, model: bytes, summary: RunSummary) -> None:
        self.outputs.write_file(MODEL_FILE, model)
        self.outputs.write_file(SUMMARY_FILE, json.dumps(asdict(summary), indent=1).encode())

    def _check_identity(self, recorded: dict[str, Any], run: str, hint: str = "Choose") -> None:
        if changes := format_config_diff(recorded, self.identity):
            raise AttncacheError(
                f"{self.path} contains {run} with other settings or data:\n{changes}\n"
                f"{hint} another --out."
            )


def _has_checkpoints(run: Path) -> bool:
    return any((run / CHECKPOINT_DIRECTORY).glob(CHECKPOINT_PATTERN))


def _is_identity(content: object) -> bool:
    return isinstance(content, dict) and content.keys() >= {"source", "train.seed"}


def _read_identity(run: Path) -> dict[str, Any]:
    try:
        content = json.loads((run / IDENTITY_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}  # checkpoints and the summary also store it
    return content if _is_identity(content) else {}
