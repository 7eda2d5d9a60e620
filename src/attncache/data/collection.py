"""List the images of a directory, tar shards, a COCO or LVIS file, or a path list."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.io.files import read_text
from attncache.core.io.paths import exists, is_dir, is_file
from attncache.core.io.walk import walk_files
from attncache.data.coco_file import check_unique_ids, stream_images
from attncache.data.shards import find_member, list_sample_images

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".jp2", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm"),
)
MASK_STEM_SUFFIX = "_mask"
"""`cat_mask.png` is the mask of `cat.jpg`."""
_SHARD_SUFFIX = ".tar"
_INPUT_SUFFIXES = (*IMAGE_SUFFIXES, _SHARD_SUFFIX)
_ARCHIVE_SUFFIXES = (".zip", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")

Images = str | Path | Iterable[str | Path]
Size = tuple[int, int]
Entry = tuple[str, Size | None]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageCollection:
    """Images under `root`. An id is the path relative to `root`, with `/` separators."""

    root: Path
    sizes: dict[str, Size | None]
    """Maps each id, in order, to its annotated (width, height) or None."""

    @property
    def ids(self) -> list[str]:
        return list(self.sizes)

    def get_path(self, image_id: str) -> Path:
        """Return the path of `image_id`. For a tar member, one parent is the shard file."""
        return self.root / image_id


def image_exists(path: Path) -> bool:
    """Return whether `path` is an existing file or tar member."""
    with suppress(OSError):  # such as ENAMETOOLONG
        return exists(path) or find_member(path) is not None
    return False


def find_images(
    images: Images, image_root: str | Path | None = None, limit: int | None = None
) -> ImageCollection:
    """List images without opening them, and log the counts of ignored files.

    Args:
        images: A directory of images or tar shards (searched recursively, in name order), a `.tar`
            shard, a COCO or LVIS `.json` file, a text file with one path per line, or the paths.
        image_root: The directory that ids, and relative paths in a file, are relative to.
        limit: The maximum number of images.
    """
    if limit is not None and limit < 1:
        raise AttncacheError(f"--limit must be at least 1, got {limit}.")
    root = None if image_root is None else _make_absolute(image_root)
    if root is not None and not is_dir(root):
        raise AttncacheError(f"--image-root {root} is not a directory.")

    entries: Iterable[Entry]
    ignored: Counter[str] = Counter()
    if not isinstance(images, str | Path):
        name, directory = "the path list", None
        entries = [(os.fspath(path), None) for path in images]
    elif is_dir(source := _make_absolute(images)):
        name, directory = str(source), source
        entries = [(path, None) for path in _scan_directory(source, ignored)]
    elif is_file(source):
        name, directory = str(source), source.parent
        entries = _read_entries(source, root)
    else:
        problem = "is not a regular file" if exists(source) else "does not exist"
        raise AttncacheError(
            f"{source} {problem}. Pass an image directory, tar shards, a COCO JSON or a path list."
        )

    base = root or directory or Path.cwd()
    entries = ((_join_path(base, path), size) for path, size in entries)
    if root is None:
        entries = list(entries)
        root = _find_common_root([path for path, _ in entries], directory) if entries else base

    sizes: dict[str, Size | None] = {}
    prefix, expanded = _get_prefix(root), _expand_shards(entries, ignored)
    for path, size in islice(expanded, limit):
        if not path.startswith(prefix):
            raise AttncacheError(f"{path} is outside {root}. Set --image-root to a parent of it.")
        image_id = path.removeprefix(prefix).replace(os.sep, "/")
        if image_id in sizes:
            raise AttncacheError(f"{image_id} is listed twice in {name}. Remove one entry.")
        if image_id.encode(errors="replace").decode() != image_id or "\0" in image_id:
            raise AttncacheError(f"The name {image_id!a} in {name} is not valid UTF-8. Rename it.")
        sizes[image_id] = size
    if not sizes:
        others = f", only {_format_file_counts(ignored)}" if ignored else ""
        raise AttncacheError(f"{name} has no images{others}. Expected {' '.join(_INPUT_SUFFIXES)}.")
    paths = chain((prefix + image_id for image_id in sizes), (path for path, _ in expanded))
    if not any(os.path.lexists(path) or image_exists(Path(path)) for path in paths):
        raise AttncacheError(
            f"None of the images in {name} exists; the first would be {root / next(iter(sizes))}. "
            "Set --image-root to the directory that their paths are relative to."
        )
    if ignored:
        logger.warning("Ignored %s in %s.", _format_file_counts(ignored), name)
    return ImageCollection(root, sizes)


def _make_absolute(path: str | Path) -> Path:
    """Make `path` absolute without resolving symlinks, whose targets must not affect ids."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _join_path(directory: Path, path: str) -> str:
    return os.path.normpath(os.path.join(directory, path))  # noqa: PTH118 (pathlib is far slower)


def _get_prefix(directory: Path) -> str:
    return str(directory).rstrip(os.sep) + os.sep


def _find_common_root(paths: list[str], directory: Path | None) -> Path:
    """Return `directory` if it contains all `paths`, else their deepest common parent."""
    if directory is not None:
        prefix = _get_prefix(directory)
        if all(path.startswith(prefix) for path in paths):
            return directory
    return Path(os.path.commonpath({Path(path).parent for path in paths}))


def _scan_directory(directory: Path, ignored: Counter[str]) -> list[str]:
    """List the images in `directory`, or else its shards. Count other files in `ignored`."""

    def should_include(name: str) -> bool:
        if name.lower().endswith(_INPUT_SUFFIXES):
            return True
        ignored[_get_suffix(name)] += 1
        return False

    paths = sorted(map(str, walk_files(directory, should_include)))
    images = [path for path in paths if _get_suffix(path) != _SHARD_SUFFIX]
    if not images:
        return paths
    # An archive beside image files is usually the one that they were unpacked from.
    ignored.update(_SHARD_SUFFIX for _ in range(len(paths) - len(images)))
    return _exclude_masks(images, ignored)


def _exclude_masks(paths: list[str], ignored: Counter[str]) -> list[str]:
    """Drop each `NAME_mask` for which `paths` has a `NAME`. A lone `face_mask.jpg` is an image."""
    stems = [path.rpartition(os.sep)[2].rpartition(".")[0].casefold() for path in paths]
    masks = {stem + MASK_STEM_SUFFIX for stem in stems}
    ignored.update(MASK_STEM_SUFFIX for stem in stems if stem in masks)
    return [path for path, stem in zip(paths, stems, strict=True) if stem not in masks]


def _read_entries(file: Path, root: Path | None) -> Iterable[Entry]:
    """Read `file` as a shard, a COCO file or a path list, according to its suffix."""
    suffix = file.suffix.lower()
    if suffix == _SHARD_SUFFIX:
        return [(str(file), None)]
    if suffix in IMAGE_SUFFIXES:
        raise AttncacheError(f"{file} is one image. Pass its directory, or a path list.")
    if suffix in _ARCHIVE_SUFFIXES:
        raise AttncacheError(f"{file} is compressed, expected a directory or a .tar. Unpack it.")
    if suffix != ".json":
        return _read_path_list(file, root or file.parent)
    if root is None:
        raise AttncacheError(f"{file} is read as a COCO file, which requires --image-root.")
    return ((image.name, image.size) for image in check_unique_ids(stream_images(file), file))


def _read_path_list(file: Path, base: Path) -> Iterator[Entry]:
    """Yield the paths in `file`, which are relative to `base`. Reject titles and headers."""
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not (path := line.strip().strip('"').replace("\\", "/")):
            continue
        if not (path.lower().endswith(_INPUT_SUFFIXES) or os.path.lexists(_join_path(base, path))):
            raise AttncacheError(
                f"Line {number} of {file}, {line[:60]!r}, is not an image path. Correct or remove "
                "it. A COCO file requires the suffix .json, and a shard .tar."
            )
        yield path, None


def _expand_shards(entries: Iterable[Entry], ignored: Counter[str]) -> Iterator[Entry]:
    """Replace each shard in `entries` by its images, lazily, so `limit` skips later shards."""
    for path, size in entries:
        if path.lower().endswith(_SHARD_SUFFIX):
            names, others = list_sample_images(Path(path), IMAGE_SUFFIXES)
            ignored.update(map(_get_suffix, others))
            images = _exclude_masks([f"{path}{os.sep}{name}" for name in names], ignored)
            yield from ((image, None) for image in images)
        else:
            yield path, size


def _get_suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower() or "without an extension"  # noqa: PTH122


def _format_file_counts(counts: Counter[str]) -> str:
    """Format `counts` as in "5 files (3 .txt, 2 _mask)"."""
    parts = [f"{count:,} {suffix}" for suffix, count in counts.most_common(8)]
    if len(counts) > len(parts):
        parts.append("…")
    return f"{format_count(counts.total(), 'file')} ({', '.join(parts)})"
