"""The batches of a distillation, which cached and live loaders both produce.

A `GridBatch` of N = h·w tokens has those of these tensors that its loss terms need. R is
`max_regions`.

    image        (B, H, W, 3)    uint8 input images, unless there are activations
    activations  (B, T, width)   the input of one of the student's blocks
    dino         (B, N, D)
    clip         (B, N, C)       the frozen student's dense features
    attention    (B, N, N)       if the source is a teacher
    boxes        (B, R, 4)       x0, y0, x1, y1 in fractions of the input image
    valid        (B, R)          false where a sample has fewer than R regions
    crops        (B, R, C)       the frozen student's embedding of each region
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from attncache.core.geometry import Grid, Size
from attncache.core.settings import Recipe, ViewConfig
from attncache.data.regions import Cell, cells_to_boxes
from attncache.train.batch import Batch, Sample

TOKEN_AXES = {"dino": (-2,), "clip": (-2,), "attention": (-2, -1)}
"""The axes of length N in each target."""


def to_public_batch(batch: Batch, grid: Grid) -> Batch:
    """Return the dictionary that user code gets, in which `grid` is a (B, h, w) tensor of ones."""
    dino = batch["dino"]
    return {"grid": torch.ones(len(dino), *grid, dtype=torch.uint8, device=dino.device), **batch}


def get_feature_fields(recipe: Recipe) -> dict[str, str]:
    """Map each feature key of a batch to the cached field that `recipe` reads for it."""
    return {"dino": recipe.loss.features, "clip": "clip"}


def build_region_boxes(cells: Sequence[Cell], size: Size, view: ViewConfig, count: int) -> Sample:
    """Return `count` `boxes` and `valid` flags for an image of `size` pixels before padding."""
    boxes = cells_to_boxes(cells)
    if view.padding:
        boxes *= np.array([*size, *size], np.float32)
        boxes /= max(size)
    return {"boxes": pad_rows(boxes, count), "valid": np.arange(count) < len(cells)}


def pad_rows(rows: NDArray[Any], count: int) -> NDArray[Any]:
    """Repeat `rows` up to `count`. Zero rows would give unbounded gradients in the cosines."""
    return rows[np.arange(count) % len(rows)]
