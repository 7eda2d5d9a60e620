"""Distil the cache into an MPViT, which also imitates DINOv2 and the dense CLIP directly."""

import logging

import torch

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.settings import Recipe
from attncache.models.mpvit.student import MpvitStudent
from attncache.runtime.ranks import get_rank_partition
from attncache.train.distil.objective import DistillationObjective
from attncache.train.loader import BatchLoader

MIN_BATCH_NORM_IMAGES = 8

logger = logging.getLogger(__name__)


def build_mpvit_objective(
    recipe: Recipe, loader: BatchLoader, source: str
) -> DistillationObjective:
    clip = loader.fields["clip"]
    crops = loader.fields.get("crops", clip)
    if crops.weights_sha256 != clip.weights_sha256:
        raise AttncacheError(
            f"The field clip has the weights {clip.weights}, expected those of crops "
            f"({crops.weights}). Move the cache's clip directory away, and extract it again."
        )
    _warn_about_batch_norms(recipe, loader.device)
    student = MpvitStudent.from_recipe(recipe)
    student.unfreeze(recipe.train.blocks)
    student.backbone.set_grad_checkpointing(recipe.train.recompute_activations)
    settings = student.get_settings(recipe, clip.weights_sha256)
    return DistillationObjective(student, recipe, source, settings)


def _warn_about_batch_norms(recipe: Recipe, device: torch.device) -> None:
    """Warn if batch norms get few images: one micro-batch, from all ranks only on GPUs."""
    config, world_size = recipe.train, get_rank_partition().count
    image_count = min(config.batch_size // world_size, config.micro_batch or config.batch_size)
    image_count *= world_size if device.type == "cuda" else 1
    if image_count < MIN_BATCH_NORM_IMAGES:
        logger.warning(
            "MPViT's batch norms will see only %s at a time. They need %d or more, so "
            "raise --batch-size or --micro-batch.",
            *(format_count(image_count, "image"), MIN_BATCH_NORM_IMAGES),
        )
