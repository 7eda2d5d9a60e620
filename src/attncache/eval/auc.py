"""The AUC with which the rows of an N×N matrix separate labelled regions."""

import numpy as np
from numpy.typing import NDArray

from attncache.core.geometry import Grid
from attncache.data.labelled.labels import IGNORE_INDEX, Labels


def compute_patch_labels(labels: Labels, grid: Grid, padded: bool) -> Labels:
    """Return the (N,) majority of (H, W) `labels` per patch of `grid`. Padding is ignored."""
    height, width = labels.shape
    input_size = (max(height, width),) * 2 if padded else (height, width)
    rows, columns = (  # of each pixel's centre
        (2 * np.arange(length) + 1) * tokens // (2 * length)
        for length, tokens in zip(input_size, grid, strict=True)
    )
    patches = rows[:height, None] * grid.w + columns[:width]
    present = np.union1d(np.flatnonzero(np.bincount(labels.ravel())), [IGNORE_INDEX])
    label_indices = np.zeros(IGNORE_INDEX + 1, np.intp)
    label_indices[present] = range(len(present))
    keys = (patches * len(present) + label_indices[labels]).ravel()
    votes = np.bincount(keys, minlength=grid.tokens * len(present)).reshape(grid.tokens, -1)
    areas = np.outer(np.bincount(rows, minlength=grid.h), np.bincount(columns, minlength=grid.w))
    votes[:, -1] += areas.ravel() - votes.sum(1)
    return present[votes.argmax(1)].astype(np.uint16)


def is_scorable(labels: Labels) -> bool:
    """Whether any patch in `labels` has both a positive and a negative partner."""
    counts = np.bincount(labels[labels != IGNORE_INDEX])
    return bool(np.count_nonzero(counts) > 1 and counts.max() > 1)


def compute_mean_auc(matrix: NDArray[np.float32], labels: Labels) -> float:
    """Return the mean over rows of the AUC for ranking same-class patches above the others.

    The diagonal and ignored patches are excluded, and ties count half.

    Args:
        matrix: (N, N), with values strictly between −2 and 2.
        labels: (N,), satisfying `is_scorable`.
    """
    indices = np.flatnonzero(labels != IGNORE_INDEX)
    is_positive = labels[indices, None] == labels[indices]
    np.fill_diagonal(is_positive, False)
    positives = is_positive.sum(1)
    pair_counts = positives * (len(indices) - 1 - positives)

    # Floats below 2 leave one bit free. Packing the class into it allows a value sort, which is
    # several times faster than an argsort.
    bits = matrix[indices][:, indices].view(np.int32)
    keys = 2 * np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    np.fill_diagonal(keys, 2**31 - 2)
    ranks = np.arange(len(indices), dtype=np.int32)
    winning_ties = ((np.sort(keys | is_positive) & 1) * ranks).sum(1)
    losing_ties = ((~np.sort(keys | ~is_positive) & 1) * ranks).sum(1)
    wins = (winning_ties + losing_ties - positives * (positives - 1)) / 2
    return float(np.mean(wins[pair_counts > 0] / pair_counts[pair_counts > 0]))
