"""`attncache focus eval`: foreground segmentation metrics, as defined by PySODMetrics."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.io.hashing import hash_json
from attncache.core.io.outputs import OutputDirectory
from attncache.core.io.paths import is_dir, is_file
from attncache.data.image import SOURCE_HASH_KEY, hash_file
from attncache.data.raster import Raster, open_mask
from attncache.methods.focus import records
from attncache.methods.focus.masks import (
    BinaryMask,
    GreyMask,
    MaskPair,
    find_pairs,
    read_ground_truth,
    resize_prediction,
    to_grey_mask,
)
from attncache.runs.image_set import ImageHashSet
from attncache.runtime.prefetch import map_with_progress

FloatMap = NDArray[np.float64]
ImageMetrics = dict[str, Any]
"""One image's scalar metrics, and its `e` and `f` curves over the thresholds 0 to 255."""

_EPS = np.spacing(1)
_BETA_SQUARED = 0.3

logger = logging.getLogger(__name__)


def evaluate_foreground(
    predictions: str | Path,
    masks: str | Path,
    *,
    paired_only: bool = False,
    run: str | Path | None = None,
) -> records.ForegroundScores:
    """Score each prediction against the mask of the same name in `masks`.

    Predictions by `predict_focus` for images that their run was trained on are excluded.

    Args:
        predictions: A directory of greyscale maps, or the output of `predict_focus`.
        paired_only: Skip unpaired files instead of raising.
        run: The finished run that made the predictions. The scores are saved in it for reports.
    """
    directory = Path(predictions).expanduser()
    if is_file(directory / records.PREDICTIONS_FILE):
        directory /= "masks"
    files = (path.parent / records.PREDICTIONS_FILE for path in (directory, directory.resolve()))
    record = next(map(records.PredictionRecord.read, filter(is_file, files)), None)
    trained_on = ImageHashSet.from_base64(record.trained_on if record else "")
    if run is not None:
        run = Path(run).expanduser()
        _check_source_run(run, record)
    pairs, unpaired = find_pairs(directory, masks, "prediction", paired_only)

    def score_pair(pair: MaskPair) -> ImageMetrics | None:
        raster = open_mask(pair.file, "exif")
        if trained_on and _read_source_hash(pair, raster) in trained_on:
            return None
        prediction, target = to_grey_mask(raster, pair.file), read_ground_truth(pair.mask)
        measures = compute_image_metrics(resize_prediction(pair, prediction, target), target)
        return measures | {"resized": prediction.shape != target.shape}

    results = dict(zip(pairs, map_with_progress(score_pair, pairs, "Scoring"), strict=True))
    scored = {pair: measures for pair, measures in results.items() if measures}
    if not scored:
        raise AttncacheError(f"{directory} has only training images. Predict held-out images.")
    scores = replace(
        aggregate_metrics(list(scored.values())),
        unpaired=unpaired,
        random_weights=record is not None and record.random_weights,
        trained_on=[str(pair.file) for pair in pairs if pair not in scored],
    )
    if scores.trained_on:
        count = format_count(len(scores.trained_on), "image")
        logger.warning("Excluding %s that the run was trained on.", count)
    if scores.resized:
        logger.warning("Resized %s to the mask's size.", format_count(scores.resized, "prediction"))
    if run is not None and record is not None:
        masks_digest = hash_json([hash_file(pair.mask) for pair in scored])[:12]
        saved = records.SavedScores.from_scores(scores, record, masks_digest)
        saved.write_to_run(OutputDirectory(run))
    return scores


def _read_source_hash(pair: MaskPair, raster: Raster) -> str:
    """Return the SHA-256 of the source image, from the metadata of the prediction `raster`."""
    source = str(raster.image.info.get(SOURCE_HASH_KEY, ""))
    if not re.fullmatch("[0-9a-f]{64}", source):
        raise AttncacheError(
            f"{pair.file} lacks the source hash that `focus predict` writes, so it may be a "
            "training image. Predict it again, or score a copy outside the output directory."
        )
    return source


def _check_source_run(run: Path, record: records.PredictionRecord | None) -> None:
    # Imported lazily, because scoring without `run` does not need torch.
    from attncache.models.weights import hash_tensors
    from attncache.runs.serialization import open_saved_model

    sha256 = hash_tensors(open_saved_model(run, "focus").read_tensors("model.focus."))
    if not is_dir(run) or record is None or record.weights_sha256 != sha256:
        raise AttncacheError(f"--run {run} did not make these predictions. Correct or omit --run.")


def aggregate_metrics(per_image: Sequence[ImageMetrics]) -> records.ForegroundScores:
    """Average `per_image`. A curve's maximum uses one threshold for all images."""
    means: dict[str, Any] = {
        name: np.mean([measures[name] for measures in per_image], 0)
        for name in per_image[0]
        if name not in ("auc", "empty", "resized")
    }
    for name in ("e", "f"):
        curve = means.pop(name)
        means |= {f"{name}_mean": curve.mean(), f"{name}_max": curve.max()}
    areas = [measures["auc"] for measures in per_image if measures["auc"] is not None]
    return records.ForegroundScores(
        **{name: value.item() for name, value in means.items()},
        auc=float(np.mean(areas)) if areas else None,
        images=len(per_image),
        empty_masks=sum(measures["empty"] for measures in per_image),
        resized=sum(measures.get("resized", False) for measures in per_image),
    )


def compute_image_metrics(prediction: GreyMask, target: BinaryMask) -> ImageMetrics:
    """Score `prediction` against `target`, after min-max normalising it unless it is constant."""
    levels, low, high = np.arange(256) / 255, prediction.min() / 255, prediction.max() / 255
    if low < high:
        levels = ((levels - low) / (high - low)).clip(0, 1)
    p = levels[prediction]
    # Every threshold's counts follow from two histograms.
    positive_hist = np.bincount(prediction[target], minlength=256)
    negative_hist = np.bincount(prediction[~target], minlength=256)
    positives, negatives = int(positive_hist.sum()), int(negative_hist.sum())

    def count_positives(selected: NDArray[np.bool_]) -> tuple[Any, Any, int, int]:
        return selected @ positive_hist, selected @ negative_hist, positives, negatives

    curve = count_positives((255 * levels).astype(np.uint8) >= np.arange(256)[:, None])
    adaptive, half = count_positives(levels >= min(2 * p.mean(), 1)), count_positives(levels > 0.5)
    ranked_pairs = positive_hist @ (negative_hist.cumsum() - negative_hist / 2)
    return {
        "s_measure": compute_s_measure(p, target),
        "e": _compute_e(*curve),
        "e_adaptive": _compute_e(*adaptive),
        "f": _compute_f(*curve, _BETA_SQUARED),
        "f_adaptive": _compute_f(*adaptive, _BETA_SQUARED),
        "f_weighted": compute_weighted_f(p, target),
        "mae": (positive_hist @ (1 - levels) + negative_hist @ levels) / target.size,
        "ber": 50 * (2 - half[0] / max(positives, 1) - (negatives - half[1]) / max(negatives, 1)),
        "f1": _compute_f(*half, 1),
        "auc": ranked_pairs / (positives * negatives) if positives and negatives else None,
        "empty": not positives,
    }


def _compute_f(tp: Any, fp: Any, positives: int, _: int, beta_squared: float) -> Any:
    return (1 + beta_squared) * tp / np.maximum(beta_squared * positives + tp + fp, _EPS)


def _compute_e(tp: Any, fp: Any, positives: int, negatives: int) -> Any:
    """E-measure (Fan et al., IJCAI 2018). Alignment is constant within a confusion-matrix cell."""
    size = positives + negatives
    if not positives or not negatives:
        return (tp + negatives - fp) / max(size - 1, 1)
    confusion = {(1, 1): tp, (1, 0): fp, (0, 1): positives - tp, (0, 0): negatives - fp}
    total = 0
    for (predicted, true), count in confusion.items():
        a, b = predicted - (tp + fp) / size, true - positives / size
        total += count * (1 + 2 * a * b / (a**2 + b**2 + _EPS)) ** 2 / 4
    return total / (size - 1)


def compute_s_measure(p: FloatMap, target: BinaryMask) -> float:
    """S-measure (Fan et al., ICCV 2017) of `p` in [0, 1]: the mean of object and region scores."""
    fraction = target.mean()
    if fraction in (0, 1):
        return float(p.mean() if fraction else 1 - p.mean())

    def score_object(x: FloatMap) -> float:
        std = x.std(ddof=1) if x.size > 1 else 0
        return 2 * x.mean() / (x.mean() ** 2 + 1 + std + _EPS)

    objects = fraction * score_object(p[target]) + (1 - fraction) * score_object(1 - p[~target])
    centroid = (
        round(np.average(np.arange(len(counts)), weights=counts)) + 1
        for counts in (target.sum(1), target.sum(0))
    )
    quadrants = product(*((slice(split), slice(split, None)) for split in centroid))
    regions = sum(p[q].size * _compute_ssim(p[q], target[q]) for q in quadrants if p[q].size)
    return max(0.0, float(objects + regions / p.size) / 2)


def _compute_ssim(x: FloatMap, y: BinaryMask) -> float:
    x_mean, y_mean, dof = x.mean(), y.mean(), max(x.size - 1, 1)
    dx, dy = x - x_mean, y - y_mean
    numerator = 4 * x_mean * y_mean * np.vdot(dx, dy) / dof
    denominator = (x_mean**2 + y_mean**2) * (np.vdot(dx, dx) + np.vdot(dy, dy)) / dof
    return numerator / (denominator + _EPS) if numerator else float(not denominator)


def compute_weighted_f(p: FloatMap, target: BinaryMask) -> float:
    """Weighted F-measure (Margolin et al., CVPR 2014) of `p` in [0, 1] against `target`."""
    if not target.any():
        return 0.0
    distance, nearest = ndimage.distance_transform_edt(~target, return_indices=True)
    error = np.abs(p - target)
    blurred = ndimage.gaussian_filter(error[tuple(nearest)], 5, radius=3, mode="constant")
    recall = 1 - np.minimum(error[target], blurred[target]).mean()
    tp, fp = recall * target.sum(), error[~target] @ (2 - np.exp2(distance[~target] / -5))
    precision = tp / (tp + fp + _EPS)
    return float(2 * precision * recall / (precision + recall + _EPS))
