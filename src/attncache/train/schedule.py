"""How many steps a run takes, and the learning rate at each."""

import math
from collections.abc import Mapping
from typing import Any

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.settings import Recipe, TaskRecipe, TrainConfig

STEPS_PER_WARMUP_STEP = 10


def compute_total_steps(config: TrainConfig, image_count: int) -> int:
    """Return the number of steps of a run on `image_count` training images."""
    per_epoch = image_count // config.batch_size
    if not per_epoch:
        fixes = [f"give --batch-size {image_count}"] if image_count else []
        if config.holdout:
            fixes.append("lower --holdout")
        raise AttncacheError(
            f"train.batch_size = {config.batch_size} exceeds the training set of "
            f"{format_count(image_count, 'image')}. {', or '.join(['Add images', *fixes])}."
        )
    return config.epochs * per_epoch if config.steps is None else config.steps


def compute_warmup_steps(config: TrainConfig, steps: int) -> int:
    """`train.warmup_steps`, or by default a tenth of the run, up to `train.max_warmup_steps`."""
    if config.warmup_steps is not None:
        return config.warmup_steps
    return min(math.ceil(steps / STEPS_PER_WARMUP_STEP), config.max_warmup_steps)


def restore_recorded_defaults[R: TaskRecipe](recipe: R, recorded: Mapping[str, Any]) -> R:
    """Resolve unset `train.warmup_steps` and `train.group_by_shape` as an existing run did.

    Args:
        recorded: The identity of that run; empty for a new run.
    """
    config = recipe.train
    used_max_warmup = recorded.get("train.warmup_steps") == config.max_warmup_steps
    if config.warmup_steps is None and used_max_warmup:
        config = config.model_copy(update={"warmup_steps": config.max_warmup_steps})
    unset = config.group_by_shape is None and is_grouped_by_shape(recipe)
    if unset and recorded and "train.group_by_shape" not in recorded:
        config = config.model_copy(update={"group_by_shape": False})
    return recipe.model_copy(update={"train": config})


def is_grouped_by_shape(recipe: TaskRecipe) -> bool:
    """Whether bucketing changes the order of `recipe`'s run. Padded images all have one grid."""
    unpadded = isinstance(recipe, Recipe) and not recipe.view.padding
    return unpadded and recipe.train.group_by_shape is not False


def compute_learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """Return the rate at the zero-based `step` of `steps`: a linear warm-up, then the schedule."""
    warmup = compute_warmup_steps(config, steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    scales = {"cosine": (1 + math.cos(math.pi * done)) / 2, "poly": (1 - done) ** 0.9, "flat": 1}
    return config.lr * scales[config.schedule]
