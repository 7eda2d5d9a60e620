"""Locate and verify the student that a primer was trained for."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from attncache.core.config import format_config_diff, validate_config
from attncache.core.errors import AttncacheError
from attncache.core.recipe import load_recipe
from attncache.core.settings import Recipe
from attncache.inference.settings import StudentSource
from attncache.methods.priming.primer import Primer
from attncache.runs.load import TrainedStudent


def serialize_student_source(source: StudentSource) -> dict[str, Any]:
    """Describe `source` as JSON. Saving later redacts its paths."""
    if source.run is None:
        return {"untrained": load_recipe(source.untrained, source.overrides).to_dict()}
    original = None if source.original is None else str(source.original)
    if original and Path(original).expanduser().exists():
        original = str(Path(original).expanduser().absolute())
    return {
        "run": str(Path(source.run).expanduser().absolute()),
        "blend": source.blend,
        "original": original,
        "recipe": None if source.recipe is None else load_recipe(source.recipe).to_dict(),
        "overrides": dict(source.overrides),
    }


def resolve_base_student(primer: Primer, source: StudentSource) -> StudentSource:
    """Fill the unset fields of `source` from the student recorded in `primer`."""
    origin = primer.saved.settings["origin"]
    if source.untrained is not None:
        return source
    if "untrained" in origin:
        recipe = validate_config(Recipe, origin["untrained"])
        return source if source.run is not None else replace(source, untrained=recipe)
    if source.run is None and not Path(origin["run"]).exists():
        raise AttncacheError(
            f"The primer's student {origin['run']} does not exist. Pass its new path as --student "
            "to `prime eval`, or as RUN with --primer."
        )
    recorded = origin | {"recipe": origin["recipe"] and validate_config(Recipe, origin["recipe"])}
    overrides = {**recorded.pop("overrides", {}), **source.overrides}
    unset = {key: value for key, value in recorded.items() if getattr(source, key) is None}
    return replace(source, overrides=overrides, **unset)


def compute_student_fingerprint(student: TrainedStudent) -> dict[str, Any]:
    """Return the settings and weight hash of `student` that a primer's gains depend on."""
    settings = student.config.model_dump(include={"model", "attention", "attention_scale"})
    return settings | {"weights_sha256": student.weights_sha256}


def check_base_student(primer: Primer, student: TrainedStudent) -> None:
    recorded = primer.saved.settings["fingerprint"]
    if changes := format_config_diff(recorded, compute_student_fingerprint(student)):
        raise AttncacheError(
            f"The primer was trained for another student:\n{changes}\nPass the student and --blend "
            "that it was trained with, or train a new one with `attncache prime train`."
        )
