"""Directory traversal that follows symlinks and visits each real file once."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path


def walk_files(
    root: Path,
    predicate: Callable[[str], bool] | None = None,
    *,
    include_duplicate_links: bool = False,
) -> Iterator[Path]:
    """Yield the non-hidden files below `root`, as paths that start with it.

    A file with several paths is yielded once: by the path with the fewest directory symlinks, and
    by its real name in preference to a symlink. Symlinks to an ancestor of `root` or of the symlink
    are not followed. Broken symlinks are yielded, so that the caller can report them.

    Args:
        predicate: Filters file names before deduplication, so a matching symlink to a file with
            another name is yielded.
        include_duplicate_links: Yield every symlink to a file, for lookups by name.
    """
    parents = (*root.resolve().parents, *Path(os.path.normpath(root.absolute())).parents)
    ancestors = set(map(os.path.realpath, parents))
    visited: set[str] = set()
    trees = deque([(root, os.path.realpath(root))])
    while trees:
        stack, file_links = [trees.popleft()], []
        while stack:
            directory, real_directory = stack.pop()
            if real_directory in visited:
                continue
            visited.add(real_directory)
            subdirectories = []
            for entry in _list_visible_entries(directory):
                path = directory / entry.name
                real = os.path.join(real_directory, entry.name)  # noqa: PTH118
                if entry.is_dir(follow_symlinks=False):
                    subdirectories.append((path, real))
                elif entry.is_symlink() and os.path.isdir(path):  # noqa: PTH112
                    target = os.path.realpath(real)
                    if target not in ancestors and not Path(real).is_relative_to(target):
                        trees.append((path, target))
                elif predicate and not predicate(entry.name):
                    continue
                elif entry.is_symlink() and not include_duplicate_links:
                    file_links.append((path, os.path.realpath(real)))
                elif real not in visited:
                    visited.add(real)
                    yield path
            stack += reversed(subdirectories)
        for path, real in file_links:
            if real not in visited:
                visited.add(real)
                yield path


def _list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    return sorted(visible, key=lambda entry: entry.name)
