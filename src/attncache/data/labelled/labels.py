"""Read label maps, and map each dataset's raw values to class indices."""

import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from attncache.core.errors import AttncacheError
from attncache.core.settings import Orientation
from attncache.data.raster import Raster, open_header, open_mask

IGNORE_INDEX = 65535
RAW_IGNORE_INDEX = 255
"""The ignore index in 8-bit masks."""
Labels = NDArray[np.uint16]
"""(H, W): a class index, or `IGNORE_INDEX`."""
LabelTable = NDArray[np.int32]
"""The label of each raw value, or −1 for an invalid value."""
Colour = tuple[int, ...]
"""Red, green and blue."""
ColourMap = Mapping[Colour, int]
INSTANCE_ID_TABLE: LabelTable = np.arange(IGNORE_INDEX + 1, dtype=np.int32)
"""For instance masks: the identity, except that 255 is ignored."""
INSTANCE_ID_TABLE[RAW_IGNORE_INDEX] = IGNORE_INDEX

_VOC_VOID = (224, 224, 192)


class LabelReader(Protocol):
    """Reads the labels of one image, with the same `orientation` as the image."""

    def __call__(self, orientation: Orientation = "exif") -> Labels: ...


def build_label_table(
    classes: Iterable[int], others: Mapping[int, int] | None = None
) -> LabelTable:
    """Number the raw values `classes` from 0. `others` maps the rest; 255 defaults to ignored."""
    mapping = {RAW_IGNORE_INDEX: IGNORE_INDEX, **(others or {})}
    mapping |= {raw: label for label, raw in enumerate(classes)}
    labels = np.full(max(mapping) + 1, -1, np.int32)
    labels[list(mapping)] = list(mapping.values())
    return labels


def build_identity_table(class_count: int) -> LabelTable:
    """Build the table for class-index masks. 65535 is ignored, as is 255 unless it is a class."""
    return build_label_table(range(class_count), {IGNORE_INDEX: IGNORE_INDEX})


def read_mask(path: Path, table: LabelTable, orientation: Orientation = "exif") -> Labels:
    """Map the grey values, palette indices or .mat `LabelMap` of `path` through `table`."""
    if path.suffix.lower() == ".mat":
        return _map_values(_read_mat(path), table, path)
    raster = _open_lossless(path, orientation)
    return _map_values(_get_raw_values(raster, path, use_grey=True), table, path)


def read_indices(path: Path, orientation: Orientation = "exif") -> NDArray[Any]:
    """Read the (H, W) stored values of `path`, which are indices if it has a palette."""
    return _get_raw_values(_open_lossless(path, orientation), path, use_grey=False)


def read_palette(path: Path) -> bytes | None:
    """Read the palette of `path` as RGB bytes, without decoding pixels."""
    if path.is_file():
        with suppress(Exception), open_header(path) as image:  # `read_mask` reports corruption
            if image.mode == "P" and image.palette:
                order, colours = image.palette.getdata()
                return bytes(colours if order == "RGB" else image.getpalette() or [])
    return None


class MaskReader:
    """Reads a set of masks that use one label table.

    One file does not determine what a palette means. Annotation tools store class indices and use
    colours only for display, whereas PNG optimisers reorder the palette of each file.
    """

    def __init__(
        self, paths: Collection[Path], table: LabelTable, colours: ColourMap | None = None
    ) -> None:
        """`colours` maps each mask colour to its label."""
        self._paths, self._table = paths, table
        self._colours = {_VOC_VOID: IGNORE_INDEX, **colours} if colours else {}
        self._scan_lock = threading.Lock()

    def read_mask(self, path: Path, orientation: Orientation = "exif") -> Labels:
        raster = _open_lossless(path, orientation)
        if self._colours and (labels := self._map_colours(raster, path)) is not None:
            return labels
        with self._scan_lock:
            use_grey = raster.image.mode == "P" and (bool(self._colours) or self._greys_are_values)
        return _map_values(_get_raw_values(raster, path, use_grey), self._table, path)

    def _map_colours(self, raster: Raster, path: Path) -> Labels | None:
        """Return None for a grey mask whose values are class indices, not label map colours."""
        rgb = np.asarray(raster.image.convert("RGB"))
        colours = sorted(self._colours)
        keys, pixels = pack_colours(np.array(colours)), pack_colours(rgb)
        indices = np.searchsorted(keys, pixels).clip(max=len(keys) - 1)
        unknown = keys[indices] != pixels
        if raster.image.mode not in ("P", "RGB", "RGBA") and not rgb.any():
            return None  # class 0, whichever class is black
        if not unknown.any():
            return np.array([self._colours[colour] for colour in colours], np.uint16)[indices]
        if (rgb == rgb[..., :1]).all():
            return None
        raise AttncacheError(
            f"{path} has the colour {tuple(rgb[unknown][0].tolist())}, which is not in the label "
            "map. Add its class, or export the masks again without resizing them."
        )

    @cached_property
    def _greys_are_values(self) -> bool:
        """Whether the palettes' grey levels are the class indices. Raises on colour conflicts."""
        palettes = {path: palette for path in self._paths if (palette := read_palette(path))}
        distinct = set(palettes.values())
        all_grey = all(map(_is_grey, distinct))
        if len(distinct) <= 1 and not all_grey:
            return False

        used_colours: dict[int, tuple[Colour, Path]] = {}
        for path, palette in palettes.items():
            for index in np.flatnonzero(np.bincount(read_indices(path).ravel())).tolist():
                colour = tuple(palette[3 * index : 3 * index + 3].ljust(3, b"\0"))
                earlier, other = used_colours.setdefault(index, (colour, path))
                if earlier != colour and all_grey:
                    return True
                if earlier != colour:
                    raise AttncacheError(
                        f"The palettes of {other} and {path} disagree: value {index} is {earlier} "
                        f"in one and {colour} in the other. Save them as grey class indices or "
                        "with one palette, or give ground truth a labelmap.txt of name:R,G,B lines."
                    )
        if not all_grey:
            return False
        # Grey levels that increase from black and are not valid class indices are display colours.
        greys = [used_colours[index][0][0] for index in sorted(used_colours)]
        increasing = greys == sorted(set(greys)) and (0 not in used_colours or greys[0] == 0)
        black_and_white = greys == [0, 255] and len(palettes) == len(self._paths)
        return not (increasing and (black_and_white or self._table[greys].min() < 0))


def pack_colours(colours: NDArray[Any]) -> NDArray[np.int32]:
    """Pack (..., 3) RGB bytes into (...) integers that sort like the triples."""
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def _open_lossless(path: Path, orientation: Orientation) -> Raster:
    raster = open_mask(path, orientation)
    if raster.lossy:
        raise AttncacheError(
            f"{path} has lossy compression, such as JPEG, which changes labels. Export it as PNG."
        )
    return raster


def _is_grey(palette: bytes) -> bool:
    return palette[0::3] == palette[1::3] == palette[2::3]


def _get_raw_values(raster: Raster, path: Path, use_grey: bool) -> NDArray[Any]:
    """Return the (H, W) raw values. With `use_grey`, a grey palette gives its grey levels."""
    image = raster.image
    if image.mode == "P" and use_grey and _is_grey(palette := bytes(image.getpalette() or [])):
        return np.frombuffer(palette[::3].ljust(256, b"\0"), np.uint8)[np.asarray(image)]
    raw = np.asarray(image)
    if raw.ndim == 3:
        grey = raw[..., :3] if raw.shape[2] > 2 else raw[..., :1]
        if (grey != grey[..., :1]).any():
            raise AttncacheError(
                f"{path} is a colour image, expected class indices. Use index masks, or for "
                "--benchmark folder add a labelmap.txt of name:R,G,B lines."
            )
        if raw.shape[2] % 2 == 0 and np.ptp(raw[..., -1]) and not np.ptp(grey):
            raise AttncacheError(f"{path} stores its mask only as transparency. Save it as grey.")
        raw = raw[..., 0]
    return raw // raster.grey_scale if raster.grey_scale > 1 else raw


def _map_values(raw: NDArray[Any], table: LabelTable, path: Path) -> Labels:
    with np.errstate(invalid="ignore"):  # NaN is rejected below, like any non-integer
        indices = raw.astype(np.intp).clip(0, len(table) - 1)
    mapped = np.where(indices == raw, table[indices], -1)
    if mapped.min() < 0:
        raise AttncacheError(
            f"{path} has the value {raw[mapped < 0][0]}, which is not a class index. Check the "
            "benchmark and its classes, and resize masks only by nearest neighbour."
        )
    return mapped.astype(np.uint16)


def _read_mat(path: Path) -> NDArray[Any]:
    from scipy.io import loadmat

    try:
        return loadmat(path, variable_names=["LabelMap"])["LabelMap"]
    except Exception:
        raise AttncacheError(f"{path} is not a MATLAB file with a LabelMap. Restore it.") from None
