"""Built-in class names, and the parsing of user-defined class lists."""

import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from pathlib import Path

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.data.labelled.class_files import (
    clean_class_name,
    is_json_text,
    parse_json_classes,
    read_class_file,
)

MAX_CLASSES = 10_000

Classes = list[tuple[str, ...]]
"""For each class, its name and then any synonyms."""
ClassesLike = str | Path | Iterable[str]


@cache
def _load_builtin_names() -> dict[str, str]:
    return tomllib.loads((files("attncache.data.labelled") / "classes.toml").read_text())


def get_builtin_classes(key: str) -> Classes:
    return [(name.strip(),) for name in _load_builtin_names()[key].split(",")]


def get_background_class(key: str | None = None) -> Classes:
    """Return the class `background`, with the built-in prompts `key` as its synonyms."""
    prompts = get_builtin_classes(key) if key else []
    return [("background", *(prompt for (prompt,) in prompts))]


def is_builtin_background(names: Sequence[str]) -> bool:
    """Return whether `names` is a built-in background class, whose name is not a prompt."""
    keys = ("voc-background", "coco-background")
    return any([names] == get_background_class(key) for key in keys)


def parse_classes(classes: ClassesLike, source: str = "the class list") -> Classes:
    """Parse `classes`: names, "cat, dog" or a file. `;` adds synonyms. Errors cite `source`."""
    if isinstance(classes, str | Path):
        source = str(classes) if resolve_class_file(classes) else "--classes"
    parsed = _split_classes(classes)
    if not 2 <= len(parsed) <= MAX_CLASSES:
        raise AttncacheError(
            f"{source} has {format_count(len(parsed), 'class', 'classes')}, expected 2 to "
            f"{MAX_CLASSES}. Separate classes with commas or newlines, not semicolons."
        )
    first_indices: dict[str, int] = {}
    for index, synonyms in enumerate(parsed):
        if first_indices.setdefault(synonyms[0].casefold(), index) != index:
            raise AttncacheError(f"{source} has {synonyms[0]!r} twice. Remove or rename one.")
    return parsed


def parse_cue(cue: ClassesLike, classes: Classes) -> list[int]:
    """Return the indices of the `classes` that `cue` lists by name or synonym, possibly none."""
    labels = {name.casefold(): label for label, synonyms in enumerate(classes) for name in synonyms}
    labels |= {synonyms[0].casefold(): label for label, synonyms in enumerate(classes)}
    names = [name for synonyms in _split_classes(cue) for name in synonyms]
    if unknown := [name for name in names if name.casefold() not in labels]:
        suggestions = get_close_matches(unknown[0].casefold(), labels) or list(labels)[:3]
        raise AttncacheError(
            f"The cue {unknown[0]!r} is not one of the classes, such as "
            f"{', '.join(map(repr, suggestions))}. Check its spelling."
        )
    return sorted({labels[name.casefold()] for name in names})


def has_background(classes: Classes) -> bool:
    return classes[0][0].casefold() == "background"


def resolve_class_file(classes: ClassesLike | None) -> Path | None:
    """Return the path in `classes`, or None if it contains the names themselves."""
    if isinstance(classes, str) and re.search(r"\.(txt|csv|tsv|names|json)$", classes, re.I):
        classes = Path(classes)
    return classes.expanduser() if isinstance(classes, Path) else None


def build_label_lookup(classes: Classes, *aliases: tuple[str, int]) -> Callable[[str], int | None]:
    """Build a name-to-label function. `classes` override the (name, label) pairs `aliases`.

    Spaces and punctuation are ignored unless they distinguish names: "Potted plant" matches
    "pottedplant", but "ER+" and "ER-" stay distinct.
    """
    labels = [*aliases, *((synonyms[0], label) for label, synonyms in enumerate(classes))]
    exact = {name.casefold(): label for name, label in labels}
    normalised = {_normalise_name(name): label for name, label in labels}
    return lambda name: exact.get(name.casefold(), normalised.get(_normalise_name(name)))


def _normalise_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())) or name


def _split_classes(classes: ClassesLike) -> Classes:
    if file := resolve_class_file(classes):
        names = [entry.names for entry in read_class_file(file)]
    elif isinstance(classes, str) and is_json_text(classes):
        names = [entry.names for entry in parse_json_classes("--classes", classes)]
    elif isinstance(classes, str | Path):
        names = re.split(r"[,\n]", str(classes))
    else:
        names = list(classes)
    groups = (tuple(filter(None, map(clean_class_name, name.split(";")))) for name in names)
    # labelme assigns index −1 to __ignore__, and writes _background_.
    parsed = [synonyms for synonyms in groups if synonyms and synonyms != ("__ignore__",)]
    if parsed and re.fullmatch("_+background_+", parsed[0][0], re.I):
        parsed[0] = ("background", *parsed[0][1:])
    return parsed
