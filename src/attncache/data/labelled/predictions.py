"""Read a directory of predicted label maps as a benchmark's class indices."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from attncache.core.errors import AttncacheError
from attncache.core.io.paths import is_dir, is_file
from attncache.core.settings import Orientation
from attncache.data.labelled.classes import Classes, build_label_lookup, parse_classes
from attncache.data.labelled.labels import (
    IGNORE_INDEX,
    Labels,
    LabelTable,
    MaskReader,
    build_identity_table,
)
from attncache.data.pairing import pair_files

CLASSES_FILE = "classes.txt"
MASKS_DIRECTORY = "masks"


@dataclass(frozen=True)
class PredictionDirectory:
    """One predicted PNG per benchmark image, keyed by image name."""

    paths: dict[str, Path]
    masks: MaskReader

    def read_mask(self, name: str, orientation: Orientation) -> Labels:
        return self.masks.read_mask(self.paths[name], orientation)


def open_predictions(
    directory: Path, images: Mapping[str, Path], classes: Classes
) -> PredictionDirectory:
    """Find the prediction for each of `images` in `directory`, such as the `--out` of `segment`.

    Values are indices into `classes`, unless a classes.txt is in `directory` or beside a `masks`
    directory. Then they are indices into that file, and are mapped to `classes` by name.
    """
    if is_file(directory / CLASSES_FILE) and is_dir(directory / MASKS_DIRECTORY):
        directory /= MASKS_DIRECTORY
    paths = pair_files(images, directory, ".png")
    if missing := [name for name in images if name not in paths]:
        raise AttncacheError(f"There is no prediction {directory / missing[0]}.png. Add it.")
    resolved = directory.resolve()
    candidates = [directory / CLASSES_FILE]
    if resolved.name == MASKS_DIRECTORY:
        candidates.append(resolved.parent / CLASSES_FILE)
    file = next((file for file in candidates if is_file(file)), None)
    table = build_identity_table(len(classes)) if file is None else _map_by_name(file, classes)
    return PredictionDirectory(paths, MaskReader(paths.values(), table))


def _map_by_name(file: Path, classes: Classes) -> LabelTable:
    """Map each line index of `file` to the index in `classes` with that name or synonym."""
    fallback = ("background", IGNORE_INDEX)  # applies if `classes` has no background
    synonyms = [(alias, label) for label, aliases in enumerate(classes) for alias in aliases[1:]]
    find_label = build_label_lookup(classes, fallback, *synonyms)
    predicted = parse_classes(file)
    table = build_identity_table(len(predicted))
    for value, aliases in enumerate(predicted):
        labels = [label for label in map(find_label, aliases) if label is not None]
        if not labels:
            names = [name for name, *_ in classes]
            suggestions = ", ".join(map(repr, get_close_matches(aliases[0], names) or names[:3]))
            same_count = len(predicted) == len(classes)
            other_fix = f", or if the order is the same pass --classes {file}" if same_count else ""
            raise AttncacheError(
                f"{file} has {aliases[0]!r}, which is not a benchmark class such as {suggestions}. "
                f"Append the benchmark's name to that line after a semicolon{other_fix}."
            )
        table[value] = labels[0]
    return table
