"""Faster implementations of torch operations, each equal to the reference up to rounding."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from attncache.runtime.device import has_cpu_feature

MAX_SCORES_PER_TILE = 2**21
"""The number of bf16 attention scores that stay in the CPU cache between two matmuls."""
MAX_SAVED_SCORES = 2**22
"""Per head. Above this, saving the attention maps for backward would take too much memory."""
_HAS_AMX = has_cpu_feature("amx_tile")


def apply_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Apply scaled dot-product attention to `q`, `k` and `v`, each (B, heads, T, d).

    On a CPU without AMX, torch's fused kernel is no faster in bf16 than in fp32. Unfused matmuls
    over cache-sized tiles are.
    """
    score_count = q.shape[2] * k.shape[2]
    if not _should_tile_attention(q.device) or (q.requires_grad and score_count > MAX_SAVED_SCORES):
        # The fused kernels require `v` to be as wide as `k`.
        padded_v = v if v.shape[-1] >= k.shape[-1] else pad(v, (0, k.shape[-1] - v.shape[-1]))
        return scaled_dot_product_attention(q, k, padded_v, scale=scale)[..., : v.shape[-1]]
    head_count = max(1, MAX_SCORES_PER_TILE // score_count)
    row_count = max(1, MAX_SCORES_PER_TILE // k.shape[2])
    scaled = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    groups = (x.bfloat16().flatten(0, 1).contiguous().split(head_count) for x in (scaled, k, v))
    tiles = [
        ((tile @ keys.mT).softmax(-1) @ values).flatten(0, 1)
        for queries, keys, values in zip(*groups, strict=True)
        for tile in (queries.split(row_count, 1) if row_count < q.shape[2] else [queries])
    ]
    return torch.cat(tiles).unflatten(0, q.shape[:3])


def use_tiled_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Dispatch unmasked attention in third-party models to `apply_attention`."""
    return _TiledAttentionMode() if _should_tile_attention(device) else nullcontext()


def _should_tile_attention(device: torch.device) -> bool:
    is_autocast = device.type == "cpu" and torch.is_autocast_enabled("cpu")
    return is_autocast and torch.get_autocast_dtype("cpu") == torch.bfloat16 and not _HAS_AMX


class _TiledAttentionMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3 and args[0].ndim == 4:
            extras = [value for name, value in options.items() if name != "scale"]
            if not any(isinstance(value, Tensor) or value for value in extras):
                return apply_attention(args[0], args[1], args[2], options.get("scale"))
        return func(*args, **options)


def compute_gram_matrix(x: Tensor) -> Tensor:
    """Return x·xᵀ for `x` (..., N, C), with one matmul in backward instead of two."""
    return _GramMatrix.apply(x)


class _GramMatrix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x @ x.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return (gradient + gradient.mT) @ x.to(gradient.dtype)


def freeze_for_inference(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move `model` to `device` and cast its matmul weights once; autocast would on every call."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(device, dtype).to(memory_format=torch.channels_last)
    model.to(device)
