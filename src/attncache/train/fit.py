"""Set up or resume a run, train it, and write its run directory."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from attncache.cache.manifest import strip_weight_paths
from attncache.core.config import format_config_diff
from attncache.core.errors import AttncacheError, Interrupted
from attncache.core.formatting import format_count
from attncache.core.io.files import remove_stale_temp_files
from attncache.core.settings import RUNTIME_SETTINGS, Recipe, TaskRecipe, TrainConfig
from attncache.data.sampler import split_holdout
from attncache.runs.image_set import MAX_IMAGES, ImageHashSet
from attncache.runs.run_directory import (
    MODEL_FILE,
    STUDENT_TASK,
    RunDirectory,
    RunSummary,
    read_run_identity,
)
from attncache.runs.serialization import ModelRecord, serialize_model
from attncache.runtime.device import fork_seeded_rng, get_precision_name, log_device
from attncache.runtime.distributed import DistributedContext
from attncache.runtime.signals import watch_stop_signals
from attncache.train.checkpoints import Checkpoint, CheckpointManager, TrainState
from attncache.train.loader import BatchLoader
from attncache.train.log import LogCallback, MetricsLogger, read_log_lines
from attncache.train.loop import TrainLoop, TrainPlan, ValidationFn
from attncache.train.objective import Objective
from attncache.train.schedule import (
    compute_total_steps,
    compute_warmup_steps,
    is_grouped_by_shape,
    restore_recorded_defaults,
)
from attncache.train.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainTask:
    """What `run_training` trains, and the metadata that it records."""

    source: str
    """A distillation's attention source, or else the task's name. Every saved file records it."""
    recipe: TaskRecipe
    identity: dict[str, Any]
    """Everything that decides the result, from `build_task_identity`."""
    build_objective: Callable[[], Objective]
    """Called with torch seeded by `train.seed`, unless the run is already finished."""
    random_weights: bool
    """Whether the student, any teacher or an earlier run began from random weights."""
    validate: ValidationFn | None = None
    """Called on every rank before training and after each epoch, in evaluation mode."""
    on_log: LogCallback | None = None
    """Called on rank 0 with each logged line."""
    inherited_images: ImageHashSet = field(default_factory=ImageHashSet)
    """The training images of the run whose weights this one starts from."""

    @property
    def kind(self) -> str:
        return STUDENT_TASK if isinstance(self.recipe, Recipe) else self.source


def build_train_overrides(
    steps: int | None, batch_size: int | None, micro_batch: int | None, holdout: int | None
) -> dict[str, Any]:
    """Map the `train` command's options to their recipe keys."""
    keys = ("train.steps", "train.batch_size", "train.micro_batch", "train.holdout")
    return dict(zip(keys, (steps, batch_size, micro_batch, holdout), strict=True))


def build_task_identity(
    loader: BatchLoader, recipe: TaskRecipe, source: str, excluded_sections: Iterable[str] = ()
) -> dict[str, Any]:
    """Flatten `recipe` without `excluded_sections`, and add the digests of `loader`'s data."""
    config = recipe.train
    # Defaults are omitted, so that a setting added in a later version does not block resuming.
    excluded: dict[str, Any] = dict.fromkeys(excluded_sections, True)
    excluded["train"] = {*RUNTIME_SETTINGS, "max_warmup_steps", "group_by_shape"}
    settings = recipe.model_dump(mode="json", exclude=excluded, exclude_defaults=True)
    steps = compute_total_steps(config, max(0, sum(map(len, loader.id_groups)) - config.holdout))
    settings["train"]["warmup_steps"] = compute_warmup_steps(config, steps)
    if is_grouped_by_shape(recipe):
        settings["train"]["group_by_shape"] = True
    elif config.group_by_shape and not isinstance(recipe, Recipe):
        raise AttncacheError("train.group_by_shape = true applies only to distillation. Remove it.")
    fields = {name: field.fingerprint for name, field in loader.fields.items()}
    return strip_weight_paths({"source": source, **settings, "data": loader.identity | fields})


def run_training(
    loader: BatchLoader, task: TrainTask, out: Path, has_followup_work: bool = False
) -> RunSummary:
    """Train `task` on `loader`, or resume, and write the run to `out`. Only rank 0 uses `out`.

    A stop signal in the last step lets the run finish, then raises only if `has_followup_work`.
    """
    ranks = DistributedContext(loader.device)
    if changes := format_config_diff(ranks.run_on_rank_zero(lambda: task.identity), task.identity):
        raise AttncacheError(
            f"Rank {ranks.rank} differs from rank 0. Give both the same options:\n{changes}"
        )
    task = _apply_recorded_settings(task, ranks.run_on_rank_zero(lambda: read_run_identity(out)))
    directory, config = RunDirectory(out, task.identity), task.recipe.train
    if finished := ranks.run_on_rank_zero(directory.read_finished_summary):
        if task.validate and not finished.validation:
            raise AttncacheError(
                f"--validate cannot apply to {out}, which finished without validation. Use "
                "`attncache eval`, or choose another --out."
            )
        return finished
    ranks.run_on_rank_zero(directory.check_available)
    plan = _build_plan(loader, task, ranks)

    with fork_seeded_rng(ranks.device, "initial weights", config.seed):
        objective = task.build_objective()
    trainer = Trainer(objective, config, ranks)
    log_device(trainer.device, trainer.dtype)
    record = _build_record(task, plan, objective)
    checkpoints = CheckpointManager(directory, record)
    checkpoint = ranks.run_on_rank_zero(lambda: _open_run(directory, task.recipe, checkpoints))
    state = _restore_state(trainer, config, checkpoint)
    del checkpoint  # frees a copy of the model and optimiser state
    trainer.check_equal_micro_batches(config.batch_size)
    # Count the whole run, not the remaining steps, so that a resumed run uses the same kernels.
    image_count = plan.steps * config.batch_size / ranks.world_size
    trainer.enable_acceleration(config.compile, image_count, len(set(loader.grids.values())) or 1)

    with nullcontext() if ranks.rank else MetricsLogger(out, state.step, task.on_log) as log:
        loop = TrainLoop(plan, trainer, state, checkpoints, log)
        loop.evaluate_initial_model()
        with watch_stop_signals() as is_stop_requested:  # until the model is saved
            loop.run_steps(is_stop_requested)
            summary = ranks.run_on_rank_zero(lambda: _save_run(task, loop, directory, record))
            if has_followup_work and any(ranks.all_reduce_max(is_stop_requested())):
                raise Interrupted(f"Stopped after finishing {out}. Repeat the command to resume.")
    return summary


def _apply_recorded_settings(task: TrainTask, recorded: dict[str, Any]) -> TrainTask:
    recipe = restore_recorded_defaults(task.recipe, recorded)
    if recipe.train == task.recipe.train:
        return task
    identity = dict(task.identity)
    if recipe.train.warmup_steps is not None:
        identity["train.warmup_steps"] = recipe.train.warmup_steps
    if not is_grouped_by_shape(recipe):
        identity.pop("train.group_by_shape", None)
    return replace(task, recipe=recipe, identity=identity)


def _build_plan(loader: BatchLoader, task: TrainTask, ranks: DistributedContext) -> TrainPlan:
    config = task.recipe.train
    if config.batch_size < ranks.world_size:
        raise AttncacheError(
            f"train.batch_size = {config.batch_size} is less than the {ranks.world_size} ranks. "
            "Use fewer ranks, or start a run with a larger --batch-size."
        )
    if len(loader.image_hashes) + len(task.inherited_images) > MAX_IMAGES:
        raise AttncacheError(f"The run exceeds the limit of {MAX_IMAGES:,} images. Use fewer.")
    train_groups, held_out = split_holdout(loader.id_groups, config.holdout)
    steps = compute_total_steps(config, sum(map(len, train_groups)))
    shapes = loader.grids if is_grouped_by_shape(task.recipe) else None
    plan = TrainPlan(config, loader, train_groups, held_out, steps, task.validate, shapes)
    if ranks.rank == 0:
        _warn_about_schedule(plan)
    return plan


def _warn_about_schedule(plan: TrainPlan) -> None:
    epochs = math.ceil(plan.steps / plan.steps_per_epoch)
    if (sample_count := plan.loader.region_sample_count) and epochs > sample_count:
        logger.warning(
            f"{epochs} epochs will reuse {format_count(sample_count, 'region sample')} per image. "
            f"For new regions in every epoch, extract with --draws {epochs}."
        )
    warmup = compute_warmup_steps(plan.config, plan.steps)
    if 0 < plan.steps < warmup:
        logger.warning(
            f"A run of {format_count(plan.steps, 'step')} falls within the warm-up of {warmup} "
            "(train.warmup_steps), so the learning rate stays below train.lr."
        )


def _build_record(task: TrainTask, plan: TrainPlan, objective: Objective) -> ModelRecord:
    hashes = plan.loader.image_hashes
    image_ids = (i for ids in plan.train_groups for i in ids if i in hashes)
    trained_on = ImageHashSet.from_hashes(hashes[i] for i in image_ids) | task.inherited_images
    metadata = {
        "kind": task.kind,
        "source": task.source,
        "step": plan.steps,
        "random_weights": task.random_weights,
        "trained_on": trained_on.to_base64(),
    }
    return ModelRecord.model_validate(objective.get_settings() | metadata)


def _open_run(
    directory: RunDirectory, recipe: TaskRecipe, checkpoints: CheckpointManager
) -> Checkpoint | None:
    """Claim `directory` and return its latest checkpoint. All checks precede the first write."""
    directory.check_available()
    checkpoint = checkpoints.load_latest_checkpoint()
    read_log_lines(directory.path)
    directory.claim_directory(recipe, resuming=checkpoint is not None)
    if checkpoint:
        logger.info("Resuming %s after step %d.", directory.path, checkpoint.train_state.step)
    return checkpoint


def _restore_state(
    trainer: Trainer, config: TrainConfig, checkpoint: Checkpoint | None
) -> TrainState:
    if checkpoint is None:
        return TrainState(0, trainer.micro_batch)
    trainer.load_state_dict(checkpoint.state_dict)
    state = checkpoint.train_state
    if config.micro_batch:
        state.micro_batch = config.micro_batch
    # On fewer ranks, keep the micro-batch size that fitted, and accumulate more gradients.
    trainer.micro_batch = min(trainer.micro_batch, state.micro_batch)
    return state


def _save_run(
    task: TrainTask, loop: TrainLoop, directory: RunDirectory, record: ModelRecord
) -> RunSummary:
    if summary := directory.read_finished_summary():
        return summary
    directory.check_ownership()
    plan, trainer, state = loop.plan, loop.trainer, loop.train_state
    if not directory.outputs.can_overwrite_file(
        MODEL_FILE
    ):  # the save will fail, so checkpoint first
        loop.checkpoints.save_checkpoint(state, trainer.state_dict())
    summary = RunSummary(
        kind=task.kind,
        source=task.source,
        steps=plan.steps,
        images=plan.image_count,
        dropped_per_epoch=plan.image_count % plan.config.batch_size,
        shards_left_out=list(plan.loader.excluded_shards),
        bytes_per_image=plan.loader.bytes_per_image,
        extraction_seconds=dict(plan.loader.extraction_seconds),
        draws=plan.loader.region_sample_count,
        held_out=list(plan.held_out),
        before=state.before,
        after=loop.held_out,
        validation=state.validation,
        seconds=state.seconds,
        device=trainer.device.type,
        precision=get_precision_name(trainer.dtype),
        ranks=trainer.distributed.world_size,
        random_weights=task.random_weights,
        identity=task.identity,
    )
    directory.save_final_model(serialize_model(trainer.objective.get_weights(), record), summary)
    loop.checkpoints.remove_checkpoints()
    remove_stale_temp_files(directory.path)
    return summary
