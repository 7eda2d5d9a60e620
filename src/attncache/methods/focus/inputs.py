"""FOCUS inputs and targets: the padded image, its edge image and two target masks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps
from scipy.ndimage import gaussian_filter
from skimage.feature import canny

from attncache.core.geometry import Pixels
from attncache.core.io.hashing import generate_random_uint64

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_JITTERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


def compute_edge_image(pixels: Pixels) -> Pixels:
    """Blend blurred `pixels` (0.7) with their greyscale Canny edges (0.3), as in the paper."""
    blurred = gaussian_filter(pixels.astype(np.float32), 1.4, radius=2, axes=(0, 1))
    edges = canny(blurred @ _LUMA, sigma=0, low_threshold=100, high_threshold=200, mode="nearest")
    return np.rint(0.7 * blurred + np.float32(0.3 * 255) * edges[..., None]).astype(np.uint8)


def build_model_inputs(
    pixels: Pixels, shape: tuple[int, int], with_canny: bool
) -> dict[str, NDArray[Any]]:
    """Return `image` and `edges` padded to `shape` (H, W), and the unpadded fraction `extent`."""
    return {
        "image": _pad_array(pixels, shape),
        "edges": _pad_array(compute_edge_image(pixels) if with_canny else pixels, shape),
        "extent": np.divide(pixels.shape[:2], shape, dtype=np.float32),
    }


def build_target_masks(mask: Image.Image, shape: tuple[int, int]) -> NDArray[np.bool_]:
    """Return the (2, H, W) foreground and background of a 0–255 `mask`. Padding is in neither."""
    foreground = np.asarray(mask) > 127
    return np.stack([_pad_array(foreground, shape), _pad_array(~foreground, shape)])


def augment_pair(
    image: Image.Image,
    mask: Image.Image,
    side: int,
    *key: str | int,
    scale: float,
    colour: float,
    flip: bool,
) -> tuple[Image.Image, Image.Image]:
    """Randomly crop `image` and `mask` to at most `side` pixels square, seeded only by `key`.

    Args:
        scale: The short side is resized to `side` times a factor in [1/`scale`, `scale`].
        colour: Maximum relative change of brightness, contrast and saturation.
    """
    zoom, u, v, mirror, *jitters = (generate_random_uint64(7, *key) / 2.0**64).tolist()
    factor = side / min(image.size) * scale ** (2 * zoom - 1)
    width, height = (min(length, side / factor) for length in image.size)
    left, top = u * (image.width - width), v * (image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    size = (max(1, round(width * factor)), max(1, round(height * factor)))
    image = image.resize(size, Image.Resampling.BICUBIC, box)
    mask = mask.resize(size, Image.Resampling.BILINEAR, box)
    if flip and mirror < 0.5:
        image, mask = ImageOps.mirror(image), ImageOps.mirror(mask)
    for jitter, amount in zip(_JITTERS, jitters, strict=True):
        image = jitter(image).enhance(1 + colour * (2 * amount - 1))
    return image, mask


def _pad_array(array: NDArray[Any], shape: tuple[int, int]) -> NDArray[Any]:
    """Zero-pad `array` at the right and bottom to `shape`."""
    padded = np.zeros(shape + array.shape[2:], array.dtype)
    padded[: array.shape[0], : array.shape[1]] = array
    return padded
