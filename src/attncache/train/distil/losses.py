"""DeCLIP+'s losses, as pure fp32 functions. `docs/method.md` gives their formulas."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from attncache.core.refine import cosine_matrix
from attncache.runtime.kernels import compute_gram_matrix


def row_kl(student: Tensor, teacher: Tensor, temperature: float, first: str) -> Tensor:
    """K_τ: the mean over rows of the KL divergence between row softmaxes. (..., n, n) → (...).

    `first` is "student" for KL(student ‖ teacher), or "teacher" for the reverse.
    """
    p, q = ((matrix / temperature).log_softmax(-1) for matrix in (student, teacher))
    if first == "teacher":
        p, q = q, p
    return (p.exp() * (p - q)).sum(-1).mean(-1)


def row_distance(student: Tensor, teacher: Tensor) -> Tensor:
    """DeCLIP's context loss, the mean over rows of ‖S_S,i − T_i‖₂: (..., n, n) → (...)."""
    return torch.linalg.vector_norm(student - teacher, dim=-1).mean(-1)


def context_similarity(context: Sequence[Tensor]) -> Tensor:
    """S_S, (B, N, N): the mean of the cosine matrices of each (B, N, C) projection."""
    unit = torch.cat([normalize(x.float(), dim=-1) for x in context], -1)
    return compute_gram_matrix(unit) / len(context)


def content_loss(bins: Tensor, crops: Tensor) -> Tensor:
    """1 − cos(f̄, t), where f̄ = Σ_j softmax_j(cos(f_j, t))·f_j.

    Args:
        bins: f, (B, R, n², C): the student's RoIAlign bins.
        crops: t, (B, R, C): the frozen model's embedding of each region.

    Returns:
        (B, R).
    """
    weights = cosine_similarity(bins, crops[..., None, :], dim=-1).softmax(-1)
    return 1 - cosine_similarity((weights[..., None] * bins).sum(-2), crops, dim=-1)


def imitation_loss(features: Tensor, target: Tensor) -> Tensor:
    """The mean over patches of 1 − cos(f, y): (B, N, C) → (B)."""
    return 1 - cosine_similarity(features.float(), target.float(), dim=-1).mean(-1)


def region_loss(bins: Tensor, teacher_bins: Tensor, temperature: float, first: str) -> Tensor:
    """K_τ between the cosine matrices of two models' (B, R, n², ·) bins: (B, R)."""
    return row_kl(cosine_matrix(bins), cosine_matrix(teacher_bins), temperature, first)
