"""RoIAlign (He et al., 2017) as a matrix product with fixed shapes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attncache.core.geometry import Grid


def roi_bins(maps: Sequence[Tensor], boxes: Tensor, grid: Grid, bins: int) -> list[Tensor]:
    """Pool each of `maps` (B, N, C) over `boxes` (B, R, 4): (B, R, bins², C), fp32."""
    pooling = build_roi_matrix(boxes, grid, bins)
    return [(pooling @ tokens.float()).unflatten(1, (-1, bins**2)) for tokens in maps]


def build_roi_matrix(boxes: Tensor, grid: Grid, bins: int) -> Tensor:
    """Build the weights that pool `grid` into `bins`² bins per box: `matrix @ features`.

    Equals torchvision's `roi_align(aligned=True)` with adaptive sampling. One matrix serves the
    student and DINOv2, and its gradient is deterministic.

    Args:
        boxes: (B, R, 4) as x0, y0, x1, y1, in fractions of the input image.

    Returns:
        (B, R·bins², N), fp32; bins and tokens are row-major.
    """
    x0, y0, x1, y1 = boxes.unbind(-1)
    column_weights = _build_axis_weights(x0 * grid.w - 0.5, x1 * grid.w - 0.5, grid.w, bins)
    row_weights = _build_axis_weights(y0 * grid.h - 0.5, y1 * grid.h - 0.5, grid.h, bins)
    weights = torch.einsum("briy,brjx->brijyx", row_weights, column_weights)
    return weights.reshape(len(boxes), -1, grid.tokens)


def _build_axis_weights(start: Tensor, stop: Tensor, grid: int, bins: int) -> Tensor:
    """Average the linear interpolation weights of each bin along one axis: (B, R, bins, grid)."""
    index = torch.arange(max(grid, bins), device=start.device)
    width = ((stop - start) / bins)[..., None, None]
    count = width.ceil().clamp(min=1)
    sample = index[: math.ceil(grid / bins)]
    position = start[..., None, None] + width * (index[:bins, None] + (sample + 0.5) / count)
    weights = 1 - (position.clamp(0, grid - 1)[..., None] - index[:grid]).abs()
    return (weights.clamp(min=0) * ((sample < count) / count)[..., None]).sum(-2)
