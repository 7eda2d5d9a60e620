"""Pair foreground masks with images or predictions by name, and decode common mask formats."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.settings import Orientation
from attncache.data import pairing
from attncache.data.collection import MASK_STEM_SUFFIX
from attncache.data.raster import Raster, open_mask

GreyMask = NDArray[np.uint8]
"""(H, W), values in [0, 255]."""
BinaryMask = NDArray[np.bool_]
"""(H, W), true on the foreground."""

FOREGROUND_THRESHOLD = 128
"""Values above this are foreground, as in the standard benchmarks."""
_NOISE_LEVEL = 32
"""Differences below this, between channels or from black, are treated as compression noise."""
_TOLERANCE_PIXELS, _TOLERANCE_FRACTION = 8, 0.02
"""Allowed size mismatch per side: the larger of these pixels and this fraction of the side."""

logger = logging.getLogger(__name__)


class MaskPair(NamedTuple):
    """An image or prediction `file` and its ground-truth `mask`."""

    file: Path
    mask: Path


def find_pairs(
    directory: str | Path, masks: str | Path, kind: str, paired_only: bool
) -> tuple[list[MaskPair], list[str]]:
    """Pair the `kind` ("image" or "prediction") files in `directory` with `masks` by name.

    Returns the pairs in name order, and the unpaired files, which raise unless `paired_only`.
    """
    directory = _resolve_directory(directory, f"--{kind}s")
    masks = _resolve_directory(masks, "--masks")
    if kind == "image":
        files = pairing.find_images_by_name(directory)
        targets = pairing.find_masks_by_name(masks, files.values())
    else:
        files, targets = pairing.find_files_by_name(directory), pairing.find_files_by_name(masks)
        if any(name + MASK_STEM_SUFFIX in targets for name in targets):  # mixed with images
            targets = pairing.find_masks_by_name(masks, pairing.find_images_by_name(masks).values())
    if not (files and targets):
        empty = f"{kind}s in {directory}" if targets else f"masks in {masks}"
        raise AttncacheError(f"Found no {empty}. Check --{kind}s and --masks.")
    names = pairing.pair_names(files, targets)
    if not names:
        raise AttncacheError(
            f"No {kind} matches a mask by name (first: {next(iter(files.values()))} and "
            f"{next(iter(targets.values()))}). Use equal stems, such as cat.jpg and cat.png."
        )
    pairs = [MaskPair(files[name], targets[mask]) for name, mask in names.items()]
    if kind == "image" and pairs[0].file.resolve() == pairs[0].mask.resolve():
        raise AttncacheError(f"{pairs[0].file} is its own mask. Check --images and --masks.")

    used = set(names.values())
    unpaired = {
        (kind, "a mask"): [path for name, path in files.items() if name not in names],
        ("mask", f"its {kind}"): [path for name, path in targets.items() if name not in used],
    }
    summary = " and ".join(
        f"{format_count(len(paths), noun)} without {partner} (first: {paths[0]})"
        for (noun, partner), paths in unpaired.items()
        if paths
    )
    if summary and not paired_only:
        raise AttncacheError(f"Found {summary}. Add the missing files, or use --paired-only.")
    if summary:
        logger.warning("Skipping %s.", summary)
    return pairs, [str(path) for paths in unpaired.values() for path in paths]


def read_grey_mask(path: Path, orientation: Orientation = "exif") -> GreyMask:
    """Read `path` as 0–255. Accepts 0/1, 16-bit, alpha and single-colour-on-black masks."""
    return to_grey_mask(open_mask(path, orientation), path)


def to_grey_mask(raster: Raster, path: Path) -> GreyMask:
    """Convert `raster`, decoded from `path`, as `read_grey_mask` does."""
    image = raster.image
    high_depth = image.mode.startswith(("I", "F"))
    is_grey = high_depth or (image.mode == "L" and not image.has_transparency_data)
    values = np.asarray(image if is_grey else image.convert("RGBA"))
    if values.ndim == 3:
        values = _rgba_to_grey(values, path)
    if not 0 <= values.min() <= values.max() <= 65535:
        raise AttncacheError(f"{path} has values outside [0, 65535]. Save it as 8-bit greyscale.")
    max_value = next(scale for scale in (1, 255, 65535) if scale >= values.max())
    return (values if max_value == 255 else np.rint(values * (255 / max_value))).astype(np.uint8)


def read_ground_truth(path: Path, orientation: Orientation = "exif") -> BinaryMask:
    """Read `path` as a binary mask. Class indices raise, since they would read as empty."""
    mask = read_grey_mask(path, orientation)
    counts = np.bincount(mask.ravel(), minlength=256)
    levels = np.flatnonzero(counts)
    if len(levels) == 2 and levels[0] == 0:
        return mask > 0
    middle = levels[(levels > 0) & (levels < 255)]
    # Unlike JPEG artefacts, class indices are few, or cover much of the image.
    is_signal = len(middle) == 1 or counts[middle].sum() > mask.size / 100
    has_indices = is_signal and middle.max(initial=0) < _NOISE_LEVEL
    if has_indices or 0 < levels[-1] <= FOREGROUND_THRESHOLD:
        preview = ", ".join(map(str, levels[:6])) + (", …" if len(levels) > 6 else "")
        raise AttncacheError(
            f"{path} has the values {preview}, which look like class indices. Save the background "
            "as 0, and the foreground as 1 or 255."
        )
    return mask > FOREGROUND_THRESHOLD


def resize_prediction(pair: MaskPair, prediction: GreyMask, target: BinaryMask) -> GreyMask:
    """Resize `prediction` to the shape of `target`, which may differ by a few pixels."""
    _check_shapes(pair, prediction.shape, target.shape)
    return _resize_mask(prediction, target.shape)


def resize_ground_truth(pair: MaskPair, target: BinaryMask, size: tuple[int, int]) -> BinaryMask:
    """Resize `target` to the image `size` (width, height), which may differ by a few pixels."""
    _check_shapes(pair, size[::-1], target.shape)
    return _resize_mask(target * np.uint8(255), size[::-1]) >= FOREGROUND_THRESHOLD


def _check_shapes(pair: MaskPair, shape: tuple[int, ...], mask_shape: tuple[int, ...]) -> None:
    transposed = shape != mask_shape and shape == mask_shape[::-1]
    mismatched = any(
        abs(actual - expected) > max(_TOLERANCE_PIXELS, _TOLERANCE_FRACTION * expected)
        for actual, expected in zip(shape, mask_shape, strict=True)
    )
    if transposed or mismatched:
        advice = ", and check its EXIF orientation" if transposed else ""
        raise AttncacheError(
            f"{pair.file} is {shape[1]}×{shape[0]}, but its mask {pair.mask} is {mask_shape[1]}×"
            f"{mask_shape[0]}. Save it at the mask's size{advice}."
        )


def _resize_mask(mask: GreyMask, shape: tuple[int, ...]) -> GreyMask:
    """Resize bilinearly without antialiasing, like `cv2.resize` in the benchmarks' evaluators."""
    if mask.shape == shape:
        return mask
    return ndimage.zoom(mask, np.divide(shape, mask.shape), order=1, mode="nearest", grid_mode=True)


def _resolve_directory(directory: str | Path, option: str) -> Path:
    path = Path(os.path.normpath(Path(directory).expanduser().absolute()))
    if not path.is_dir():
        raise AttncacheError(f"{option} {directory} is not a directory. Check the path.")
    return path


def _rgba_to_grey(rgba: NDArray[np.uint8], path: Path) -> GreyMask:
    red, green, blue, alpha = np.moveaxis(rgba, 2, 0)
    value = np.maximum(np.maximum(red, green), blue)

    def is_uniform(selection: BinaryMask) -> bool:
        return all(np.ptp(channel[selection]) < _NOISE_LEVEL for channel in (red, green, blue))

    if alpha.min() <= FOREGROUND_THRESHOLD < alpha.max() and is_uniform(alpha > 0):
        return alpha
    visible = (value >= _NOISE_LEVEL) & (alpha > 0)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    if chroma[visible].max(initial=0) < _NOISE_LEVEL:
        return value if alpha.min() == 255 else np.rint(value * (alpha / 255)).astype(np.uint8)
    if not is_uniform(visible):
        raise AttncacheError(
            f"{path} has several colours or shades; expected one foreground colour. Save the "
            "background as black, and the foreground as white."
        )
    return visible.astype(np.uint8)
