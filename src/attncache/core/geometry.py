"""The geometry common to all models: image → input image → token grid.

The long side of the oriented image spans the input image. With padding the input is square, and
zero-padded at the right or the bottom. Without padding the image is stretched slightly to a grid of
similar aspect ratio. Each model resizes the source image to its input size, so the tokens of all
models cover the same regions. Sizes are (width, height); tokens are row-major.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]
"""RGB, (H, W, 3)."""
Size = tuple[int, int]
"""(width, height), in pixels."""

ASPECTS = (1, 7 / 8, 3 / 4, 2 / 3, 9 / 16, 3 / 8)
"""The short-to-long side ratios of unpadded grids. They include those of most cameras, and are few
so that images can use the same micro-batches and compiled graphs."""
_REDUCING_GAP = 2


class Grid(NamedTuple):
    """A token grid of `h` rows and `w` columns."""

    h: int
    w: int

    @classmethod
    def from_image_size(cls, size: Size, side: int) -> "Grid":
        """Return the unpadded grid with long side `side` that distorts `size` the least."""
        width, height = size
        image_aspect = min(size) / max(size)
        aspect = min(ASPECTS, key=lambda aspect: abs(math.log(aspect / image_aspect)))
        short = max(1, round(side * aspect))
        return cls(short, side) if width >= height else cls(side, short)

    @property
    def tokens(self) -> int:
        return self.h * self.w

    def get_pixel_size(self, patch: int) -> Size:
        return self.w * patch, self.h * patch

    def crop_tokens(self, values: Any) -> Any:
        """Crop `values`, the tokens of a square grid, to this grid at the top left: (N, C)."""
        side = math.isqrt(len(values))
        return values.reshape(side, side, -1)[: self.h, : self.w].reshape(self.tokens, -1)

    def crop_attention(self, values: Any) -> Any:
        """Crop `values`, a square grid's attention map, to this grid at the top left: (N, N)."""
        side, (h, w) = math.isqrt(len(values)), self
        return values.reshape(side, side, side, side)[:h, :w, :h, :w].reshape(self.tokens, -1)


def get_resized_size(size: Size, side: int) -> Size:
    """Scale `size` so that its long side is `side`."""
    scale = side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_image(image: Image.Image, size: Size) -> Pixels:
    """Resize `image` bicubically. From four times `size`, pixel blocks are averaged first."""
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=_REDUCING_GAP))


def needs_reduction(source: Size, target: Size) -> bool:
    """Whether `resize_image` averages blocks of pixels before it interpolates."""
    return any(old >= 2 * _REDUCING_GAP * new for old, new in zip(source, target, strict=True))


def resize_longest_side(image: Image.Image, side: int) -> Pixels:
    return resize_image(image, get_resized_size(image.size, side))


def pad_to_square(pixels: Pixels, *, centred: bool = False) -> Pixels:
    """Zero-pad `pixels` to a square: at the right or the bottom, or on both sides if `centred`."""
    height, width, _ = pixels.shape
    side = max(height, width)
    top, left = ((side - height) // 2, (side - width) // 2) if centred else (0, 0)
    square = np.zeros((side, side, 3), np.uint8)
    square[top : top + height, left : left + width] = pixels
    return square


def resize_and_pad(image: Image.Image, side: int) -> Pixels:
    """Resize `image` and zero-pad it to (`side`, `side`, 3)."""
    return pad_to_square(resize_longest_side(image, side))


def get_pixel_box(size: Size, box: NDArray[np.float32]) -> tuple[int, int, int, int]:
    """Round `box` (x0, y0, x1, y1, as fractions of `size`) to pixels, at least one per axis."""
    width, height = size
    x0, y0, x1, y1 = (round(float(edge)) for edge in box * (width, height, width, height))
    x0, y0 = min(x0, width - 1), min(y0, height - 1)
    return x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)


def crop_to_square(image: Image.Image, box: NDArray[np.float32], side: int) -> Pixels:
    """Crop `image` to `box` (see `get_pixel_box`), centred in a (`side`, `side`, 3) array."""
    crop = image.crop(get_pixel_box(image.size, box))
    return pad_to_square(resize_longest_side(crop, side), centred=True)
