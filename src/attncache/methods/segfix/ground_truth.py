"""SegFix ground truth: each pixel's distance to its region's boundary, and the inward direction.

The authors run a distance transform and a gradient filter per class. Here one of each covers all
regions, with the same result, so the cost does not grow with the region count.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, field_validator

from attncache.core.config import Config
from attncache.data.labelled.labels import IGNORE_INDEX, Labels
from attncache.methods.segfix.offsets import DIRECTION_COUNT, ZERO_OFFSET, Offsets

DEGREES_PER_STEP = 2
_DEGREES = DEGREES_PER_STEP * np.arange(181)
_ANGLE_TO_DIRECTION = (np.ceil((_DEGREES - 22.5) / 45) % DIRECTION_COUNT).astype("i1")
_TILE_SHAPE = (64, 512)
"""(rows, columns) of a tile that fits in the CPU cache."""


class GroundTruthConfig(Config):
    width: int = Field(5, ge=1, le=64)
    """Maximum depth of a boundary pixel, in pixels."""
    kernel: int = Field(5, ge=3, le=15)
    """Gradient kernel size: 5 in the authors' code, and 9 in their paper."""
    deepest: int = Field(250, ge=2, le=250)
    """Depth is clamped to this, and pixels at this depth have no direction."""
    smallest: NonNegativeInt = 0
    """Classes with fewer pixels get depth 0. The authors use 100."""

    @field_validator("kernel")
    @classmethod
    def _check_kernel(cls, kernel: int) -> int:
        if kernel % 2 == 0:
            raise ValueError("expected an odd value")
        return kernel

    @field_validator("deepest")
    @classmethod
    def _check_deepest(cls, deepest: int, info: Any) -> int:
        if deepest <= info.data.get("width", 0):
            raise ValueError("expected a value greater than truth.width")
        return deepest

    @property
    def influence_radius(self) -> int:
        """Maximum distance, in pixels, at which a label affects a pixel's ground truth."""
        return self.deepest + self.kernel


class SegFixGroundTruth(NamedTuple):
    """Per-pixel targets, each (H, W)."""

    depth: NDArray[np.uint8]
    angle: NDArray[np.uint8]
    """Inward angle, 0 to 180 in units of two degrees: the authors' `dir_deg`."""
    boundary: NDArray[np.int8]
    """1 or 0, or −1 where ignored."""
    direction: NDArray[np.int8]
    """0 to 7, or −1 where ignored or at the maximum depth."""

    @property
    def offsets(self) -> Offsets:
        return np.where(self.boundary == 1, self.direction, ZERO_OFFSET).astype(np.uint8)


def compute_ground_truth(
    labels: Labels, config: GroundTruthConfig | None = None
) -> SegFixGroundTruth:
    """Compute targets from class or instance `labels`. The image border is not a boundary."""
    config, ignored = config or GroundTruthConfig(), labels == IGNORE_INDEX
    distance = compute_boundary_distances(labels, config.influence_radius)
    distance[ignored] = 0
    if config.smallest:
        distance[(np.bincount(labels.ravel()) < config.smallest)[labels]] = 0
    depth = np.minimum(distance, config.deepest).astype(np.uint8)
    angle = _compute_angles(labels, distance, config.kernel // 2)
    boundary, direction = (depth <= config.width).astype(np.int8), _ANGLE_TO_DIRECTION.take(angle)
    boundary[ignored] = direction[ignored | (depth == config.deepest)] = -1
    return SegFixGroundTruth(depth, angle, boundary, direction)


def compute_boundary_distances(labels: Labels, limit: int) -> NDArray[np.float32]:
    """Return the exact Euclidean distance to the nearest pixel of another label, up to `limit`.

    That pixel is in the same column, or is the nearest one within some row k rows away. Rows past
    a label change give incorrect candidates, but those are never nearer than the change itself.
    """
    horizontal = _compute_axis_squares(labels, 1, limit)
    horizontal = np.pad(horizontal, ((limit, limit), (0, 0)), constant_values=limit**2)
    best = np.minimum(_compute_axis_squares(labels, 0, limit), horizontal[limit:-limit])
    for rows, columns in _list_tiles(labels.shape):
        tile, top = best[rows, columns].copy(), rows.start + limit
        nearby = horizontal[top - limit : top + len(tile) + limit, columns].copy()
        for k in range(1, limit):
            if k % 8 == 1 and k * k >= tile.max():
                break
            candidates = np.minimum(*(nearby[limit + dy :][: len(tile)] for dy in (-k, k)))
            candidates += k * k
            np.minimum(tile, candidates, out=tile)
        best[rows, columns] = tile
    return np.sqrt(best, dtype=np.float32)


def _compute_axis_squares(labels: Labels, axis: int, limit: int) -> NDArray[np.int32]:
    """Return the squared distance to another label along `axis`, with distances up to `limit`."""
    lines = np.ascontiguousarray(labels.swapaxes(axis, 1))
    length, changes = lines.shape[1], np.ones(lines.shape, bool)
    changes[:, 1:] = lines[:, 1:] != lines[:, :-1]
    starts = np.flatnonzero(changes)
    sizes = np.diff(starts, append=lines.size)
    first = starts % length
    before = np.where(first > 0, first - 1, -limit)
    after = np.where(first + sizes < length, first + sizes, length + limit)
    before, after = (x.astype(np.int32).repeat(sizes).reshape(lines.shape) for x in (before, after))
    indices = np.arange(length, dtype=np.int32)
    nearest = np.minimum(indices - before, after - indices).clip(max=limit)
    return np.ascontiguousarray((nearest * nearest).swapaxes(axis, 1))


def _compute_angles(
    labels: Labels, distance: NDArray[np.float32], radius: int
) -> NDArray[np.uint8]:
    """Return the gradient angle of `distance`, treating other regions and padding as zero."""
    taps = [
        (v, u) for v in range(radius + 1) for u in range(-radius, radius + 1) if (v, u) > (0, 0)
    ]
    angles = np.empty(labels.shape, np.uint8)
    regions, values = np.pad(labels, radius), np.pad(distance, radius)
    for rows, columns in _list_tiles(labels.shape):
        tile = labels[rows, columns]
        (height, width), y, x = tile.shape, rows.start + radius, columns.start + radius
        gradient = np.zeros((2, *tile.shape), np.float32)
        for v, u in taps:
            forward = np.s_[y + v : y + v + height, x + u : x + u + width]
            backward = np.s_[y - v : y - v + height, x - u : x - u + width]
            slope = values[forward] * (regions[forward] == tile)
            slope -= values[backward] * (regions[backward] == tile)
            for total, step in zip(gradient, (v, u), strict=True):
                if step:
                    total += slope * (step / (u * u + v * v))
        angles[rows, columns] = (np.arctan2(*gradient) * (180 / np.pi) + 180) / DEGREES_PER_STEP
    return angles


def _list_tiles(shape: tuple[int, ...]) -> list[tuple[slice, slice]]:
    (height, width), (rows, columns) = shape, _TILE_SHAPE
    return [
        np.s_[y : y + rows, x : x + columns]
        for y in range(0, height, rows)
        for x in range(0, width, columns)
    ]
