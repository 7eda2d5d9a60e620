"""Decode one image into upright 8-bit RGB, identically for all commands."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from attncache.core.errors import BrokenImageError
from attncache.core.settings import Orientation
from attncache.data.collection import ImageCollection
from attncache.data.raster import Raster, decode_raster, read_file, scale_to_uint8

SOURCE_HASH_KEY = "source sha256"
"""The PNG text key under which a predicted mask stores `DecodedImage.sha256`."""
DECODING_VERSION = 2
"""The version of the file-to-pixel conversion. Caches store it to avoid mixing versions.

Version 1 used only the high byte of 16-bit colour, read one band of files tagged as grey, treated
any fourth band as alpha, and included no-data and saturated pixels in the grey white level.
"""


@dataclass(frozen=True)
class DecodedImage:
    """An RGB image with its id and the hash of its file."""

    id: str
    image: Image.Image
    """Oriented, RGB, at the original resolution."""
    sha256: str
    decoding: int = 1
    """The lowest `DECODING_VERSION` that gives these pixels."""


def load_collection_image(
    images: ImageCollection, image_id: str, orientation: Orientation
) -> DecodedImage:
    """Decode `image_id`, or raise `BrokenImageError`, whose message omits the path."""
    path = images.get_path(image_id)
    content = read_file(path)
    raster = decode_raster(content, orientation, path)
    image = _convert_to_rgb(raster.image, raster.no_data)
    annotated_size = images.sizes.get(image_id)
    if annotated_size not in (None, image.size):
        raise BrokenImageError(
            f"its annotation gives width and height {annotated_size} but it decodes as "
            f"{image.size} under view.orientation = {orientation!r}"
        )
    sha256 = hashlib.sha256(content).hexdigest()
    return DecodedImage(image_id, image, sha256, _get_min_decoding_version(raster))


def open_image(path: Path, orientation: Orientation) -> DecodedImage:
    """Decode `path`, or raise `BrokenImageError`, whose message includes the path."""
    try:
        return load_collection_image(ImageCollection(path.parent, {}), path.name, orientation)
    except BrokenImageError as error:
        raise BrokenImageError(f"Cannot read {path}: {error}. Repair or remove it.") from None


def hash_file(path: Path) -> str | None:
    """Return the `DecodedImage.sha256` of `path`, or None if the file is unreadable."""
    try:
        return hashlib.sha256(read_file(path)).hexdigest()
    except BrokenImageError:
        return None


def to_upright_rgb(image: Image.Image, orientation: Orientation) -> Image.Image:
    """Apply `orientation` to `image` in place, and convert it to 8-bit RGB."""
    if orientation == "exif":
        ImageOps.exif_transpose(image, in_place=True)
    return _convert_to_rgb(image)


def _convert_to_rgb(image: Image.Image, no_data: float | None = None) -> Image.Image:
    if _is_high_bit_depth(image):  # `Image.convert` would clip it to white
        values = np.asarray(image)
        grey = scale_to_uint8(values, no_data)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data and not _has_data_band(image):
        # Dropping the alpha channel would expose the colours of transparent pixels.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _has_data_band(image: Image.Image) -> bool:
    """Return whether the fourth band is nowhere opaque, and so is data such as infrared."""
    return image.mode == "RGBA" and np.asarray(image.getchannel("A")).max() < 255


def _get_min_decoding_version(raster: Raster) -> int:
    changed = raster.from_bands or _has_data_band(raster.image)
    if _is_high_bit_depth(raster.image):
        values = np.asarray(raster.image)
        changed |= bool(raster.no_data) and raster.no_data in values
        changed |= values.dtype.kind == "f" and 1 < values.max() <= 2
    return 2 if changed else 1
