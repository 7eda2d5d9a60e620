"""Readers of labelled datasets in their published directory layouts.

Label conventions follow mmsegmentation's converters and ProxyCLIP, as DeCLIP's evaluation does.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from attncache.core.errors import AttncacheError
from attncache.core.io.paths import is_dir, is_file
from attncache.data.labelled import coco, directories
from attncache.data.labelled.classes import (
    Classes,
    ClassesLike,
    get_background_class,
    get_builtin_classes,
    parse_classes,
)
from attncache.data.labelled.directories import find_first_existing, open_labelled_directory
from attncache.data.labelled.labels import (
    IGNORE_INDEX,
    INSTANCE_ID_TABLE,
    RAW_IGNORE_INDEX,
    LabelReader,
    Labels,
    LabelTable,
    MaskReader,
    build_identity_table,
    build_label_table,
    read_mask,
)
from attncache.data.pairing import find_images_by_name, pair_files

SPLITS = ("val", "train")
AUGMENTED_SPLIT = "train_aug"
"""VOC's training images together with SBD's."""

_COCO_UNUSED = (11, 25, 28, 29, 44, 65, 67, 68, 70, 82, 90)
_COCO_THINGS = [raw for raw in range(91) if raw not in _COCO_UNUSED]
_COCO_STUFF = range(91, 182)
_CITYSCAPES = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_CONTEXT = (
    2, 9, 18, 19, 22, 23, 25, 31, 33, 34, 44, 45, 46, 59, 65, 68, 72, 80, 85, 98, 104, 105, 113,
    115, 144, 158, 159, 162, 187, 189, 207, 220, 232, 258, 259, 260, 284, 295, 296, 308, 324, 326,
    347, 349, 354, 355, 360, 366, 368, 397, 415, 416, 420, 424, 427, 440, 445, 454, 458,
)  # fmt: skip


class BenchmarkSample(NamedTuple):
    """One image of a dataset, with the readers of its annotation."""

    name: str
    """The path relative to the image directory, without the extension."""
    image: Path
    labels: LabelReader | None
    segments: coco.SegmentReader | None = None


class Benchmark(NamedTuple):
    samples: list[BenchmarkSample]
    classes: Classes
    """Empty for a `folder` benchmark without a class list."""


PathsByName = Mapping[str, Path]
MaskPatterns = Mapping[str, LabelTable]
"""Maps mask path patterns, with `{}` for the image name, to their label tables."""


def open_benchmark(
    name: str,
    root: str | Path,
    split: str = "val",
    classes: ClassesLike | None = None,
    instances: bool = False,
) -> Benchmark:
    """List the samples of `split`, or raise `FileNotFoundError` for a path missing from `root`.

    Args:
        classes: Class names that replace the benchmark's.
        instances: Whether labels are per-image instance ids instead of class indices.
    """
    name, root = name.lower(), Path(root).expanduser()
    if name not in (choices := [*BENCHMARKS, "folder"]):
        raise AttncacheError(f"Unknown --benchmark {name!r}. Choose from {', '.join(choices)}.")
    splits = (*SPLITS, AUGMENTED_SPLIT) if name in ("voc20", "voc21") else SPLITS
    if split not in splits:
        raise AttncacheError(f"Unknown --split {split!r}. Choose {' or '.join(splits)}.")
    if name == "folder":
        return _open_directory(root, split, classes, instances)
    if instances and name not in _INSTANCES:
        raise AttncacheError(f"{name} has no instances. Use {', '.join(_INSTANCES)} or folder.")
    names = None if classes is None else parse_classes(classes)
    if name in _COCO_FILES:
        return _open_coco_file(root, split, _COCO_FILES[name], names, instances)
    if instances:
        return Benchmark(_INSTANCE_MASKS[name](root, split).samples, [])
    samples, builtin = _CLASS_MASKS[name](root, split)
    if names and len(names) != len(builtin):
        raise AttncacheError(
            f"--classes has {len(names)} classes, expected {len(builtin)} for {name}. For custom "
            "classes, use --benchmark folder."
        )
    return Benchmark(samples, names or builtin)


def _find_root(root: Path, *names: str) -> Path:
    """Return the first of `names` that is a subdirectory of `root`, else `root`."""
    return next((root / name for name in names if is_dir(root / name)), root)


def _pair_masks(root: Path, images: PathsByName, masks: MaskPatterns) -> list[BenchmarkSample]:
    def find_reader(name: str) -> LabelReader | None:
        paths = ((root / pattern.replace("{}", name), labels) for pattern, labels in masks.items())
        return next((partial(read_mask, *mask) for mask in paths if is_file(mask[0])), None)

    return [BenchmarkSample(name, image, find_reader(name)) for name, image in images.items()]


def _list_voc_images(root: Path, *lists: str) -> dict[str, Path]:
    names = directories.read_split_names(find_first_existing(root, *lists))
    return {name: root / "JPEGImages" / f"{name}.jpg" for name in names}


def _build_samples(
    images: PathsByName, masks: PathsByName, read: Callable[..., Labels]
) -> list[BenchmarkSample]:
    readers = {name: partial(read, path) for name, path in masks.items()}
    return [BenchmarkSample(name, image, readers.get(name)) for name, image in images.items()]


def _build_background_table(class_count: int, background: bool) -> LabelTable:
    """Build the table for masks with background 0 and classes 1 to `class_count`."""
    if background:
        return build_label_table(range(class_count + 1))
    return build_label_table(range(1, class_count + 1), {0: IGNORE_INDEX})


def _open_voc(root: Path, split: str, background: bool, instances: bool = False) -> Benchmark:
    root = _find_root(root, "VOCdevkit/VOC2012", "VOC2012")
    lists = [f"ImageSets/Segmentation/{split}.txt"]
    if split == AUGMENTED_SPLIT:
        prefixes = ("ImageSets/Segmentation/", "ImageSets/SegmentationAug/", "list/", "")
        lists = [f"{prefix}{name}.txt" for prefix in prefixes for name in (split, "trainaug")]
    images = _list_voc_images(root, *lists)
    if instances:
        patterns = {"SegmentationObject/{}.png": INSTANCE_ID_TABLE}
        return Benchmark(_pair_masks(root, images, patterns), [])
    # VOC's masks are more accurate than SBD's, so they take precedence.
    masks = pair_files(images, root / "SegmentationClassAug", ".png")
    masks |= pair_files(images, root / "SegmentationClass", ".png")
    read = MaskReader(masks.values(), _build_background_table(20, background)).read_mask
    leading = get_background_class("voc-background") if background else []
    return Benchmark(_build_samples(images, masks, read), leading + get_builtin_classes("voc"))


def _open_context(root: Path, split: str, background: bool) -> Benchmark:
    root = _find_root(root, "VOCdevkit/VOC2010", "VOC2010")
    lists = (f"ImageSets/{kind}/{split}.txt" for kind in ("SegmentationContext", "Main"))
    others = dict.fromkeys(range(460), 0 if background else IGNORE_INDEX)
    masks = {
        "SegmentationClassContext/{}.png": _build_background_table(59, background),
        "trainval/{}.mat": build_label_table([0, *_CONTEXT] if background else _CONTEXT, others),
    }
    samples = _pair_masks(root, _list_voc_images(root, *lists), masks)
    leading = get_background_class() if background else []
    return Benchmark(samples, leading + get_builtin_classes("context"))


def _open_ade(root: Path, split: str) -> Benchmark:
    root = _find_root(root, "ADEChallengeData2016")
    split = "validation" if split == "val" else "training"
    masks = {f"annotations/{split}/{{}}.png": _build_background_table(150, background=False)}
    images = find_images_by_name(find_first_existing(root, f"images/{split}"))
    return Benchmark(_pair_masks(root, images, masks), get_builtin_classes("ade"))


def _open_cityscapes(root: Path, split: str, instances: bool = False) -> Benchmark:
    root, mask = _find_root(root, "cityscapes"), f"gtFine/{split}/{{}}_gtFine_"
    void = dict.fromkeys(range(34), IGNORE_INDEX)
    masks = {
        mask + "labelIds.png": build_label_table(_CITYSCAPES, void),
        mask + "labelTrainIds.png": build_label_table(range(19)),
    }
    if instances:  # ids 0 to 23 are stuff, and 24 to 33 are crowds
        others = dict.fromkeys(range(24), 0) | dict.fromkeys(range(24, 34), IGNORE_INDEX)
        masks = {mask + "instanceIds.png": build_label_table([0, *range(24_000, 34_000)], others)}
    paths = find_images_by_name(find_first_existing(root, f"leftImg8bit/{split}"))
    images = {name.removesuffix("_leftImg8bit"): path for name, path in paths.items()}
    return Benchmark(_pair_masks(root, images, masks), get_builtin_classes("cityscapes"))


def _open_coco_maps(root: Path, split: str, objects: bool) -> Benchmark:
    if objects:  # things count from 1; stuff and unlabelled pixels are the background
        raw = build_label_table([RAW_IGNORE_INDEX, *_COCO_THINGS], dict.fromkeys(_COCO_STUFF, 0))
        tables = {"": raw, "_instanceTrainIds": build_label_table(range(81))}
        classes = get_background_class("coco-background") + get_builtin_classes("coco-things")
    else:
        raw = build_label_table([*_COCO_THINGS, *_COCO_STUFF])
        tables = {"": raw, "_labelTrainIds": build_label_table(range(171))}
        classes = get_builtin_classes("coco-stuff")
    masks = {
        f"{directory}/{split}2017/{{}}{suffix}.png": labels
        for directory in ("annotations", "stuffthingmaps", "stuffthingmaps_trainval2017")
        for suffix, labels in tables.items()
    }
    root = _find_root(root, "coco-stuff164k", "coco_stuff164k", "coco")
    images = find_images_by_name(find_first_existing(root, f"images/{split}2017", f"{split}2017"))
    return Benchmark(_pair_masks(root, images, masks), classes)


def _open_coco_file(
    root: Path, split: str, kind: str, names: Classes | None, instances: bool
) -> Benchmark:
    file, directory = directories.find_coco_files(_find_root(root, "coco"), split, kind)
    read = coco.read_instances if kind == "instances" else coco.read_panoptic
    images, classes = read(coco.AnnotationSource(file, directory, names, instances))
    samples = [
        BenchmarkSample(n.rpartition(".")[0], directory / n, *images[n]) for n in sorted(images)
    ]
    return Benchmark(samples, classes)


def _open_directory(
    root: Path, split: str, classes: ClassesLike | None, instances: bool
) -> Benchmark:
    images, masks, names, colours = open_labelled_directory(root, split, classes, instances)
    table = build_identity_table(len(names) or RAW_IGNORE_INDEX)
    reader = MaskReader(masks.values(), table, colours)
    read = partial(read_mask, table=INSTANCE_ID_TABLE) if instances else reader.read_mask
    return Benchmark(_build_samples(images, masks, read), names)


_CLASS_MASKS: dict[str, Callable[[Path, str], Benchmark]] = {
    "voc20": partial(_open_voc, background=False),
    "voc21": partial(_open_voc, background=True),
    "coco-stuff": partial(_open_coco_maps, objects=False),
    "coco-object": partial(_open_coco_maps, objects=True),
    "ade150": _open_ade,
    "context59": partial(_open_context, background=False),
    "context60": partial(_open_context, background=True),
    "cityscapes": _open_cityscapes,
}
_INSTANCE_MASKS: dict[str, Callable[[Path, str], Benchmark]] = {
    "voc20": partial(_open_voc, background=True, instances=True),
    "voc21": partial(_open_voc, background=True, instances=True),
    "cityscapes": partial(_open_cityscapes, instances=True),
}
_COCO_FILES = {"coco-things": "instances", "coco-regions": "panoptic"}
BENCHMARKS = (*_CLASS_MASKS, *_COCO_FILES)
_INSTANCES = (*_INSTANCE_MASKS, *_COCO_FILES)
