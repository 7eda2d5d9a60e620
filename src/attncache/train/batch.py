"""Batches, and the operations on them that do not depend on the task."""

import copy
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from attncache.core.geometry import Grid

Batch = dict[str, Tensor]
"""Named tensors whose first axis is the image."""
Sample = dict[str, NDArray[Any]]
"""One image's entries of a batch."""


class GridBatch(Batch):
    """A batch whose images all have the token grid `grid`."""

    def __init__(self, tensors: Mapping[str, Tensor], grid: Grid) -> None:
        super().__init__(tensors)
        self.grid = grid

    def __or__(self, tensors: Mapping[str, Tensor]) -> "GridBatch":  # type: ignore[override]
        return GridBatch({**self, **tensors}, self.grid)


def count_images(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def map_tensors[B: Batch](batch: B, function: Callable[[Tensor], Tensor]) -> B:
    """Return a batch of the same type and grid, with `function` applied to each tensor."""
    mapped = copy.copy(batch)
    mapped.update({name: function(tensor) for name, tensor in batch.items()})
    return mapped


def split_batch[B: Batch](batch: B, size: int) -> list[B]:
    """Split `batch` into views of at most `size` images."""
    image_count = count_images(batch)
    if image_count <= size:
        return [batch]
    slices = [slice(start, start + size) for start in range(0, image_count, size)]
    return [map_tensors(batch, itemgetter(rows)) for rows in slices]
