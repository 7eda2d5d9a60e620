"""Pair images with their masks, predictions and offsets by name.

A file's name is its path relative to the searched directory, without the extension.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from pathlib import Path, PurePosixPath

from attncache.core.errors import AttncacheError
from attncache.core.io.paths import exists, is_dir
from attncache.core.io.walk import walk_files
from attncache.data.collection import IMAGE_SUFFIXES, MASK_STEM_SUFFIX, find_images

Suffixes = str | tuple[str, ...]


def find_images_by_name(
    images: str | Path | Iterable[str | Path], outputs: Iterable[Path] = ()
) -> dict[str, Path]:
    """Map names to the files in `images`. Directory searches exclude the directories `outputs`."""
    files: dict[str, Path] = {}
    excluded = {directory.resolve() for directory in outputs}
    for source in [images] if isinstance(images, str | Path) else images:
        path = Path(source).expanduser()
        if not exists(path):
            raise AttncacheError(f"{path} does not exist. Pass image files or directories.")
        is_directory = is_dir(path)
        collection = find_images(path if is_directory else [path])
        for image_id in collection.ids:
            file = collection.get_path(image_id)
            if not (is_directory and excluded and excluded.intersection(file.resolve().parents)):
                _add_file(files, image_id, file)
    return files


def find_files_by_name(directory: Path, suffixes: Suffixes = IMAGE_SUFFIXES) -> dict[str, Path]:
    """Map sorted names to files with `suffixes`, in any case. Duplicate links are included."""
    files: dict[str, Path] = {}
    if is_dir(directory):
        paths = walk_files(
            directory, lambda name: name.lower().endswith(suffixes), include_duplicate_links=True
        )
        for relative, path in sorted((p.relative_to(directory).as_posix(), p) for p in paths):
            _add_file(files, relative, path)
    return files


def find_masks_by_name(directory: Path, images: Iterable[Path]) -> dict[str, Path]:
    """Map names to the masks in `directory`, excluding `images`, which it may also contain."""
    resolve = cache(Path.resolve)
    image_paths = {resolve(path.parent) / path.name for path in images}
    files = find_files_by_name(directory).items()
    return {name: p for name, p in files if resolve(p.parent) / p.name not in image_paths}


def pair_files(
    files: Mapping[str, Path], directory: Path, suffixes: Suffixes = IMAGE_SUFFIXES
) -> dict[str, Path]:
    """Map each name in `files` to its matching file in `directory`, if there is one."""
    candidates = find_files_by_name(directory, suffixes)
    return {name: candidates[other] for name, other in pair_names(files, candidates).items()}


def pair_names(names: Collection[str], candidates: Iterable[str]) -> dict[str, str]:
    """Map each of `names`, in order, to its match in `candidates`, if there is one.

    Names match exactly; else case-insensitively, with `_mask` appended or Cityscapes'
    `_leftImg8bit` removed; else by basename. An inexact match must be unique.
    """
    others = set(candidates)
    pairs = {name: name for name in names if name in others}
    common_parents = set(map(_get_parent, names)) & set(map(_get_parent, others)) - {""}

    def is_parent_mismatch(name: str, other: str) -> bool:
        """A file in a subdirectory that both sides have can only match in that subdirectory."""
        parents = {_get_parent(name), _get_parent(other)}
        return len(parents) > 1 and bool(parents & common_parents)

    for key in (_normalise_name, _get_basename):
        for ending in ("", MASK_STEM_SUFFIX):
            if len(pairs) == len(names):
                break
            paired, others_by_key = set(pairs.values()), _index_by_unique_key(others, key)
            for name_key, name in _index_by_unique_key(names, key).items():
                other = others_by_key.get(name_key + ending)
                if other and other not in paired and not is_parent_mismatch(name, other):
                    pairs.setdefault(name, other)
    return {name: pairs[name] for name in names if name in pairs}


def _add_file(files: dict[str, Path], relative: str, path: Path) -> None:
    existing = files.setdefault(PurePosixPath(relative).with_suffix("").as_posix(), path)
    if existing != path:
        raise AttncacheError(f"{existing} and {path} have the same stem. Rename or remove one.")


def _index_by_unique_key(names: Collection[str], key: Callable[[str], str]) -> dict[str, str]:
    """Map `key(name)` to each of `names` whose key is unique."""
    counts = Counter(map(key, names))
    return {key(name): name for name in names if counts[key(name)] == 1}


def _normalise_name(name: str) -> str:
    return name.casefold().removesuffix("_leftimg8bit")


def _get_basename(name: str) -> str:
    return _normalise_name(name).rpartition("/")[2]


def _get_parent(name: str) -> str:
    return _normalise_name(name).rpartition("/")[0]
