"""Score one image's prediction against its ground truth, and aggregate over images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from attncache.core.geometry import Grid
from attncache.core.refine import cosine_matrix
from attncache.data.labelled.benchmarks import BenchmarkSample
from attncache.data.labelled.labels import Labels
from attncache.eval import metrics
from attncache.eval.addon_scoring import Prediction, Variant
from attncache.eval.auc import compute_mean_auc, compute_patch_labels, is_scorable
from attncache.eval.metrics import ConfusionCounts, ImageTerms, MetricTerms
from attncache.eval.regions import compute_region_terms
from attncache.inference.predictor import Predictor
from attncache.inference.visualization import overlay


class MapScores(NamedTuple):
    """The scores of one label map. A variant with noise has only the mIoU terms."""

    terms: ImageTerms
    confusion: ConfusionCounts
    preview: dict[str, str] | None = None


class ImageScores(NamedTuple):
    """The scores of one image's `Prediction`."""

    maps: dict[Variant, MapScores]
    main: Variant
    feature_terms: ImageTerms
    addon_terms: ImageTerms


class AggregateScores(NamedTuple):
    terms: dict[str, list[MetricTerms]]
    """By metric, every image's terms."""
    scores: dict[str, float]
    """By metric, omitting those whose denominators are all zero."""


@dataclass(frozen=True)
class ImageScorer:
    """Compares predictions with the ground truth. Stateless, and therefore thread-safe."""

    class_count: int
    boundary_pixels: int
    predictor: Predictor | None
    """The predictor that produced `Prediction.features`."""

    def score_image(
        self,
        sample: BenchmarkSample,
        ground_truth: Labels,
        prediction: Prediction,
        preview: Image.Image | None,
    ) -> ImageScores:
        """Score `prediction`. If `preview` is an image, render the base and main maps on it."""
        maps, addon_terms = dict(prediction.maps), ImageTerms()
        if prediction.ground_truth_hook:
            extra_maps, addon_terms = prediction.ground_truth_hook(ground_truth)
            maps |= extra_maps
        scores, class_count = {}, self.class_count
        for variant, labels in maps.items():
            if variant.noise:
                terms = metrics.compute_iou_terms(ground_truth, labels, class_count)
                scores[variant] = MapScores(terms, [])
                continue
            terms, confusion = metrics.compute_segmentation_terms(
                ground_truth, labels, class_count, self.boundary_pixels
            )
            urls = None
            if preview is not None and variant in (next(iter(maps)), prediction.main):
                urls = overlay.render_preview(sample.name, preview, ground_truth, labels)
            scores[variant] = MapScores(terms, confusion, urls)
        feature_terms = self._compute_feature_terms(sample, ground_truth, prediction.features)
        return ImageScores(scores, prediction.main, feature_terms, addon_terms)

    def _compute_feature_terms(
        self, sample: BenchmarkSample, ground_truth: Labels, features: Tensor | None
    ) -> ImageTerms:
        terms: ImageTerms = {}
        if features is None or self.predictor is None:
            return terms
        padded = self.predictor.student.view.padding
        patches = compute_patch_labels(ground_truth, Grid(*features.shape[:2]), padded)
        if is_scorable(patches):
            similarity = cosine_matrix(features.flatten(0, 1)).numpy()
            terms["auc"] = [[0, compute_mean_auc(similarity, patches), 1]]
        if sample.segments:
            classifier = self.predictor.classifier
            terms |= compute_region_terms(features, sample.segments(), classifier, padded)
        return terms


def aggregate_scores(images: Sequence[ImageTerms], class_count: int) -> AggregateScores:
    totals = AggregateScores({}, {})
    for metric in sorted({metric for terms in images for metric in terms}):
        totals.terms[metric] = [terms.get(metric, []) for terms in images]
        sums = metrics.densify_terms(totals.terms[metric], class_count).sum(1)
        if sums[1].any():
            totals.scores[metric] = float(metrics.compute_class_mean(sums))
    return totals


def sum_confusions(maps: Sequence[MapScores]) -> ConfusionCounts:
    counts: Counter[tuple[int, int]] = Counter()
    for scores in maps:
        counts.update({(row, column): count for row, column, count in scores.confusion})
    return [[*pair, count] for pair, count in sorted(counts.items())]
