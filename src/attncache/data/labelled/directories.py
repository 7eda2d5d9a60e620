"""Find the images, masks and classes of datasets exported by annotation tools."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from attncache.core.errors import AttncacheError
from attncache.core.io.files import read_text
from attncache.core.io.paths import exists, is_dir, is_file
from attncache.core.io.walk import walk_files
from attncache.data.collection import IMAGE_SUFFIXES, MASK_STEM_SUFFIX
from attncache.data.labelled.class_files import clean_class_name, read_class_file
from attncache.data.labelled.classes import (
    Classes,
    ClassesLike,
    build_label_lookup,
    parse_classes,
    resolve_class_file,
)
from attncache.data.labelled.labels import IGNORE_INDEX, Colour
from attncache.data.pairing import (
    find_files_by_name,
    find_images_by_name,
    find_masks_by_name,
    pair_names,
)

_SPLIT_NAMES = {"val": ("val", "valid", "validation"), "train": ("train", "training")}
_CLASS_FILES = (
    *("classes.txt", "classes.json", "class_names.txt", "labels.txt"),
    *("_classes.csv", "class_dict.csv", "labelmap.txt"),
)
_LABEL_MAPS = ("labelmap.txt", "class_dict.csv")


class LabelledDirectory(NamedTuple):
    """Images and masks by name, the classes, and the label of each mask colour."""

    images: dict[str, Path]
    masks: dict[str, Path]
    classes: Classes
    colours: dict[Colour, int]


def find_first_existing(root: Path, *candidates: str) -> Path:
    """Return the first of `candidates` that exists in `root`, or raise `FileNotFoundError`."""
    for candidate in candidates:
        if exists(root / candidate):
            return root / candidate
    raise FileNotFoundError(f"{root} does not contain {' or '.join(candidates)}")


def read_split_names(file: Path) -> list[str]:
    """Read the image names of a VOC split. A line is a name, or an image and a mask path."""
    names = []
    lines = read_text(file).replace("\\", "/").replace('"', "").split("\n")
    for line in filter(None, map(str.strip, lines)):
        first = line.split()[0]
        if first.lower().endswith(IMAGE_SUFFIXES) and "JPEGImages/" in first:
            line = str(PurePosixPath(first.rpartition("JPEGImages/")[2]).with_suffix(""))
        names.append(line)
    return names


def find_coco_files(root: Path, split: str, kind: str) -> tuple[Path, Path]:
    """Find the annotation file and image directory in a COCO, Roboflow or CVAT layout."""
    candidates = {f"annotations/{kind}_{split}2017.json": [f"images/{split}2017", f"{split}2017"]}
    for name in (*_list_split_aliases(split), "default"):
        candidates[f"annotations/{kind}_{name}.json"] = [f"images/{name}", name, "images"]
        if kind == "instances":
            candidates[f"{name}/_annotations.coco.json"] = [name]
    if kind == "instances":
        candidates["_annotations.coco.json"] = ["."]
    for file, directories in candidates.items():
        if is_file(root / file):
            return root / file, find_first_existing(root, *directories)
    raise FileNotFoundError(f"{root} does not contain {next(iter(candidates))}")


def open_labelled_directory(
    root: Path, split: str, classes: ClassesLike | None, instances: bool
) -> LabelledDirectory:
    """Read `images/` and `masks/`, the VOC layout, or images beside their `_mask` files.

    Each layout may be in a subdirectory of `root` named after `split`.
    """
    split_root = root
    if not (is_dir(root / "images") or is_dir(root / "JPEGImages")):
        split_root = _find_split_directory(root, split)
    if is_dir(split_root / "JPEGImages") and not is_dir(split_root / "images"):
        kind = "SegmentationObject" if instances else "SegmentationClass"
        mask_directory = find_first_existing(split_root, f"{kind}PNG", kind, f"{kind}Aug")
        images = _filter_by_split(find_images_by_name(split_root / "JPEGImages"), split_root, split)
    elif is_dir(split_root / "images"):
        mask_directory = find_first_existing(split_root, "masks")
        images = find_images_by_name(split_root / "images")
    elif _has_adjacent_masks(split_root):
        mask_directory, images = split_root, find_images_by_name(split_root)
    else:
        raise FileNotFoundError(
            f"{split_root} has neither images/ and masks/, JPEGImages/ and SegmentationClass/, "
            "nor NAME_mask.png files"
        )
    candidates = find_masks_by_name(mask_directory, images.values())
    masks = {name: candidates[mask] for name, mask in pair_names(images, candidates).items()}

    files = [directory / name for directory in (split_root, root) for name in _CLASS_FILES]
    files = [file for file in files if exists(file)]
    if classes is None and not files:
        return LabelledDirectory(images, masks, [], {})
    names = parse_classes(files[0] if classes is None else classes)
    label_maps = resolve_class_file(classes), *(file for file in files if file.name in _LABEL_MAPS)
    colours = (_read_colour_map(file, names) for file in label_maps if file)
    return LabelledDirectory(images, masks, names, next(filter(None, colours), {}))


def _has_adjacent_masks(directory: Path) -> bool:
    files = walk_files(directory, include_duplicate_links=True) if is_dir(directory) else ()
    stems = {file.stem.casefold() for file in files}
    return any(stem + MASK_STEM_SUFFIX in stems for stem in stems)


def _list_split_aliases(*splits: str) -> list[str]:
    names = (name for split in splits for name in _SPLIT_NAMES[split])
    return [alias for name in names for alias in (name, name.title())]


def _find_split_directory(root: Path, split: str) -> Path:
    """Return the subdirectory for `split`, or `root` if it has none for any split."""
    if not any(is_dir(root / name) for name in _list_split_aliases(*_SPLIT_NAMES)):
        return root
    return find_first_existing(root, *_list_split_aliases(split))


def _filter_by_split(images: Mapping[str, Path], root: Path, split: str) -> dict[str, Path]:
    """Select the `images` in the list for `split`, or all if `root` has no split lists."""
    lists = root / "ImageSets/Segmentation"
    if not (subsets := find_files_by_name(lists, ".txt")):
        return dict(images)
    if len(subsets) == 1 and subsets.keys().isdisjoint(_list_split_aliases(*_SPLIT_NAMES)):
        (file,) = subsets.values()  # CVAT names it after the task's subset
    else:
        candidates = (f"{name}.txt" for name in (*_list_split_aliases(split), "default"))
        file = find_first_existing(lists, *candidates)
    names = read_split_names(file)
    aliases = {name + path.suffix: name for name, path in images.items()}
    aliases |= {name: name for name in images}
    matches = {name: aliases[alias] for name, alias in pair_names(names, aliases).items()}
    if missing := [name for name in names if name not in matches]:
        raise AttncacheError(f"{file} lists {missing[0]}, not in JPEGImages. Restore or remove it.")
    return {name: images[name] for name in matches.values()}


def _read_colour_map(file: Path, classes: Classes) -> dict[Colour, int]:
    """Map the colours in `file` to `classes` by name, or by index if `classes` renames them."""
    if not (entries := [(names, colour) for names, colour in read_class_file(file) if colour]):
        return {}
    file_classes, find_label = (parse_classes(file), build_label_lookup(classes))
    labels = [find_label(synonyms[0]) for synonyms in file_classes]
    if None in labels:
        is_reordered = any(label not in (None, index) for index, label in enumerate(labels))
        if is_reordered or len(file_classes) != len(classes):
            raise AttncacheError(
                f"{file} has the class {file_classes[labels.index(None)][0]!r}, which is not in "
                "the class list. Use the same names, or new names in the same order."
            )
        find_label = build_label_lookup(file_classes)
    colours: dict[Colour, int] = {}
    for names, colour in entries:
        label = find_label(clean_class_name(names.partition(";")[0]))
        if label is None:  # __ignore__
            label = IGNORE_INDEX
        if colours.setdefault(colour, label) != label:
            raise AttncacheError(
                f"{file} assigns the duplicate colour {colour} to {names!r}. Use a "
                "unique colour per class, and export the masks again."
            )
    return colours
