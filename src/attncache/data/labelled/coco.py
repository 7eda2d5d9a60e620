"""Label maps from COCO's instance and panoptic annotation files."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.settings import Orientation
from attncache.data import coco_file
from attncache.data.coco_file import ImageRecord, Instance, Rle, iter_records, parse_number
from attncache.data.image import open_image
from attncache.data.labelled.classes import Classes, parse_classes
from attncache.data.labelled.labels import IGNORE_INDEX, LabelReader, Labels, pack_colours
from attncache.data.raster import MAX_PIXELS, open_mask

logger = logging.getLogger(__name__)


class AnnotationSource(NamedTuple):
    """An annotation file, and the options for reading its labels."""

    file: Path
    directory: Path
    """The directory that `file_name` values are relative to."""
    names: Classes | None
    """Class names that replace the category names."""
    instances: bool
    """Whether labels are per-image instance ids instead of class indices."""


class PanopticSegment(NamedTuple):
    label: int
    is_thing: bool
    box: Sequence[float]
    """x, y, width and height, in pixels."""
    mask: NDArray[np.bool_]


SegmentReader = Callable[[], list[PanopticSegment]]
Annotations = tuple[Mapping[str, tuple[LabelReader, SegmentReader | None]], Classes]
"""The readers for each image file name, and the categories in id order."""


class _AnnotationIndex:
    """Resolves and validates the image and category ids of annotations."""

    def __init__(
        self, source: AnnotationSource, content: coco_file.CategoriesFile, used_ids: set[Any]
    ) -> None:
        """`used_ids` contains the ids of the categories that have an annotation."""
        self.file = source.file
        images = list(coco_file.check_unique_ids(iter_records(content.images), self.file))
        self.images = {image.id: image for image in images}
        self._check_unique("image", [image.id for image in images])
        self._check_unique("image", [image.name for image in images])
        categories = list(iter_records(content.categories))
        categories.sort(key=lambda category: (isinstance(category.id, str), category.id))
        self._check_unique("category", [category.id for category in categories])

        # Roboflow adds a category that represents the project and is the parent of all others.
        parents = {c.supercategory for c in categories} - {"none", None}
        roots = {c.id for c in categories if c.supercategory == "none" and c.name in parents}
        selected = [c for c in categories if c.id in used_ids or c.id not in roots]
        if source.names and len(source.names) == len(categories):
            selected = categories
        elif source.names and len(source.names) != len(selected):
            raise AttncacheError(
                f"--classes has {len(source.names)} classes, but {self.file} has {len(selected)}."
            )
        self.labels = {category.id: label for label, category in enumerate(selected)}
        names = [str(c.name).lower().replace("_", " ").replace("/", " or ") for c in selected]
        self.classes = [] if source.instances else source.names or self._parse_names(names)

    def get_image(self, image_id: Any, record: str) -> ImageRecord:
        if image_id not in self.images:
            raise AttncacheError(f"{record} has unknown image_id {image_id}. Correct it.")
        return self.images[image_id]

    def get_label(self, category_id: Any, record: str) -> int:
        if category_id not in self.labels:
            raise AttncacheError(f"{record} has unknown category_id {category_id}. Correct it.")
        return self.labels[category_id]

    def _parse_names(self, names: list[str]) -> Classes:
        if len(names) < 2:
            raise AttncacheError(
                f"{self.file} has {format_count(len(names), 'category', 'categories')}, expected "
                "at least 2. Export masks with a background, and use --benchmark folder."
            )
        classes = parse_classes(names, str(self.file))
        if len(classes) != len(names):
            raise AttncacheError(f"{self.file} has a category with an empty name. Set its name.")
        return classes

    def _check_unique(self, kind: str, keys: Iterable[Any]) -> None:
        for key, count in Counter(keys).items():
            if key is None:
                raise AttncacheError(f"{self.file} has an {kind} without an id. Add one.")
            if count > 1:
                raise AttncacheError(f"{self.file} lists the {kind} {key} twice. Remove one.")


def read_instances(source: AnnotationSource) -> Annotations:
    """Read things and ignore other pixels. Crowds are rasterised first, then largest first.

    With `source.instances`, objects are numbered from 1, crowds are ignored and other pixels are 0.
    An object without a segmentation is skipped, unless no object has one: then boxes are used.
    """
    content = coco_file.read_coco(source.file, coco_file.InstancesFile)
    instances = list(iter_records(content.annotations))
    index = _AnnotationIndex(source, content, {instance.category_id for instance in instances})
    objects: dict[str, list[tuple[int, Instance]]] = defaultdict(list)
    for position, instance in enumerate(instances):
        record = f"annotations[{position}]" if instance.id is None else f"annotation {instance.id}"
        record = f"In {source.file}, {record}"
        label = index.get_label(instance.category_id, record)
        image_objects = objects[index.get_image(instance.image_id, record).name]
        if source.instances:
            label = IGNORE_INDEX if instance.iscrowd else len(image_objects) + 1
        image_objects.append((label, instance))

    missing_count = sum(not instance.has_segmentation for instance in instances)
    use_boxes = missing_count == len(instances)
    if missing_count:
        action = "Using their boxes" if use_boxes else "Skipping them"
        count = format_count(missing_count, "annotation")
        logger.warning("%s has %s without a segmentation. %s.", source.file, count, action)
    return {
        image.name: (partial(_render_labels, source, image, objects[image.name], use_boxes), None)
        for image in index.images.values()
    }, index.classes


def read_panoptic(source: AnnotationSource) -> Annotations:
    """Read segments from the PNGs in the directory `source.file` without its suffix."""
    content = coco_file.read_coco(source.file, coco_file.PanopticFile)
    annotations = list(iter_records(content.annotations))
    used_ids = {segment.category_id for record in annotations for segment in record.segments_info}
    index = _AnnotationIndex(source, content, used_ids)
    things = {category.id for category in iter_records(content.categories) if category.isthing}
    images = {}
    for annotation in annotations:
        record, segments = f"In {source.file}, annotation {annotation.file_name}", {}
        for position, segment in enumerate(annotation.segments_info):
            label = position if source.instances else index.get_label(segment.category_id, record)
            segments[segment.id] = (label, segment.category_id in things, segment.bbox)
        png = source.file.with_suffix("") / annotation.file_name
        name = index.get_image(annotation.image_id, record).name
        images[name] = partial(_read_labels, png, segments), partial(_read_segments, png, segments)
    return images, index.classes


def _render_labels(
    source: AnnotationSource,
    image: ImageRecord,
    objects: list[tuple[int, Instance]],
    use_boxes: bool,
    orientation: Orientation = "exif",
) -> Labels:
    from pycocotools import mask

    width, height = image.size or open_image(source.directory / image.name, orientation).image.size
    if width * height > MAX_PIXELS:
        raise AttncacheError(
            f"In {source.file}, {image.name} is {width}×{height}, which exceeds the limit of "
            f"{MAX_PIXELS // 10**6} megapixels. Tile or shrink it."
        )
    layers = []
    for label, instance in objects:
        try:
            shape = instance.get_box_polygon() if use_boxes else instance.decode_segmentation()
            if shape:
                rle = _to_rle(shape, height, width)
                area = parse_number(instance.area) or float(mask.area(rle))
                layers.append(((not instance.iscrowd, -area), label, rle))
        except (ValueError, OverflowError, msgspec.DecodeError) as error:
            record = "an annotation" if instance.id is None else f"annotation {instance.id}"
            raise AttncacheError(
                f"In {source.file}, {record} of {image.name} is invalid: {error}. Correct it."
            ) from None
    labels = np.full((height, width), 0 if source.instances else IGNORE_INDEX, np.uint16)
    for _, label, rle in sorted(layers, key=lambda layer: layer[0]):
        labels[mask.decode(rle) > 0] = label
    return labels


def _to_rle(shape: Rle | list[list[float]], height: int, width: int) -> dict[str, Any]:
    """Convert `shape` to a pycocotools RLE, with the bounds checks that its C code omits."""
    from pycocotools import mask

    if isinstance(shape, list):
        if max(max(map(abs, polygon)) for polygon in shape) > 100 * max(height, width):
            raise ValueError(f"its polygon lies far outside the {width}×{height} image")
        return mask.merge(mask.frPyObjects(shape, height, width))
    rows, columns = (int(parse_number(side)) for side in shape.size)
    if (rows, columns) != (height, width):
        raise ValueError(f"its RLE's size is {columns}×{rows}, but the image is {width}×{height}")
    runs = shape.decode_run_lengths()
    if sum(runs) != height * width or min(runs) < 0:
        raise ValueError(f"its RLE covers {sum(runs)} pixels, but the image has {height * width}")
    return mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)


def _read_segment_ids(path: Path, orientation: Orientation = "exif") -> NDArray[np.int32]:
    """Read the (H, W) segment ids of `path`, encoded as R + 256 G + 65536 B."""
    image = open_mask(path, orientation).image
    if image.mode in ("P", "RGB", "RGBA"):
        return pack_colours(np.asarray(image.convert("RGB"))[..., ::-1])
    return np.asarray(image, np.int32)


def _read_labels(path: Path, segments: dict[Any, Any], orientation: Orientation = "exif") -> Labels:
    ids, inverse = np.unique(_read_segment_ids(path, orientation), return_inverse=True)
    if unknown := set(ids.tolist()) - {0, *segments}:
        raise AttncacheError(f"{path} has unannotated segment id {min(unknown)}. Restore it.")
    labels = [segments[i][0] if i in segments else IGNORE_INDEX for i in ids.tolist()]
    return np.array(labels, np.uint16)[inverse]


def _read_segments(path: Path, segments: dict[Any, Any]) -> list[PanopticSegment]:
    ids = _read_segment_ids(path)
    return [PanopticSegment._make([*fields, ids == i]) for i, fields in segments.items()]
