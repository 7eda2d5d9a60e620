"""A large-kernel depthwise convolution with a fast CPU backward pass.

oneDNN has no direct kernel for the weights' gradient beyond 3×3. That gradient is itself a
depthwise convolution, of each input map with its output's gradient, and is far faster computed so.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d


def apply_depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve the (B, C, h, w) `x` with a (C, 1, k, k) `weight`, k odd, preserving its shape."""
    if x.is_cpu and weight.requires_grad:
        return _DepthwiseConv.apply(x, weight.to(x.dtype), bias.to(x.dtype))
    return _convolve_same(x, weight, bias)


def _convolve_same(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return conv2d(x, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight))


class _DepthwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve_same(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        maps = x.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)  # still channels-last
        kernels = gradient.flatten(0, 1)[:, None]
        per_image = conv2d(maps, kernels, padding=weight.shape[-1] // 2, groups=len(kernels))
        weight_gradient = per_image.reshape(len(x), *weight.shape).sum(0)
        return _convolve_same(gradient, weight.flip(2, 3)), weight_gradient, gradient.sum((0, 2, 3))
