"""The training target: DINOv2's patch correlations, refined by attention (DeCLIP+)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from attncache.core.geometry import Grid

BLUR_REFERENCE_GRID = 35


def cosine_matrix(features: Tensor) -> Tensor:
    """Pairwise cosine similarities of `features` (..., N, C): (..., N, N), fp32."""
    unit = normalize(features.float(), dim=-1)
    return unit @ unit.mT


def normalise_rows(matrix: Tensor) -> Tensor:
    """Scale each row of `matrix` to sum to one, in fp32."""
    return matrix / matrix.sum(-1, keepdim=True, dtype=torch.float32)


def refine_similarity(
    similarity: Tensor, attention: Tensor, weight: float, unit_diagonal: bool
) -> Tensor:
    """T = w·A·S + (1 − w)·S, and then T_ii = 1 if `unit_diagonal`.

    Args:
        similarity: S, (B, N, N), fp32.
        attention: A, (B, N, N) or (N, N), query first. Its rows are renormalised here, which
            corrects the rounding error of fp16 storage.
    """
    target = similarity.lerp(normalise_rows(attention) @ similarity, weight)
    if unit_diagonal:
        target.diagonal(dim1=-2, dim2=-1).fill_(1)
    return target


def refined_target(
    features: Tensor, attention: Tensor | None, weight: float = 0.3, unit_diagonal: bool = True
) -> Tensor:
    """T, (B, N, N), from DINOv2's (B, N, C) `features`; their cosines if `attention` is None."""
    similarity = cosine_matrix(features)
    if attention is None:
        return similarity
    return refine_similarity(similarity, attention, weight, unit_diagonal)


def dense_target(
    clip: Tensor, dino: Tensor, attention: Tensor | None, weight: float, temperature: float
) -> Tensor:
    """Y = normalise(softmax(T / τ)·D): the dense CLIP's features, pooled by the correlations.

    Refinement flattens T, which at a fixed τ would only blur Y. So τ scales with T's contrast, and
    w changes which patches are pooled but not the sharpness. T's diagonal is unchanged.

    Args:
        clip: D, (B, N, C).
        dino, attention, weight: As for `refined_target`.
    """
    scores = similarity = cosine_matrix(dino)
    if attention is not None:
        refined = refine_similarity(similarity, attention, weight, unit_diagonal=False)
        scores = refined * (_get_contrast(similarity) / _get_contrast(refined).clamp(min=1e-6))
    return normalize((scores / temperature).softmax(-1) @ clip.float(), dim=-1)


def _get_contrast(matrix: Tensor) -> Tensor:
    """Average each row's maximum minus its mean: (..., N, N) → (..., 1, 1)."""
    return (matrix.amax(-1, keepdim=True) - matrix.mean(-1, keepdim=True)).mean(-2, keepdim=True)


def blur_attention(grid: Grid, sigma: float) -> Tensor:
    """The control attention, (N, N): a Gaussian of distance, with `sigma` in cells at grid 35."""
    cells = torch.arange(max(grid), dtype=torch.float64)
    width = sigma * max(grid) / BLUR_REFERENCE_GRID
    axis_weights = torch.exp(-0.5 * ((cells[:, None] - cells) / width) ** 2)
    attention = torch.kron(*(axis_weights[:length, :length].contiguous() for length in grid))
    # Far tails would be subnormal in fp32, which slows matmuls on many CPUs.
    return normalise_rows(attention.where(attention > 1e-20, 0).float())
