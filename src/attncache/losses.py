"""The targets and losses of distillation, as pure functions for custom training loops."""

from attncache.core.geometry import Grid
from attncache.core.refine import blur_attention, cosine_matrix, dense_target, refined_target
from attncache.core.roi import roi_bins
from attncache.train.distil.losses import (
    content_loss,
    context_similarity,
    imitation_loss,
    region_loss,
    row_distance,
    row_kl,
)

__all__ = [
    "Grid",
    "blur_attention",
    "content_loss",
    "context_similarity",
    "cosine_matrix",
    "dense_target",
    "imitation_loss",
    "refined_target",
    "region_loss",
    "roi_bins",
    "row_distance",
    "row_kl",
]
