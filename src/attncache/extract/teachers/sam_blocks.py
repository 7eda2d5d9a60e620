"""The blocks of SAM's image encoder, on tokens flattened to (B·h·w, C).

SAM adds q·R_h + q·R_w, a term of the relative position, to each score. Here it is folded into wider
queries and keys, so that fused attention kernels apply: each query carries its term for every row
and column, and each key has a one-hot code of its row and column.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from segment_anything.modeling.image_encoder import get_rel_pos
from torch import Tensor
from torch.nn.functional import pad

from attncache.core.geometry import Grid
from attncache.extract.teachers.attention import accumulate_attention, accumulate_attention_batched
from attncache.models.vit import merge_heads
from attncache.runtime.device import autocast, upload_arrays
from attncache.runtime.kernels import apply_attention

_WIDTH_MULTIPLE = 8
"""GPU kernels need queries and keys whose width is a multiple of this."""


class WindowIndices(NamedTuple):
    """Moves tokens to and from windows, whose slots are ordered by (position, window)."""

    tokens: Tensor
    """The token in each slot, or any token in a padding slot."""
    padding: Tensor
    """The slots that lie outside the image."""
    slots: Tensor
    """Each token's slot, if slots are ordered by (window, position)."""


def build_window_indices(
    batch_size: int, grid: Grid, window: int, device: torch.device
) -> WindowIndices:
    tokens = np.arange(batch_size * grid.tokens).reshape(batch_size, *grid)
    padding = ((0, 0), (0, -grid.h % window), (0, -grid.w % window))
    padded = np.pad(tokens, padding, constant_values=-1)
    windows = padded.reshape(-1, window, padded.shape[2] // window, window).swapaxes(1, 2)
    by_window = windows.reshape(-1, window**2)
    by_position, inside = by_window.T.ravel(), np.flatnonzero(by_window >= 0)
    slots = np.empty_like(inside)
    slots[by_window.ravel()[inside]] = inside
    arrays = by_position.clip(min=0), np.flatnonzero(by_position < 0), slots
    return WindowIndices(*(upload_arrays([array], device)[0] for array in arrays))


def register_position_tables(block: Any, dtype: torch.dtype) -> None:
    """Index the tables by (query, key) coordinate once; the library does it on every call."""
    attn = block.attn
    side = (len(attn.rel_pos_h) + 1) // 2
    by_row, by_column = (get_rel_pos(side, side, t) for t in (attn.rel_pos_h, attn.rel_pos_w))
    tables = {"row_table": by_row, "column_table": by_column}
    if block.window_size:
        # For each position in a window, the (d, folded d) matrix that folds its query.
        identity = torch.eye(by_row.shape[-1]).expand(side**2, -1, -1)
        terms = torch.cat([by_row.repeat_interleave(side, 0), by_column.repeat(side, 1, 1)], 1)
        folding = _pad_width(torch.cat([identity, terms.mT / attn.scale], -1))
        codes = _encode_positions(Grid(side, side), by_row.shape[-1], by_row.device)
        tables = {"query_folding": folding.to(dtype), "key_codes": codes.to(dtype)}
    for name, table in tables.items():
        attn.register_buffer(name, table, persistent=False)


def run_window_block(block: Any, x: Tensor, indices: WindowIndices) -> Tensor:
    attn, positions = block.attn, block.window_size**2
    projections = attn.qkv(block.norm1(x)).chunk(3, -1)
    # Padding is zero, so its projection is just the bias: project first and pad afterwards.
    q, k, v = (
        projection.index_select(0, indices.tokens)
        .index_put_((indices.padding,), bias)
        .view(positions, -1, attn.num_heads, x.shape[1] // attn.num_heads)
        for projection, bias in zip(projections, attn.qkv.bias.chunk(3), strict=True)
    )
    q = (q.flatten(1, 2) @ attn.query_folding).unflatten(1, q.shape[1:3])
    k = torch.cat([k, attn.key_codes[:, None, None].expand(*k.shape[:3], -1)], -1)
    q, k, v = (each.permute(1, 2, 0, 3) for each in (q, k, v))
    attended = merge_heads(apply_attention(q, k, v, attn.scale)).flatten(0, 1)
    return finish_block(block, x, attended.index_select(0, indices.slots))


def run_global_attention(
    block: Any, x: Tensor, grid: Grid, total: Tensor, *, values: bool = True
) -> Tensor | None:
    """Add the maps of `block` to `total`, (B, N, N). With `values`, return the attended values."""
    attn = block.attn
    qkv = attn.qkv(block.norm1(x)).view(len(total), grid.tokens, 3, attn.num_heads, -1)
    add_maps = _add_maps_by_head if x.device.type == "cpu" else _add_maps_folded
    q, k, v = qkv.permute(2, 0, 3, 1, 4).contiguous()
    attended = add_maps(attn, grid, total, q, k, v if values else None)
    return None if attended is None else merge_heads(attended).flatten(0, 1)


def finish_block(block: Any, x: Tensor, attended: Tensor) -> Tensor:
    x = x + block.attn.proj(attended)
    return x + block.mlp(block.norm2(x))


def _add_maps_by_head(
    attn: Any, grid: Grid, total: Tensor, q: Tensor, k: Tensor, v: Tensor | None
) -> Tensor | None:
    """Use an explicit bias: folding would triple the scores' arithmetic, a CPU's bottleneck."""
    q, k = q.float(), k.float()
    with autocast(q.device):
        by_row, by_column = _compute_position_terms(attn, q, grid)

    def get_bias(head: int, rows: slice) -> Tensor:
        return (by_row[:, head, rows, :, None] + by_column[:, head, rows, None]).flatten(-2)

    return accumulate_attention(total, q, k, v, get_bias)


def _add_maps_folded(
    attn: Any, grid: Grid, total: Tensor, q: Tensor, k: Tensor, v: Tensor | None
) -> Tensor | None:
    codes = _encode_positions(grid, k.shape[-1], k.device).to(k.dtype)
    q = _pad_width(torch.cat([q * attn.scale, *_compute_position_terms(attn, q, grid)], -1))
    k = torch.cat([k, codes.expand(*k.shape[:2], -1, -1)], -1)
    return accumulate_attention_batched(total, q, k, v, scale=1)


def _compute_position_terms(attn: Any, q: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Compute q·R_h, (B, heads, N, h), and q·R_w, (B, heads, N, w), from the unscaled `q`."""
    q, (h, w) = q.unflatten(2, grid), grid
    by_row = torch.einsum("bnyxd,ykd->bnyxk", q, attn.row_table[:h, :h]).flatten(2, 3)
    by_column = torch.einsum("bnyxd,xkd->bnyxk", q, attn.column_table[:w, :w]).flatten(2, 3)
    return by_row.contiguous(), by_column.contiguous()


def _encode_positions(grid: Grid, key_width: int, device: torch.device) -> Tensor:
    """Build the columns appended to each key: its one-hot row and column, then zero padding."""
    rows, columns = (torch.eye(length, device=device) for length in grid)
    codes = torch.cat([rows[:, None].expand(-1, grid.w, -1), columns.expand(grid.h, -1, -1)], -1)
    return pad(codes.flatten(0, 1), (0, -(key_width + sum(grid)) % _WIDTH_MULTIPLE))


def _pad_width(x: Tensor) -> Tensor:
    padding = -x.shape[-1] % _WIDTH_MULTIPLE
    return pad(x, (0, padding)) if padding else x
