"""Group items by a key, such as their shape."""

from collections import defaultdict
from collections.abc import Hashable, Iterable


def group_indices[K: Hashable](keys: Iterable[K]) -> dict[K, list[int]]:
    """Map each distinct key to its ascending indices in `keys`, in order of first appearance."""
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return dict(indices)
