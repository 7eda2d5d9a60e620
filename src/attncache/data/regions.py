"""Seeded region sampling (after CLIPSelf and DeCLIP): a random grid, then a subset of its cells.

A sample depends only on the seed, the image id and the sample index, so all experiments use the
same regions. The algorithm is part of the cache format and must not change.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attncache.core.io.hashing import generate_permutation, generate_random_uint64

REGION_GRIDS = [
    (rows, columns)
    for rows in range(1, 7)
    for columns in range((rows + 1) // 2, min(2 * rows, 6) + 1)
]


class Cell(NamedTuple):
    """One cell of a grid laid over the unpadded image."""

    rows: int
    columns: int
    row: int
    column: int


@dataclass(frozen=True)
class RegionSampler:
    seed: int
    max_regions: int

    def sample_cells(self, image_id: str, sample_index: int) -> list[Cell]:
        """Return the cells of sample `sample_index` of `image_id`, in row-major order."""
        key = (self.seed, image_id, sample_index)
        grid_index = int(generate_random_uint64(1, "grid", *key)[0]) % len(REGION_GRIDS)
        rows, columns = REGION_GRIDS[grid_index]
        indices = generate_permutation(rows * columns, "cells", *key)[: self.max_regions]
        return [Cell(rows, columns, *divmod(index, columns)) for index in sorted(indices.tolist())]

    def list_unique_cells(self, image_id: str, sample_count: int) -> list[Cell]:
        """List the distinct cells of the first `sample_count` samples, by first appearance.

        More samples only append to this list, so a cache can be extended without rewriting.
        """
        samples = (self.sample_cells(image_id, index) for index in range(sample_count))
        return list(dict.fromkeys(chain(*samples)))


class RegionIndex:
    """Locates a sample's cells in an image's cached embeddings, without rehashing earlier ones."""

    def __init__(self, sampler: RegionSampler) -> None:
        self._sampler = sampler
        self._unique_cells: dict[str, tuple[int, Sequence[int]]] = {}
        """Per image id: the number of hashed samples, and the codes of their distinct cells."""

    def locate_sample(self, image_id: str, sample_index: int) -> tuple[list[Cell], list[int]]:
        """Return the cells of one sample, and their indices in `list_unique_cells`."""
        cells = self._sampler.sample_cells(image_id, sample_index)
        sample_count, codes = self._unique_cells.get(image_id, (0, ()))
        if sample_count <= sample_index:
            skipped_indices = range(sample_count, sample_index)
            skipped = (self._sampler.sample_cells(image_id, i) for i in skipped_indices)
            new_codes = map(_encode_cell, chain(*skipped, cells))
            codes = array("H", dict.fromkeys(chain(codes, new_codes)))
            self._unique_cells[image_id] = sample_index + 1, codes
        return cells, [codes.index(_encode_cell(cell)) for cell in cells]


def _encode_cell(cell: Cell) -> int:
    return cell.rows << 12 | cell.columns << 8 | cell.row << 4 | cell.column


def cells_to_boxes(cells: Sequence[Cell]) -> NDArray[np.float32]:
    """Return (R, 4) boxes as x0, y0, x1, y1, in fractions of the unpadded image."""
    rows, columns, row, column = np.array(cells, np.float32).reshape(-1, 4).T
    return np.stack([column / columns, row / rows, (column + 1) / columns, (row + 1) / rows], 1)
