"""The PNG text chunk that flags a mask as produced by random weights."""

from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from attncache.data.raster import open_header

_KEY = "random weights"


def add_random_weights_flag(metadata: PngInfo, random_weights: bool) -> PngInfo:
    if random_weights:
        metadata.add_text(_KEY, "true")
    return metadata


def has_random_weights_flag(path: Path) -> bool:
    with open_header(path) as image:
        return _KEY in image.info
