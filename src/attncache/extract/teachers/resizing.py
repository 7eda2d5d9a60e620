"""Resize an image once for several teachers, or with torch's vectorised kernel."""

import weakref

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from attncache.core import geometry
from attncache.core.geometry import Pixels, Size
from attncache.data.image import DecodedImage

_pixels_by_image: dict[int, dict[Size, Pixels]] = {}
"""Keyed by `id`, since a `DecodedImage` is not hashable. An entry is deleted with its image."""


def resize_decoded_image(decoded: DecodedImage, size: Size) -> Pixels:
    """Resize `decoded` with Pillow, once per `size` for all teachers. The result is read-only."""
    if id(decoded) not in _pixels_by_image:
        _pixels_by_image[id(decoded)] = {}
        weakref.finalize(decoded, _pixels_by_image.pop, id(decoded), None)
    by_size = _pixels_by_image[id(decoded)]
    if size not in by_size:
        image = decoded.image
        is_resized = size != image.size
        by_size[size] = geometry.resize_image(image, size) if is_resized else np.asarray(image)
    return by_size[size]


def is_vertical_first(source: Size, target: Size) -> bool:
    """Whether Pillow resizes the height before the width. It rounds to uint8 after each axis."""
    return source[1] - target[1] > max(0, 2 * (source[0] - target[0]))


def resize_vectorised(pixels: Tensor, size: Size) -> Tensor:
    """Resize uint8 (H, W, 3) pixels on the CPU with Pillow's bicubic filter, several times faster.

    The kernel's coefficients have 16 bits, so about 0.3% of the values differ from Pillow's, by one
    or two levels. It never averages blocks first: see `geometry.needs_reduction`.
    """
    batch = pixels[None].permute(0, 3, 1, 2)
    height, width, _ = pixels.shape
    if is_vertical_first((width, height), size):
        batch = interpolate(batch, (size[1], width), mode="bicubic", antialias=True)
    return interpolate(batch, size[::-1], mode="bicubic", antialias=True)[0].permute(1, 2, 0)


def get_image_tensor(decoded: DecodedImage) -> Tensor:
    """Copy `decoded` at its original size to a uint8 (H, W, 3) CPU tensor."""
    return torch.from_numpy(resize_decoded_image(decoded, decoded.image.size).copy())
