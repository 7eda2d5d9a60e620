"""The arguments common to `evaluate` and `segment`: the student to load, and its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from attncache.core import recipe as recipes
from attncache.core.config import Precision
from attncache.core.errors import AttncacheError
from attncache.core.recipe import BUILTIN_RECIPES, Overrides, RecipeLike
from attncache.core.settings import Orientation
from attncache.data.labelled.classes import ClassesLike
from attncache.runs.load import TrainedStudent, load_student, untrained_student


@dataclass(frozen=True)
class EvalSettings:
    """How images become label maps. `evaluate` and `segment` document each field."""

    protocol: str | None = None
    section_overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The `protocol` and `segfix` sections, as `split_overrides` returns them."""
    examples: str | Path | None = None
    precision: Precision = "fp32"
    segfix: str | Path | None = None
    primer: str | Path | None = None
    cue: ClassesLike | None = None
    prune: str | None = None
    noise: Sequence[float] = ()

    def get_section(self, name: str) -> Mapping[str, Any]:
        return self.section_overrides.get(name, {})


@dataclass(frozen=True)
class StudentSource:
    """A `run` as `load_student` takes it, or the recipe of an `untrained` student."""

    run: str | Path | None = None
    untrained: RecipeLike = None
    blend: float | None = None
    original: str | Path | None = None
    recipe: RecipeLike = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def resolve_name(self, name: str | Path) -> "StudentSource":
        """Return a copy with `name` as the run, or as the recipe if it is built in or TOML."""
        is_builtin = str(name).lower() in BUILTIN_RECIPES and not Path(name).exists()
        if not is_builtin and Path(name).suffix.lower() != ".toml":
            return replace(self, run=name)
        if self.blend is not None:
            raise AttncacheError(f"--blend requires a run, but {name} is a recipe. Remove --blend.")
        for key in self.overrides:
            if key.startswith(("train.", "loss.", "extract.", "teachers.")) and key != "train.seed":
                raise AttncacheError(f"--set {key} does not apply to inference. Remove it.")
        return replace(self, untrained=name)

    def load_student(self) -> TrainedStudent:
        if self.run is None:
            if self.original is not None or self.recipe is not None:
                raise AttncacheError(
                    "--original and --recipe require a RUN. To change an untrained student, edit "
                    "its recipe, or use --set student.weights=FILE."
                )
            return untrained_student(
                recipes.load_recipe(self.untrained, self.overrides), self.blend
            )
        remaining = dict(self.overrides)
        attention = remaining.pop("student.attention", None)
        if remaining:
            raise AttncacheError(
                f"--set {next(iter(remaining))} requires an untrained student. If a run's initial "
                "weights have moved, pass them as --original."
            )
        load = partial(load_student, blend=self.blend, original=self.original, recipe=self.recipe)
        return load(self.run, attention=attention)


def split_overrides(
    overrides: Overrides, *sections: str
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Split `overrides` into the values of each of `sections`, without prefix, and the rest."""
    pairs, by_section = dict(recipes.parse_overrides(overrides)), {}
    for section in sections:
        keys = [key for key in pairs if key.startswith(f"{section}.")]
        by_section[section] = {key.removeprefix(f"{section}."): pairs.pop(key) for key in keys}
    return by_section, pairs


def get_mask_orientation(overrides: Mapping[str, Any]) -> Orientation:
    """Return `view.orientation`, the only one of `overrides` that applies to saved masks."""
    remaining = dict(overrides)
    orientation = remaining.pop("view.orientation", "exif")
    if orientation not in ("exif", "ignore"):
        raise AttncacheError(f"view.orientation must be exif or ignore, got {orientation!r}.")
    if remaining:
        raise AttncacheError(f"--set {next(iter(remaining))} does not apply without a student.")
    return orientation
