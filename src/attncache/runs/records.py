"""Metadata records of loaded students and exports."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from attncache.core.io.paths import is_file
from attncache.core.io.versioned_json import read_versioned_json
from attncache.core.settings import StudentConfig, ViewConfig
from attncache.models.mpvit.student import MpvitArchitecture

EXPORT_FILE = "attncache.json"
EXPORT_VERSION = 1


class StudentRecord(BaseModel):
    """The architecture of a student, and the provenance of its weights."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["run", "untrained", "export", "file"]
    student: StudentConfig
    """For an MPViT, its CLIP teacher."""
    mpvit: MpvitArchitecture | None = None
    view: ViewConfig
    mean: list[float] | None = None
    std: list[float] | None = None
    initial_weights_sha256: str | None = None
    source: str | None = None
    step: int | None = None
    blend: int | float | None = None
    """Not converted to float, since it enters the digests that identify results."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    random_weights: bool = False
    """Whether the student, or any of its teachers, started from random weights."""
    trained_on: str = Field("", repr=False)
    """An encoded `ImageHashSet`."""


class ExportRecord(StudentRecord):
    """The content of an export's `attncache.json`."""

    kind: Literal["export"] = "export"
    version: int = EXPORT_VERSION
    to: str
    file: str
    weights_sha256: str
    grid: tuple[int, int] | None = None
    """The rows and columns of tokens in an ONNX model's input."""

    def is_same_export(self, other: "ExportRecord") -> bool:
        names = ("to", "weights_sha256", "blend", "grid", "view", "source", "step")
        left, right = (r.student.model_dump(exclude={"weights"}) for r in (self, other))
        return left == right and all(getattr(self, name) == getattr(other, name) for name in names)


def read_export(directory: Path) -> ExportRecord | None:
    path, hint = directory / EXPORT_FILE, "Export the run to a new directory."
    return read_versioned_json(path, ExportRecord, EXPORT_VERSION, hint) if is_file(path) else None
