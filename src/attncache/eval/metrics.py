"""One image's contribution to each metric.

Every metric is a mean over classes of (a sum over images) ÷ (another sum over images). Storing
those terms for each image lets ranks combine exactly, and lets a report resample the images.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncache.data.labelled.labels import IGNORE_INDEX, Labels

MetricTerms = list[list[float]]
"""Rows of class, numerator and denominator."""
ImageTerms = dict[str, MetricTerms]
"""One image's terms, by metric."""
ConfusionCounts = list[list[int]]
"""Rows of actual class, predicted class (`class_count` for none) and pixel count."""


def compute_segmentation_terms(
    ground_truth: Labels, predicted: Labels, class_count: int, boundary_pixels: int
) -> tuple[ImageTerms, ConfusionCounts]:
    """Return the terms of mIoU, pixel accuracy, boundary F and boundary IoU, and the confusion."""
    actual, predicted = _clamp_labels(ground_truth, predicted, class_count)
    confusion = _count_confusion(actual, predicted, class_count)
    overlaps = _compute_overlaps(confusion, class_count)
    present = [int(label) for label, _, _ in overlaps]
    actual_bands, predicted_bands = (_extract_bands(x, class_count) for x in (actual, predicted))
    band_confusion = _count_confusion(actual_bands, predicted_bands, class_count)
    confusion = confusion[confusion[:, 0] < class_count]
    rows, columns, pixels = confusion.T
    terms: ImageTerms = {
        "miou": overlaps,
        "pixel_accuracy": [[0, int(pixels[rows == columns].sum()), int(pixels.sum())]],
        "boundary_f": _compute_boundary_f(actual, predicted, present, class_count, boundary_pixels),
        "boundary_iou": _compute_overlaps(band_confusion, class_count),
    }
    return terms, confusion.tolist()


def compute_iou_terms(ground_truth: Labels, predicted: Labels, class_count: int) -> ImageTerms:
    """Return only the mIoU terms, which are much cheaper than `compute_segmentation_terms`."""
    confusion = _count_confusion(*_clamp_labels(ground_truth, predicted, class_count), class_count)
    return {"miou": _compute_overlaps(confusion, class_count)}


def densify_terms(per_image: Sequence[MetricTerms], class_count: int) -> NDArray[np.float64]:
    """Return `per_image` as (2, images, class_count): the numerators, then the denominators."""
    table = np.zeros((2, len(per_image), class_count))
    for image, terms in enumerate(per_image):
        for label, numerator, denominator in terms:
            table[:, image, int(label)] += numerator, denominator
    return table


def compute_per_class_scores(sums: NDArray[Any]) -> NDArray[np.float64]:
    """Return percentages from (2, ..., K) `sums`; NaN where the denominator is zero."""
    return 100 * sums[0] / np.where(sums[1] > 0, sums[1], np.nan)


def compute_class_mean(sums: NDArray[Any]) -> NDArray[np.float64]:
    values = compute_per_class_scores(sums)
    present = np.isfinite(values).sum(-1)
    return np.nansum(values, -1) / np.where(present, present, np.nan)


def _clamp_labels(actual: Labels, predicted: Labels, class_count: int) -> tuple[Labels, Labels]:
    """Replace ignored and unpredicted pixels with `class_count`."""
    predicted = np.where(actual == IGNORE_INDEX, class_count, np.minimum(predicted, class_count))
    return np.minimum(actual, class_count), predicted.astype(np.uint16, copy=False)


def _count_confusion(actual: Labels, predicted: Labels, class_count: int) -> NDArray[np.int64]:
    """Return `ConfusionCounts` as an array. Counts runs, which are far fewer than pixels."""
    actual, predicted = actual.ravel(), predicted.ravel()
    changes = (actual[1:] != actual[:-1]) | (predicted[1:] != predicted[:-1])
    starts = np.concatenate([[0], np.flatnonzero(changes) + 1])
    runs = actual[starts].astype(np.int64) * (class_count + 1) + predicted[starts]
    pairs, pair_of_run = np.unique(runs, return_inverse=True)
    pixels = np.bincount(pair_of_run, np.diff(starts, append=len(actual))).astype(np.int64)
    return np.stack([*divmod(pairs, class_count + 1), pixels], 1)


def _compute_overlaps(confusion: NDArray[np.int64], class_count: int) -> MetricTerms:
    """Return the intersection and union of each class that occurs in `confusion`."""
    actual, predicted, pixels = confusion.T
    sum_areas = partial(np.bincount, minlength=class_count + 1)
    intersection = sum_areas(actual, pixels * (actual == predicted))
    union = (sum_areas(actual, pixels) + sum_areas(predicted, pixels) - intersection)[:class_count]
    return [[k, int(intersection[k]), int(union[k])] for k in np.flatnonzero(union).tolist()]


def _extract_bands(labels: Labels, fill_value: int) -> Labels:
    """Subtract each class mask's erosion from it (Cheng et al., 2021), for all classes at once."""
    radius = max(1, round(0.02 * math.hypot(*labels.shape)))
    padded, size = np.pad(labels, radius, constant_values=fill_value), 2 * radius + 1
    horizontal = _reduce_windows(padded[:, 1:] != padded[:, :-1], size, size - 1)
    vertical = _reduce_windows(padded[1:] != padded[:-1], size - 1, size)
    return np.where(horizontal | vertical, labels, fill_value).astype(np.uint16, copy=False)


def _reduce_windows(mask: NDArray[np.bool], height: int, width: int) -> NDArray[np.bool]:
    """Reduce each `height` × `width` window of `mask` with OR. Each step doubles the window."""
    for length in (height, width):
        covered = 1
        while covered < length:
            step = min(covered, length - covered)
            mask, covered = mask[step:] | mask[:-step], covered + step
        mask = mask.T
    return mask


def _compute_boundary_f(
    actual: Labels, predicted: Labels, present: Sequence[int], class_count: int, radius: int
) -> MetricTerms:
    """Return the F-score of contours matched within `radius` pixels, using one bit per class."""
    terms: MetricTerms = []
    for start in range(0, len(present), 32):
        group = present[start : start + 32]
        bits = np.zeros(class_count + 1, np.uint32)
        bits[group] = 1 << np.arange(len(group))
        contours = [np.pad(_find_contours(bits[labels]), radius) for labels in (actual, predicted)]
        counts = (_count_matches(a, b, radius) for a, b in (contours, contours[::-1]))
        for label, (support, hits), (length, matches) in zip(group, *counts, strict=False):
            if support or length:
                recall, precision = hits / max(support, 1), matches / max(length, 1)
                terms.append([label, 2 * precision * recall / (precision + recall or 1), 1])
    return terms


def _find_contours(masks: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Set the bits in which a pixel differs from its right, lower or lower-right neighbour."""
    contours = np.zeros_like(masks)
    contours[:, :-1] = masks[:, :-1] ^ masks[:, 1:]
    contours[:-1] |= masks[:-1] ^ masks[1:]
    contours[:-1, :-1] |= masks[:-1, :-1] ^ masks[1:, 1:]
    return contours


def _count_matches(
    contours: NDArray[np.uint32], others: NDArray[np.uint32], radius: int
) -> Iterable[tuple[int, int]]:
    """For each bit, count the pixels of `contours`, and those within `radius` of `others`.

    Both arrays must have a zero margin of `radius` pixels.
    """
    indices = np.flatnonzero(contours != 0)
    bits, nearby_bits = contours.take(indices), np.zeros(len(indices), np.uint32)
    for y, x in product(range(-radius, radius + 1), repeat=2):
        if math.hypot(y, x) <= radius:
            nearby_bits |= others.take(indices + y * others.shape[1] + x)
    return zip(_count_bits(bits), _count_bits(bits & nearby_bits), strict=True)


def _count_bits(masks: NDArray[np.uint32]) -> Iterable[int]:
    values, counts = np.unique(masks, return_counts=True)
    return (counts @ (values[:, None] >> np.arange(32) & 1)).tolist()
