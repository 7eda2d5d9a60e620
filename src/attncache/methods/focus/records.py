"""The JSON records of FOCUS predictions and scores."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from attncache.core.errors import AttncacheError
from attncache.core.io.outputs import OutputDirectory
from attncache.core.io.versioned_json import read_versioned_json

VERSION = 1
PREDICTIONS_FILE = "focus.json"
"""The marker file of a directory that `focus predict` wrote."""
SCORES_FILES = "eval/foreground-{}.json"


@dataclass(frozen=True)
class ForegroundScores:
    """Means over images, from 0 to 1, except `ber`, which is a percentage."""

    s_measure: float
    e_mean: float
    e_adaptive: float
    e_max: float
    f_mean: float
    f_adaptive: float
    f_max: float
    f_weighted: float
    mae: float
    ber: float
    f1: float
    auc: float | None
    """The mean over images that have both a foreground and a background."""
    images: int
    empty_masks: int
    unpaired: list[str] = field(default_factory=list)
    random_weights: bool = False
    resized: int = 0
    """The number of predictions whose size differed from their mask's by a few pixels."""
    trained_on: list[str] = field(default_factory=list)
    """The predictions that were excluded because the run was trained on their masks."""


@dataclass(frozen=True, kw_only=True)
class _Record:
    """The fields common to both records. Records of the first release have no `kind`."""

    version: int = VERSION
    weights_sha256: str
    binary: bool
    random_weights: bool

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_versioned_json(path, cls, VERSION, "Expected a FOCUS result. Move it.")

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()


@dataclass(frozen=True, kw_only=True)
class PredictionRecord(_Record):
    """The run and settings that produced a directory of masks."""

    kind: Literal["focus-predictions"] = "focus-predictions"
    trained_on: Annotated[str, Field(pattern="^[A-Za-z0-9+/=]*$")] = ""
    """The run's training images, as an encoded `ImageHashSet`."""

    def is_same_run(self, other: Self) -> bool:
        """Whether the masks of `self` and `other` may be written to one directory."""
        return (self.weights_sha256, self.binary) == (other.weights_sha256, other.binary)


@dataclass(frozen=True, kw_only=True)
class SavedScores(_Record, ForegroundScores):
    """A run's `ForegroundScores` on one set of masks, without any paths."""

    kind: Literal["focus-scores"] = "focus-scores"
    masks_digest: str

    @classmethod
    def from_scores(
        cls, scores: ForegroundScores, record: PredictionRecord, masks_digest: str
    ) -> Self:
        values: dict[str, Any] = asdict(scores) | {
            "unpaired": [Path(path).name for path in scores.unpaired],
            "trained_on": [Path(path).name for path in scores.trained_on],
            "weights_sha256": record.weights_sha256,
            "binary": record.binary,
        }
        return cls(**values, masks_digest=masks_digest)

    def write_to_run(self, run: OutputDirectory) -> None:
        """Save the scores in `run`, unless an untracked file there has the same metrics."""
        name = SCORES_FILES.format(self.masks_digest + ("-binary" if self.binary else ""))
        if not run.can_overwrite_file(name):  # edited, or from before the output manifest
            with suppress(AttncacheError):
                existing = self.read(run.directory / name)
                if replace(existing, unpaired=self.unpaired, trained_on=self.trained_on) == self:
                    return
        run.write_file(name, self.encode())
