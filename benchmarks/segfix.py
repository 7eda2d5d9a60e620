"""SegFix's ground truth and refinement, timed against the authors' implementation."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import typer
from scipy import ndimage
from torch.nn.functional import grid_sample

from attncache.cli.printing import print_table
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.labels import IGNORE_INDEX, Labels
from attncache.methods.segfix.ground_truth import compute_ground_truth
from attncache.methods.segfix.offsets import OFFSET_VECTORS, shift_labels


def compute_reference_ground_truth(labels: Labels, kernel: int = 5) -> tuple[Any, Any]:
    """Compute the distance map and its (2, H, W) gradient, with a full-image pass per class."""
    v, u = np.mgrid[:kernel, :kernel] - kernel // 2
    kernels = np.stack([v, u]) / np.maximum(u * u + v * v, 1)
    distance, gradient = np.zeros(labels.shape, "f4"), np.zeros((2, *labels.shape), "f4")
    for label in np.flatnonzero(np.bincount(labels[labels != IGNORE_INDEX])):
        mask = labels == label
        class_distance = ndimage.distance_transform_edt(mask).astype("f4")
        np.copyto(distance, class_distance, where=mask)
        for total, weights in zip(gradient, kernels, strict=True):
            np.copyto(
                total, ndimage.correlate(class_distance, weights, mode="constant"), where=mask
            )
    return distance, gradient


def compute_reference_directions(gradient: Any) -> Any:
    degrees = (np.degrees(np.arctan2(*gradient)) + 180) // 2 * 2
    return np.ceil((degrees - 22.5) / 45) % 8


def refine_with_grid_sample(labels: Labels, vectors: Any, scale: int) -> Labels:
    """Shift `labels` by `scale` times the (H, W, 2) fp32 (dy, dx) `vectors`."""
    height, width = labels.shape
    dy, dx = torch.from_numpy(vectors).unbind(-1)
    x = (torch.arange(width) + scale * dx) * (2 / (width - 1)) - 1
    y = (torch.arange(height)[:, None] + scale * dy) * (2 / (height - 1)) - 1
    values = torch.from_numpy(labels.astype("f4"))[None, None]
    sampled = grid_sample(values, torch.stack([x, y], -1)[None], "nearest", "border", True)
    return sampled[0, 0].numpy().astype(labels.dtype)


def time_function(function: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    seconds = []
    for _ in range(repeats):
        start, result = time.perf_counter(), function()
        seconds.append(time.perf_counter() - start)
    return median(seconds), result


def measure_speedups(labels: Labels, repeats: int) -> dict[str, tuple[float, float]]:
    """Return the reference's seconds and ours on `labels`, after checking that they agree."""
    reference_seconds, (distance, gradient) = time_function(
        lambda: compute_reference_ground_truth(labels), 1
    )
    seconds, ground_truth = time_function(lambda: compute_ground_truth(labels), repeats)
    assert (ground_truth.depth == distance.clip(max=250).astype(np.uint8)).all()
    unambiguous = (ground_truth.direction >= 0) & (np.hypot(*gradient) > 0.01)
    assert (ground_truth.direction == compute_reference_directions(gradient))[
        unambiguous
    ].mean() > 0.999

    offsets, coarse = ground_truth.offsets, np.roll(labels, (2, -3), (0, 1))
    vectors = OFFSET_VECTORS[offsets].astype("f4")
    sampling, expected = time_function(
        lambda: refine_with_grid_sample(coarse, vectors, 2), 5 * repeats
    )
    indexing, actual = time_function(lambda: shift_labels(coarse, offsets, 2), 5 * repeats)
    assert (actual == expected).all()
    return {"ground truth": (reference_seconds, seconds), "refinement": (sampling, indexing)}


def main(data: Path, benchmark: str = "cityscapes", limit: int = 4, repeats: int = 3) -> None:
    """Report means over the first frames of DATA's training split."""
    samples = SegmentationDataset(benchmark, data, "train", limit=limit, labelled_only=True).samples
    frames = [measure_speedups(sample.labels(), repeats) for sample in samples]
    rows = [["per frame", "authors' method, ms", "attncache, ms", "faster by"]]
    for name in frames[0]:
        reference, ours = np.mean([frame[name] for frame in frames], 0)
        rows.append(
            [name, f"{1e3 * reference:.1f}", f"{1e3 * ours:.1f}", f"{reference / ours:.1f}x"]
        )
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
