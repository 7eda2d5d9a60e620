"""The mIoU of a cache's dense target, measured without training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from attncache.cache.manifest import IMAGE_FIELD
from attncache.core.geometry import Grid
from attncache.core.refine import dense_target
from attncache.data.labelled.classes import Classes, has_background
from attncache.data.labelled.labels import Labels
from attncache.eval import metrics
from attncache.eval.intervals import sample_bootstrap_weights
from attncache.inference.classifier import build_text_classifier
from attncache.inference.decode import PixelScores
from attncache.inference.encode import EncodedImage, WindowAxis
from attncache.inference.protocols import resolve_protocol
from attncache.reports.targets.sources import TargetSources
from attncache.runs.load import untrained_student

PROTOCOL = "proxyclip"
"""Defines the prompts, the logit scale and the background threshold."""


@dataclass(frozen=True)
class PooledScore:
    miou: float
    """In percent."""
    gain: float
    """Over pooling by DINOv2 alone, in points."""
    low: float
    high: float
    """The gain's paired 95% bootstrap interval over images."""


class PooledScorer:
    """Labels images by their dense target, as each source and weight would pool it."""

    def __init__(self, sources: TargetSources, benchmark: str, classes: Classes) -> None:
        self.sources, self.class_count = sources, len(classes)
        self.protocol = resolve_protocol(
            PROTOCOL, benchmark, {}, by_example=False, background=has_background(classes)
        )
        student = untrained_student(sources.recipe)
        self.classifier = build_text_classifier(student, classes, self.protocol)
        self.patch = sources.cache.get_field(IMAGE_FIELD).details["input_side"] // sources.view.grid

    @torch.no_grad()
    def compute_terms(
        self, image_id: str, grid: Grid, ground_truth: Labels, weights: Sequence[float]
    ) -> list[metrics.MetricTerms]:
        """Return the mIoU terms for DINOv2 alone, then for each source at each of `weights`."""
        sources, temperature = self.sources, self.sources.loss.pooling_temperature
        assert temperature is not None
        clip = sources.read_features("clip", image_id, grid)
        dino = sources.read_features(sources.loss.features, image_id, grid)
        blank = Image.new("1", ground_truth.shape[::-1])  # only its size is used
        width, height = sources.view.get_resized_size(blank.size, self.patch)
        rows = WindowAxis.from_single_window(height, grid.h, self.patch)
        columns = WindowAxis.from_single_window(width, grid.w, self.patch)

        def score_target(attention: Tensor | None, weight: float) -> metrics.MetricTerms:
            target = dense_target(clip, dino, attention, weight, temperature).unflatten(0, grid)
            encoded = EncodedImage(blank, target, rows, columns)
            labels = PixelScores(encoded, self.classifier, self.protocol).compute_labels()
            return metrics.compute_iou_terms(ground_truth, labels, self.class_count)["miou"]

        terms = [score_target(None, 0)]
        for name in sources.names:
            attention = sources.read_attention(name, image_id, grid)
            terms += [score_target(attention, weight) for weight in weights]
        return terms

    def aggregate_scores(self, images: Sequence[list[metrics.MetricTerms]]) -> list[PooledScore]:
        """Return a score per source and weight, from the `compute_terms` of all `images`."""
        weights = sample_bootstrap_weights(len(images))
        resampled = [
            metrics.compute_class_mean(weights @ metrics.densify_terms(terms, self.class_count))
            for terms in zip(*images, strict=True)
        ]
        scores = []
        for mious in resampled:
            gains = mious - resampled[0]
            low, high = np.nanpercentile(gains[1:], [2.5, 97.5]).tolist()
            scores.append(PooledScore(float(mious[0]), float(gains[0]), low, high))
        return scores
