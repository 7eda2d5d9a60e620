"""Distillation as a `TrainTask`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attncache.core.errors import AttncacheError
from attncache.core.settings import RANDOM_WEIGHTS, Recipe
from attncache.models.mpvit.backbone import load_official_weights
from attncache.models.mpvit.student import build_backbone
from attncache.models.student import VitStudent, get_max_input_block
from attncache.runs.run_directory import RunSummary
from attncache.train.distil.field_memory import retry_on_device_oom
from attncache.train.distil.mpvit import build_mpvit_objective
from attncache.train.distil.objective import (
    DistillationObjective,
    LossTerm,
    VitDistillationObjective,
)
from attncache.train.fit import TrainTask, build_task_identity, run_training
from attncache.train.loader import BatchLoader
from attncache.train.log import LogCallback
from attncache.train.loop import ValidationFn


@dataclass(frozen=True)
class TrainHooks:
    """A caller's custom loss terms and callbacks."""

    terms: Sequence[LossTerm] = ()
    validate: ValidationFn | None = None
    on_log: LogCallback | None = None


def run_distillation(
    loader: BatchLoader,
    recipe: Recipe,
    source: str,
    out: Path,
    has_followup_work: bool = False,
    hooks: TrainHooks | None = None,
) -> RunSummary:
    """Train a student on `loader`, or resume, and write the run to `out`."""
    hooks = hooks or TrainHooks()

    def build_objective() -> DistillationObjective:
        objective = OBJECTIVE_BUILDERS[recipe.family](recipe, loader, source)
        for term in hooks.terms:
            objective.add_term(term)
        return objective

    custom_terms = {f"extra_terms.{term.name}": term.weight for term in hooks.terms}
    random_teacher = any(field.random_weights for field in loader.fields.values())
    task = TrainTask(
        source=source,
        recipe=recipe,
        identity=build_run_identity(loader, recipe, source) | custom_terms,
        build_objective=build_objective,
        random_weights=random_teacher or recipe.student.weights == RANDOM_WEIGHTS,
        validate=hooks.validate,
        on_log=hooks.on_log,
    )
    return retry_on_device_oom(lambda: run_training(loader, task, out, has_followup_work))


def build_run_identity(loader: BatchLoader, recipe: Recipe, source: str) -> dict[str, Any]:
    identity = build_task_identity(
        loader, recipe, source, excluded_sections=("teachers", "extract")
    )
    if (mpvit := recipe.mpvit) and mpvit.weights != RANDOM_WEIGHTS:  # no field records their hash
        backbone = build_backbone(mpvit)
        identity["mpvit.weights_sha256"] = load_official_weights(backbone, mpvit.weights)
    return identity


def get_max_start_block(recipe: Recipe) -> int:
    """Return the last block index at whose cached input `recipe` can start; 0 if none."""
    return get_max_input_block(recipe.student, recipe.train.blocks) if recipe.family == "vit" else 0


def build_vit_objective(recipe: Recipe, loader: BatchLoader, source: str) -> DistillationObjective:
    student = VitStudent(recipe.student)
    for field in filter(None, [*loader.fields.values(), loader.activations]):
        if "student" in field.recipe and field.weights_sha256 != student.weights_sha256:
            raise AttncacheError(
                f"student.weights = {recipe.student.weights} has another sha256 than "
                f"{field.weights}, which made the cache's field {field.name}. Use those weights, "
                "or extract a new cache."
            )
    student.unfreeze(recipe.train.blocks)
    student.trunk.head.requires_grad_(recipe.train.head_rate > 0)
    student.recompute_activations = recipe.train.recompute_activations
    block = loader.activations.details["block"] if loader.activations else 0
    return VitDistillationObjective(student, recipe, source, block)


OBJECTIVE_BUILDERS = {"vit": build_vit_objective, "mpvit": build_mpvit_objective}
"""The objective builder of each student family."""
