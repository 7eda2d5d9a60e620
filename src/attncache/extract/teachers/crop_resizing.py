"""Crop and resize regions as `geometry.crop_to_square` does, in batches on the device.

Bicubic resizing is separable and linear, so on a GPU it is one matrix product for each axis.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, batched
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attncache.core import geometry
from attncache.core.geometry import Size
from attncache.data.image import DecodedImage
from attncache.extract.teachers import resizing
from attncache.runtime.device import autocast, enable_tf32, upload_arrays

MAX_SOURCE_PIXELS = 2**22
"""A larger image needs more memory than its resized crops, so Pillow resizes those in a worker."""
_PIXELS_PER_PRODUCT = 2**24
_MIN_BUCKET_LENGTH = 128


class CropSpec(NamedTuple):
    """A box of an image, and the size to which it is resized."""

    source: Tensor
    """uint8 (H, W, 3), on the CPU. The crops of an image share it."""
    box: tuple[int, int, int, int]
    """x0, y0, x1, y1, in pixels."""
    size: Size


def prepare_crops(decoded: DecodedImage, boxes: NDArray[np.float32], side: int) -> list[CropSpec]:
    """Build crops with a long side of `side` pixels, from (R, 4) `boxes` in image fractions."""
    image, source, crops = decoded.image, None, []
    is_large = image.width * image.height > MAX_SOURCE_PIXELS
    for box in boxes:
        x0, y0, x1, y1 = pixel_box = geometry.get_pixel_box(image.size, box)
        box_size = x1 - x0, y1 - y0
        size = geometry.get_resized_size(box_size, side)
        if is_large or geometry.needs_reduction(box_size, size):
            resized = torch.from_numpy(geometry.resize_image(image.crop(pixel_box), size).copy())
            crops.append(CropSpec(resized, (0, 0, *size), size))
        else:
            source = resizing.get_image_tensor(decoded) if source is None else source
            crops.append(CropSpec(source, pixel_box, size))
    return crops


def resize_crops(crops: Sequence[CropSpec], side: int, device: torch.device) -> Tensor:
    """Resize `crops` to uint8 (R, side, side, 3) on `device`, each centred on black."""
    if device.type != "cpu":
        return resize_crops_batched(crops, side, device)
    squares = torch.zeros(len(crops), side, side, 3, dtype=torch.uint8)
    for square, (source, (x0, y0, x1, y1), (width, height)) in zip(squares, crops, strict=True):
        top, left = (side - height) // 2, (side - width) // 2
        resized = resizing.resize_vectorised(source[y0:y1, x0:x1], (width, height))
        square[top : top + height, left : left + width] = resized
    return squares


def resize_crops_batched(crops: Sequence[CropSpec], side: int, device: torch.device) -> Tensor:
    """Compute `resize_crops` by matrix products, from one upload, in buckets of similar size."""
    pixels, offsets = _upload_sources(crops, device)
    buckets: dict[tuple[int, ...], list[tuple[int, ...]]] = defaultdict(list)
    for index, (source, (x0, y0, x1, y1), size) in enumerate(crops):
        stride = source.shape[1]
        start = offsets[id(source)] + y0 * stride + x0
        axes = [(1, x1 - x0, size[0]), (stride, y1 - y0, size[1])]
        vertical_first = resizing.is_vertical_first((x1 - x0, y1 - y0), size)
        first, second = reversed(axes) if vertical_first else axes
        lengths = (max(_MIN_BUCKET_LENGTH, 1 << axis[1].bit_length()) for axis in axes)
        buckets[vertical_first, *lengths].append((index, start, *first, *second))

    squares = torch.empty(len(crops), side, side, 3, dtype=torch.uint8, device=device)
    with autocast(device), enable_tf32(device, torch.float32):
        for (transposed, width, height), rows in buckets.items():
            output = squares.transpose(1, 2) if transposed else squares
            step = max(1, _PIXELS_PER_PRODUCT // (max(width, side) * max(height, side)))
            for batch in batched(rows, step):
                _resize_bucket(pixels, np.array(batch, np.int64), output)
    return squares


def _upload_sources(
    crops: Sequence[CropSpec], device: torch.device
) -> tuple[Tensor, dict[int, int]]:
    """Upload the distinct sources of `crops` as (pixels, 3), with row offsets by `id(source)`."""
    sources = {id(crop.source): crop.source.numpy().reshape(-1, 3) for crop in crops}
    *offsets, total = accumulate(map(len, sources.values()), initial=0)
    pixels = torch.empty((total, 3), dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.concatenate(list(sources.values()), out=pixels.numpy())
    return pixels.to(device, non_blocking=True), dict(zip(sources, offsets, strict=True))


def _resize_bucket(pixels: Tensor, table: NDArray[np.int64], squares: Tensor) -> None:
    """Fill rows of `squares`, whose axes are (crop, second resized axis, first one, channel).

    Args:
        table: For each crop: its index in `squares`, and its first row in `pixels`. Then for each
            axis, in the order of resizing: its stride in `pixels`, and its old and new lengths.
    """
    device, side = pixels.device, squares.shape[1]
    indices, starts, *strides = upload_arrays([table[:, [0, 1, 2, 5]].T], device)[0]
    filters = [_build_filters(lengths, side, device) for lengths in (table[:, 3:5], table[:, 6:])]
    first, second = (
        stride[:, None] * torch.arange(weights.shape[2], device=device)
        for stride, weights in zip(strides, filters, strict=True)
    )
    # Positions outside a crop have a weight of zero, so they may read any pixel.
    positions = (starts[:, None] + first)[:, :, None] + second[:, None]
    values = pixels[positions.clamp_(max=len(pixels) - 1)].float()
    values = _round_pixels(filters[0] @ values.flatten(2)).unflatten(2, (-1, 3))
    values = _round_pixels(filters[1] @ values.transpose(1, 2).flatten(2))
    squares[indices] = values.unflatten(2, (side, 3)).to(torch.uint8)


def _build_filters(lengths: NDArray[np.int64], side: int, device: torch.device) -> Tensor:
    """Build Pillow's bicubic weights, fp32 (R, side, longest input), with zero padding rows.

    Args:
        lengths: (R, 2), each crop's length on one axis before and after resizing.
    """
    distinct, inverse = np.unique(lengths, axis=0, return_inverse=True)
    old, new = upload_arrays([distinct.T.astype(np.float64)], device)[0, :, :, None, None]
    inputs = torch.arange(int(distinct[:, 0].max()), device=device)
    outputs = torch.arange(side, device=device)[:, None] - ((side - new) / 2).floor()
    scale = old / new
    distance = ((inputs + 0.5 - (outputs + 0.5) * scale) / scale.clamp(min=1)).abs().float()
    near = (1.5 * distance - 2.5) * distance.square() + 1  # Keys' kernel with a = −0.5
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    weights = torch.where(distance < 1, near, far) * ((distance < 2) & (inputs < old))
    inside = (outputs >= 0) & (outputs < new)
    weights = torch.where(inside, weights / weights.sum(2, keepdim=True), 0)
    return weights[upload_arrays([inverse.reshape(-1)], device)[0]]


def _round_pixels(values: Tensor) -> Tensor:
    return values.add_(0.5).floor_().clamp_(0, 255)
