"""Parse class files: one name per line, tables with a header, CVAT label maps and JSON.

A class index is a position, so one stray line or column would shift every label. Ambiguous input
therefore raises an error.
"""

import csv
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from attncache.core.errors import AttncacheError
from attncache.core.io.files import read_text
from attncache.data.labelled.labels import RAW_IGNORE_INDEX, Colour

_NAME_HEADER = re.compile(r"(class|label|category|categorie|name)(e?s)?([ _]?names?)?", re.I)
_INDEX_HEADER = re.compile(r"((class|label|category|pixel)[ _]?)?(id|idx|index|value)", re.I)
_TITLE = re.compile(r".*:|sep=.?|```.*")  # also Excel's delimiter hint and Markdown fences
_COLOUR_HEADERS = (["r", "g", "b"], ["red", "green", "blue"])
_LABEL_MAP_LINE = re.compile(r"([^:]+):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::.*)?")
_NUMBER_OR_COLOUR = re.compile(r"[-(\[\s]*[\d.\s]+[)\]]?|#[0-9a-f]{6}", re.I)


class ClassEntry(NamedTuple):
    names: str
    """The class name and any synonyms, separated by semicolons."""
    colour: Colour | None = None


class _Line(NamedTuple):
    path: Path
    number: int
    text: str

    def make_error(self, problem: str) -> AttncacheError:
        return AttncacheError(f"Line {self.number} of {self.path}, {self.text[:60]!r}, {problem}.")


def clean_class_name(name: str) -> str:
    """Strip quotes from `name`, and collapse its whitespace."""
    return " ".join(name.strip().strip("\"'“”‘’").split())


def read_class_file(path: Path) -> list[ClassEntry]:
    """Read the classes of `path`, ordered by class index."""
    if not path.is_file():
        raise AttncacheError(f"The class list {path} does not exist. Write one name per line.")
    text = read_text(path)
    if path.suffix.lower() == ".json" or is_json_text(text):
        return parse_json_classes(path, text)
    lines = [_Line(path, n, s.strip().rstrip(",;\t ")) for n, s in enumerate(text.split("\n"), 1)]
    if not (lines := [line for line in lines if clean_class_name(line.text)[:1] not in ("", "#")]):
        return []
    texts = [clean_class_name(line.text) for line in lines]
    if any(_LABEL_MAP_LINE.fullmatch(text) or text.endswith("::") for text in texts):
        return [_parse_label_map_line(line) for line in lines]
    if (entries := _parse_table(*lines)) is not None:
        return entries
    return [ClassEntry(names) for names in _parse_name_list(lines)]


def _parse_name_list(lines: list[_Line]) -> list[str]:
    first = clean_class_name(lines[0].text)
    gaps = [later.number - earlier.number for earlier, later in pairwise(lines)]
    is_separate = len(gaps) > 1 and gaps[0] > 1 and max(gaps[1:]) == 1
    if is_separate or any(p.fullmatch(first) for p in (_TITLE, _NAME_HEADER, _INDEX_HEADER)):
        raise lines[0].make_error(
            "may be a title or header. If so, start it with #; otherwise list the classes as JSON"
        )
    if len(lines) == 1:
        return re.split(r"[,\t]", lines[0].text)
    is_numbered = all(re.match(r"\d+[\s.:;)-]", line.text) for line in lines)
    is_spreadsheet = lines[0].path.suffix.lower() in (".csv", ".tsv")
    for line in lines:
        cells = [clean_class_name(cell) for cell in re.split("[,;]", line.text)]
        has_header = line is lines[0] and any(map(_NAME_HEADER.fullmatch, cells))
        has_numbers = len(cells) > 1 and any(map(_NUMBER_OR_COLOUR.fullmatch, cells))
        has_columns = "," in line.text and (is_spreadsheet or has_header)
        if line.text.startswith('"') and line.text.count('"') % 2:
            raise line.make_error("has an unclosed quote. Write each class on one line")
        if is_numbered or has_numbers or has_columns or "\t" in line.text:
            raise line.make_error(
                "has a number or several columns. Write one class per line, with ; between "
                "synonyms, or start with the header `id,name`"
            )
    return [line.text.replace(",", ";") for line in lines]  # SCLIP separates synonyms by commas


def _parse_label_map_line(line: _Line) -> ClassEntry:
    match = _LABEL_MAP_LINE.fullmatch(clean_class_name(line.text))
    if match is None or max(colour := tuple(map(int, match.groups()[1:]))) > 255:
        raise line.make_error("does not match the label map format name:R,G,B. Correct it")
    return ClassEntry(match[1], colour)


def _parse_table(header: _Line, *lines: _Line) -> list[ClassEntry] | None:
    """Return None unless `header` has a name column, and an index column or RGB columns."""
    delimiter = max(",;\t", key=header.text.count)

    def split_cells(line: _Line) -> list[str]:
        (cells,) = csv.reader([line.text[:10_000]], delimiter=delimiter, skipinitialspace=True)
        return [clean_class_name(cell) for cell in cells]

    columns = [cell.lower() for cell in split_cells(header)]
    name_column = next(filter(_NAME_HEADER.fullmatch, columns), None)
    index_column = next(filter(_INDEX_HEADER.fullmatch, columns), None)
    channels = next((rgb for rgb in _COLOUR_HEADERS if set(rgb) <= set(columns)), [])
    if name_column is None or not (index_column or channels):
        return None
    entries = []
    for row_index, line in enumerate(lines):
        try:
            cells = split_cells(line)
            row = dict(zip(columns[: len(cells)], cells, strict=True))
            colour = tuple(bytes(_parse_integer(row[channel]) for channel in channels)) or None
            index = _parse_integer(row[index_column]) if index_column else row_index
            entries.append((index, ClassEntry(row[name_column], colour)))
        except (KeyError, ValueError):
            raise line.make_error("does not match the header. Correct or remove it") from None
    return _sort_by_index(header.path, entries)


def is_json_text(text: str) -> bool:
    """Return whether `text` starts with a JSON array or object, unlike the name `[cat]`."""
    return re.match(r"""\s*[\[{]\s*["'\[{]""", text) is not None


def parse_json_classes(source: Path | str, text: str) -> list[ClassEntry]:
    """Parse `text`: an array of names, or an object from index to name or from name to index."""
    try:
        content = json.loads(text, object_pairs_hook=tuple)  # a dict would hide duplicate keys
    except json.JSONDecodeError as error:
        raise AttncacheError(f"{source} is not valid JSON: {error}. Correct it.") from None
    with suppress(ValueError, TypeError):
        if isinstance(content, list):
            pairs = list(enumerate(content))
        elif all(re.fullmatch(r"-?\d+", key) for key, _ in content):
            pairs = [(int(key), name) for key, name in content]
        else:
            pairs = [(_parse_integer(index), name) for name, index in content]
        if all(isinstance(name, str) for _, name in pairs):
            return _sort_by_index(source, [(index, ClassEntry(name)) for index, name in pairs])
    raise AttncacheError(
        f'{source} is not a class list. Expected ["cat", "dog"], {{"0": "cat", "1": "dog"}} or '
        '{"cat": 0, "dog": 1}, at the top level.'
    )


def _parse_integer(value: Any) -> int:
    if not float(value).is_integer():
        raise ValueError
    return int(float(value))


def _sort_by_index(source: Path | str, pairs: Iterable[tuple[int, ClassEntry]]) -> list[ClassEntry]:
    """Sort (index, entry) `pairs`, dropping the ignore indices. The others must be contiguous."""
    entries: list[ClassEntry] = []
    for index, entry in sorted(pairs, key=lambda pair: pair[0]):
        if index == -1 or (index == RAW_IGNORE_INDEX and len(entries) < RAW_IGNORE_INDEX):
            continue
        if index != len(entries) or not clean_class_name(entry.names):
            raise AttncacheError(
                f"{source} has {entry.names!r} as class {index}, expected a name for class "
                f"{len(entries)}. Name each mask value once, starting at 0."
            )
        entries.append(entry)
    return entries
