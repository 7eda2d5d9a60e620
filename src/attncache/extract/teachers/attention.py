"""Attention maps, one tile of scores at a time, and their pooling to the grid."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from attncache.core.geometry import Grid
from attncache.core.refine import normalise_rows
from attncache.runtime.device import autocast

MAX_SCORES_PER_TILE = {"cpu": 2**21, "cuda": 2**28}
"""The score count per tile: few enough for a CPU's caches, and enough to keep a GPU busy."""


def compute_attention(q: Tensor, k: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute softmax(q·kᵀ/√d + bias) in fp32, for (B, T, d) inputs. Overwrites `bias`."""
    with autocast(q.device):
        q, k = q.float() * q.shape[-1] ** -0.5, k.float()
        return (q @ k.mT if bias is None else bias.baddbmm_(q, k.mT)).softmax(-1)


def accumulate_attention(
    total: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    bias: Callable[[int, slice], Tensor] | None = None,
) -> Tensor | None:
    """Add every head's map to `total`, and return the attended values if `v` is given.

    It works head by head in fp32, which suits a CPU. `accumulate_attention_batched` suits a GPU.

    Args:
        total: (B, T, T), fp32.
        q, k, v: (B, heads, T, d).
        bias: Returns a new fp32 (B, rows, T) term for one head's scores at a slice of queries.
    """
    batch, heads, tokens, _ = q.shape
    attended = None if v is None else torch.empty_like(v)
    step = max(1, MAX_SCORES_PER_TILE[q.device.type] // (batch * tokens))
    for rows in (slice(start, start + step) for start in range(0, tokens, step)):
        for head in range(heads):
            tile_bias = bias(head, rows) if bias else None
            tile = compute_attention(q[:, head, rows], k[:, head], tile_bias)
            total[:, rows].add_(tile)
            if attended is not None and v is not None:
                attended[:, head, rows] = tile @ v[:, head]
    return attended


def accumulate_attention_batched(
    total: Tensor, q: Tensor, k: Tensor, v: Tensor | None = None, scale: float | None = None
) -> Tensor | None:
    """`accumulate_attention` for all heads at once, with the scores in the precision of `q`.

    A GPU is limited by memory traffic here. Half-precision scores halve it, and summing the heads
    first means that the fp32 `total` is updated once. bf16 is too coarse, so fp16 replaces it.
    """
    batch, heads, tokens, width = q.shape
    dtype = torch.float32 if q.dtype == torch.float32 else torch.float16
    q, k = q.to(dtype) * (width**-0.5 if scale is None else scale), k.to(dtype)
    # A softmax ignores the mean key. Removing it takes SAM's largest scores from 400 to about 20.
    k = k - k.mean(2, keepdim=True)
    attended = None if v is None else torch.empty_like(v)
    row_step = max(1, MAX_SCORES_PER_TILE[q.device.type] // (heads * tokens))
    image_step = max(1, row_step // tokens)
    starts = product(range(0, batch, image_step), range(0, tokens, row_step))
    with autocast(q.device):
        for first_image, first_row in starts:
            images = slice(first_image, first_image + image_step)
            rows = slice(first_row, first_row + row_step)
            tile = (q[images, :, rows] @ k[images].mT).softmax(-1)
            total[images, rows].add_(tile.sum(1, dtype=torch.float32))
            if attended is not None and v is not None:
                attended[images, :, rows] = tile @ v[images].to(dtype)
    return attended


def build_overlap_matrix(source: int, target: int, device: torch.device) -> Tensor:
    """Build U, (target, source): the fraction of each target interval in each source interval."""
    old = torch.arange(source, device=device) * target
    new = torch.arange(target, device=device)[:, None] * source
    overlap = torch.minimum(old + target, new + source) - torch.maximum(old, new)
    return overlap.clamp(min=0) / source


def pool_keys(maps: Tensor, source: Grid, target: Grid) -> Tensor:
    """Pool the last axis of `maps` from `source` to `target` in fp32: maps·Pᵀ with P = U⊗U."""
    if source == target:
        return maps
    with autocast(maps.device):
        row_weights = build_overlap_matrix(source.h, target.h, maps.device)
        column_weights = build_overlap_matrix(source.w, target.w, maps.device)
        return (row_weights @ (maps.unflatten(-1, source) @ column_weights.T)).flatten(-2)


def pool_attention(attention: Tensor, source: Grid, target: Grid) -> Tensor:
    """Pool the last two axes of `attention` from `source` to `target`: row-normalise(P·A·Pᵀ).

    Queries and keys are each pooled over both spatial axes. Resizing A as a 2D image
    would mix the end of one row of patches with the start of the next.
    """
    pooled = pool_keys(pool_keys(attention, source, target).mT, source, target)
    return normalise_rows(pooled.mT.contiguous())
