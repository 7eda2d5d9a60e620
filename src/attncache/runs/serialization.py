"""The files that training writes: safetensors, with a checksummed record in the metadata."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import google_crc32c
import torch
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from attncache.core.errors import AttncacheError, check_format_version
from attncache.core.io.checked_json import decode_checked_json, encode_checked_json
from attncache.core.io.local_paths import redact_paths, restore_paths
from attncache.core.settings import RANDOM_WEIGHTS
from attncache.models.weights import StateDict, check_state_dict, strip_prefix
from attncache.runs.image_set import ImageHashSet
from attncache.runs.run_directory import (
    CHECKPOINT_DIRECTORY,
    MODEL_FILE,
    RECIPE_FILE,
    STUDENT_TASK,
    add_default_kind,
    is_run_directory,
    read_run,
)

VERSION = 1
_METADATA_KEY = "attncache"
_KIND_DESCRIPTIONS = {
    STUDENT_TASK: "a student",
    "segfix": "a SegFix network",
    "prime": "a primer",
    "focus": "a FOCUS run",
}


class CorruptModelError(AttncacheError):
    """A saved model that fails its checksums."""


class ModelRecord(BaseModel):
    """The metadata of a saved model. Extra keys are task-specific settings."""

    model_config = ConfigDict(frozen=True, extra="allow")

    kind: str
    source: str
    step: int = 0
    random_weights: bool | None = None
    """None in most files of the first release."""
    trained_on: str = Field("", repr=False)
    """An encoded `ImageHashSet`."""
    identity: dict[str, Any] | None = None
    position: dict[str, Any] | None = None
    """Only a checkpoint has an identity and a position."""


@dataclass(frozen=True)
class SavedModel:
    """A run's model, or one of its checkpoints. Tensors are read lazily."""

    file: Path
    record: ModelRecord
    checksum: int

    @property
    def kind(self) -> str:
        return self.record.kind

    @property
    def source(self) -> str:
        return self.record.source

    @property
    def step(self) -> int:
        return self.record.step

    @property
    def settings(self) -> dict[str, Any]:
        """The task-specific settings that rebuild the model."""
        return dict(self.record.model_extra or {})

    @cached_property
    def trained_on(self) -> ImageHashSet:
        """The training images. It is empty for files of the first release, which stored none."""
        return ImageHashSet.from_base64(self.record.trained_on)

    @property
    def run_directory(self) -> Path | None:
        directory = self.file.resolve().parent
        if directory.name == CHECKPOINT_DIRECTORY and not is_run_directory(directory):
            directory = directory.parent
        return directory if is_run_directory(directory) else None

    @cached_property
    def random_weights(self) -> bool:
        """Whether the model, or any of its teachers, started from random weights."""
        if self.record.random_weights is not None:
            return self.record.random_weights
        section = self.settings.get("network" if self.kind == "segfix" else "student", {})
        return section.get("weights") == RANDOM_WEIGHTS or self._read_legacy_random_flag()

    def read_tensors(self, *prefixes: str) -> StateDict:
        """Read and verify the tensors under the first matching of `prefixes`, or else all."""
        # Copies, so that nothing refers to a file that may be deleted later.
        state = strip_prefix(self._map_tensors(), *prefixes)
        return {name: value.clone() for name, value in state.items()}

    def load_into_model(self, model: nn.Module, *prefixes: str) -> StateDict:
        """Load `read_tensors(*prefixes)` strictly into `model`, and return them."""
        state = self.read_tensors(*prefixes)
        check_architecture(self.file, state, model.state_dict())
        model.load_state_dict(state)
        return state

    def verify_checksum(self) -> None:
        """Raise `CorruptModelError` if any tensor has changed since it was written."""
        self._map_tensors()

    def _map_tensors(self) -> StateDict:
        with _open_safetensors(self.file) as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if _compute_checksum(state) != self.checksum:
                raise ValueError("the tensors' checksum does not match")
        return state

    def _read_legacy_random_flag(self) -> bool:
        """Read the flag of the first release: from the summary, or if unfinished the recipe."""
        if (directory := self.run_directory) is None:
            return False
        with suppress(OSError, AttncacheError):
            return read_run(directory).summary.random_weights
        with suppress(OSError, ValueError, KeyError, TypeError):
            teachers = json.loads((directory / RECIPE_FILE).read_bytes())["teachers"]
            names = {"dino", "crops", self.source} & teachers.keys()
            return any(teachers[name].get("weights") == RANDOM_WEIGHTS for name in names)
        return False


def serialize_model(state: StateDict, record: ModelRecord) -> bytes:
    state = {name: value.cpu().contiguous() for name, value in state.items()}
    fields = redact_paths(record.model_dump(mode="json", exclude_unset=True))
    content = {"version": VERSION, **fields, "tensors_crc32c": _compute_checksum(state)}
    return save(state, {_METADATA_KEY: encode_checked_json(content).decode()})


def read_header(path: Path) -> SavedModel:
    """Read and verify the metadata of the model file `path`."""
    with _open_safetensors(path) as file:
        content = decode_checked_json((file.metadata() or {})[_METADATA_KEY].encode())
        check_format_version(path, content.pop("version"), VERSION)
        checksum = content.pop("tensors_crc32c")
        record = ModelRecord.model_validate(add_default_kind(restore_paths(content)))
    return SavedModel(path, record, checksum)


def find_saved_model(path: str | Path) -> SavedModel | None:
    """Open the model file or run directory `path`; None if training did not write it."""
    path = Path(path).expanduser()
    file = path / MODEL_FILE if path.is_dir() else path
    in_run = file.name == MODEL_FILE and is_run_directory(file.parent)
    if in_run and not file.exists():
        raise AttncacheError(f"Run {file.parent} is not finished. Resume it or pass a checkpoint.")
    return read_header(file) if in_run or _has_attncache_metadata(file) else None


def open_saved_model(path: str | Path, kind: str) -> SavedModel:
    """Open `path`, which must be a run, model file or checkpoint of the task `kind`."""
    command = "train" if kind == STUDENT_TASK else f"{kind} train"
    hint = f"Pass a run of `attncache {command}`."
    saved, expected = find_saved_model(path), _KIND_DESCRIPTIONS.get(kind, kind)
    if not Path(path).expanduser().exists():
        raise AttncacheError(f"{path} does not exist. {hint}")
    if saved is None:
        raise AttncacheError(f"{path} is not {expected}. {hint}")
    if saved.kind != kind:
        actual = _KIND_DESCRIPTIONS.get(saved.kind, saved.kind)
        raise AttncacheError(f"{path} is {actual}, not {expected}. {hint}")
    return saved


def check_architecture(path: str | Path, state: StateDict, expected: StateDict) -> None:
    try:
        check_state_dict(state, expected)
    except ValueError as error:
        hint = "Pass a run of the same architecture."
        raise AttncacheError(f"Cannot load {path}: {error}. {hint}") from None


def _has_attncache_metadata(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with safe_open(path, "pt") as file:
            return _METADATA_KEY in (file.metadata() or {})
    except SafetensorError:
        return False


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, ValueError, KeyError):
        raise CorruptModelError(f"{path} is corrupt or was edited. Restore it.") from None


def _compute_checksum(state: StateDict) -> int:
    """Compute the CRC32C of each tensor's name and bytes, sorted by name."""
    crc = 0
    for name, value in sorted(state.items()):
        crc = google_crc32c.extend(crc, name.encode())
        crc = google_crc32c.extend(crc, value.reshape(-1).view(torch.uint8).numpy())
    return crc
