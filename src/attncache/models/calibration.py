"""The steps of SC-CLIP's training-free dense head (Bai et al., 2024), as pure functions.

The constants are those published for OpenAI's ViT-B/16. `docs/method.md` gives the formulas.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from attncache.core.geometry import Grid
from attncache.core.refine import normalise_rows
from attncache.runtime.device import autocast

NEIGHBOUR_COUNT = 30
OUTLIER_FRACTION = 0.05
SIMILARITY_THRESHOLD = 0.4
AFFINITY_SCALE = 3
CLASS_TOKEN_WEIGHT = 0.3
MIN_BLOCKS = 3


class CalibrationLayers(NamedTuple):
    """The blocks whose outputs the dense head reads, numbered from 1."""

    early: int
    late: int
    last: int

    @classmethod
    def from_depth(cls, depth: int) -> "CalibrationLayers":
        """Select blocks 4, 9 and 11 of 12, or the same fractions of any other `depth`."""
        return cls(depth // 3, 3 * depth // 4, depth - 1)


@torch.no_grad()
def find_outliers(tokens: Tensor) -> Tensor:
    """Return a (B, N) mask of the (B, N, C) `tokens` with the highest local outlier factor."""
    outlier_count = round(OUTLIER_FRACTION * tokens.shape[1])
    outliers = torch.zeros(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    if outlier_count:
        outliers.scatter_(1, compute_local_outlier_factor(tokens).topk(outlier_count).indices, True)
    return outliers


def compute_local_outlier_factor(tokens: Tensor) -> Tensor:
    """Score (B, N, C) `tokens` by squared distances (Breunig et al., 2000). Returns (B, N)."""
    with autocast(tokens.device):
        tokens = tokens.float()
        squares = tokens.square().sum(-1)
        distances = (squares[:, :, None] + squares[:, None] - 2 * tokens @ tokens.mT).clamp(min=0)
    diagonal = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
    distances = distances.masked_fill(diagonal, math.inf)
    nearest, neighbours = distances.topk(min(NEIGHBOUR_COUNT, tokens.shape[1] - 1), largest=False)

    def gather_neighbours(values: Tensor) -> Tensor:
        return values.gather(1, neighbours.flatten(1)).view_as(neighbours)

    reachability = torch.maximum(nearest, gather_neighbours(nearest[..., -1]))
    density = 1 / (reachability.mean(-1) + 1e-10)
    return gather_neighbours(density).mean(-1) / density


def replace_outliers(tokens: Tensor, outliers: Tensor, grid: Grid) -> Tensor:
    """Replace `tokens` in the `outliers` mask by the mean of their 3 × 3 inliers, if any exist."""

    def average_window(values: Tensor) -> Tensor:
        return avg_pool2d(values.mT.unflatten(2, grid), 3, stride=1, padding=1).flatten(2).mT

    inliers = (~outliers)[..., None].float()
    inlier_fraction = average_window(inliers)
    mean = average_window(tokens * inliers) / inlier_fraction.clamp(min=0.1)  # 1/9 per inlier
    return torch.where(outliers[..., None] & (inlier_fraction > 0), mean, tokens)


def pool_similar_tokens(tokens: Tensor, similarity: Tensor) -> Tensor:
    """Average the (B, N, C) `tokens` whose (B, N, N) cosine `similarity` meets the threshold."""
    weights = similarity.float().where(similarity >= SIMILARITY_THRESHOLD, 0)
    return normalise_rows(weights + 1e-12) @ tokens


def compute_affinity_attention(similarity: Tensor) -> Tensor:
    """Softmax over the (B, N, N) `similarity` above its image's mean; uniform if a row has none."""
    similarity = similarity.float()
    scores = AFFINITY_SCALE * (similarity - similarity.mean((1, 2), keepdim=True))
    return scores.where(scores >= 0, -1e4).softmax(-1)
