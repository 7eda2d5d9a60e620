"""SegFix offsets (Yuan et al., 2020) and label refinement."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Offsets = NDArray[np.uint8]
"""(H, W) row indices into `OFFSET_VECTORS`."""

OFFSET_VECTORS = np.array(
    [(0, -1), (-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, 0)], np.int32
)
"""(dy, dx) of the eight directions, clockwise from the left, and then of `ZERO_OFFSET`."""
DIRECTION_COUNT = ZERO_OFFSET = 8


class OffsetPrediction(NamedTuple):
    offsets: Offsets
    direction: NDArray[np.uint8] | None = None
    """(H, W), defined at every pixel. None for stored offsets."""


def flip_directions(direction: NDArray[np.int8]) -> NDArray[np.int8]:
    """Flip an (H, W) `direction` map horizontally. Negative (ignored) values are preserved."""
    return np.where(direction < 0, direction, (4 - direction) % DIRECTION_COUNT)[:, ::-1]


def shift_labels(labels: NDArray[Any], offsets: Offsets, scale: int) -> NDArray[Any]:
    """Copy each pixel's label from `scale` × its offset away, clamped to the image.

    `labels` are never interpolated, so no new value can appear.
    """
    width = labels.shape[1]
    moving = np.flatnonzero(offsets != ZERO_OFFSET)
    directions = offsets.take(moving)
    rows = moving // width
    columns = moving - rows * width
    for indices, steps, size in zip((rows, columns), OFFSET_VECTORS.T, labels.shape, strict=True):
        indices += (scale * steps).take(directions)
        indices.clip(0, size - 1, out=indices)
    refined = labels.copy()
    refined.reshape(-1)[moving] = labels.take(rows * width + columns)
    return refined
