"""The typed schema and the readers of COCO and LVIS JSON files.

Exporters write a number as 2, 2.0, "2" or [2], so each record is normalised on decoding.
Labels need the whole file, which msgspec decodes. Listing images only streams them with ijson.
"""

import math
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ijson
import msgspec
from msgspec import Raw, Struct

from attncache.core.errors import AttncacheError
from attncache.core.io.files import read_text

JsonScalar = bool | int | float | str | list[int | float | str] | None
"""A scalar before normalisation, possibly wrapped in a one-item list."""

_INTEGER = re.compile(r"\s*(-?\d+)(\.0*)?\s*", re.ASCII)
_DIGIT = re.compile(rb"\d")


class ImageRecord(Struct, gc=False):
    id: JsonScalar = None
    file_name: JsonScalar = None
    coco_url: JsonScalar = None
    width: JsonScalar = None
    height: JsonScalar = None

    def __post_init__(self) -> None:
        # LVIS identifies an image only by its URL, which ends in train2017/NAME.jpg.
        if not (name := _unwrap_scalar(self.file_name)):
            name = "/".join(str(_unwrap_scalar(self.coco_url) or "").split("/")[-2:])
        if not name:
            raise ValueError('an image requires "file_name" or "coco_url"')
        self.file_name, self.coco_url = str(name).replace("\\", "/"), None
        self.id = None if self.id is None else _parse_id(self.id)
        self.width, self.height = int(parse_number(self.width)), int(parse_number(self.height))

    @property
    def name(self) -> str:
        return str(self.file_name)

    @property
    def size(self) -> tuple[int, int] | None:
        """(width, height) in pixels, or None if either is missing, null or not positive."""
        width, height = int(parse_number(self.width)), int(parse_number(self.height))
        return (width, height) if width > 0 and height > 0 else None


class Category(Struct, gc=False):
    id: JsonScalar
    name: JsonScalar
    supercategory: JsonScalar = None
    isthing: JsonScalar = None

    def __post_init__(self) -> None:
        if _unwrap_scalar(self.name) in (None, ""):
            raise ValueError(f'a category requires a non-empty "name", got {self.name!r}')
        self.id, self.name = _parse_id(self.id), str(_unwrap_scalar(self.name))
        self.supercategory = _unwrap_scalar(self.supercategory)
        self.isthing = _parse_flag(self.isthing)


class Rle(Struct):
    """A run-length encoded binary mask, in column-major order."""

    size: tuple[JsonScalar, JsonScalar]
    """Height and width."""
    counts: str | list[JsonScalar]

    def decode_run_lengths(self) -> list[int]:
        """Decode `counts`. pycocotools does not expose the run lengths of its string form."""
        if isinstance(self.counts, list):
            return [int(parse_number(count)) for count in self.counts]
        runs: list[int] = []
        value = shift = 0
        for code in self.counts.encode():  # 5 bits per character, least significant first
            value |= (code - 48 & 31) << shift
            shift += 5
            if not code - 48 & 32:
                if code - 48 & 16:
                    value -= 1 << shift
                runs.append(value + runs[-2] if len(runs) > 2 else value)
                value = shift = 0
        return runs


class Instance(Struct, gc=False):
    """One object of an instances file. `segmentation` is decoded on rasterisation."""

    image_id: JsonScalar
    category_id: JsonScalar
    id: JsonScalar = None
    iscrowd: JsonScalar = None
    area: JsonScalar = None
    bbox: Raw = Raw(b"null")
    segmentation: Raw = Raw(b"null")

    def __post_init__(self) -> None:
        self.image_id, self.category_id = _parse_id(self.image_id), _parse_id(self.category_id)
        self.iscrowd, self.area = _parse_flag(self.iscrowd), parse_number(self.area)

    @property
    def has_segmentation(self) -> bool:
        return _DIGIT.search(memoryview(self.segmentation)) is not None

    def decode_segmentation(self) -> Rle | list[list[float]]:
        """Return an RLE, or the polygons [x, y, x, y, ...] that have at least three points."""
        if not self.has_segmentation:
            return []
        shape: Any = _DECODER.decode(self.segmentation)
        if isinstance(shape, list) and len(shape) == 1 and isinstance(shape[0], Rle):
            shape = shape[0]
        if isinstance(shape, Rle):
            return shape
        if any(isinstance(part, Rle) for part in shape):
            raise ValueError("segmentation has several RLEs, expected one")
        if not all(isinstance(part, list) for part in shape) or max(map(len, shape)) <= 2:
            shape = [shape]  # the coordinates or points of a single polygon
        polygons = [_parse_coordinates(part) for part in shape]
        return [polygon for polygon in polygons if len(polygon) >= 6]

    def get_box_polygon(self) -> list[list[float]]:
        """Return `bbox` as a list of one polygon, or [] if it is missing."""
        box = _parse_coordinates(msgspec.json.decode(self.bbox, type=list[JsonScalar] | None) or [])
        if not box:
            return []
        if len(box) != 4:
            raise ValueError(f"bbox is {box}, expected [x, y, width, height]")
        left, top, right, bottom = box[0], box[1], box[0] + box[2], box[1] + box[3]
        return [[left, top, right, top, right, bottom, left, bottom]]


_DECODER = msgspec.json.Decoder(
    Rle | list[float | str | list[float | str | list[float | str]] | Rle]
)


class SegmentRecord(Struct, gc=False):
    id: JsonScalar
    category_id: JsonScalar
    bbox: tuple[JsonScalar, JsonScalar, JsonScalar, JsonScalar]

    def __post_init__(self) -> None:
        self.id, self.category_id = _parse_id(self.id), _parse_id(self.category_id)
        x, y, width, height = map(parse_number, self.bbox)
        self.bbox = (x, y, width, height)


class PanopticRecord(Struct):
    image_id: JsonScalar
    file_name: str
    segments_info: list[SegmentRecord]

    def __post_init__(self) -> None:
        self.image_id, self.file_name = _parse_id(self.image_id), self.file_name.replace("\\", "/")


class ImagesFile(Struct):
    images: list[ImageRecord] | dict[str, ImageRecord]


class CategoriesFile(ImagesFile):
    categories: list[Category] | dict[str, Category]


class InstancesFile(CategoriesFile):
    annotations: list[Instance] | dict[str, Instance]


class PanopticFile(CategoriesFile):
    annotations: list[PanopticRecord] | dict[str, PanopticRecord]


def read_coco[File: ImagesFile](path: Path, schema: type[File]) -> File:
    """Decode the sections of `path` that `schema` declares."""
    try:
        return msgspec.json.decode(read_text(path), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _make_format_error(path, str(error)) from None


def stream_images(path: Path) -> Iterator[ImageRecord]:
    """Yield the image records of `path`. Memory use is independent of the annotation count."""
    encoder, index = msgspec.json.Encoder(decimal_format="number"), -1
    with path.open(encoding="utf-8-sig") as file:
        chunks = ijson.from_iter(map(str.encode, iter(partial(file.read, 2**15), "")))
        try:
            for index, record in enumerate(ijson.items(chunks, "images.item")):  # noqa: B007
                yield msgspec.json.decode(encoder.encode(record), type=ImageRecord)
        except msgspec.ValidationError as error:
            raise _make_format_error(path, f"{error}, in images[{index}]") from None
        except (ijson.JSONError, UnicodeDecodeError, RecursionError):
            raise _make_format_error(path, "it is truncated, or not strict JSON in UTF-8") from None
    if index < 0:  # "images" is empty, keyed by id or invalid, which the schema distinguishes
        yield from iter_records(read_coco(path, ImagesFile).images)


def check_unique_ids(images: Iterable[ImageRecord], path: Path) -> Iterator[ImageRecord]:
    """Yield `images`, read from `path`, and raise if two file names have the same id."""
    names: dict[Any, str] = {}
    for image in images:
        if image.id is not None and names.setdefault(image.id, image.name) != image.name:
            raise AttncacheError(
                f"{path} assigns id {image.id} to both {names[image.id]} and {image.name}. "
                "Give each image a unique id."
            )
        yield image


def iter_records[Record](section: list[Record] | dict[str, Record]) -> Iterable[Record]:
    """Return the records of `section`, which some exporters write as an object keyed by id."""
    return section.values() if isinstance(section, dict) else section


def parse_number(value: JsonScalar) -> float:
    """Convert `value` to a finite float. Null and empty values are 0."""
    try:
        number = float(_unwrap_scalar(value) or 0)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{value!r} is not a number")
    return number


def _make_format_error(path: Path, reason: str) -> AttncacheError:
    return AttncacheError(f"{path} is not a valid COCO file: {reason}. Correct it.")


def _unwrap_scalar(value: JsonScalar) -> bool | int | float | str | None:
    if not isinstance(value, list):
        return value
    if len(value) > 1:
        raise ValueError(f"expected a single value, got {value!r}")
    return value[0] if value else None


def _parse_coordinates(values: list[Any]) -> list[float]:
    """Flatten `values`, which are coordinates or [x, y] points."""
    points = (value if isinstance(value, list) else [value] for value in values)
    return [x if isinstance(x, float) else parse_number(x) for point in points for x in point]


def _parse_id(value: JsonScalar) -> int | str:
    if (scalar := _unwrap_scalar(value)) is None:
        raise ValueError("an id is missing")
    if isinstance(scalar, int):
        return scalar
    match = _INTEGER.fullmatch(str(scalar))
    return int(match[1]) if match else str(scalar)


def _parse_flag(value: JsonScalar) -> bool:
    text = str(_unwrap_scalar(value)).lower()
    return text == "true" if text in ("true", "false") else bool(parse_number(value))
