"""Initial foreground estimate from a PCA of DINOv2 features."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from attncache.runtime.device import autocast

PCA_THRESHOLD = 0.6
_SUBSPACE_SIZE, _ITERATION_COUNT, _SQUARING_COUNT = 8, 8, 16


@torch.no_grad()
def compute_principal_component(features: Tensor, valid: Tensor) -> Tensor:
    """Return each image's first principal component in [0, 1], signed so that the border is low.

    The authors' code fits it per batch and leaves its sign arbitrary.

    Args:
        features: (B, h, w, D).
        valid: (B, h, w), false on padding, which is excluded from the fit and set to 0.
    """
    with autocast(features.device):
        x = features.float()
        x = (x - _average_masked(x, valid[..., None])) * valid[..., None]
        scores = _compute_scores(x.flatten(1, 2)).view_as(valid)
    outside = pad((~valid).float(), (1, 1, 1, 1), value=1)
    border = valid & max_pool2d(outside, 3, 1).bool()
    flip = _average_masked(scores, border) > _average_masked(scores, valid & ~border)
    scores = torch.where(flip, -scores, scores)
    # The scores are centred, so the padding's zeros lie within their range.
    low, high = scores.amin((1, 2), keepdim=True), scores.amax((1, 2), keepdim=True)
    return (scores - low) / (high - low).clamp(min=1e-12) * valid


def _average_masked(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask).sum((1, 2), keepdim=True) / mask.sum((1, 2), keepdim=True).clamp(min=1)


def _compute_scores(x: Tensor) -> Tensor:
    """Return the (B, N) first-component scores of centred (B, N, D) `x`, by subspace iteration.

    A full SVD would cost as much as a cached step, and `torch.pca_lowrank` is nondeterministic.
    """
    x = x.nan_to_num(0, 0, 0)  # divergence is reported by the loss check
    scores = x[..., :_SUBSPACE_SIZE]
    for _ in range(_ITERATION_COUNT):
        scores = x @ torch.linalg.qr(x.mT @ scores).Q
    return (scores @ _compute_top_eigenvector(scores.mT @ scores))[..., 0]


def _compute_top_eigenvector(gram: Tensor) -> Tensor:
    """Return (B, K, 1), up to scale, by squaring `gram`. `torch.linalg.eigh` would synchronise."""
    for _ in range(_SQUARING_COUNT):
        gram = gram / gram.amax((1, 2), keepdim=True).clamp(min=1e-30)
        gram = gram @ gram
    return gram.take_along_dim(gram.diagonal(0, 1, 2).argmax(1)[:, None, None], 2)
