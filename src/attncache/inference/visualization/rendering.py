"""Render one patch's row of N×N matrices as a heatmap, and HTML pages that embed images."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from attncache.core import geometry
from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid
from attncache.data.image import SOURCE_HASH_KEY, DecodedImage

THUMBNAIL_SIZE = 256


def apply_colormap(grey: Image.Image) -> Image.Image:
    return ImageOps.colorize(grey, black="#0b0724", mid="#b5367a", white="#fcf6b8")


def get_central_patch(pixels: geometry.Pixels, grid: Grid) -> int:
    """Return the index in `grid` of the patch at the centre of the unpadded `pixels`."""
    height, width, _ = pixels.shape
    cell_size = max(height, width) / max(grid)
    return int(height / 2 / cell_size) * grid.w + int(width / 2 / cell_size)


def render_row_heatmaps(
    pixels: geometry.Pixels, maps: Mapping[str, Tensor], grid: Grid
) -> dict[str, Image.Image]:
    """Return a thumbnail and the central patch's row in each of (N, N) `maps`, without padding."""
    patch, cell_size = get_central_patch(pixels, grid), THUMBNAIL_SIZE / max(grid)
    preview = Image.fromarray(geometry.resize_longest_side(Image.fromarray(pixels), THUMBNAIL_SIZE))
    images = {"Image": preview}
    for title, matrix in maps.items():
        values = matrix[patch]
        # The self-similarity is an outlier, so the second largest value sets the scale.
        low, high = values.min(), values.topk(2).values[1]
        grey = (255 * (values - low) / (high - low + 1e-12)).clamp(0, 255).byte().view(grid)
        size = round(grid.w * cell_size), round(grid.h * cell_size)
        heatmap = apply_colormap(Image.fromarray(grey.numpy()))
        images[title] = heatmap.resize(size, Image.Resampling.NEAREST).crop((0, 0, *preview.size))

    row, column = divmod(patch, grid.w)
    corners = [edge * cell_size for edge in (column, row, column + 1, row + 1)]
    for image in images.values():
        ImageDraw.Draw(image).rectangle(corners, outline="#00e5ff", width=2)
    return images


def encode_image(image: Image.Image, format: str = "png", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, quality=90, **options)
    return file.getvalue()


def to_data_url(image: Image.Image, format: str = "png") -> str:
    return f"data:image/{format};base64," + base64.b64encode(encode_image(image, format)).decode()


def render_template(package: str, template: str, **values: Any) -> bytes:
    """Render `template` of `package` with all `values` escaped."""
    env = Environment(loader=PackageLoader(package), autoescape=True, undefined=StrictUndefined)
    return env.get_template(template).render(values).encode()


def build_source_metadata(decoded: DecodedImage) -> PngInfo:
    """Record the image's hash, so that another image of that name cannot overwrite its mask."""
    metadata = PngInfo()
    metadata.add_text(SOURCE_HASH_KEY, decoded.sha256)
    return metadata


def read_source_hash(path: Path) -> str | None:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(SOURCE_HASH_KEY)
    except OSError:
        raise AttncacheError(f"{path} is corrupt. Remove it, and repeat the command.") from None
