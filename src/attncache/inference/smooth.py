"""Smoothing along an image's edges: PAMR (Araslanov and Roth, 2020)."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

WORKING_PIXELS = 216**2
"""Every image is smoothed at this area, so that range and cost are independent of its size."""
MAX_SIDE = 2048
"""Limits extreme aspect ratios, whose upsampling matrices would otherwise take gigabytes."""
DILATIONS = (1, 2, 4, 8)
ITERATIONS = 10
TEMPERATURE = 0.1


def get_working_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the (width, height) at which an image of `size` is smoothed."""
    width, height = size
    scale = min(math.sqrt(WORKING_PIXELS / (width * height)), MAX_SIDE / max(size))
    return max(1, round(width * scale)), max(1, round(height * scale))


def apply_pamr(
    image: Tensor,
    scores: Tensor,
    dilations: Sequence[int] = DILATIONS,
    iterations: int = ITERATIONS,
    temperature: float = TEMPERATURE,
) -> Tensor:
    """Repeatedly replace each pixel's scores by a weighted mean of its neighbours'.

    A pixel has eight neighbours at each dilation. Their weights are a softmax of
    −|colour difference| / (temperature × local standard deviation).

    Args:
        image: (3, H, W), float, on any scale.
        scores: (K, H, W).
    """
    neighbours = torch.stack(_get_neighbours(image, dilations))
    centres = image.expand(len(dilations), -1, -1, -1)
    window = torch.cat([neighbours, centres])
    deviation = ((window - window.mean(0)).square().sum(0) / (len(window) - 1)).sqrt()
    distances = (neighbours - image).abs() / (temperature * deviation + 1e-8)
    weights = (-distances.mean(1)).softmax(0)
    for _ in range(iterations):
        shifted = _get_neighbours(scores, dilations)
        scores = torch.zeros_like(scores, memory_format=torch.contiguous_format)
        for weight, neighbour in zip(weights, shifted, strict=True):
            scores.addcmul_(weight, neighbour)
    return scores


def _get_neighbours(maps: Tensor, dilations: Sequence[int]) -> list[Tensor]:
    """Return views of (C, H, W) `maps`, shifted to each neighbour, with replicated borders."""
    radius, (_, height, width) = max(dilations), maps.shape
    padded = pad(maps, (radius, radius, radius, radius), mode="replicate")
    offsets = [offset for step in dilations for offset in product((-step, 0, step), repeat=2)]
    origins = [(radius + dy, radius + dx) for dy, dx in offsets if dy or dx]
    return [padded[:, y : y + height, x : x + width] for y, x in origins]
